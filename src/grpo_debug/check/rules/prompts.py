"""Is the model asked as it expects to be, and is it left to finish its answer, and no more?"""

from __future__ import annotations

import itertools
import re
from collections import Counter

import numpy as np

from grpo_debug.check.facts import basics, graded, stillness
from grpo_debug.check.facts.groups import tied_share
from grpo_debug.check.facts.run import Run
from grpo_debug.check.recording.schema import Where, at, require
from grpo_debug.check.recording.transcript import Marks, Template
from grpo_debug.check.rules import settings
from grpo_debug.check.rules.base import Failed, Family, Passed
from grpo_debug.samples.model import Group, Sample, shortened
from grpo_debug.samples.parts import FEWEST

FAMILY = Family("Prompts and generation", needs_draws=True, is_about_the_task=True)
_MOSTLY, _HOT = 0.9, 1.5
_OFTEN, _MEANT = 0.25, np.log(0.3)  # of the completions; and the log-prob of a token that is no accident


def _sampler(run: Run, label: str) -> Where:
    draws = graded.transcript(run).samples.all[0].draws
    return at(run.draws.calls[run.draws.call[draws[0]]].places, at=label) if draws else []


def _marks(run: Run) -> Marks:
    marks = graded.transcript(run).marks
    require(marks, "no Hugging Face tokenizer was seen beside the sampler")
    assert marks is not None
    return marks


def _is_graded_as_it_goes(run: Run) -> bool:
    """A toy model that has yet to learn to stop is paid for its tokens, not for an answer, and learns all the same."""
    written = graded.transcript(run)
    if not any(grader.is_function for grader in written.graders):
        return True
    has_answers = any(grader.untried or graded.marks_answers(grader) for grader in written.graders)
    return written.marks is None and not has_answers and not stillness.still_parts(run)


@FAMILY.rule(
    "mostly-truncated",
    "warning",
    wrong="The model has a stop token, and at least 90% of completions hit the length limit. It is a note "
    "for a toy whose rewards vary, and look for no answer.",
    effect="The rewards see unfinished answers. If truncated completions are masked, next to nothing is trained.",
    fix="Raise the limit on new tokens, or ask for shorter answers. If the completions do end, check the stop token.",
    masked_by=("wrong-stop-token", "unsampled-token-trained", "degenerate-group"),
    needs_rollout=False,
)
def mostly_truncated(run: Run) -> Failed | Passed:
    written = graded.transcript(run)
    samples, share = written.samples.all, basics.truncated_share(written.samples)
    require(written.stops and share is not None, "no stop token was seen")
    require(len(samples) >= FEWEST, f"fewer than {FEWEST} samples were seen")
    cut = [sample for sample in samples if sample.ending == "limit"]
    detail = f"{len(cut)} of {len(samples)} completions hit the length limit"
    if len(cut) < _MOSTLY * len(samples):
        return Passed(detail)
    limit = max(len(sample.ids) for sample in cut)
    is_unseen = bool(run.recording.backwards) and not any(update.measured.unit.any() for update in run.updates)
    tied, total = tied_share(run)
    is_bare = lack_the_template(run)
    is_toy = tied < total / 2 and not is_unseen and _is_graded_as_it_goes(run)
    return Failed(
        "almost every completion is cut off",
        f"{detail}, of {limit}."
        + " None of their tokens is trained, so they may be masked for it." * is_unseen
        + " The prompts do not use the model's chat template, so it may not know when to stop." * is_bare,
        {"truncated": len(cut), "samples": len(samples), "limit": limit},
        _sampler(run, "drawn here"),
        level="note" if is_toy else None,
        settings=f"{settings.DATA * is_bare} {settings.LENGTH}",
        groups=[number for number, group in enumerate(written.samples.groups) if group.is_truncated],
    )


def _goes_on_after(run: Run, sample: Sample, token: int) -> bool:
    """In an episode of several turns, other text follows the end of a turn."""
    if token not in sample.ids[:-1]:
        return False
    place = sample.ids.index(token)
    if not sample.draws:
        return True
    before, after = (run.draws.context(draw) for draw in sample.draws[place : place + 2])
    has_reply = before is not None and after is not None and len(after) > 1 and len(after) != len(before) + 1
    return bool(run.draws.logp[sample.draws[place]] > _MEANT) and not has_reply


