"""Whether the members of groups repeat each other more often than independent draws would."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from grpo_debug.check.facts import groups
from grpo_debug.check.facts.run import Run

_ODDS_NEEDED = math.log(1e9)
# Two rivals to independence: a group drawn in two passes with one seed, and one whose members are all copies.
_RIVAL_RATES = (0.5, 0.99)
_LEAST_SHARE = 0.4  # fewer could come from keeping only some of the samples


@dataclass(frozen=True)
class Duplicates:
    chances: int  # samples that had an earlier one in their group
    seen: int
    expected: float
    beyond_chance: bool


def of(run: Run) -> Duplicates:
    """A sequential likelihood ratio: independent draws reach odds of 1e9 once in 1e9 runs at most."""
    trials: list[tuple[bool, float]] = []
    for rollout in run.rollouts:
        for members in groups.of(rollout).by_prompt.values():
            earlier: dict[tuple[int, ...], float] = {}
            # With advantages per token, only a sequence's first sample is an answer to the prompt alone.
            for member in {member.first_draw: member for member in members[::-1]}.values():
                if earlier:
                    trials.append((member.tokens in earlier, sum(earlier.values())))
                earlier[member.tokens] = math.exp(rollout.draws.logp[np.unique(member.draws)].sum())
    repeated, chance = np.array(trials).reshape(-1, 2).T
    chance = chance.clip(1e-300, 1 - 1e-9)
    odds = max(
        np.where(repeated > 0, np.log(rival / chance), np.log((1 - rival) / (1 - chance))).sum()
        for rival in (np.maximum(chance, rate) for rate in _RIVAL_RATES)
    )
    excess = repeated.sum() - chance.sum() > _LEAST_SHARE * (len(trials) - chance.sum())
    return Duplicates(len(trials), int(repeated.sum()), float(chance.sum()), bool(odds > _ODDS_NEEDED and excess))
