"""Gives samples their text: by the script's tokenizer, or by what its own code decoded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from grpo_debug.check.recording.transcript import Marks, Template
from grpo_debug.samples.model import Sample, Samples

_SYSTEM, _QUESTION, _ANSWER = "qqsystem", "qqquestion", "qqanswer"


def squeezed(text: str) -> str:
    """Decoding does not give back white space as it was."""
    return "".join(text.split())


def marks_of(tokenizer: Any) -> Marks:
    template = None
    with suppress(Exception):  # it may have none, or one that refuses our conversation
        template = _template(tokenizer)
    return Marks(tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, template)


def _template(tokenizer: Any) -> Template:
    def rendered(*contents: str, is_open: bool = False) -> str:
        turns = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
        return str(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=is_open))

    closing = squeezed(rendered(_QUESTION)).partition(_QUESTION)[2]
    opened = squeezed(rendered(_QUESTION, is_open=True)).partition(_QUESTION)[2]
    after_answer = rendered(_QUESTION, _ANSWER).partition(_ANSWER)[2]
    # A second turn shows the user's opening apart from a start token and a system prompt.
    between = squeezed(rendered(_QUESTION, _ANSWER, _SYSTEM)).partition(_ANSWER)[2].partition(_SYSTEM)[0]
    special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()} - {tokenizer.unk_token_id}
    closers = [token for token in tokenizer.encode(after_answer, add_special_tokens=False) if token in special]
    # A template that ignores `add_generation_prompt` still shows what comes before an answer.
    before_answer = squeezed(rendered(_QUESTION, _ANSWER)).partition(_QUESTION)[2].partition(_ANSWER)[0]
    header = before_answer.removeprefix(closing) if before_answer.startswith(closing) else ""
    cue = opened.removeprefix(closing) or header
    return Template(between.removeprefix(squeezed(after_answer)), closing, cue, next(iter(closers), None))


def by_tokenizer(samples: Samples, tokenizer: Any) -> dict[Sample, set[str]]:
    """Returns the texts that a reward function may have been given for each sample."""
    size, texts = len(tokenizer), {}

    def decoded(ids: list[int], skip_special: bool = False) -> str:
        return str(tokenizer.decode([token for token in ids if 0 <= token < size], skip_special_tokens=skip_special))

    for group in samples.groups:
        ids = group.prompt_ids
        padded = next((n for n, token in enumerate(ids) if token != tokenizer.pad_token_id), 0)
        group.prompt = decoded(ids[padded:])
        for sample in group.samples:
            sample.text = decoded(sample.ids, skip_special=True)
            texts[sample] = {
                sample.text,
                decoded(sample.ids),
                decoded(sample.ids[:-1] if sample.ending == "stop" else sample.ids),
            }
    # Alone, a token may lose the space before it.
    anchor = tokenizer.encode("a", add_special_tokens=False)[:1]
    skipped = len(decoded(anchor))
    samples.pieces = {token: decoded([*anchor, token])[skipped:] for token in {t for s in samples.all for t in s.ids}}
    return texts


def by_script(samples: Samples, made_from: Mapping[str, set[Any]]) -> dict[Sample, set[str]]:
    """`made_from` has, for each text that the script made, the ids that it had in hand."""
    by_start: dict[tuple[int, ...], set[str]] = defaultdict(set)
    whole: dict[tuple[int, ...], set[str]] = defaultdict(set)
    lengths = {len(sample.ids) for sample in samples.all}
    for text, clues in made_from.items():
        for ids in (clue for clue in clues if isinstance(clue, tuple)):
            whole[ids].add(text)
            for length in lengths:
                by_start[ids[:length]].add(text)
    return {
        sample: by_start[tuple(sample.ids)] | (whole[tuple(sample.ids[:-1])] if sample.ending == "stop" else set())
        for sample in samples.all
    }


def spell_by_characters(samples: Samples) -> None:
    """With no tokenizer: if each token turns out to be one character, these are the pieces."""
    pieces: dict[int, str] = {}
    for sample in samples.all:
        ids = sample.ids[:-1] if sample.ending == "stop" else sample.ids
        letters = zip(ids, sample.text, strict=True) if sample.text and len(ids) == len(sample.text) else ()
        if any(pieces.setdefault(token, letter) != letter for token, letter in letters):
            return
    samples.pieces = pieces
