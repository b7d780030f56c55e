"""Hooks on `torch.distributions`, mainly for policies that are not categorical: Gaussian, Beta and Bernoulli."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from grpo_debug.check.capture import sites
from grpo_debug.check.capture.recorder import Recorder
from grpo_debug.check.capture.tape import Draw, Pick, Value

FAMILIES = (td.Normal, td.MultivariateNormal, td.Beta, td.Bernoulli)


def _as_tokens(actions: Tensor, logp: Tensor) -> Tensor:
    """An action's bit pattern serves as its token id."""
    first = actions.detach()[..., 0] if actions.ndim > logp.ndim else actions.detach()
    return first.float().expand(logp.shape).contiguous().view(torch.int32).long() & 0xFFFFFFFF


def _parameters(recorder: Recorder, distribution: td.Distribution) -> Value | None:
    tensors = [item for item in vars(distribution).values() if isinstance(item, Tensor)]
    tensors += [inner.concentration for inner in vars(distribution).values() if isinstance(inner, td.Dirichlet)]
    return next((value for value in map(recorder.tracker.of_tensor, tensors) if value.wide), None)


def skip_validation(recorder: Recorder, validate: Callable[..., None]) -> Callable[..., None]:
    """A distribution's checks of its arguments are most of its operations, and matter only when they fail."""

    @functools.wraps(validate)
    def watched(self: td.Distribution, *args: Any, **kwargs: Any) -> None:
        if not recorder.listening():
            return validate(self, *args, **kwargs)
        try:
            with recorder.pause():
                return validate(self, *args, **kwargs)
        except ValueError as error:
            with recorder.quietly():
                given = tuple(item for item in vars(self).values() if isinstance(item, Tensor))
                name = "multinomial" if isinstance(self, td.Categorical) and "probs" in vars(self) else "distribution"
                recorder.failed = (error, recorder.tracker.begin(name, validate, given, {}))
            raise

    return watched


def watch_sampling(recorder: Recorder, sample: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(sample)
    def watched(self: td.Distribution, *args: Any, **kwargs: Any) -> Tensor:
        if not recorder.listening():
            return sample(self, *args, **kwargs)
        with recorder.pause():
            actions = sample(self, *args, **kwargs)
        with recorder.quietly(), torch.no_grad():
            if origin := _parameters(recorder, self):
                # On a copy: distributions cache what they derive, and would cache it without a gradient.
                twin = object.__new__(type(self))
                vars(twin).update(vars(self))
                logp = twin.log_prob(actions).float()
                per_row = logp.shape[-1] if logp.ndim > 1 else 1
                row = torch.arange(logp.numel()) // per_row
                tokens = _as_tokens(actions, logp).flatten()
                draw = Draw(type(self).__name__, tokens, logp.flatten(), row, None, None, origin, sites.here())
                recorder.note_draw(draw, None)
        return actions

    return watched


def watch_scoring(recorder: Recorder, log_prob: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(log_prob)
    def watched(self: td.Distribution, value: Tensor) -> Tensor:
        logp = log_prob(self, value)
        if recorder.listening():
            with recorder.quietly():
                score = recorder.tracker.of_tensor(logp)
                if score.source is not None:
                    score.pick = Pick("log", True, _as_tokens(value, logp), logp.detach().float().clone())
                    score.picked, score.exponentiated = True, False
        return logp

    return watched
