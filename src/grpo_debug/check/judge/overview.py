"""What a report says beside its findings: the algorithm recognised, the ratio trace, and the tensors' roles."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from grpo_debug.check.facts.run import Run, Update
from grpo_debug.check.judge import algorithm
from grpo_debug.check.model import RatioRow, RatioTrace, Report, statistic
from grpo_debug.check.recording.schema import Array, excuse

_RATIO_CAUSES = (
    "sampled-from-logits double-softmax temperature-mismatch truncated-sampling dropout-active stale-sampler "
    "token-shift not-a-logprob context-mismatch retokenized wrong-old-policy"
)


def describe(run: Run, report: Report) -> None:
    """Call it once the findings are in, since the trace names them as causes."""
    algorithm.describe(run, report)
    sampler = [run.recording.sampler] if run.recording.sampler and not run.is_unseen else []
    report.tensors = [*sampler, *run.typical.measured.roles]
    try:
        report.ratio_trace = _trace(run, report) if run.typical.ratio or not run.is_unseen else None
    except Exception as error:
        report.remarks.append(f"There is no ratio trace: {excuse(error)}.")


def _statistic(function: Callable[[Array], float], entries: Array) -> float | None:
    return statistic(function, entries[np.isfinite(entries)])


def _log_ratios(update: Update) -> Array:
    """The script's own; or, where it has none, the scorer's log-prob less the sampler's."""
    return np.asarray((update.log_ratio if update.ratio else update.drift)[update.trained])


def _trace(run: Run, report: Report) -> RatioTrace:
    rows = []
    for number, rollout in enumerate(run.rollouts, 1):
        for position, update in enumerate(rollout.updates, 1):
            log_ratio, advantage = _log_ratios(update), update.values[update.trained]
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
    step = next(iter(steps[0].place.user), None) if steps else None
    added = None if after is None else float(f"{max(after - (before or 0.0), 0.0):.6g}")
    return RatioTrace(rows, not run.typical.ratio, before and float(f"{before:.6g}"), cause, added, step)
