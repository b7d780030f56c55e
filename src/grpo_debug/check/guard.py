"""Guards a whole run: audits it at intervals and whenever a cheap signal changes, and keeps the evidence."""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import replace
from typing import Protocol

import numpy as np

from grpo_debug.check.capture import sites
from grpo_debug.check.capture.sentinel import Sentinel
from grpo_debug.check.capture.sites import Site
from grpo_debug.check.capture.tape import tick
from grpo_debug.check.facts import groups, lag
from grpo_debug.check.facts.run import Run
from grpo_debug.check.judge import verdicts
from grpo_debug.check.measure import sources
from grpo_debug.check.measure.notes import place_of
from grpo_debug.check.model import Account, Ending, Finding, Report
from grpo_debug.check.recording.schema import Blowup, Course, Recording, Stretch
from grpo_debug.check.request import Request
from grpo_debug.check.rules import later
from grpo_debug.check.watch import Watch

COURSE = 0  # the number under which it is kept; the later audits count from 1
_VALUES_KEPT = 1024  # of each reward
_NOTED_EVERY = 5.0  # seconds
_LONGEST_LEAD_IN = 8  # rollouts


class Keeper(Protocol):
    """Where a guard leaves what it has. Each may raise OSError."""

    def keep_first(self) -> None: ...
    def keep(self, number: int, recording: Recording) -> None: ...
    def drop(self, number: int) -> None: ...
    def announce(self, finding: Finding, report: Report) -> None: ...
    def note_audit(self, is_under_way: bool) -> None: ...
    def note_aside(self, reason: str) -> None: ...


