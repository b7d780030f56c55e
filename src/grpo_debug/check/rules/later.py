"""What changes for a later audit of a whole run, by when the policy may have learnt its task."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from grpo_debug.check.facts import basics, endings, graded, groups
from grpo_debug.check.facts.graded import amount
from grpo_debug.check.facts.run import Run
from grpo_debug.check.recording.schema import Array, Stretch, UnknownError, at, require
from grpo_debug.check.rules.base import Failed, Judge, Passed
from grpo_debug.samples.parts import SAME

_SIGMAS, _BY_CHANCE, _ALIKE = 4, 1e-4, 4
_SPENT = 0.01  # of the peak learning rate: a schedule that decays ends below it
_FEWEST_STILL = 3  # rollouts: a schedule that is a step or two short does no harm
_AT_THE_START = (
    "reward-drowned reward-exploitable reward-inverted right-answer-refused prompt-format wrong-reference "
    "gold-mismatch rate-too-low"
).split()
_WITHOUT_DRAWS = "objective-sign broken-clip kl-sign no-update non-finite stale-gradients missing-epsilon".split()
_CONSEQUENCES = ("no-signal", "dead-reward", "mostly-truncated")


def values(run: Run) -> dict[str, Array]:
    """The total reward, under "", and each part with its weight's sign."""
    found = {"": np.array([s.slot.given for rollout in run.rollouts for s in groups.of(rollout).samples])}
    try:
        table = graded.table(run)
    except UnknownError:
        return found
    signs = np.where(np.nan_to_num(table.weights) < 0, -1, 1)
    return found | {name: column * sign for name, column, sign in zip(table.names, table.values.T, signs, strict=True)}


def _has_fallen(now: Array, best: list[float] | None) -> bool:
    """By more than chance, which is larger as samples share their prompts."""
    now, then = now[np.isfinite(now)], np.array(best or [])
    if not len(now) or not len(then):
        return False
    error = np.sqrt(2 * (then.var() / len(then) + max(now.var(), then.var()) / len(now)))
    return bool(then.mean() - now.mean() > max(_SIGMAS * error, 1e-6))


def _has_gone_still(now: Array, best: list[float], earlier: int) -> bool:
    """Samples that share a prompt are much alike, so only some count as chances to earn more."""
    share = float(np.mean(np.array(best) > np.nanmax(now) + SAME))
    return bool((1 - share) ** ((len(now) + earlier) / _ALIKE) < _BY_CHANCE)


def _are_copies(run: Run) -> bool:
    shown = run.recording.transcript.samples.groups if run.recording.transcript else []
    return sum(map(basics.is_uniform, shown)) > len(shown) / 2


def _dead_reward(run: Run, stretch: Stretch) -> Failed | Passed:
    table, now = graded.table(run), values(run)
    for column, (name, grader) in enumerate(zip(table.names, graded.transcript(run).graders, strict=True)):
        value, best = (
            table.constant(column),
            stretch.best.get(name, stretch.best.get("") if len(table.names) == 1 else None),
        )
        if (
            value is not None
            and not np.isnan(value)
            and best
            and _has_gone_still(now[name], best, stretch.still.get(name, 0))
            and not _are_copies(run)
        ):
            return Failed(
                f"{name} has stopped telling completions apart",
                f"All {len(table.samples)} completions got {amount(value)}, where its mean had been "
                f"{amount(float(np.mean(best)))}.",
                {"rewards": [name], "value": value},
                graded.places(grader, f"now always gives {amount(value)}"),
                fix="Look for a service that it calls and that is down, and for an `except` that returns a number.",
                symptom_of=("mostly-truncated",),
                groups=list(range(len(graded.transcript(run).samples.groups))),
            )
    return Passed("no reward has fallen to one value for every completion")


def _no_signal(run: Run, stretch: Stretch) -> Failed | Passed:
    (tied, total), now = groups.tied_share(run), values(run)[""]
    require(total, "the advantages could not be traced to single samples")
    if tied < groups.NO_SIGNAL_SHARE * total or not _has_fallen(now, stretch.best.get("")):
        return Passed(f"{tied} of {total} groups had equal rewards, and the reward had not fallen with them")
    return Failed(
        "the reward has fallen, and almost every group is tied",
        f"{tied} of {total} groups had equal rewards. The mean was {now.mean():.3g}, and had been "
        f"{np.mean(stretch.best['']):.3g}.",
        {"tied_groups": tied, "groups": total},
        at(run.typical.measured.slots[0].formula.places, rewards="the rewards"),
        fix="Read the samples of this audit beside those of the last sound one (--html shows both). If the policy has "
        "collapsed, go back to a checkpoint from before, with a lower learning rate.",
        symptom_of=("dead-reward", "reward-missing", "mostly-truncated"),
    )


def _first_strays(run: Run) -> list[endings.Strays]:
    return [endings.strays(update) for update in run.leading if not update.is_unseen]


def has_strays(run: Run) -> bool:
    """With a queue between sampler and trainer, such samples may have been drawn while nothing was recorded."""
    return any(strays.altered or strays.before for strays in _first_strays(run))


def _began_too_late(run: Run, stretch: Stretch) -> bool:
    """Even with a lead-in, as behind a replay buffer. If each sample is a draw in part, the script has changed them."""
    is_unknown = any(not drawn for strays in _first_strays(run) for drawn, _ in strays.altered)
    return has_strays(run) and (is_unknown or stretch.is_queued or not stretch.lead_in)


def judge_of(check: str, usual: Judge, run: Run) -> Judge:
    stretch = run.recording.stretch
    if stretch is None:
        return usual
    require(check not in _AT_THE_START, "it is judged in the first audit")
    require(not (stretch.follows_fault and check in _CONSEQUENCES), "an earlier fault would explain it")
    if check not in _WITHOUT_DRAWS:
        require(not _began_too_late(run, stretch), "some samples were drawn before the audit began")
    if check in ("no-update", "update-rounded-away"):
        steps = [step for update in run.updates for step in update.policy_steps]
        peak = max((step.movement.peak_rate for step in steps if step.movement), default=0.0)
        require(len(run.rollouts) >= _FEWEST_STILL, "the audit was too short")
        require(
            not any(0 < (step.learning_rate or 0) < _SPENT * peak for step in steps), "the rate has all but decayed"
        )
    own: Mapping[str, Judge] = {
        "dead-reward": lambda run: _dead_reward(run, stretch),
        "no-signal": lambda run: _no_signal(run, stretch),
    }
    return own.get(check, usual)
