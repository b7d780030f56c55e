"""Installs every tap, and cuts the run into periods, one for each rollout."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from grpo_debug.check.capture import draws, families, fused, python_ops, sites
from grpo_debug.check.capture.networks import NetworkPass
from grpo_debug.check.capture.optimizers import BY_HAND, OptimizerWatch
from grpo_debug.check.capture.repeats import DecodingLoop
from grpo_debug.check.capture.tape import Backward, Draw, Op, Period, Step, Value
from grpo_debug.check.capture.torch_ops import TorchTap
from grpo_debug.check.capture.tracker import Tracker
from grpo_debug.check.capture.weights import WeightBook

_LONG_PERIOD = 3  # steps
MOST_BACKWARDS = 512  # in one period: a script that never steps must still come to an end


_active: list[Recorder] = []


def is_recording() -> bool:
    return bool(_active)


def _pause_all() -> None:
    for recorder in _active:
        recorder.paused += 1


if hasattr(os, "register_at_fork"):  # a data loader's workers must not report
    os.register_at_fork(after_in_child=_pause_all)


class _Pause:
    """Turns recording off for a block."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __enter__(self) -> None:
        self._recorder.paused += 1

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool | None:
        self._recorder.paused -= 1
        return None


class _Quiet(_Pause):
    """A block of our own bookkeeping. A fault in it is noted, and never reaches the script."""

    def __init__(self, recorder: Recorder, essential: bool) -> None:
        super().__init__(recorder)
        self._essential = essential

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool:
        self._recorder.paused -= 1
        if isinstance(error, Exception):
            self._recorder.faults.setdefault(f"{type(error).__name__}: {error}"[:200], error)
            self._recorder.has_gaps |= self._essential and self._recorder.has_begun
            return True
        return False


