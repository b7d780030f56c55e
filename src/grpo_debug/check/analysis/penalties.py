"""Finds KL terms and judges them by their gradient, not by their value."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from grpo_debug.check.analysis import exact_kl, structure
from grpo_debug.check.analysis.advantages import operands
from grpo_debug.check.analysis.penalty import Effect, Penalty
from grpo_debug.check.analysis.probe import NEGLIGIBLE, Probe, Reading
from grpo_debug.check.analysis.replay import Replay, UnknownError, as_array, like
from grpo_debug.check.analysis.structure import Comparison
from grpo_debug.check.capture.tape import Value

NEAR, FAR = 1e-3, 0.5
_LEAST_COEFFICIENT = 1e-5  # above what an epsilon that was added to the advantages would look like
# The gradient's size at a log-ratio of FAR, relative to its slope at 0.
_ESTIMATORS = {"k3": 1 - np.exp(-FAR), "k2 or ratio-weighted k3": FAR, "k3, reversed": np.expm1(FAR)}


def estimator_of(far_pull: float, slope: float) -> str | None:
    """From the pull at a log-ratio of FAR, and its slope at 0."""
    return next((name for name, size in _ESTIMATORS.items() if abs(far_pull - size * slope) < 0.01 * abs(slope)), None)


def find(probe: Probe) -> list[Penalty]:
    if any(ratio.theirs is ratio.ours for ratio in probe.structure.ratios):
        raise UnknownError("the ratio divides the scores by themselves, so they cannot be moved apart")
    by_site: dict[object, list[Comparison]] = defaultdict(list)
    for comparison in probe.structure.comparisons:
        by_site[structure.origin(comparison.theirs).site, comparison in probe.structure.ratios].append(comparison)
    sampled = [_sampled(probe, comparisons) for comparisons in by_site.values()]
    frozen = _outside_gradient(probe)
    if frozen:  # the old log-probs in it change the loss too, but that is not a second term
        weighs_ratio = frozen.effect != "detached"
        sampled = [p for p in sampled if p and not (p.is_old and (weighs_ratio or p.effect == "detached"))]
    return [penalty for penalty in (*sampled, exact_kl.find(probe), frozen) if penalty]


def _sampled(probe: Probe, comparisons: list[Comparison]) -> Penalty | None:
    """Moves the other policy away with every advantage at 0, and reads what pulls on the tokens."""
    ratios = probe.structure.ratios
    rest = {**probe.level, **probe.advantages(0.0)}
    if comparisons[0] not in ratios:
        # One tensor may serve as both denominator and reference; then the ratio's comparisons cover it.
        comparisons = [c for c in comparisons if all(c.theirs is not ratio.theirs for ratio in ratios)]
        if not comparisons:
            return None

    def displaced(log_ratio: float) -> Reading:
        return probe.read({**rest, **probe.trailing(comparisons, log_ratio)})

    ahead, behind = displaced(FAR), displaced(-FAR)
    trained = probe.unit != 0
    scale = np.abs(probe.unit[trained])
    reached = np.abs(np.nan_to_num(behind.weights - ahead.weights)) > _LEAST_COEFFICIENT * scale.max(initial=1e-3)
    if not trained.any() or (reached.any() and not reached[trained].any()):  # it has scores of its own
        trained = reached if reached.any() else ~trained
        scale = np.full(trained.sum(), np.median(scale) if len(scale) else 1.0)
    changes_loss = abs(ahead.loss - probe.idle.loss) > _LEAST_COEFFICIENT * scale.sum()
    if np.mean(reached[trained]) < 0.5 and (reached.any() or not changes_loss):
        return None

    def pull(reading: Reading) -> float:
        return float(np.median(np.nan_to_num(probe.idle.weights - reading.weights)[trained] / scale))

    sharing = (c for c in probe.structure.comparisons if c not in ratios and c.theirs is comparisons[0].theirs)
    reference = structure.origin(comparisons[0].theirs)
    gaps = np.abs(probe.log_ratios(comparisons)[trained])
    penalty = Penalty(
        next(sharing, comparisons[0]).result,
        reference,
        "an estimator of its own",
        "detached",
        gap=float(np.nanmax(gaps)) if np.isfinite(gaps).any() else None,
        reached=reached,
        is_old=comparisons[0].with_itself or any(structure.origin(ratio.theirs) is reference for ratio in ratios),
    )
    constant = np.abs(probe.idle.weights[trained]) / scale
    if reached.any():
        penalty.effect = "pulls" if pull(ahead) > pull(behind) else "pushes"
        slope = (pull(displaced(NEAR)) - pull(displaced(-NEAR))) / (2 * NEAR)
        if name := estimator_of(pull(ahead), slope):
            penalty.estimator, penalty.coefficient = name, abs(slope)
    elif constant.max() > NEAR**2 and penalty.place.requires_grad:
        penalty.estimator, penalty.effect, penalty.coefficient = "k1", "zero-mean", float(np.median(constant))
    return penalty


def _outside_gradient(probe: Probe) -> Penalty | None:
    """Two sets of frozen scores compared: a KL in the reward, in the advantage, or added as a constant."""
    found = probe.structure
    policy = structure.addresses(found.scores[0])
    old = {address for ratio in found.ratios for address in structure.addresses(structure.origin(ratio.theirs))}
    known = {comparison.result for comparison in found.comparisons}
    for value in found.values:
        pair = operands(value) if value.name == "sub" and not value.requires_grad and value not in known else None
        if pair is None or not all(side.source and side.picked for side in pair) or pair[0].size != pair[1].size:
            continue
        foreign = [side for side in pair if structure.addresses(side).isdisjoint(policy)]
        if len(foreign) == 2:  # the sampler is a copy of the policy
            foreign = [side for side in foreign if structure.addresses(side).isdisjoint(old)]
        if len(foreign) == 1 and (effect := _effect_of_raising(probe, foreign[0])):
            gap = float(np.nanmax(np.abs(as_array(value.data))))
            estimator = "a constant" if effect == "detached" else "k1 in the reward"
            return Penalty(value, structure.origin(foreign[0]), estimator, effect, gap=gap)
    return None


def _effect_of_raising(probe: Probe, reference: Value) -> Effect | None:
    """A sample that the reference likes better should be rewarded more."""
    raised = {reference: like(reference, as_array(reference.data) + FAR)}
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
