"""The known ways in which a token's weight follows its ratio, and the importance weights for a lagging sampler."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from grpo_debug.check.facts.run import Update
from grpo_debug.check.recording.schema import NONE, Array, Response

SAME_WEIGHT = 1e-3  # relative: the cuts and caps are found to about a tenth of it
NO_SLOPE = 0.05
SUMMED = 1.5  # a slope above it comes from two tokens' log-ratios or more
_SOFT_AT = 0.35  # one of the log-ratios at which the curve is read

Curve = Callable[[Array, int], Array]  # from log-ratios and the sign of the advantage


@dataclass(frozen=True)
class Surrogate:
    name: str  # "clip", "cap", "soft" or "none"
    curve: Curve
    parameters: tuple[float, ...] = ()  # a soft gate's temperatures, or the floors under a capped weight


def bounds(response: Response) -> tuple[float | None, float | None, float | None]:
    """The lower and the upper bound of the clip, and a dual clip."""
    cuts = response.cuts
    high = cuts.get((1, 1)) or cuts.get((-1, 1))
    return cuts.get((-1, -1)) or cuts.get((1, -1)), high, cuts.get((-1, 1)) if cuts.get((-1, 1)) != high else None


def rounded(ratio: float) -> float:
    return round(ratio, 4 if abs(ratio - 1) < 0.02 else 2)


def clip_in_words(response: Response) -> str:
    if not all(response.alive_at_one.values()):
        return "does not contain the ratio's starting value"
    if not response.cuts:
        return f"the weight is capped at {response.cap:.3g}" if response.cap else "soft" if response.bends else "none"
    low, high, dual = (bound and f"{rounded(bound):g}" for bound in bounds(response))
    return f"{low or 0} to {high or 'inf'}" + (f", dual clip at {dual}" if dual and dual != high else "")


def recognise(response: Response) -> Surrogate | None:
    """The family whose curve goes through every point that was measured."""
    if not response.curve:
        return None
    farthest = min(at for _, at in response.curve)
    floors = tuple(floor for floor in [response.curve[1, farthest]] if floor > np.exp(farthest) * (1 + SAME_WEIGHT))

    def bounded(log_ratio: Array, sign: int) -> Array:
        ratio = np.exp(log_ratio)
        inside = (ratio > response.cuts.get((sign, -1), 0)) & (ratio < response.cuts.get((sign, 1), np.inf))
        return np.asarray(inside * ratio.clip(floors[0] if floors else 0, response.cap or np.inf))

    # SAPO's gate, 4·σ(τ(ρ - 1))·(1 - σ(τ(ρ - 1))), is 1 / cosh²(τ(ρ - 1) / 2).
    gates = {sign: response.curve[sign, _SOFT_AT] / np.exp(_SOFT_AT) for sign in (1, -1)}
    warmth = {
        sign: float(2 * np.arccosh(np.float64(gate) ** -0.5) / np.expm1(_SOFT_AT)) for sign, gate in gates.items()
    }

    def soft(log_ratio: Array, sign: int) -> Array:
        return np.asarray(np.exp(log_ratio) / np.cosh(warmth[sign] * np.expm1(log_ratio) / 2) ** 2)

    name = "clip" if response.cuts else "cap" if response.cap else "none"
    for family in (Surrogate(name, bounded, floors), Surrogate("soft", soft, tuple(warmth.values()))):
        points = response.curve.items()
        if all(np.isclose(family.curve(np.array(at), sign), weight, rtol=SAME_WEIGHT) for (sign, at), weight in points):
            return family
    return None


def by_sample(update: Update, entries: Array, mean: bool) -> Array:
    """For each token, the sum or the mean over the trained tokens of its sample."""
    slots, trained = update.measured.slot + 1, update.measured.slot != NONE
    total = np.bincount(slots, np.nan_to_num(entries) * trained)
    return np.asarray((total / np.bincount(slots, trained).clip(min=1) if mean else total)[slots])


def _levels(update: Update, log_ratio: Array) -> Iterator[Array]:
    yield from (log_ratio, by_sample(update, log_ratio, True), by_sample(update, log_ratio, False))


def ratio_is_true(update: Update) -> bool:
    """Whether the script's log-ratio is the scorer's log-prob less the sampler's."""
    tokens = update.drawn
    longest = np.sqrt(np.bincount(update.measured.slot[tokens] + 1).max(initial=1))
    allowed = update.tolerance * (1 if not update.ratio or update.ratio.per_token else longest)
    own = np.nan_to_num(update.log_ratio[tokens])
    return any((np.abs(level[tokens] - own) < allowed).all() for level in _levels(update, update.drift))


def weight_without_lag(update: Update) -> float | None:
    """A typical importance weight where the sampler is the old policy, if it is not 1."""
    weights, tokens = update.measured.correction, update.drawn
    gap = (update.drift - np.nan_to_num(update.log_ratio))[tokens]
    if weights is None or not weights[tokens].any() or np.abs(gap).max() > update.tolerance:
        return None
    given = np.abs(weights[tokens][weights[tokens] != 0])
    typical = given[np.argsort(np.abs(np.log(given)))[len(given) // 2]]
    summed = np.bincount(update.measured.slot[tokens] + 1).max()
    return float(typical) if abs(np.log(typical)) > update.tolerance * (1 + summed) else None


def correction(update: Update) -> str | None:
    """What the constant importance weight does about the gap between sampler and old policy; None if unknown."""
    weights, tokens = update.measured.correction, update.drawn
    if weights is None or not len(tokens):
        return None
    given, gap = weights[tokens], update.drift - np.nan_to_num(update.log_ratio)
    for name, sign in (("corrects", 1), ("inverted", -1), ("twice", 2)):
        for level in _levels(update, sign * gap):
            expected = np.exp(level[tokens])
            if given.any():  # it may be truncated, masked, or divided by its mean
                scales = (1.0, float(np.median((given / expected)[given > 0])))
                truncated = (np.clip(scale * expected, given[given > 0].min(), given.max()) for scale in scales)
                if any(
                    ((given == 0) | (np.abs(np.log(given / fit)) < 2 * update.tolerance)).all() for fit in truncated
                ):
                    is_flat = np.ptp(given) < update.tolerance and np.abs(level[tokens]).max() > 4 * update.tolerance
                    if not is_flat:
                        return name
    return None
