"""What a report says beside its findings: the algorithm recognised, the ratio trace, and the tensors' roles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
import torch

from grpo_debug.check import verdicts
from grpo_debug.check.analysis import averaging, groups, ties
from grpo_debug.check.analysis.replay import as_array
from grpo_debug.check.analysis.run import Run, Update
from grpo_debug.check.capture.tape import Array, Value
from grpo_debug.check.model import RatioRow, RatioTrace, Report, TensorRole
from grpo_debug.check.rules.ratio import sums_over_tokens

_RATIO_CAUSES = (
    "sampled-from-logits double-softmax temperature-mismatch truncated-sampling dropout-active stale-sampler "
    "token-shift not-a-logprob context-mismatch retokenized wrong-old-policy"
)


def describe(run: Run, report: Report) -> None:
    """Call it once the findings are in, since the trace names them as causes."""
    for name, part in _PARTS.items():
        try:
            report.recognised[name] = part(run)
        except Exception as error:
            report.recognised[name] = f"unknown: {verdicts.excuse(error)}"
    try:
        report.tensors = list(_roles(run.typical))
        report.ratio_trace = _trace(run, report) if run.typical.structure.ratios or not run.is_unseen else None
    except Exception as error:
        report.remarks.append(f"There is no ratio trace: {verdicts.excuse(error)}.")


def _sampler(run: Run) -> str:
    calls = run.typical.calls
    if run.is_unseen:
        return "out of sight"
    if not calls:
        return "unknown: no draw matches the scored tokens"
    call = calls[0]
    words = call.method + (f" over {call.rows.vocabulary} tokens" if call.rows else "")
    copied = call.source is not None and run.typical.policy and run.typical.policy.isdisjoint(call.source.weights)
    return words + (", from a copy of the policy" if copied else "")


def _has_peers() -> bool:
    return (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    )


def _averaging(run: Run) -> str:
    form = averaging.of(run.typical).form
    return "over tokens, by a fixed divisor or by all processes' count" if _has_peers() and "fixed" in form else form


def _group_size(run: Run) -> str:
    centring = run.typical.structure.advantages[0].centring
    if _has_peers() and centring and centring.rewards.size > centring.average.size > 1:  # a group may span processes
        return str(centring.rewards.size // centring.average.size)
    if run.is_unseen and not centring:
        return "unknown"
    sizes = [found.size for rollout in run.rollouts if (found := groups.of(rollout)).size]
    return str(max(sizes)) if sizes else "unknown"


def _advantage(run: Run) -> str:
    update = run.typical
    advantage = update.structure.advantages[0]
    if update.structure.guessed:
        return "no centring seen"
    dividend = (
        "reward"
        if advantage.centring is None
        else "(reward - mean)"
        if advantage.centring.sign > 0
        else "(mean - reward)"
    )
    if advantage.divisor is None:
        return dividend.strip("()")
    tie = ties.probe(update)
    if tie.outcome == "finite" and tie.epsilon:
        return f"{dividend} / (std + {tie.epsilon:.2g})"
    return f"{dividend} / std" + ("" if tie.outcome == "broken" else ", ties guarded")


def _ratio(run: Run) -> str:
    update = run.typical
    if not update.structure.ratios:
        return "none"
    if abs(update.response.slope) < 0.05:
        return "a log-ratio"
    if sums_over_tokens(update.response):
        return "per sequence, summed"
    exponentials = (
        [v for v in update.structure.products[0].inputs if v.requires_grad] if update.structure.products else []
    )
    per_sequence = (
        exponentials
        and exponentials[0].size * len(update.structure.products) < update.trained.sum() / 1.5
        and exponentials[0].size < update.score.size
    )
    return "per sequence, averaged" if per_sequence else "per token"


def _clip(run: Run) -> str:
    if not run.typical.structure.ratios:
        return "none"
    return run.typical.response.clip_in_words()


def _kl(run: Run) -> str:
    found = run.typical.penalties
    terms = [p.estimator + (f", coefficient {p.coefficient:.2g}" if p.coefficient else "") for p in found]
    return "; ".join(terms) or "none"


def _updates(run: Run) -> str:
    if run.is_unseen and run.typical.structure.guessed:
        return "unknown"
    return str(Counter(rollout.update_count for rollout in run.rollouts).most_common(1)[0][0])


_PARTS: dict[str, Callable[[Run], str]] = {
    "sampler": _sampler,
    "group_size": _group_size,
    "advantage": _advantage,
    "ratio": _ratio,
    "clip": _clip,
    "kl": _kl,
    "averaging": _averaging,
    "updates_per_rollout": _updates,
}


def _statistic(function: Callable[[Array], float], entries: Array) -> float | None:
    entries = entries[np.isfinite(entries)]
    return float(f"{function(entries):.6g}") if len(entries) else None


def _log_ratios(update: Update) -> Array:
    """The script's own; or, where it has none, the scorer's log-prob less the sampler's."""
    if update.is_unseen:
        return np.asarray(update.log_ratio[update.trained])
    draws = update.matches.draw
    implied = np.where(draws >= 0, update.logp - update.sequences.logp[draws], np.nan)
    return np.asarray((update.log_ratio if update.structure.ratios else implied)[update.trained])


