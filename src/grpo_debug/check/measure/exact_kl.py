"""A KL over the whole vocabulary: the policy's distribution meets another's, with no token picked."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from grpo_debug.check.capture import distributions
from grpo_debug.check.capture.tape import Value, ancestors, descendants
from grpo_debug.check.measure import structure
from grpo_debug.check.measure.advantages import operands
from grpo_debug.check.measure.probe import NEGLIGIBLE, Probe, gradient
from grpo_debug.check.measure.replay import as_array, like
from grpo_debug.check.recording.schema import Effect

_WOBBLE = 0.01  # in logits: small enough for the KL to be quadratic
_RARE = -9.0  # a log-prob below which a clamp may decide the value


@dataclass(frozen=True)
class Meeting:
    place: Value
    ours: list[Value]  # from the operand back to the network's logits
    theirs: list[Value]


def meetings(probe: Probe) -> list[Meeting]:
    found = probe.structure
    policy = structure.addresses(found.scores[0])
    rewards = {advantage.value for advantage in found.advantages}
    losses = [backward.loss for backward in probe.backwards]
    values = ancestors(losses, lambda v: v.pick is not None or v in rewards or not v.floating)
    passes = [value for value in values if value.wide and not value.inputs[1:] and structure.addresses(value) == policy]
    attached = [value for value in passes if value.requires_grad]
    return _meetings(probe, values, attached) or _meetings(probe, values, passes)


def _meetings(probe: Probe, values: list[Value], roots: list[Value]) -> list[Meeting]:
    ours = descendants(values, roots)
    picks = [score.pick for score in probe.structure.scores if score.pick]
    vocabularies = {(pick.rows.vocabulary,) for pick in picks if pick.rows}
    found = []
    for value in values:
        pair = operands(value) if value.name in ("sub", "div", "mul", "kl_div", "xlogy") else None
        for mine, other in (pair, pair[::-1]) if pair else ():
            alike = mine.shape == other.shape and mine.shape[-1:] in vocabularies
            if alike and mine.wide and other.wide and mine in ours and other not in ours:
                found.append(Meeting(value, _layout(mine, ours), _layout(other, None)))
    return found


def _layout(value: Value, within: set[Value] | None) -> list[Value]:
    """`value` and the tensors of its shape that it was made from."""
    chain = [value]
    while parents := [p for p in chain[-1].inputs if p.wide and p.shape == value.shape and (not within or p in within)]:
        chain.append(parents[0])
    return chain


def logp(chain: list[Value]) -> torch.Tensor:
    """The distribution behind a chain: after any temperature, before any arithmetic on it."""
    normalising = (
        v
        for v in reversed(chain)
        if v.name in ("softmax", "log_softmax") or (v.inputs[1:] and v.inputs[1].name == "logsumexp")
    )
    value = chain[0] if _is_distribution(chain[0]) else next(normalising, chain[-1])
    table = torch.from_numpy(as_array(value.data))
    return (table.log() if value.exponentiated else table).log_softmax(-1)


def _is_distribution(value: Value) -> bool:
    table = torch.from_numpy(as_array(value.data)).float()
    return distributions.mostly(distributions.log_normalise(table, value.exponentiated)[1])


def effect(probe: Probe, found: list[Meeting]) -> Effect | None:
    """None if the term is no part of the loss."""
    if found[0].place.requires_grad and abs(restoring := _restoring(probe, found)) > NEGLIGIBLE:
        return "pulls" if restoring > 0 else "pushes"
    following = descendants(probe.structure.values, [found[0].place])
    kept = [value for value in probe.structure.values if value in following and value.data is not None]
    cut = next((value for value in kept if not value.requires_grad), kept[0])
    raised = probe.read({**probe.level, **probe.advantages(0.0), cut: like(cut, as_array(cut.data) + 1)})
    if abs(raised.loss - probe.idle.loss) <= NEGLIGIBLE:
        return None
    in_advantage = np.abs(raised.weights - probe.idle.weights).max() > NEGLIGIBLE
    return "unknown" if in_advantage else "zero-mean" if cut.requires_grad else "detached"


def gap(meeting: Meeting) -> float:
    ours = logp(meeting.ours)
    return float(torch.where(ours > _RARE, ours - logp(meeting.theirs), 0.0).abs().nan_to_num(posinf=0.0).max())


def _restoring(probe: Probe, found: list[Meeting]) -> float:
    """How hard the loss moves the logits along some noise, when the reference lies that way."""
    rest = {**probe.level, **probe.advantages(0.0)}
    generator = np.random.default_rng(0)
    roots = dict.fromkeys(meeting.ours[-1] for meeting in found)
    logits = {root: torch.from_numpy(as_array(root.data)).requires_grad_() for root in roots}
    noise = {root: torch.from_numpy(generator.normal(scale=_WOBBLE, size=root.shape)) for root in roots}

    def pull(size: float) -> float:
        overrides = {**rest, **logits}
        for meeting in found:
            moved = (logp(meeting.ours) + size * noise[meeting.ours[-1]]).log_softmax(-1)
            overrides.update({step: moved.exp() if step.exponentiated else moved for step in meeting.theirs})
        slopes = gradient(probe.total(probe.replay.run(overrides)), *logits.values())
        return -float(slopes @ np.concatenate([wobble.numpy().ravel() for wobble in noise.values()]))

    return (pull(1.0) - pull(0.0)) / _WOBBLE**2 / (float(np.abs(probe.unit).sum()) or 1.0)
