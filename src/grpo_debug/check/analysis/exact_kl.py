"""A KL over the whole vocabulary: the policy's distribution meets another's, with no token picked."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from grpo_debug.check.analysis import structure
from grpo_debug.check.analysis.advantages import operands
from grpo_debug.check.analysis.penalty import Penalty
from grpo_debug.check.analysis.probe import NEGLIGIBLE, Probe, gradient
from grpo_debug.check.analysis.replay import UnknownError, as_array, like
from grpo_debug.check.capture.tape import Value, ancestors, descendants

_WOBBLE = 0.01


@dataclass(frozen=True)
class _Meeting:
    place: Value
    ours: list[Value]  # from the operand back to the network's logits
    theirs: list[Value]


def find(probe: Probe) -> Penalty | None:
    found = probe.structure
    policy = structure.addresses(found.scores[0])
    rewards = {advantage.value for advantage in found.advantages}
    losses = [backward.loss for backward in probe.backwards]
    values = ancestors(losses, lambda v: v.pick is not None or v in rewards or not v.floating)
    passes = [value for value in values if value.wide and not value.inputs[1:] and structure.addresses(value) == policy]
    meetings = _meetings(probe, values, [value for value in passes if value.requires_grad]) or _meetings(
        probe, values, passes
    )
    if not meetings:
        return None
    penalty = Penalty(meetings[0].place, meetings[0].theirs[-1], "exact", "unknown")
    try:
        in_loss = _measure(probe, penalty, meetings) if penalty.place.requires_grad else _is_detached(probe, penalty)
    except UnknownError:
        return penalty
    return penalty if in_loss else None


def _meetings(probe: Probe, values: list[Value], roots: list[Value]) -> list[_Meeting]:
    ours = descendants(values, roots)
    picks = [score.pick for score in probe.structure.scores if score.pick]
    vocabularies = {(pick.rows.vocabulary,) for pick in picks if pick.rows}
    found = []
    for value in values:
        pair = operands(value) if value.name in ("sub", "div", "mul", "kl_div", "xlogy") else None
        for mine, other in (pair, pair[::-1]) if pair else ():
            alike = mine.shape == other.shape and mine.shape[-1:] in vocabularies
            if alike and mine.wide and other.wide and mine in ours and other not in ours:
                found.append(_Meeting(value, _layout(mine, ours), _layout(other, None)))
    return found


def _layout(value: Value, within: set[Value] | None) -> list[Value]:
    """`value` and the tensors of its shape that it was made from."""
    chain = [value]
    while parents := [p for p in chain[-1].inputs if p.wide and p.shape == value.shape and (not within or p in within)]:
        chain.append(parents[0])
    return chain


def _logp(chain: list[Value]) -> torch.Tensor:
    """The distribution behind a chain: after any temperature, before any arithmetic on it."""
    normalising = (
        v
        for v in reversed(chain)
        if v.name in ("softmax", "log_softmax") or (v.inputs[1:] and v.inputs[1].name == "logsumexp")
    )
    value = next(normalising, chain[-1])
    table = torch.from_numpy(as_array(value.data))
    return (table.log() if value.exponentiated else table).log_softmax(-1)


def _is_detached(probe: Probe, penalty: Penalty) -> bool:
    """It has no gradient; does it change the loss at all?"""
    following = descendants(probe.structure.values, [penalty.place])
    kept = next(value for value in probe.structure.values if value in following and value.data is not None)
    raised = probe.read({**probe.level, **probe.advantages(0.0), kept: like(kept, as_array(kept.data) + 1)})
    if np.abs(raised.weights - probe.idle.weights).max() <= NEGLIGIBLE:  # otherwise it is part of the advantage
        penalty.effect = "detached"
    return abs(raised.loss - probe.idle.loss) > NEGLIGIBLE


def _measure(probe: Probe, penalty: Penalty, meetings: list[_Meeting]) -> bool:
    rest = {**probe.level, **probe.advantages(0.0)}
    generator = np.random.default_rng(0)
    roots = dict.fromkeys(meeting.ours[-1] for meeting in meetings)
    logits = {root: torch.from_numpy(as_array(root.data)).requires_grad_() for root in roots}
    noise = {root: torch.from_numpy(generator.normal(scale=_WOBBLE, size=root.shape)) for root in roots}

    def pull(size: float) -> float:
        """How hard the loss moves the logits along the noise, when the reference lies that way."""
        overrides = {**rest, **logits}
        for meeting in meetings:
            moved = (_logp(meeting.ours) + size * noise[meeting.ours[-1]]).log_softmax(-1)
            overrides.update({step: moved.exp() if step.exponentiated else moved for step in meeting.theirs})
        slopes = gradient(probe.total(probe.replay.run(overrides)), *logits.values())
        return -float(slopes @ np.concatenate([wobble.numpy().ravel() for wobble in noise.values()]))

    first = meetings[0]
    ours, wobble = _logp(first.ours), noise[first.ours[-1]]
    variance = float(((ours.exp() * wobble**2).sum(-1) - (ours.exp() * wobble).sum(-1) ** 2).mean())
    restoring = (pull(1.0) - pull(0.0)) / variance / (float(np.abs(probe.unit).sum()) or 1.0)
    # The noise is added after any temperature, and the gradient is taken before it.
    sharpness = float((logits[first.ours[-1]].detach().std(-1) / ours.std(-1)).nanmedian().nan_to_num(1.0))
    penalty.gap = float((ours - _logp(first.theirs))[ours > -9].abs().nan_to_num(posinf=0.0).max())
    penalty.effect, penalty.coefficient = "pulls" if restoring > 0 else "pushes", abs(restoring) * (sharpness or 1.0)
    return abs(restoring) > NEGLIGIBLE
