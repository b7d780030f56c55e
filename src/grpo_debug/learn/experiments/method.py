"""Curves against probes."""

from __future__ import annotations

from dataclasses import replace

from grpo_debug import core
from grpo_debug.figures.model import Figure, Table
from grpo_debug.learn.experiments import base, lab, losses
from grpo_debug.learn.experiments.base import Claim, Experiment, Measurements

_LOSSES: dict[str, losses.PolicyLoss] = {
    "correct": core.policy_loss,
    "no exp": losses.no_exp,
    "max for min": losses.max_for_min,
    "old log-probs recomputed": losses.old_recomputed,
    "KL to the old policy": losses.kl_to_old,
}
_PROBES = "A = -1, ρ = 1", "A = +1, ρ = 1.5", "A = -1, ρ = 1.5", "A = 0, π below π_ref"


def _probe(loss: losses.PolicyLoss) -> list[float]:
    with_kl = replace(core.GRPO, kl_coef=1.0)
    return [
        *lab.pull([1.0], -1, loss),
        *lab.pull([1.5], 1, loss),
        *lab.pull([1.5], -1, loss),
        *lab.pull([1.0], 0, loss, with_kl, 1.0),
    ]


def _measure(seed: int) -> Measurements:
    run = lab.trainer(seed)
    rows = [run.step()[0] for _ in range(10)]
    return {
        "reward": {name: lab.rewards(seed, 15, loss, epochs=2, kl_coef=0.04) for name, loss in _LOSSES.items()},
        "probes": {name: _probe(loss) for name, loss in _LOSSES.items()},
        "on_policy": {key: [row[key] for row in rows] for key in ("loss", "grad_norm", "reward")},
    }


def _figures(m: Measurements) -> list[Figure]:
    rows = [(name, base.spread(base.ends(m["reward"][name])), *pushes) for name, pushes in m["probes"].items()]
    first = [
        (key.replace("_", " "), *(round(value, 3) for value in values[::3])) for key, values in m["on_policy"].items()
    ]
    return [
        base.over_seeds("Reward", m["reward"]),
        Table("The curve, and the push on one made-up token", ("", "final reward (range)", *_PROBES), rows),
        Table("A correct run with one update a rollout and no KL term", ("step", "1", "4", "7", "10"), first),
    ]


EXPERIMENTS = [
    Experiment(
        "method",
        "The bandit is trained with the correct loss and with four faulty ones. Then each loss is given four tokens "
        "whose right gradient can be worked out by hand.",
        _measure,
        _figures,
        {
            "curves-rise": Claim(
                "All five curves rise by over 0.4.", lambda m: all(base.gain(c) > 0.4 for c in m["reward"].values())
            ),
            "probes-tell": Claim(
                "Four tokens tell all five apart, with no training.",
                lambda m: (
                    len({tuple(round(push, 6) for push in pushes) for pushes in m["probes"].values()}) == len(_LOSSES)
                ),
            ),
            "loss-is-zero": Claim(
                "The correct loss is 0 at every step while its gradient is not, and it learns.",
                lambda m: (
                    max(map(abs, (run := m["on_policy"])["loss"])) < 1e-5 < min(run["grad_norm"])
                    and run["reward"][-1] > run["reward"][0]
                ),
            ),
        },
    )
]