class Guard:
    """Give it the calls that its watch makes of `on_rollout`."""

    def __init__(self, watch: Watch, request: Request, keeper: Keeper) -> None:
        self._watch, self._request, self._keeper = watch, request, keeper
        self._sentinel = watch.recorder.sentinel = Sentinel(self._on_step, self._on_blowup)
        watch.recorder.on_fault = self.step_aside
        self.course, self._found = Course(request.audit_every), set[str]()
        self._past = Stretch(1, 1)  # what the next audit is told
        self._is_auditing, self._draws_here, self._has_gap = True, False, False
        self._sound: int | None = None  # the number of the latest audit that found nothing, unless it is kept for good
        self._count, self._rest, self._noted = 0, [0, 0], time.monotonic()
        self._rank = 0, 1
        self._lead_in = 0  # rollouts of which an audit keeps only the draws, as its first samples are that old
        self._must_repeat = False

    @property
    def is_in_first_audit(self) -> bool:
        return self._is_auditing and not self.course.audited

    def on_rollout(self, _: int, enough: bool) -> None:
        if enough and self._is_auditing:
            try:
                self._close_audit("stopped")
            except Exception as fault:
                self.step_aside(fault)

    def step_aside(self, fault: Exception) -> None:
        """The training goes on."""
        recorder = self._watch.recorder
        recorder.suspended, recorder.sentinel, recorder.listener.is_resting, self._is_auditing = True, None, True, False
        if not self.course.aside:
            self.course.aside = f"it failed ({type(fault).__name__}: {fault})"[:200]
            if isinstance(fault, OSError):
                self.course.aside = f"it could not write its recording ({fault.strerror})"
            self.course.rollouts = max([self._sentinel.rollout, *(last for _, last in self.course.audited)])
            self._keeper.note_aside(self.course.aside)
            with contextlib.suppress(OSError):
                self.note_course()

    def _on_step(self) -> None:
        sentinel, course = self._sentinel, self.course
        if not self._is_auditing and not (sentinel.steps_per_rollout and sentinel.steps):
            upcoming = sentinel.rollout + (not sentinel.steps_per_rollout)
            is_due = upcoming + self._lead_in >= course.audited[-1][0] + self._request.audit_every
            change, kind = sentinel.signals.change, bool(sentinel.signals.change and sentinel.signals.change.is_plain)
            if is_due or self._must_repeat or (change and upcoming > course.audited[-1][1] + self._rest[kind]):
                # Signals that change all the time, for no fault, get their audits less and less often.
                self._rest = [rest // 2 for rest in self._rest] if is_due else self._rest
                self._rest[kind] += 0 if is_due or self._must_repeat else 1 if kind else self._rest[kind] + 2
                self._open_audit(upcoming + self._lead_in)
        waiting = None if self._is_auditing else sentinel.signals.change
        course.unaudited = waiting.words if waiting and not (waiting.site and waiting.site.library) else ""
        if course.audited and time.monotonic() > self._noted + _NOTED_EVERY:
            self.note_course()

    def _open_audit(self, first: int) -> None:
        watch = self._watch
        with watch.recorder.lock:
            self._take_change()
            self._must_repeat = False
            past = replace(
                self._past, first=first, best=dict(self._past.best), still=dict(self._past.still), lead_in=[]
            )
            periods = 1 if self._draws_here else max(self._sentinel.steps_per_rollout, 1)
            watch.begin_anew(past, self._draws_here, self._lead_in * periods)
            watch.recording.rank, watch.recording.processes = self._rank
            watch.recorder.has_trained, watch.recorder.tracker.loose = True, None
            watch.recorder.listener.is_resting, self._is_auditing = False, True
            watch.recorder.listener.resume()
        self._keeper.note_audit(True)

    def _take_change(self) -> None:
        signals, past = self._sentinel.signals, self._past
        if change := signals.change:
            is_plainer = not past.cause or (change.site and not past.changed)
            past.cause = change.words if is_plainer else past.cause
            past.changed = past.changed or (place_of(change.site) if change.site else None)
        signals.change = None

    def _close_audit(self, ending: Ending, error: BaseException | None = None, where: Site | None = None) -> None:
        watch, recorder, course = self._watch, self._watch.recorder, self.course
        own = watch.finish(ending, error, where)
        recording, stretch, pending = watch.pooled(), own.stretch, self._sentinel.signals.change
        if stretch:  # what changed during the audit may be what it shows, and is worth the next one too
            self._take_change()
            stretch.cause, stretch.changed, self._sentinel.signals.change = (
                self._past.cause,
                self._past.changed,
                pending,
            )
            sources.quote_place(recording, stretch.changed)
        recorder.suspended = recorder.listener.is_resting = True
        self._is_auditing = watch.is_finishing = False
        if stretch is None:
            self._rank = own.rank, own.processes
            self._keeper.keep_first()
        elif own.has_gaps:
            raise next(iter(recorder.faults.values()), RuntimeError("another process's recording has gaps"))
        else:  # for the rules, the script's end says something only about its first rollouts
            recording = replace(recording, ending="stopped", crash=None, failure=None)
        # Whether another rank trained on the samples that this one did not is known only when all have reported.
        recording = replace(recording, sharers=own.processes)
        if recording.transcript and stretch:
            for group in recording.transcript.samples.groups:
                group.step += stretch.first - 1
        self._keeper.note_audit(False)
        run = Run(recording)
        if stretch and ending == "stopped" and self._lead_in < _LONGEST_LEAD_IN and later.has_strays(run):
            self._lead_in, self._must_repeat = _LONGEST_LEAD_IN, True
            return  # a queue may have begun, or grown, so the audit is made again
        self._past.cause, self._past.changed = "", None
        report = verdicts.report_on(recording)
        if run.rollouts:
            first = stretch.first if stretch else 1
            course.audited.append((first, first + len(run.rollouts) - 1))
            self._learn(run, first, is_sound=not self._enter(recording, report, run, ending))
        elif stretch is None:
            self._enter(recording, report, run)
            recorder.sentinel = None  # there is no loss to audit
        self.note_course()

    def _enter(self, recording: Recording, report: Report, run: Run | None, ending: Ending = "stopped") -> bool:
        """Keeps the audit if it is evidence, and announces what is new. Returns whether anything is."""
        new = [finding for finding in report.findings if finding.level != "note" and finding.check not in self._found]
        if recording.stretch:
            tied, total = groups.tied_share(run) if run else (0, 0)
            has_signal = tied < groups.NO_SIGNAL_SHARE * total or not total
            # The script's end can leave an audit too little to judge.
            is_scrap = ending != "stopped" and run is not None and len(run.rollouts) < self._request.rollouts
            is_first_gap = report.verdict == "unverified" and has_signal and not (self._has_gap or is_scrap)
            self._count += 1
            if new or is_first_gap or report.verdict == "verified":
                self._keeper.keep(self._count, recording)
            if new:
                self._sound = None  # so it stays, beside this one
            elif report.verdict == "verified" and report.audit:
                self._add_verified(report.audit)
            self._has_gap |= is_first_gap
            self.course.without_signal += report.verdict == "unverified" and not has_signal
        for finding in new:
            self._found.add(finding.check)
            self._keeper.announce(finding, report)
        self._past.follows_fault |= any(f.level == "error" or recording.stretch for f in new)
        return bool(new)

    def _add_verified(self, audit: Account) -> None:
        course = self.course
        course.tokens, course.updates = course.tokens + audit.tokens, course.updates + audit.updates
        course.residual = max(course.residual, audit.residual)
        if self._sound is not None:
            self._keeper.drop(self._sound)
        self._sound = self._count

    def _learn(self, run: Run, first: int, is_sound: bool) -> None:
        sentinel, past, recording = self._sentinel, self._past, run.recording
        for name, values in later.values(run).items():
            given = values[np.isfinite(values)][:_VALUES_KEPT]
            is_still = len(given) > 0 and not np.ptp(given) and given[0] < max(past.best.get(name, [-np.inf]))
            past.still[name] = (past.still.get(name, 0) + len(given)) * is_still
            if is_still and name and not self._found:
                sentinel.signals.notice(first, f"{name} was {given[0]:.3g} for every sample", is_plain=False)
            if len(given) and given.mean() > np.mean(past.best.get(name, -np.inf)):
                past.best[name] = given.tolist()
        if is_sound and not any(past.still.values()):
            past.sound_from = first
        sentinel.landmarks |= self._watch.landmarks
        self._allow_for_lag(run)
        if recording.stretch:
            return
        own, written = self._watch.recording, recording.transcript
        self._draws_here = bool(own.reported or (own.calls and not own.calls[-1].thread)) and not run.is_unseen
        past.engine_gap = run.leading[0].mean_gap if run.leading[0].engine else next(iter(lag.of(run).gaps), None)
        places = [grading.place.user[0] for grading in recording.gradings if grading.place.user]
        places += [grader.location for grader in (written.graders if written else ()) if grader.location]
        sentinel.reward_lines, sentinel.stops = {(at.file, at.line) for at in places}, written.stops if written else ()
        if not sentinel.has_seen_draws or any(call.thread for call in own.calls[-1:]):
            updates = run.rollouts[0].updates
            events = [
                e for u in updates for e in (u.measured.steps if sentinel.has_optimizer else u.measured.backwards)
            ]
            sentinel.steps_per_rollout = max(len(events), 1)
            done = len(run.steps) if sentinel.has_optimizer else sentinel.steps
            sentinel.rollout, sentinel.steps = divmod(done + sentinel.steps_per_rollout, sentinel.steps_per_rollout)

    def _allow_for_lag(self, run: Run) -> None:
        """With room for a queue that is still filling. A thread may be anywhere in its work when an audit begins."""
        steps = max(len(run.steps) // len(run.rollouts), 1)
        lag = max((len(update.steps_since_draw) for update in run.leading if not update.is_unseen), default=0)
        if lag or any(call.thread for call in run.recording.calls[-1:]):
            self._past.is_queued |= lag > 0
            self._lead_in = max(self._lead_in, min(2 * math.ceil(lag / steps) + 1, _LONGEST_LEAD_IN))

    def _on_blowup(self, operation: str | None, origin: Site | None) -> None:
        """It may strike only once, so it cannot wait for an audit."""
        if "non-finite" in self._found or "missing-epsilon" in self._found:
            return
        places = {"backward": place_of(sites.here())} | ({"origin": place_of(origin)} if origin else {})
        rollout = self._sentinel.rollout
        recording = self._blank()
        recording.stretch = Stretch(rollout, rollout, blowup=Blowup(operation, "NaN or inf", True, False, places))
        sources.quote(recording, places.values(), ())
        self._enter(recording, verdicts.report_on(recording), None)

    def _blank(self) -> Recording:
        request = self._request
        blank = Recording(request.target, request.on_policy, request.ignore, request.heed_comments, request.fail_on)
        blank.rank, blank.processes, blank.ended = *self._rank, tick()
        return blank

    def note_course(
        self, ending: Ending | None = None, error: BaseException | None = None, where: Site | None = None
    ) -> None:
        recording, sentinel = self._blank(), self._sentinel
        if not self.course.aside:
            self.course.rollouts = sentinel.rollout - bool(sentinel.steps_per_rollout and not sentinel.steps)
        recording.course, recording.is_open, recording.ending = self.course, ending is None, ending or "stopped"
        if where := sites.of_traceback(error.__traceback__) if error else where:
            recording.crash = sources.crash(error, where)
            sources.quote(recording, (), ())
        self._noted = time.monotonic()
        self._keeper.keep(COURSE, recording)

    def finish(self, ending: Ending, error: BaseException | None = None, where: Site | None = None) -> None:
        recorder = self._watch.recorder
        try:
            with recorder.pause():
                if self._is_auditing:
                    self._close_audit(ending, error, where)
                self.note_course(ending, error, where)
        except Exception as fault:
            self.step_aside(fault)
        recorder.suspended, recorder.sentinel = True, None
