"""A critic against a group, and the two clips that are not the ratio's."""

from __future__ import annotations

import math
import statistics
from dataclasses import replace
from typing import Any

import torch

from grpo_debug import core
from grpo_debug.figures.model import Figure, Plot, Series, Table
from grpo_debug.learn.experiments import base, lab
from grpo_debug.learn.experiments.base import Claim, Experiment, Measurements
from grpo_debug.train import rollouts
from grpo_debug.train.loop import Trainer

_STEPS, _ROLLOUTS = 30, 12
_SAME: dict[str, Any] = {"aggregation": "token"}  # so that the advantage is all that differs
_SPIKE_AT, _SPIKE = 3, 1000.0


def _estimators(run: Trainer) -> Measurements:
    """Three advantages for the same fresh rollouts of one fixed policy, all in the reward's units."""
    gradients: dict[str, list[torch.Tensor]] = {"no baseline": [], "group": [], "critic": []}
    uneven: dict[str, list[float]] = {name: [] for name in gradients}
    for step in range(_STEPS, _STEPS + _ROLLOUTS):
        rollout = rollouts.collect(run.task, run.config, run.ranks, step)
        scores, mask, rewards = run.policy.score(rollout.batch, 1.0), rollout.batch.mask, rollout.all_rewards
        assert scores.values is not None
        advantages = {
            "no baseline": rewards[:, None],
            "group": core.group_advantages(rewards.view(-1, run.config.group_size), core.RLOO).view(-1, 1),
            "critic": core.gae(rewards, scores.values, mask, replace(core.PPO, advantage_scale="none"))[0],
        }
        for name, found in advantages.items():
            gradients[name].append(lab.gradient(run, rollout.batch, found, how=core.DR_GRPO))
            uneven[name].append(float(((found != found[:, :1]) & mask).any(1).float().mean()))
    return {
        name: {"variance": float(torch.stack(found).var(0).sum()), "uneven": statistics.fmean(uneven[name])}
        for name, found in gradients.items()
    }


def _measure_ppo(seed: int) -> Measurements:
    found: Measurements = {"reward": {"GRPO": [], "PPO": []}, "parameters": {}, "estimators": []}
    for each in lab.seeds(seed, 3):
        for name in found["reward"]:
            run = lab.trainer(each, "sequence", preset=name.lower(), **_SAME)
            found["reward"][name].append([run.step()[0]["reward"] for _ in range(_STEPS)])
            found["parameters"][name] = sum(weight.numel() for weight in run.parameters.values())
        found["estimators"].append(_estimators(run))
    tied, values = torch.ones(4), torch.rand(4, 3, generator=lab.dice(seed))
    found["largest_advantage_when_tied"] = {
        "GRPO": float(core.group_advantages(tied[None]).abs().max()),
        "PPO": float(
            core.gae(tied, values, torch.ones(4, 3), replace(core.PPO, advantage_scale="none"))[0].abs().max()
        ),
    }
    return found


def _across(m: Measurements, name: str, key: str) -> list[float]:
    return [found[name][key] for found in m["estimators"]]


def _ppo_figures(m: Measurements) -> list[Figure]:
    runs = [
        (name, base.spread(base.ends(curves)), m["parameters"][name], m["largest_advantage_when_tied"][name])
        for name, curves in m["reward"].items()
    ]
    estimators = [
        (name, base.spread(_across(m, name, "variance")), f"{statistics.fmean(_across(m, name, 'uneven')):.0%}")
        for name in m["estimators"][0]
    ]
    return [
        base.over_seeds("Reward", m["reward"]),
        Table("The two runs", ("", "final reward (range)", "trained parameters", "largest |A| when rewards tie"), runs),
        Table(
            f"The gradient over {_ROLLOUTS} fresh rollouts of the policy that PPO reached",
            ("baseline", "variance (range)", "sequences whose tokens' advantages differ"),
            estimators,
        ),
    ]


def _spiked(seed: int, max_grad_norm: float, size: float, scale: float = 1.0) -> list[float]:
    """The rewards of a run whose loss is multiplied by `size` in one step, and by `scale` in all."""

    def loss(*given: Any, **named: Any) -> core.Loss:
        found = core.policy_loss(*given, **named)
        return replace(found, value=found.value * scale * (size if run.steps_done + 1 == _SPIKE_AT else 1))

    run = lab.trainer(seed, loss=loss, max_grad_norm=max_grad_norm)
    return [run.step()[0]["reward"] for _ in range(25)]