class Recorder:
    """`on_period` gets each finished period, at the first draw of the next.

    Until there is a draw, each optimizer step ends a period: that is a warm-up, or the sampler is out of sight.
    `on_long_period` gets one that has had several steps and no new draw, and may set `ignores_draws`.
    """

    def __init__(
        self, on_period: Callable[[Period], None], on_long_period: Callable[[Period], None] = lambda _: None
    ) -> None:
        self.paused = 0
        self.book = WeightBook()
        self.tracker = Tracker(self.book)
        self.optimizers = OptimizerWatch(self)
        self.period = Period()
        self.network: NetworkPass | None = None
        self._loop = DecodingLoop()
        self.vocabularies: set[int] = set()
        self.failed: tuple[Exception, Op | None] | None = None
        self.faults: dict[str, Exception] = {}
        self.has_gaps = False  # a fault cost us something that the rules take to be complete
        self._has_run_network = False
        self.steps_to_skip = 0  # after the next optimizer step, record nothing for this many more
        self._skipping = 0
        self._on_period, self._on_long_period = on_period, on_long_period
        self.has_drawn = self._draws_at_random = False
        self.compiled = self.ignores_draws = False
        self._thread = threading.get_ident()
        self._pause, self._quiet, self._best_effort = _Pause(self), _Quiet(self, True), _Quiet(self, False)
        self._undo = ExitStack()

    def listening(self) -> bool:
        return not self.paused and threading.get_ident() == self._thread

    def pause(self) -> _Pause:
        return self._pause

    def quietly(self) -> _Quiet:
        return self._quiet

    def if_possible(self) -> _Quiet:
        """For arithmetic outside torch, which the rules know may be out of sight."""
        return self._best_effort

    @property
    def has_begun(self) -> bool:
        """Before this, the script is importing libraries and loading data."""
        return self._has_run_network or self.has_drawn or bool(self.period.backwards)

    def note_draw(self, draw: Draw, result: Value | None) -> None:
        period = self.period
        if self.ignores_draws:
            return
        if not self._draws_at_random and draw.method not in draws.DETERMINISTIC:
            self._draws_at_random = True
            period.draws = [earlier for earlier in period.draws if earlier.method != draws.RANKED]
        if not period.draws:
            self._end_undrawn_period()
        elif period.backwards and (
            period.steps or period.cleared or not period.backwards[-1].ran or len(period.backwards) >= MOST_BACKWARDS
        ):
            self.period = Period(reseeded=period.reseeded)
            self._on_period(period)
        self.has_drawn = self._loop.has_drawn = True
        if not self.ignores_draws:
            self.period.draws.append(draw)
        if draw.rows is not None:
            self.vocabularies.add(draw.rows.vocabulary)
        if result is not None:
            result.draw, result.last_draw, result.noisy = draw, draw.time, False
        if self.network is not None:
            self.network.note_draw(draw.time)

    def note_ranking(self, table: torch.Tensor, origin: Value, indices: torch.Tensor, result: Value) -> None:
        """The best few tokens are the samples in a beam search, and only a filter in a script that really draws."""
        if not self._draws_at_random and table.ndim <= 2:
            self.note_draw(draws.ranking(table, origin, indices), result)

    def _end_undrawn_period(self) -> None:
        period = self.period
        if period.backwards or period.steps:
            self.period = Period()
            ended = max([*(step.time for step in period.steps), *(event.time for event in period.backwards)])
            self.period.guards.extend(guard for guard in period.guards if guard.time > ended)
            self._on_period(period)

    def note_backwards(self, events: list[Backward]) -> None:
        period = self.period
        if period.draws and len(period.steps) >= _LONG_PERIOD and not period.was_long:
            period.was_long = True
            self._on_long_period(period)
        if not self.period.draws and (self.period.steps or len(self.period.backwards) >= MOST_BACKWARDS):
            self._end_undrawn_period()
        kept = self.period.backwards
        if kept and not kept[-1].ran and events:
            kept.pop()  # the same loss again, or a part of it
        kept += events[: MOST_BACKWARDS - len(kept)]

    def note_step(self, step: Step) -> None:
        self.period.steps.append(step)
        if self.steps_to_skip and step.optimizer != BY_HAND:
            self._skipping, self.steps_to_skip, self.paused = self.steps_to_skip, 0, self.paused + 1

    def _count_skipped_step(self, *_: Any) -> None:
        if self._skipping:
            self._skipping -= 1
            self.paused -= not self._skipping

    def note_guard(self, op: Op, outcome: Any) -> None:
        if op.inputs:
            data = outcome.clone() if isinstance(outcome, torch.Tensor) else outcome
            self.period.guards.append(Value(data, (), False, op=op, index=-1))

    def __enter__(self) -> Recorder:
        watch = self.optimizers
        self._undo.callback(register_optimizer_step_pre_hook(watch.before_step).remove)
        self._undo.callback(register_optimizer_step_post_hook(self._count_skipped_step).remove)
        self._undo.callback(register_optimizer_step_post_hook(watch.after_step).remove)
        self._wrap(torch.nn.Module, "_call_impl", self._watch_module)
        self._wrap(torch.autograd.Function, "apply", lambda method: fused.watch(self, method.__func__))
        self._after(Optimizer, "__init__", watch.created)
        self._after(Optimizer, "zero_grad", lambda _: watch.cleared())
        self._after(torch.nn.Module, "zero_grad", lambda _: watch.cleared())
        for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
            for name in {"clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"} & vars(owner).keys():
                self._wrap(owner, name, watch.watch_clipping)
        for name in ("__init__", "_validate_sample"):
            self._wrap(torch.distributions.Distribution, name, functools.partial(families.skip_validation, self))
        for family in families.FAMILIES:
            for name in ("sample", "rsample") if family.has_rsample else ("sample",):
                self._wrap(family, name, functools.partial(families.watch_sampling, self))
            self._wrap(family, "log_prob", functools.partial(families.watch_scoring, self))
        self._wrap(torch, "compile", self._watch_compiling)
        self._undo.enter_context(python_ops.reporting_to(self))
        self._undo.enter_context(TorchTap(self))
        _active.append(self)
        self._undo.callback(_active.remove, self)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        original = vars(owner).get(name) or getattr(owner, name)  # a class method as it is stored
        setattr(owner, name, wrapper(original))
        self._undo.callback(setattr, owner, name, original)

    def _after(self, owner: Any, name: str, notify: Callable[[Any], None]) -> None:
        def wrapper(method: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(method)
            def watched(instance: Any, *args: Any, **kwargs: Any) -> Any:
                if not self.listening():
                    return method(instance, *args, **kwargs)
                with self.pause():
                    result = method(instance, *args, **kwargs)
                with self.quietly():
                    notify(instance)
                return result

            return watched

        self._wrap(owner, name, wrapper)

    def _watch_compiling(self, compile_: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compile_)
        def watched(*args: Any, **kwargs: Any) -> Any:
            # Libraries decorate functions on import that may never run.
            self.compiled |= sites.here().library is None or any(isinstance(arg, torch.nn.Module) for arg in args)
            return compile_(*args, **kwargs)

        return watched

    def _watch_module(self, call: Callable[..., Any]) -> Callable[..., Any]:
        # Global module hooks would do, but they do not see keyword arguments in every torch we support.
        def watched(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not self.listening():
                return call(module, *args, **kwargs)
            if self.network is not None:
                return self._in_layer(module, self.network, functools.partial(call, module, *args, **kwargs))
            if next(module.parameters(), None) is None:
                return call(module, *args, **kwargs)
            self.compiled |= hasattr(module, "_orig_mod")
            self._has_run_network = True
            network = self.network = NetworkPass(self.tracker, self.book, sites.here())
            self._loop.begin(module, network)
            network.note_arguments([*args, *kwargs.values()])
            try:
                output = call(module, *args, **kwargs)
            finally:
                self.network = None
            with self.quietly():
                network.finish(output)
            return output

        return watched

    def _in_layer(self, layer: torch.nn.Module, network: NetworkPass, call: Callable[[], Any]) -> Any:
        if not self._loop.can_skip(layer):
            return self._loop.observe(layer, network, call)
        with self.pause(), TorchTap.lifted():
            return call()