@FAMILY.rule(
    "wrong-stop-token",
    "warning",
    wrong="The model ends its turn, and generation goes on past it.",
    effect="What follows the end of the turn is graded and trained as if it were the answer, and the completions run "
    "to "
    "the limit.",
    fix="Stop on the token that the model ends its turn with: set the tokenizer's `eos_token`, and `eos_token_id` for "
    "generation.",
    masked_by=("unsampled-token-trained",),
    needs_rollout=False,
)
def wrong_stop_token(run: Run) -> Failed | Passed:
    marks, written = _marks(run), graded.transcript(run)
    # A model may draw padding by accident, and only a run's draws show how sure it was.
    closers = {marks.stop, marks.padding if run.draws.calls else None, marks.template and marks.template.closer}
    samples = written.samples.all
    passed = {t: {s for s in samples if _goes_on_after(run, s, t)} for t in closers if isinstance(t, int)}
    require(passed, "the tokenizer has no token that ends a turn")
    token = max(passed, key=lambda token: len(passed[token]))
    if len(passed[token]) < max(_OFTEN * len(samples), 2):
        return Passed(f"{len(passed[token])} of {len(samples)} completions go on past a token that ends a turn")
    piece = written.samples.pieces.get(token, "").strip()
    return Failed(
        "generation goes on after the model has ended its turn",
        f"In {len(passed[token])} of {len(samples)} completions the model writes {piece!r} (id {token}), and more is "
        f"drawn. The tokenizer's stop token has the id {marks.stop}.",
        {"token": token, "stop_token": marks.stop, "overrun": len(passed[token]), "samples": len(samples)},
        _sampler(run, "drawn here"),
        settings=settings.STOP,
        groups=[number for number, group in enumerate(written.samples.groups) if passed[token] & {*group.samples}],
    )


_NO_TEMPLATE = "the model has a chat template, and the prompts do not use it"
_ON_THE_RIGHT = "the prompts are padded on the right"
_TWO_STARTS = "the prompts begin with two start tokens"
_TWICE = "the chat template is applied twice"
_BEHEADED = "the prompts have lost their beginning"
_UNOPENED = "the prompts do not end with the generation prompt"
_ALIKE = "the prompts are all the same, while their gold answers differ"
_EMPTY = "the user's turn is empty"
_GIVEN_AWAY = "the prompts give their gold answer away"
_ONE_ROW = "every prompt is the same, with the same gold answer"
_FILL_IN = "Put each row's question into its prompt: look for a wrong key, or a placeholder that is never filled in."
_FIXES = {
    _ALIKE: _FILL_IN,
    _EMPTY: _FILL_IN,
    _ONE_ROW: "Nothing, if you mean to fit one example. Otherwise look for a slice or a filter that was left in.",
    _GIVEN_AWAY: "End each prompt with the question. Data made for supervised training has the reply in it too.",
    _NO_TEMPLATE: "For an instruction-tuned model, give each prompt as a list of messages.",
    _ON_THE_RIGHT: 'Set the tokenizer\'s `padding_side` to "left" for generation.',
    _TWO_STARTS: "Tokenise templated text with `add_special_tokens=False`.",
    _TWICE: "Give the trainer messages, or templated text, and not templated text inside messages.",
    _BEHEADED: "Raise the limit on the prompt's length, or leave long prompts out.",
}
_SETTINGS = {
    _ON_THE_RIGHT: settings.PADDING,
    _BEHEADED: settings.CUTTING,
    _ONE_ROW: settings.ROWS,
    **dict.fromkeys((_ALIKE, _EMPTY, _GIVEN_AWAY, _NO_TEMPLATE), settings.DATA),
}
_MARK, _FEWEST_GOLDS = r"(?:answer|solution|result|####|\\boxed)(?: is)?[\s:=>{]*", 3
_ROLE = 20  # characters of a generation prompt: what follows its role, such as an opened thought, is optional


