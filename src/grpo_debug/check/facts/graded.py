"""What the transcript shows of each part of the reward."""

from __future__ import annotations

import math

import numpy as np

from grpo_debug.check.facts import unseen
from grpo_debug.check.facts.memory import remembered
from grpo_debug.check.facts.run import Run
from grpo_debug.check.model import NO_LOSS
from grpo_debug.check.recording.schema import Place, UnknownError, Where, require
from grpo_debug.check.recording.transcript import Grader, Reply, Sight, Transcript
from grpo_debug.samples.model import shortened
from grpo_debug.samples.parts import FEWEST, Table, measures_length

_LABELS = {"swallowed": "the error is hidden here", "no match": "never matches"}


def transcript(run: Run) -> Transcript:
    if run.recording.transcript is None:
        lacking = run.recording.untranscribed or "the samples could not be told apart"
        raise UnknownError(unseen.REASON if run.is_unseen else lacking if run.rollouts else NO_LOSS)
    return run.recording.transcript


@remembered
def table(run: Run) -> Table:
    found = Table(transcript(run).samples)
    require(found.names, "no reward was seen" if run.rollouts else NO_LOSS)
    require(len(found.samples) >= FEWEST, f"fewer than {FEWEST} samples were seen")
    return found


def tried(run: Run) -> list[Grader]:
    """Raises UnknownError unless every part's function was called again."""
    table(run)
    for grader in transcript(run).graders:
        require(not grader.untried, grader.untried or "")
    return transcript(run).graders


def places(grader: Grader, label: str, sight: Sight | None = None) -> Where:
    seen = [(each.location, _LABELS.get(each.kind, "never true")) for each in _with_its_cause(grader, sight)]
    lines = [*seen, (grader.location, label)]
    return [(Place([location]), words) for location, words in lines if location]


def quoted(reply: Reply) -> str:
    return repr(shortened(reply.text, 70)) if reply.text else "an empty reply"


def amount(value: float) -> str:
    return "None" if math.isnan(value) else f"{value + 0.0:.4g}"


def why_unpaid(grader: Grader) -> tuple[str, Sight | None]:
    """The most telling thing that was seen inside it."""
    sight = next(iter(grader.sights), None)
    return "".join(f" {each.words}" for each in _with_its_cause(grader, sight)), sight


def _with_its_cause(grader: Grader, sight: Sight | None) -> list[Sight]:
    """Where there was nothing to compare, a pattern that never matched is why."""
    causes = [other for other in grader.sights if other.kind == "no match"][:1]
    return [*(causes if sight.kind == "nothing compared" else ()), sight] if sight else []


def marks_answers(grader: Grader) -> bool:
    return any(reply.kind == "mended" and reply.pays for reply in grader.replies)


def has_length_in_it(table: Table, column: int, grader: Grader) -> bool:
    terms = [np.array([term.values.get(row, np.nan) for row in range(len(table.samples))]) for term in grader.terms]
    return any(measures_length(values, table.samples) for values in (table.values[:, column], *terms))
