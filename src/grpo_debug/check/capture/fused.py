"""Recognises a custom autograd function that turns logits and token ids into log-probs, by what it returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from grpo_debug.check.capture import picks
from grpo_debug.check.capture.recorder import Recorder
from grpo_debug.check.capture.tape import Pick, Value
from grpo_debug.check.capture.tracker import leaves

_AGREEMENT = 1e-3


def watch(recorder: Recorder, apply: Callable[..., Any]) -> Any:
    """`apply` is the function under the class method `Function.apply`."""

    def watched(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        expected = None
        if recorder.listening():
            with recorder.quietly():
                tensors = [arg for arg in args if isinstance(arg, Tensor)]
                if recorder.thread.network is None:
                    expected = _expect(recorder, tensors)
                else:  # a kernel uses its weights out of our sight
                    recorder.thread.network.note_weights(
                        [t for t in tensors if isinstance(t, torch.nn.Parameter)], None
                    )
        result = apply(cls, *args, **kwargs)
        if expected is not None:
            with recorder.quietly():
                _confirm(recorder, *expected, next(leaves(result)))
        return result

    return classmethod(watched)


def _expect(recorder: Recorder, tensors: list[Tensor]) -> tuple[Pick, Value] | None:
    for table in tensors:
        if table.ndim < 2 or (recorder.has_drawn and table.shape[-1] not in recorder.vocabularies):
            continue
        origin = recorder.tracker.of_tensor(table)
        tokens = next((ids for ids in tensors if ids.dtype == torch.long and ids.shape == table.shape[:-1]), None)
        if origin.wide and tokens is not None:
            return picks.before_fused(table, origin, tokens, recorder.tracker.of_tensor(tokens)), origin
    return None


def _confirm(recorder: Recorder, pick: Pick, origin: Value, result: Any) -> None:
    if not isinstance(result, Tensor) or result.shape != pick.logp.shape or pick.index is None:
        return
    expected = pick.logp if pick.ignored is None else pick.logp.masked_fill(pick.ignored, 0.0)
    negated = bool(result.sum() > 0)
    if torch.allclose(result.detach().float(), -expected if negated else expected, atol=_AGREEMENT):
        tracker = recorder.tracker
        value = tracker.bind(result, tracker.output(tracker.op("fused", None, (), {}, [origin, pick.index]), result))
        pick.scale = "negative-log" if negated else "log"
        value.pick, value.picked = pick, True