def _flaw(group: Group, marks: Marks) -> str | None:
    ids = group.prompt_ids
    real = ids[next((place for place, token in enumerate(ids) if token != marks.padding), 0) :]
    if real[-2:] == [marks.padding] * 2 or (real[-1] == marks.padding != marks.stop):
        return _ON_THE_RIGHT
    if real[:2] == [marks.start] * 2:
        return _TWO_STARTS
    return _flaw_in_turns("".join((group.prompt or "").split()), marks.template) if marks.template else None


def _flaw_in_turns(text: str, template: Template) -> str | None:
    opening, closing, cue = template.user_opening, template.user_closing, template.generation_prompt
    if not opening or not closing + cue:
        return None
    *earlier, last = text.split(opening)
    if not earlier:
        return _BEHEADED if closing + cue in text else _NO_TEMPLATE
    if closing and earlier[1:] and (closing not in earlier[-1] or (cue and last.count(cue) > 1)):
        return _TWICE
    if closing and last.startswith(closing):
        return _EMPTY
    is_closed = bool(closing and cue) and last.endswith(closing)
    return _UNOPENED if cue[:_ROLE] not in last or is_closed else None


def _common_flaw(run: Run, groups: list[Group], has_others: bool) -> str | None:
    """One that shows only in all the prompts together."""
    if _hold_their_answers(run, groups):
        return _GIVEN_AWAY
    if _are_alike(run, groups):
        return _ALIKE
    if has_others:
        return None
    key = graded.transcript(run).key
    is_one = key and key.is_read and len({*key.golds.values()}) == len({group.prompt for group in groups}) == 1
    return _ONE_ROW if is_one and len(groups) >= FEWEST and say_it_all(run) else None


def _are_alike(run: Run, groups: list[Group]) -> bool:
    """Equal ids may come with different images, so the model must also have answered them from one distribution."""
    first = [group for group in groups if group.step == 1 and group.samples[0].draws]
    golds = {next(iter(group.gold.values()), None) for group in groups}
    is_one_text = len({group.prompt for group in groups}) == 1 and len(golds) > 2
    return is_one_text and len(set(run.draws.prompts([group.samples[0].draws[0] for group in first]))) == 1


def _hold_their_answers(run: Run, groups: list[Group]) -> bool:
    """Each marks its own as the answer, and not every other too, as a list of the options would."""
    key = graded.transcript(run).key
    if not key or not key.is_read or len({*key.golds.values()}) < _FEWEST_GOLDS:
        return False

    def marked(gold: str, number: int) -> int:
        return len(re.findall(rf"{_MARK}{re.escape(gold)}(?!\w)", groups[number].prompt or "", re.IGNORECASE))

    golds = {*key.golds.values()}
    return all(marked(gold, n) for n, gold in key.golds.items()) and not any(
        all(marked(gold, number) for gold in golds) for number in key.golds
    )


def say_it_all(run: Run) -> bool:
    """Each completion is one turn, and the prompts are text in a chat template, with no place for an image in it."""
    written = graded.transcript(run)
    groups = [group for group in written.samples.groups if group.samples[0].draws]
    if not groups or not written.marks or not written.marks.template:
        return False
    added = {token for token, piece in written.samples.pieces.items() if re.fullmatch(r"<.+>", piece)} - {
        written.marks.padding
    }
    has_slots = any(a == b in added for group in groups for a, b in itertools.pairwise(group.prompt_ids))
    ends = [(run.draws.context(s.draws[0]), run.draws.context(s.draws[-1]), s) for s in written.samples.all if s.draws]
    has_turns = any(a is not None and b is not None and len(b) > len(a) + len(s.draws) for a, b, s in ends)
    return not has_slots and not has_turns


def lack_the_template(run: Run) -> bool:
    marks, groups = graded.transcript(run).marks, graded.transcript(run).samples.groups
    return marks is not None and all(group.prompt_ids and _flaw(group, marks) == _NO_TEMPLATE for group in groups)


