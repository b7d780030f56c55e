"""Follows a run as it goes, decides when enough has been seen, and writes the report."""

from __future__ import annotations

from collections.abc import Callable

from grpo_debug.check import overview, verdicts
from grpo_debug.check.analysis import episodes, failures, rollouts
from grpo_debug.check.analysis.replay import neutral_torch
from grpo_debug.check.analysis.run import Run
from grpo_debug.check.capture import sites
from grpo_debug.check.capture.recorder import Recorder
from grpo_debug.check.capture.sites import Site
from grpo_debug.check.capture.tape import Period
from grpo_debug.check.model import Draws, Ending, Episode, Report
from grpo_debug.check.request import EXTRA_ROLLOUTS, Request
from grpo_debug.check.rules import RULES, advantage, sampling

_FOLLOWED_EVERY = 4  # rollouts: recording them all would double the time


class Watch:
    """`on_rollout` is told how many rollouts have been seen, and whether that is enough."""

    def __init__(self, request: Request, on_rollout: Callable[[int, bool], None]) -> None:
        self._request, self._on_rollout = request, on_rollout
        self._run = Run(request.on_policy)
        self._waited_for: str | None = None
        self._episodes: list[list[Episode]] = []
        self._verdict: Report | None = None  # set once the script is only being followed
        self.recorder = Recorder(self._end_period, self._doubt_draws)

    def _add(self, period: Period) -> None:
        try:
            if self._verdict is None:
                rollouts.add(self._run, period)
                self.recorder.ignores_draws |= self._run.has_other_draws
            if self._request.follow and period.draws:
                rollout = next((found for found in self._run.rollouts if found.period is period), None)
                self._episodes.append(episodes.of(period, rollout))
        except Exception as error:
            self._run.unreadable = verdicts.excuse(error)

    def _doubt_draws(self, period: Period) -> None:
        with neutral_torch():
            if rollouts.trains_on_other_samples(self._run, period):
                period.draws, self.recorder.ignores_draws = [], True

    def _end_period(self, period: Period) -> None:
        with neutral_torch():
            self._add(period)
            seen = len(self._run.rollouts) - self._run.is_unseen  # with no draw to end it, the last may go on
            enough = self._verdict is None and seen >= self._request.rollouts
            if enough and seen < self._request.rollouts + EXTRA_ROLLOUTS and (reason := self._reason_to_wait()):
                self._waited_for, enough = reason, False
        if enough and self._run.is_unseen:
            self._run.rollouts.pop()
        if enough and self._request.follow:
            self._verdict = self.report("stopped")
            enough = any(finding.level == "error" for finding in self._verdict.findings)
        if self._verdict:
            self.recorder.steps_to_skip = (_FOLLOWED_EVERY - 1) * len(self._run.rollouts[-1].period.steps)
        self._on_rollout(seen, enough)

    def _reason_to_wait(self) -> str | None:
        run, wanted = self._run, self._request.rollouts
        try:
            if sum(not rollout.learning_rate_is_zero for rollout in run.rollouts) < wanted:
                return "the learning rate was still 0"
            if sum(not rollout.was_skipped_by_scaler for rollout in run.rollouts) < wanted:
                return "a loss scaler was still finding its scale"
            tied, total = advantage.tied_share(run)
            useful = sum(rollout.has_signal and not rollout.learning_rate_is_zero for rollout in run.rollouts)
            if useful < wanted or tied >= advantage.NO_SIGNAL_SHARE * total > 0:
                return "the rollouts carried little or no signal"
            if 0 < sampling.unrefreshed(run) <= sampling.STALE_AFTER and sampling.unrefreshed(run) == len(run.rollouts):
                return "the sampler lagged behind the policy"
        except Exception as error:
            verdicts.excuse(error)  # the rule that needs this fact will meet the same fault, and report it
        return None

    def report(self, ending: Ending, error: BaseException | None = None, where: Site | None = None) -> Report:
        run, recorder = self._run, self.recorder
        report = self._verdict or Report(self._request.target, ending)
        report.ending, report.episodes = ending, self._episodes
        with recorder.pause(), neutral_torch():
            if ending != "stopped":
                recorder.period.complete = run.finished = ending == "finished"
                self._add(recorder.period)
            if error is not None:
                where = sites.of_traceback(error.__traceback__)
                self._examine(error, where)
            if where is not None:
                report.crash = verdicts.crash(error, where)
            if self._verdict:
                return report
            report.rollouts, report.updates = len(run.rollouts), sum(rollout.update_count for rollout in run.rollouts)
            verdicts.judge(run, report, self._request.ignore, self._request.heed_comments)
            if recorder.has_gaps:
                verdicts.withdraw(report)
            elif run.rollouts:
                overview.describe(run, report)
                if self._request.has_peers and "degenerate-group" not in report.ignored:
                    report.draws = self._draws()
        report.remarks += self._remarks(report)
        return report

    def _draws(self) -> Draws | None:
        try:
            calls = [call for rollout in self._run.rollouts for call in episodes.fingerprints(rollout)]
            if not calls:
                return None
            rule, fault = RULES["degenerate-group"], sampling.shared_between_processes(self._run)
            found = verdicts.finding(rule, fault, self._request.target)
            return None if verdicts.is_silenced(found) else Draws(calls, found)
        except Exception as error:
            verdicts.excuse(error)
            return None

    def _examine(self, error: BaseException, where: Site) -> None:
        failed = self.recorder.failed
        try:
            op = failed[1] if failed and failed[0] is error else None
            self._run.failure = failures.examine(error, where, op, self.recorder.period)
        except Exception as fault:
            verdicts.excuse(fault)  # the crash is then reported as unexplained

    def _remarks(self, report: Report) -> list[str]:
        remarks = [
            f"Part of the run was not recorded: {verdicts.excuse(fault)}." for fault in self.recorder.faults.values()
        ]
        if self._run.unreadable and report.rollouts:
            remarks.append(f"Part of the run was not judged: {self._run.unreadable}.")
        if self.recorder.ignores_draws:
            remarks.append("The draws that were seen are not the samples that are trained on.")
        if self.recorder.compiled:
            remarks.append("`torch.compile` was turned off, as compiled code hides its operations. It ran eagerly.")
        if self._waited_for and report.rollouts > self._request.rollouts:
            remarks.append(f"Watched {report.rollouts} rollouts, as {self._waited_for}.")
        if not report.rollouts and report.ending == "finished" and not self.recorder.has_gaps:
            periods = self._run.periods
            if not any(period.draws for period in periods):
                remarks.append(
                    "The script never sampled from a policy. Does it need arguments to start training? Pass them "
                    "after `--`. Processes that it starts itself are not seen: use --processes."
                )
            elif not any(period.backwards for period in periods):
                remarks.append("The script sampled, but no backward pass followed.")
            else:
                remarks.append(
                    self._run.unreadable
                    or "The script sampled and trained, but no loss multiplied scores of the samples by an advantage."
                )
        return remarks
