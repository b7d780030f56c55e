"""Is the model left to finish its answer, and no more?"""

from __future__ import annotations

import numpy as np

from grpo_debug.check.facts import basics, graded, stillness
from grpo_debug.check.facts.groups import tied_share
from grpo_debug.check.facts.run import Run
from grpo_debug.check.recording.schema import require
from grpo_debug.check.rules import prompts, settings
from grpo_debug.check.rules.base import Failed, Family, Passed
from grpo_debug.samples.model import Sample
from grpo_debug.samples.parts import FEWEST

FAMILY = Family("Prompts and generation", needs_draws=True, is_about_the_task=True)
_MOSTLY = 0.9
_OFTEN, _MEANT = 0.25, np.log(0.3)  # of the completions; and the log-prob of a token that is no accident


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
    is_bare = prompts.lack_the_template(run)
    is_toy = tied < total / 2 and not is_unseen and _is_graded_as_it_goes(run)
    return Failed(
        "almost every completion is cut off",
        f"{detail}, of {limit}."
        + " None of their tokens is trained, so they may be masked for it." * is_unseen
        + " The prompts do not use the model's chat template, so it may not know when to stop." * is_bare,
        {"truncated": len(cut), "samples": len(samples), "limit": limit},
        prompts.sampler_line(run, "drawn here"),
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
    marks, written = prompts.marks_seen(run), graded.transcript(run)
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
        prompts.sampler_line(run, "drawn here"),
        settings=settings.STOP,
        groups=[number for number, group in enumerate(written.samples.groups) if passed[token] & {*group.samples}],
    )
