"""Adds each period of the tape to the recording, after which the tape can be freed."""

from __future__ import annotations

from collections import Counter
from dataclasses import fields
from typing import Any

from grpo_debug.check.capture import gradients, tape
from grpo_debug.check.capture.recorder import Recorder
from grpo_debug.check.capture.sites import Frame, Site
from grpo_debug.check.capture.tape import Backward, Period, Value, ancestors
from grpo_debug.check.measure import advantages, failures, rewards, structure, suspects, ties, tokens
from grpo_debug.check.measure.notes import Notes
from grpo_debug.check.measure.replay import at_start
from grpo_debug.check.measure.spares import Spares
from grpo_debug.check.measure.updates import UpdateMeter, role_of
from grpo_debug.check.recording.schema import DETERMINISTIC, MOST_UPDATES, Clip, Recording, Reported, Step, excuse

Batch = tuple[list[Backward], list[Step]]


class Meter:
    def __init__(self, recorder: Recorder, recording: Recording) -> None:
        self._recorder, self._recording = recorder, recording
        self.notes = Notes(recorder.book)
        self._updates = UpdateMeter(self.notes)
        self._spares = Spares(recording, self.notes, self._updates.slots)
        self._guards: list[Value] = []
        self._sampling: frozenset[int] = frozenset()
        self._measured = 0

    @property
    def landmarks(self) -> dict[Frame, str]:
        return self._updates.landmarks

    def add(self, period: Period, with_updates: bool = True) -> None:
        recording, notes = self._recording, self.notes
        self.add_draws(period)
        guards = list(self._recorder.guards)
        self._recorder.guards.clear()
        self._guards = guards if period.drew_at else [*self._guards, *guards]
        steps = [self._step(step) for step in period.steps]
        recording.steps += steps
        if not with_updates:
            return
        recording.clips += [Clip(notes.at(clip.site), clip.time, clip.limit, clip.held) for clip in period.clips]
        recording.backwards += len(period.backwards)
        recording.places |= notes.places(cleared=period.cleared)
        recording.sought |= {token: notes.at(site) for token, site in period.sought.items()}
        recording.tie_tests += ties.tests(guards, period, notes)
        reached = {value.time for value in ancestors([backward.loss for backward in period.backwards], at_start)}
        last = max((backward.time for backward in period.backwards), default=0)  # later scores are the next period's
        abandoned = Counter(site for time, site in period.scored.items() if time < last and time not in reached)
        for batch in _batches(period.backwards, steps):
            try:
                self._add_update(*batch, period.complete, abandoned)
            except Exception as error:
                recording.unreadable = excuse(error)

    def add_draws(self, period: Period) -> None:
        calls = self._recording.calls
        self._recording.places |= self.notes.places(reseeded=period.reseeded, rewards_listed=period.reordered)
        for report in (report for report in period.reports if not report.is_recorded):
            report.is_recorded, self._measured = True, 0
            source = self.notes.source(report.source)
            assert source is not None
            self._recording.reported.append(Reported(report.engine, source, report.samples))
        for draw in (draw for draw in period.draws if draw.first is None):
            draw.first = calls[-1].first + len(calls[-1].ids) if calls else 0
            calls.append(tokens.call(draw, draw.first, self.notes))
        if period.draws:
            self._sampling = structure.addresses(period.draws[0].weights) | structure.addresses(
                period.draws[-1].weights
            )
            self._recording.sampler = self._recording.sampler or role_of("sampler's weights", period.draws[0].weights)
        if any(draw.method not in DETERMINISTIC for draw in period.draws):
            self._measured = 0

    def _add_update(
        self, backwards: list[Backward], steps: list[Step], complete: bool, abandoned: Counter[Site | None]
    ) -> None:
        recording, losses = self._recording, [backward.loss for backward in backwards]
        if self._measured >= MOST_UPDATES and (recording.calls or recording.reported):
            recording.updates[-1].later += 1
            return
        stepped = {address for step in steps for address in step.with_gradient}
        found = structure.read(losses, stepped, self._sampling)
        # Whole numbers lose their lineage in a list, which leaves the loss with no advantages in sight.
        writes = self._recorder.tracker.whole_writes if found is None or found.guessed else ()
        roots = [*losses, *(write for write in writes if advantages.find(write.inputs[-1:]))]
        if recording.calls and not self._measured and (cut := suspects.truncation(roots)):
            recording.places, recording.truncated = recording.places | self.notes.places(truncated=cut[0]), cut[1]
        if found is not None:
            recording.updates.append(self._updates.measure(found, backwards, steps, self._guards))
            recording.updates[-1].complete = complete
            recording.updates[-1].abandoned = abandoned[found.scores[0].site]
            self._measured += 1
            if recording.updates[-1].penalties:
                recording.updates[-1].places |= self.notes.places(idle_copy=self._recorder.book.idle_copy(len(stepped)))
        elif steps and not stepped:
            reached = {address for value in gradients.flow(losses) for address in structure.addresses(value)}
            if all(reached.isdisjoint(step.held) for step in steps):
                recording.places |= self.notes.places(pathless=backwards[0].site)

    def _step(self, step: tape.Step) -> Step:
        notes = self.notes
        restated: dict[str, Any] = {
            **{name: frozenset(getattr(step, name)) for name in ("held", "with_gradient", "moved")},
            **{name: notes.place(getattr(step, name)) for name in ("created", "turned")},
            "starved": {address: notes.at(site) for address, site in step.starved.items()},
            "place": notes.at(step.site),
        }
        return Step(
            **{part.name: getattr(step, part.name) for part in fields(Step) if part.name not in restated}, **restated
        )

    def add_gradings(self) -> None:
        slots = {slot.first or slot for update in self._recording.updates for slot in update.slots}
        self._recording.gradings = rewards.gradings(self._recorder.grades, slots, self._updates.feeding)
        self._recording.gradings += rewards.joined(self._updates.by_row)
        if any(update.arrived for update in self._recording.updates) or not self._recorder.has_trained:
            self._recording.spare_gradings = [
                *rewards.gradings(self._recorder.grades, None, ()),
                *self._spares.gradings,
            ]

    def add_without_loss(self, period: Period) -> None:
        """What a process has made so far that has not trained, and perhaps never will."""
        self.add_draws(period)
        del period.draws[1:], period.reports[1:]  # the first says when the rollout began
        if loose := self._recorder.tracker.loose:
            self._spares.add(list(loose), list(self._recorder.guards))
            loose.clear()

    def add_failure(self, error: BaseException, where: Site) -> None:
        failed = self._recorder.failed
        op = failed[1] if failed and failed[0] is error else None
        formula = self._updates.slots.formula
        self._recording.failure = failures.examine(error, where, op, self._guards, self.notes, formula)


def _batches(backwards: list[Backward], steps: list[Step]) -> list[Batch]:
    batches: list[Batch] = []
    events: list[Backward | Step] = [*backwards, *steps]
    for event in sorted(events, key=lambda event: event.time):
        if isinstance(event, Step):
            if batches:
                batches[-1][1].append(event)
        # A skipped step leaves two updates side by side; the gradients were cleared between them.
        elif batches and not batches[-1][1] and not event.after_clearing and batches[-1][0][-1].ran:
            batches[-1][0].append(event)
        else:
            batches.append(([event], []))
    return batches
