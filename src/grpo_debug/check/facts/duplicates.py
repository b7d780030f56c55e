"""Whether the members of groups repeat each other more often than independent draws would."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from grpo_debug.check.facts import groups
from grpo_debug.check.facts.run import Rollout, Run
from grpo_debug.check.recording.schema import Array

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


def _by_prompt(rollout: Rollout) -> list[list[Array]]:
    """The draws of each prompt's samples."""
    found, draws = groups.of(rollout), rollout.draws
    if len(found.samples) > 1 or not found.by_prompt or not draws.autoregressive:
        # With advantages per token, only a sequence's first sample is an answer to the prompt alone.
        return [[*{m.first_draw: m.draws for m in members[::-1]}.values()] for members in found.by_prompt.values()]
    trained = found.samples[0].draws  # every group was tied, and one constant stands for all their advantages
    starts = np.unique(draws.start[trained])
    labels = np.array(draws.prompts(starts.tolist()))
    return [[trained[draws.start[trained] == start] for start in starts[labels == label]] for label in set(labels)]


def of(run: Run) -> Duplicates:
    """A sequential likelihood ratio: independent draws reach odds of 1e9 once in 1e9 runs at most."""
    trials: list[tuple[bool, float]] = []
    for rollout in run.rollouts:
        for members in _by_prompt(rollout):
            earlier: dict[tuple[int, ...], float] = {}
            for draws in members:
                tokens = tuple(rollout.draws.token[draws].tolist())
                if earlier:
                    trials.append((tokens in earlier, sum(earlier.values())))
                earlier[tokens] = math.exp(rollout.draws.logp[np.unique(draws)].sum())
    repeated, chance = np.array(trials).reshape(-1, 2).T
    chance = chance.clip(1e-300, 1 - 1e-9)
    odds = max(
        np.where(repeated > 0, np.log(rival / chance), np.log((1 - rival) / (1 - chance))).sum()
        for rival in (np.maximum(chance, rate) for rate in _RIVAL_RATES)
    )
    excess = repeated.sum() - chance.sum() > _LEAST_SHARE * (len(trials) - chance.sum())
    return Duplicates(len(trials), int(repeated.sum()), float(chance.sum()), bool(odds > _ODDS_NEEDED and excess))