def rare_tags(run: Run, column: int) -> list[str]:
    """Those of the best-paid reply of ours that next to no real completion has."""
    written = graded.transcript(run)
    replies, samples = written.graders[column].replies, written.samples.all
    paid = max(replies, key=lambda reply: np.nan_to_num(reply.value)).text if replies else ""
    tags = dict.fromkeys(re.findall(r"<\w+>|\\boxed|####", paid))
    return [tag for tag in tags if sum(tag not in (sample.text or "") for sample in samples) >= _MOSTLY * len(samples)]


def why_no_form(run: Run, column: int) -> tuple[str, str]:
    """If it is plain why no completion has the form that this reward pays for: a sentence, and the settings."""
    written = graded.transcript(run)
    samples, paid = written.samples, max(written.graders[column].replies, key=lambda reply: np.nan_to_num(reply.value))
    lost = Counter(
        piece
        for sample in samples.all
        for piece in {samples.pieces.get(token, "").strip() for token in sample.ids}
        if len(piece) > 1 and piece in paid.text and piece not in (sample.text or "")
    )
    if written.marks and lost and lost.most_common(1)[0][1] > _OFTEN * len(samples.all):
        piece, count = lost.most_common(1)[0]
        words = f" In {count}, the model did write {piece!r}. That is a special token, which decoding drops."
        return words, settings.SPECIAL
    if lack_the_template(run):  # a model that is not asked in its own template seldom keeps a format
        return " The prompts do not use the model's chat template.", settings.DATA
    if (heat := basics.temperature(run) or 1) > _HOT:
        return f" At a temperature of {heat:g}, a model seldom keeps to any form.", settings.SAMPLING
    if (share := basics.truncated_share(samples) or 0) > 1 / 2:
        return f" {share:.0%} of them are cut off at the length limit.", settings.NEW_TOKENS
    asked = " ".join(group.prompt or "" for group in samples.groups)
    if asked.strip() and (tags := [tag for tag in rare_tags(run, column) if tag not in asked]):
        return f" The prompts never ask for {tags[0]}.", settings.DATA
    return "", ""


@FAMILY.rule(
    "prompt-format",
    "warning",
    wrong="A chat template is half applied: no generation prompt, a doubled start token, or a prompt that is cut or "
    "padded on the right. Or the prompts lack their questions, or hold their answers. No template at all is a "
    "note, as is a single prompt.",
    effect="The model is asked in a form that it was never trained on, so it goes on with the question, or opens its "
    "own turn, and does not answer.",
    fix="Give the trainer each prompt as a list of messages; or apply the template once, with "
    "`add_generation_prompt=True`.",
    needs_rollout=False,
)
def prompt_format(run: Run) -> Failed | Passed:
    marks, groups = _marks(run), graded.transcript(run).samples.groups
    flaws = {number: _flaw(group, marks) for number, group in enumerate(groups) if group.prompt_ids}
    require(flaws, "the prompts' ids were not seen")
    if common := _common_flaw(run, groups, any(flaws.values())):
        flaws = dict.fromkeys(flaws, common)
    counts = Counter(filter(None, flaws.values()))
    if not counts:
        require(marks.template, "the tokenizer has no chat template")
        return Passed(f"each of {len(flaws)} prompts has the chat template once, up to its generation prompt")
    flaw = max(counts, key=lambda flaw: (flaw != _NO_TEMPLATE, counts[flaw]))
    shown = [number for number, own in flaws.items() if own == flaw]
    wanted = marks.template.user_closing + marks.template.generation_prompt if marks.template else ""
    return Failed(
        flaw,
        f"So it is with {len(shown)} of {len(flaws)} prompts, such as "
        f"{shortened(groups[shown[0]].prompt or '', 150)!r}."
        + f" By the template, a prompt ends with {wanted!r}."
        * (bool(wanted) and flaw == _UNOPENED),
        {"prompts": len(shown)},
        _sampler(run, "given to the model here"),
        fix=_FIXES.get(flaw),
        level="note" if flaw in (_NO_TEMPLATE, _ONE_ROW) else None,
        symptom_of=("reward-exploitable",) * (flaw == _GIVEN_AWAY),
        settings=_SETTINGS.get(flaw, settings.PROMPT),
        groups=shown,
    )