def _measure_stabilizers(seed: int) -> Measurements:
    places = [(step + 0.5) / 50 for step in range(-30, 70)]
    values = torch.tensor(places, dtype=torch.float64)[:, None].requires_grad_()
    ones, pushes = torch.ones_like(values), {}
    for name, clip in {"clipped at 0.2": 0.2, "not clipped": 1e9}.items():
        how = replace(core.PPO, value_clip=clip, value_coef=1.0)
        loss = core.value_loss(values, 0 * ones, ones, ones, how, totals=core.Totals(1, 1, 1))
        pushes[name] = (-torch.autograd.grad(loss, values)[0][:, 0]).tolist()

    weight = torch.zeros(100, requires_grad=True)
    before = torch.randn(100, generator=lab.dice(seed))
    weight.grad = before.clone()
    torch.nn.utils.clip_grad_norm_([weight], 1.0)
    norm = {
        "before": float(before.norm()),
        "after": float(weight.grad.norm()),
        "cosine": lab.cosine(before, weight.grad),
    }
    weight.grad[0] = math.nan
    torch.nn.utils.clip_grad_norm_([weight], 1.0)
    variants = {
        "no spike": (1e9, 1.0),
        "spike": (1e9, _SPIKE),
        "spike, clipped": (1.0, _SPIKE),
        "every loss x 10": (1e9, 1.0, 10.0),
    }
    return {
        "value": places,
        "value_push": pushes,
        "norm": norm,
        "nan_share_after_one_nan": float(weight.grad.isnan().float().mean()),
        "reward": {name: [_spiked(each, *how) for each in lab.seeds(seed, 3)] for name, how in variants.items()},
    }


def _stabilizer_figures(m: Measurements) -> list[Figure]:
    pushes = [Series(name, m["value"], push) for name, push in m["value_push"].items()]
    return [
        Plot("Push on a value that was 0, towards a return of 1", "value now", pushes, [(0.2, "old + 0.2")]),
        base.over_seeds(f"Reward under Adam, with a {_SPIKE:g}-fold gradient in step {_SPIKE_AT}", m["reward"]),
        Table(
            "A random gradient, clipped to a norm of 1",
            ("norm before", "norm after", "cosine"),
            [list(m["norm"].values())],
        ),
    ]


def _variance(m: Measurements, name: str) -> float:
    return statistics.fmean(_across(m, name, "variance"))


EXPERIMENTS = [
    Experiment(
        "grpo-vs-ppo",
        "The tiny transformer is trained by GRPO, and by PPO with GAE and a linear critic on the policy's own "
        "features. "
        "Both get the same samples a step.",
        _measure_ppo,
        _ppo_figures,
        {
            "both-learn": Claim(
                "Both learn.", lambda m: all(base.gain(curves) > 0.15 for curves in m["reward"].values())
            ),
            "no-critic": Claim(
                "GRPO trains fewer weights. The saving is small beside a shared head, as here; a separate critic would "
                "double them.",
                lambda m: 1 < m["parameters"]["PPO"] / m["parameters"]["GRPO"] < 1.05,
            ),
            "group-cuts-variance": Claim(
                "The group's baseline lowers the gradient's variance.",
                lambda m: _variance(m, "group") < _variance(m, "no baseline"),
            ),
            "critic-must-learn": Claim(
                "A critic is said to do much better. This one, which is still learning, does not halve what is left.",
                lambda m: _variance(m, "critic") > _variance(m, "group") / 2,
            ),
            "credit": Claim(
                "Only the critic tells one token of a sequence from another.",
                lambda m: max(_across(m, "group", "uneven")) == 0 and min(_across(m, "critic", "uneven")) > 0.5,
            ),
            "ties": Claim(
                "A tied group gives GRPO nothing; a critic that expected otherwise still gives a signal.",
                lambda m: m["largest_advantage_when_tied"]["GRPO"] == 0 < m["largest_advantage_when_tied"]["PPO"],
            ),
        },
    ),
    Experiment(
        "stabilizers",
        "The value loss is differentiated at each value. Then the bandit is trained with one huge gradient, with its "
        "norm clipped and not.",
        _measure_stabilizers,
        _stabilizer_figures,
        {
            "value-clip": Claim(
                "Once a value has moved 0.2 towards its return it is pushed no further; one that moved away is pushed "
                "in full.",
                lambda m: all(
                    math.isclose(held, 0 if value > 0.2 else free)
                    for value, held, free in zip(m["value"], *m["value_push"].values(), strict=True)
                ),
            ),
            "keeps-direction": Claim(
                "Clipping the norm shortens the gradient and does not turn it.",
                lambda m: abs(m["norm"]["after"] - 1) + abs(m["norm"]["cosine"] - 1) < 1e-4 < m["norm"]["before"] - 1,
            ),
            "nan-spreads": Claim("It spreads one NaN to every entry.", lambda m: m["nan_share_after_one_nan"] == 1),
            "adam-ignores-scale": Claim(
                "Under Adam, multiplying every gradient by 10 changes next to nothing.",
                lambda m: abs(base.final(m["reward"]["every loss x 10"]) - base.final(m["reward"]["no spike"])) < 0.01,
            ),
            "spike": Claim(
                "One spike swamps Adam's averages for many steps, and costs reward. Clipping wins most of it back.",
                lambda m: (
                    (lost := base.final(m["reward"]["no spike"]) - base.final(m["reward"]["spike"])) > 0.05
                    and base.final(m["reward"]["spike, clipped"]) - base.final(m["reward"]["spike"]) > lost / 2
                ),
            ),
        },
    ),
]
