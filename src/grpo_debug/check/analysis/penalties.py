"""Finds KL terms and judges them by their gradient, not by their value."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from grpo_debug.check.analysis import structure
from grpo_debug.check.analysis.advantages import operands
from grpo_debug.check.analysis.probe import NEGLIGIBLE, Probe, gradient
from grpo_debug.check.analysis.replay import Replay, UnknownError, as_array, like
from grpo_debug.check.analysis.structure import Comparison
from grpo_debug.check.capture import distributions
from grpo_debug.check.capture.tape import Array, Value, ancestors

Effect = Literal["pulls", "pushes", "detached", "zero-mean", "unknown"]
_NEAR, _FAR = 1e-3, 0.5
# The gradient's size at a log-ratio of _FAR, relative to its slope at 0.
_ESTIMATORS = {"k3": 1 - np.exp(-_FAR), "k2 or ratio-weighted k3": _FAR, "k3, reversed": np.expm1(_FAR)}


@dataclass(eq=False)
class Penalty:
    place: Value  # where the policy meets the reference
    reference: Value
    estimator: str
    effect: Effect
    coefficient: float | None = None
    gap: float | None = None  # the largest difference of log-probs between the two, as recorded
    is_old: bool = False  # the reference is the ratio's denominator


def find(probe: Probe) -> list[Penalty]:
    by_site: dict[object, list[Comparison]] = defaultdict(list)
    for comparison in probe.structure.comparisons:
        by_site[structure.origin(comparison.theirs).site, comparison in probe.structure.ratios].append(comparison)
    sampled = [_sampled(probe, comparisons) for comparisons in by_site.values()]
    return [penalty for penalty in (*sampled, _exact(probe), _outside_gradient(probe)) if penalty]


def _sampled(probe: Probe, comparisons: list[Comparison]) -> Penalty | None:
    """Moves the other policy away with every advantage at 0, and reads what pulls on the tokens."""
    ratios = probe.structure.ratios
    rest = {**probe.level, **probe.advantages(0.0)}
    if comparisons[0] not in ratios:
        # One tensor may serve as both denominator and reference; then the ratio's comparisons cover it.
        comparisons = [c for c in comparisons if all(c.theirs is not ratio.theirs for ratio in ratios)]
        if not comparisons:
            return None
    far = probe.read({**rest, **probe.trailing(comparisons, _FAR)})
    trained = probe.unit != 0
    scale = np.abs(probe.unit[trained]) if trained.any() else np.ones(probe.token_count)
    trained = trained if trained.any() else ~trained

    def pull(weights: Array) -> Array:
        return np.asarray(np.nan_to_num(probe.idle.weights - weights)[trained] / scale)

    felt = np.abs(pull(far.weights)) > NEGLIGIBLE
    if np.mean(felt) < 0.5 and (felt.any() or abs(far.loss - probe.idle.loss) <= NEGLIGIBLE * scale.sum()):
        return None
    place = next(
        (c for c in probe.structure.comparisons if c not in ratios and c.theirs is comparisons[0].theirs), None
    )
    denominators = {structure.origin(ratio.theirs) for ratio in ratios}
    reference = structure.origin(comparisons[0].theirs)
    gaps = np.abs(probe.log_ratios(comparisons)[trained])
    penalty = Penalty(
        (place or comparisons[0]).result,
        reference,
        "an estimator of its own",
        "unknown",
        gap=float(np.nanmax(gaps)) if np.isfinite(gaps).any() else None,
        is_old=reference in denominators or comparisons[0].with_itself,
    )
    if felt.any():
        near = pull(probe.read({**rest, **probe.trailing(comparisons, _NEAR)}).weights)
        behind = pull(probe.read({**rest, **probe.trailing(comparisons, -_NEAR)}).weights)
        slope = float(np.median(near - behind)) / (2 * _NEAR)
        penalty.effect, penalty.coefficient = "pulls" if slope > 0 else "pushes", abs(slope)
        bend = float(np.median(pull(far.weights))) / slope
        penalty.estimator = next(
            (name for name, size in _ESTIMATORS.items() if abs(bend - size) < 0.01), penalty.estimator
        )
    elif (constant := np.abs(probe.idle.weights[trained]) / scale).max() > NEGLIGIBLE and place_has_gradient(penalty):
        penalty.estimator, penalty.effect, penalty.coefficient = "k1", "zero-mean", float(np.median(constant))
    else:
        penalty.effect = "detached"
    return penalty


def place_has_gradient(penalty: Penalty) -> bool:
    return penalty.place.requires_grad


def _exact(probe: Probe) -> Penalty | None:
    """A KL over the whole vocabulary: the policy's distribution meets another's, with no token picked."""
    found = probe.structure
    policy = structure.addresses(found.scores[0])
    rewards = {advantage.value for advantage in found.advantages}
    losses = [backward.loss for backward in probe.backwards]
    values = ancestors(losses, lambda v: v.pick is not None or v in rewards or not v.floating)
    tables = [value for value in ancestors(found.scores, lambda v: not v.wide and v.pick is None) if value.wide]
    ours = structure.descendants(
        found.values, [v for v in (*tables, *values) if v.wide and v.requires_grad and structure.addresses(v) == policy]
    )
    vocabularies = {score.pick.rows.vocabulary for score in found.scores if score.pick and score.pick.rows}
    meetings = [
        (value, *pair)
        for value in values
        if value.name in ("sub", "div", "mul", "kl_div", "xlogy") and (both := operands(value))
        for pair in (both, both[::-1])
        if pair[0] in ours and pair[0].wide and pair[1] not in ours and pair[1].wide
        if pair[0].shape == pair[1].shape and pair[0].shape[-1:] and pair[0].shape[-1] in vocabularies
    ]
    if not meetings:
        return None
    place, _, theirs = meetings[0]
    penalty = Penalty(place, distributions.chain(theirs)[-1], "exact", "unknown")
    try:
        _probe_exact(probe, penalty, [(mine, other) for _, mine, other in meetings])
    except UnknownError:
        return penalty
    return None if penalty.coefficient == 0 and penalty.effect == "unknown" else penalty


def _same_layout(value: Value) -> list[Value]:
    chain = distributions.chain(value)
    return chain[: next((i for i, step in enumerate(chain) if step.shape != value.shape), len(chain))]


def _logp(value: Value) -> torch.Tensor:
    return distributions.log_normalise(torch.from_numpy(as_array(value.data)), value.exponentiated)[0].double()


def _probe_exact(probe: Probe, penalty: Penalty, pairs: list[tuple[Value, Value]]) -> None:
    rest = {**probe.level, **probe.advantages(0.0)}
    generator = np.random.default_rng(0)
    roots = {mine: _same_layout(mine)[-1] for mine, _ in pairs}
    logits = {root: torch.from_numpy(as_array(root.data)).requires_grad_() for root in roots.values()}
    noise = {root: torch.from_numpy(generator.normal(size=root.shape)) * 0.01 for root in logits}

    def push(size: float) -> tuple[float, float]:
        """How hard the loss moves the logits along the noise, when the reference lies that way."""
        overrides = {**rest, **logits}
        for mine, theirs in pairs:
            moved = (_logp(mine) + size * noise[roots[mine]]).log_softmax(-1)
            for step in _same_layout(theirs):
                overrides[step] = moved.exp() if step.exponentiated else moved
        loss = probe.total(probe.replay.run(overrides))
        return -sum(float((gradient(loss, logits[root]) * noise[root].numpy()).sum()) for root in logits), loss.item()

    (towards, loss_far), (level, loss_level) = push(1.0), push(0.0)
    mine, theirs = pairs[0]
    chance, wobble = _logp(mine).exp(), noise[roots[mine]]
    variance = float(((chance * wobble**2).sum(-1) - (chance * wobble).sum(-1) ** 2).mean())
    penalty.coefficient = abs(towards - level) / variance / (float(np.abs(probe.unit).sum()) or 1.0)
    penalty.gap = float((_logp(mine) - _logp(theirs))[chance > 1e-4].abs().nan_to_num(posinf=0.0).max())
    if penalty.coefficient > NEGLIGIBLE:
        penalty.effect = "pulls" if towards > level else "pushes"
    else:
        penalty.coefficient = 0.0
        if abs(loss_far - loss_level) > NEGLIGIBLE * variance:
            penalty.effect, penalty.coefficient = "detached", None


def _outside_gradient(probe: Probe) -> Penalty | None:
    """Two sets of frozen scores compared: a KL in the reward, in the advantage, or added as a constant."""
    found = probe.structure
    policy = structure.addresses(found.scores[0])
    known = {comparison.result for comparison in found.comparisons}
    for value in found.values:
        pair = operands(value) if value.name == "sub" and not value.requires_grad and value not in known else None
        if pair is None or not all(side.source and side.picked for side in pair) or pair[0].size != pair[1].size:
            continue
        foreign = [side for side in pair if structure.addresses(side).isdisjoint(policy)]
        if len(foreign) == 1 and (effect := _effect_of_raising(probe, foreign[0])):
            gap = float(np.nanmax(np.abs(as_array(value.data))))
            estimator = "a constant" if effect == "detached" else "k1 in the reward"
            return Penalty(value, structure.origin(foreign[0]), estimator, effect, gap=gap)
    return None


def _effect_of_raising(probe: Probe, reference: Value) -> Effect | None:
    """A sample that the reference likes better should be rewarded more."""
    raised = {reference: like(reference, as_array(reference.data) + _FAR)}
    rewards = [advantage.rewards for advantage in probe.structure.advantages]
    trial = Replay(rewards).run(raised)
    change = sum(float(np.nansum(as_array(trial[value]) - as_array(value.data))) for value in rewards if value in trial)
    if any(value in trial for value in rewards):
        return None if abs(change) < 1e-6 else "pulls" if change > 0 else "pushes"
    reading = probe.read({**probe.level, **probe.advantages(0.0), **raised})
    change = float(np.nansum(reading.weights - probe.idle.weights))
    if abs(change) > NEGLIGIBLE:
        return "pulls" if change > 0 else "pushes"
    return "detached" if abs(reading.loss - probe.idle.loss) > NEGLIGIBLE else None
