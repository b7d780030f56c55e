"""`watch`: the checker around a block of code, for notebooks and tests."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from grpo_debug.check import model, stacks
from grpo_debug.check.adapters.keeping import MemoryKeeper
from grpo_debug.check.capture import python_ops, sites, taps
from grpo_debug.check.capture.python_ops import HIDES_SUBSCRIPTS
from grpo_debug.check.facts import pooling
from grpo_debug.check.guard import Guard
from grpo_debug.check.judge import stored, verdicts
from grpo_debug.check.model import Ending, Finding
from grpo_debug.check.report.readable import Report
from grpo_debug.check.request import DEFAULT_INTERVAL, DEFAULT_ROLLOUTS, Request
from grpo_debug.check.rules import known_ids
from grpo_debug.check.watch import Watch

Finish = Callable[[BaseException | None], model.Report]  # given what ended the block
_NO_REWRITING = "Arithmetic on floats or in NumPy is followed only by `grpo-debug check`, not by `watch`."


@contextmanager
def watch(
    *,
    on_policy: bool = False,
    rollouts: int = DEFAULT_ROLLOUTS,
    ignore: Iterable[str] = (),
    reward_calls: bool | None = None,
    whole_run: bool = False,
    audit_every: int = DEFAULT_INTERVAL,
    on_finding: Callable[[Finding], object] | None = None,
    save: str | os.PathLike[str] | None = None,
) -> Iterator[Report]:
    """Checks the training inside the block. The report is filled in when the block ends, even by an exception.

    The block runs to its end. Recording stops once `rollouts` have been judged. With `reward_calls`, the reward
    functions are called a few more times after the block; that is the default but for a `whole_run`.

    A `whole_run` is audited again every `audit_every` rollouts and on any change. Each finding is then printed, and
    given to `on_finding`, when it is found. `save` is a folder for its audits.
    """
    if rollouts < 1:
        raise ValueError(f"rollouts is {rollouts}; it must be 1 or more.")
    if audit_every < 1:
        raise ValueError(f"audit_every is {audit_every}; it must be 1 or more.")
    if (on_finding or save) and not whole_run:
        raise ValueError("on_finding and save are for a whole run. Pass whole_run=True.")
    if taps.is_recording():
        raise RuntimeError("The checker is watching already. Use one `watch` at a time, and none under `check`.")
    script = next((place.file for place in sites.here().locations()), "")
    request = Request(
        script,
        rollouts=rollouts,
        on_policy=on_policy,
        ignore=known_ids(ignore),
        reward_calls=not whole_run if reward_calls is None else reward_calls,
        with_samples=True,
        whole_run=whole_run,
        audit_every=audit_every,
        save=os.fspath(save) if save else None,
    )
    report = Report(script, "finished", is_pending=True)
    watching, finish = _guarded(request, on_finding) if whole_run else _watched(request)
    failure = None
    try:
        with eagerly(), taps.installed(watching.recorder) as installed:
            stacks.attach(installed)
            watching.recorder.listener.tell_of_returns(python_ops.note_grade)
            yield report
    except BaseException as error:
        failure = error
        raise
    finally:
        _fill_in(report, finish(failure))


def _fill_in(report: Report, found: model.Report) -> None:
    vars(report).update(vars(found), is_pending=False)
    if found.recognised.get("advantage") == "no centring seen":
        report.remarks.append(_NO_REWRITING)
    if HIDES_SUBSCRIPTS:
        report.remarks.append(
            "This torch hides indexing from `watch`. `grpo-debug check`, or a newer torch, sees more."
        )


def _ending(failure: BaseException | None) -> Ending:
    return "finished" if failure is None else "interrupted" if isinstance(failure, KeyboardInterrupt) else "crashed"


def _guarded(request: Request, on_finding: Callable[[Finding], object] | None) -> tuple[Watch, Finish]:
    watching = Watch(request, lambda seen, enough: guard.on_rollout(seen, enough))
    keeper = MemoryKeeper(watching, request.save, on_finding)
    guard = Guard(watching, request, keeper)

    def finish(failure: BaseException | None) -> model.Report:
        guard.finish(_ending(failure), failure)
        return stored.judge(keeper.recordings or [watching.recording], with_samples=True)

    return watching, finish


def _watched(request: Request) -> tuple[Watch, Finish]:
    has_enough = False

    def on_rollout(_: int, enough: bool) -> None:
        nonlocal has_enough
        if enough:
            has_enough = True
            watching.recorder.suspended = True
            watching.recorder.listener.close()

    def finish(failure: BaseException | None) -> model.Report:
        if not has_enough:
            return watching.report(_ending(failure), failure)
        recording = watching.finish("stopped")
        if isinstance(failure, Exception):
            recording.ending = "crashed"
            watching.note_crash(failure)
        return verdicts.report_on(pooling.of(recording), with_samples=True)

    watching = Watch(request, on_rollout)
    return watching, finish


def eagerly() -> AbstractContextManager[Any]:
    """Compiled code would hide its operations."""
    if hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
    from torch import _dynamo

    return _dynamo.config.patch(disable=True)  # type: ignore[no-any-return]