def _trace(run: Run, report: Report) -> RatioTrace:
    rows = []
    for number, rollout in enumerate(run.rollouts, 1):
        for position, update in enumerate(rollout.updates, 1):
            log_ratio, advantage = _log_ratios(update), update.probe.advantage[update.trained]
            spread = [_statistic(function, np.exp(log_ratio)) for function in (np.min, np.mean, np.max)]
            by_sign = [_statistic(np.mean, log_ratio[side]) for side in (advantage > 0, advantage < 0)]
            clipped = _statistic(np.mean, update.clipped[update.trained].astype(float))
            rows.append(
                RatioRow(
                    number,
                    position,
                    len(update.steps_since_draw),
                    spread[0],
                    spread[1],
                    spread[2],
                    by_sign[0],
                    by_sign[1],
                    clipped,
                )
            )

    def departure(stepped: bool) -> float | None:
        ends = [
            end for row in rows if bool(row.steps_before) == stepped for end in (row.min, row.max) if end is not None
        ]
        return max((abs(end - 1) for end in ends), default=None)

    before, after = departure(False), departure(True)
    causes = [finding.check for finding in report.findings if finding.check in _RATIO_CAUSES.split()]
    if before is None or before <= run.typical.tolerance:
        cause = "rounding" if before else "none"
    else:
        lag = "the sampling copy lags behind the policy" if any(r.sampler_lags for r in run.rollouts) else "unknown"
        cause = ", ".join(causes) or (
            "unknown: the sampler is out of sight, and may be some steps behind" if run.is_unseen else lag
        )
    steps = [step for update in run.updates for step in update.steps_since_draw[:1]]
    step = next(iter(verdicts.locate([(steps[0].site, "")])), None) if steps else None
    added = None if after is None else float(f"{max(after - (before or 0.0), 0.0):.6g}")
    return RatioTrace(rows, not run.typical.structure.ratios, before and float(f"{before:.6g}"), cause, added, step)


def _roles(update: Update) -> Iterator[TensorRole]:
    found = update.structure
    advantage = found.advantages[0]
    roles: list[tuple[str, Value | None]] = [
        ("sampler's weights", update.calls[0].weights if update.calls else None),
        ("rewards", advantage.rewards if advantage.centring or advantage.divisor else None),
        ("baseline", advantage.centring.average if advantage.centring else None),
        ("divisor", advantage.divisor),
        ("advantages", advantage.value),
        ("new scores", update.score),
        ("old scores", found.ratios[0].theirs if found.ratios else None),
        ("new against old", found.ratios[0].result if found.ratios else None),
        *(("reference", penalty.reference) for penalty in update.penalties),
        ("surrogate", found.products[0] if found.products else None),
        ("loss", update.backwards[0].loss),
    ]
    for role, value in roles:
        if value is not None:
            entries = np.zeros(0) if value.data is None else as_array(value.data).ravel()
            low, mean, high = (_statistic(function, entries) for function in (np.min, np.mean, np.max))
            yield TensorRole(role, list(value.shape), low, mean, high, next(iter(verdicts.locate([(value, "")])), None))
