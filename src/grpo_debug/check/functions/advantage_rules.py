"""Judges an advantage function, and names the formula that it computes."""

from __future__ import annotations

import numpy as np
import torch

from grpo_debug.check.analysis.replay import as_array
from grpo_debug.check.analysis.ties import TIES
from grpo_debug.check.capture.tape import Array
from grpo_debug.check.functions.batches import RewardBatch
from grpo_debug.check.functions.subject import Examination, Subject, UnusableError
from grpo_debug.check.rules.advantage import FAR_FROM_ZERO

_PROMPTS, _GROUP = 3, 8
_REWARDS = np.random.default_rng(0).uniform(0, 1, (_PROMPTS, _GROUP)) * [[1.0], [0.4], [2.0]] + [[0.0], [0.5], [0.2]]
_ROUNDED_TIES = (0.1, 0.3, 0.7, 0.9, 1.1)  # whose float32 mean may not be exact
_FIRST = (np.arange(_PROMPTS) == 0)[:, None]


def read(subject: Subject, rewards: Array = _REWARDS) -> Array:
    """[P, G] in and out."""
    result = subject(RewardBatch(torch.tensor(rewards, dtype=torch.float32)))
    try:
        found = as_array([as_array(part) for part in result] if isinstance(result, list) else result)
    except (TypeError, ValueError):
        found = np.zeros(0)
    if found.ndim == 2 and len(found) == rewards.size:  # one for each token
        found = found[:, -1]
    if found.size != rewards.size:
        raise UnusableError(
            f"it did not return one advantage for each of the {rewards.size} rewards. Mend the adapter."
        )
    return found.reshape(rewards.shape)


def _in_proportion(first: Array, second: Array) -> bool:
    """Group by group. A std over the batch may rescale a group, and that is no fault."""
    cosines = (first * second).sum(1) / (np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1))
    return bool((cosines > 1 - 1e-4).all())


def examine(subject: Subject) -> Examination:
    found, plain = Examination(), read(subject)
    verdicts = found.verdicts
    if not np.isfinite(plain).all():
        verdicts["non-finite"] = subject.fault("ordinary rewards give NaN or inf", "No two of them were equal.", {})
        return found
    if not plain.any():
        verdicts["no-signal"] = subject.fault("every advantage is 0", "No two of the rewards were equal.", {})
        return found
    verdicts.update(dict.fromkeys(("advantage-misaligned", "objective-sign", "wrong-grouping", "no-baseline")))
    _direction(subject, found)
    _baseline(subject, plain, found)
    _ties(subject, found)
    _missing(subject, found)
    found.recognised["advantage"] = _formula(subject, plain)
    return found


def _direction(subject: Subject, found: Examination) -> None:
    """A sample whose reward is far above all the others should get its group's highest advantage."""
    boosts = 50 * np.eye(_REWARDS.size).reshape(-1, *_REWARDS.shape)
    results = np.array([read(subject, _REWARDS + boost)[n // _GROUP] for n, boost in enumerate(boosts)])
    own, margin = results[np.arange(len(results)), np.arange(len(results)) % _GROUP], 0.1 * np.ptp(results, axis=1)
    highest, lowest = own >= results.max(1) - margin, own <= results.min(1) + margin
    if lowest.mean() > 0.5:
        detail = "A sample whose reward was far the highest got the lowest advantage."
        found.verdicts["objective-sign"] = subject.fault("better samples get lower advantages", detail, {})
    elif highest.mean() < 0.5:
        found.verdicts["advantage-misaligned"] = subject.fault(
            "the advantages come back in another order than the rewards",
            f"For {(~highest).sum()} of {len(own)} samples, a huge reward gave the top advantage to another one.",
            {"misplaced": int((~highest).sum()), "samples": len(own)},
        )
        found.verdicts["objective-sign"] = "hidden by advantage-misaligned; fix that first"


def _baseline(subject: Subject, plain: Array, found: Examination) -> None:
    """A baseline, whether a mean or a median, takes away whatever is added to all the rewards that share it."""
    if _in_proportion(plain, read(subject, _REWARDS + 3 * _FIRST)):
        if (plain < 0).any() and (plain > 0).any():
            return
    elif _in_proportion(plain, read(subject, _REWARDS + 3)):
        found.verdicts["wrong-grouping"] = subject.fault(
            "the baseline or the spread is shared by samples of different prompts",
            "Adding the same to all of one prompt's rewards changed which samples are favoured. Our rewards have each "
            "prompt's samples side by side: if your trainer's do not, reorder them in the adapter.",
            {"prompts": _PROMPTS, "group_size": _GROUP},
        )
        return
    mean = float(np.median(plain.mean(1)))
    detail = f"A typical group's mean advantage is {mean:.3g}, where it should be 0."
    found.verdicts["no-baseline"] = subject.fault("the advantages are not centred", detail, {"mean_advantage": mean})
    found.verdicts["wrong-grouping"] = "no baseline was seen"


def _tied(subject: Subject, reward: float, everywhere: bool) -> Array | str:
    try:
        result = read(subject, np.where(_FIRST | everywhere, reward, _REWARDS))
    except ArithmeticError as error:
        return type(error).__name__
    return result[0] if np.isfinite(result).all() else "NaN" if np.isnan(result).any() else "inf"


def _ties(subject: Subject, found: Examination) -> None:
    verdicts = found.verdicts
    verdicts.update({"missing-epsilon": None, "tied-group-noise": None})
    try:
        results = [(r, _tied(subject, r, everywhere)) for r in (*TIES, *_ROUNDED_TIES) for everywhere in (False, True)]
    except UnusableError:
        reason = "it leaves tied groups out, or returns something else for them"
        return verdicts.update(dict.fromkeys(("missing-epsilon", "tied-group-noise"), reason))
    for reward, result in results:
        if isinstance(result, str):
            verdicts["missing-epsilon"] = subject.fault(
                f"a group of equal rewards gives {result}",
                f"With every reward of a group at {reward:g}, it gave {result}.",
                {"probe_reward": reward, "result": result},
            )
            verdicts["tied-group-noise"] = "hidden by missing-epsilon; fix that first"
            return
    reward, worst = max(((r, float(np.abs(result).max())) for r, result in results), key=lambda pair: pair[1])
    if worst >= FAR_FROM_ZERO:
        verdicts["tied-group-noise"] = subject.fault(
            "a group of equal rewards gets advantages far from 0",
            f"With every reward at {reward:g} in float32, an advantage came out as {worst:.3g}. Rewards that are whole "
            "numbers or halves are safe.",
            {"reward": reward, "advantage": worst},
            symptom_of=("wrong-grouping", "advantage-misaligned"),
        )


def _missing(subject: Subject, found: Examination) -> None:
    rewards = _REWARDS.copy()
    rewards[0, 0] = np.nan
    try:
        spoiled = int((~np.isfinite(read(subject, rewards))).sum())
    except Exception:  # to refuse a NaN is a fair answer to it
        spoiled = 0
    found.verdicts["non-finite"] = None
    if spoiled:
        found.verdicts["non-finite"] = subject.fault(
            "a missing reward would reach the loss",
            f"One NaN among the rewards left {spoiled} of the advantages not finite. It matters only if a reward "
            "function can fail.",
            {"advantages_not_finite": spoiled},
            level="note",
            fix="Leave such a sample out of the mean and the std, and give it an advantage of 0.",
        )


def _formula(subject: Subject, plain: Array) -> str:
    centred = _REWARDS - _REWARDS.mean(1, keepdims=True)
    if not _in_proportion(plain, centred):
        return "a formula of its own"
    divisor = (centred * centred).sum(1) / (plain * centred).sum(1)
    for name, size in {"reward - mean": 1.0, "reward - mean of the others": 1 - 1 / _GROUP}.items():
        if np.allclose(divisor, size, rtol=1e-3):
            return name
    small = _REWARDS * 1e-3  # where an epsilon shows
    faint = (centred[0] @ centred[0] * 1e-3) / (read(subject, small)[0] @ centred[0])
    for lost, correction in enumerate(("n", "n - 1")):
        spreads = {"std": _REWARDS.std(1, ddof=lost), "batch std": np.full(_PROMPTS, _REWARDS.std(ddof=lost))}
        for name, spread in spreads.items():
            if np.allclose(divisor, spread, rtol=0.012):
                epsilon = faint - spread[0] * 1e-3
                return (
                    f"(reward - mean) / {f'({name} + {epsilon:.1g})' if epsilon > 3e-9 else name}, std over "
                    f"{correction}"
                )
    return "(reward - mean) / a spread of its own"
