"""Checks one function by calling it on inputs of our own. Only its results and their gradients are read."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from grpo_debug.check.functions import advantage_rules, loss_rules, signatures
from grpo_debug.check.functions.batches import LossBatch, RewardBatch
from grpo_debug.check.functions.subject import judged
from grpo_debug.check.report.readable import Report
from grpo_debug.check.request import RefusalError
from grpo_debug.check.rules import known_ids


def check_loss(adapter: Callable[[LossBatch], Any], *, ignore: Iterable[str] = ()) -> Report:
    """`adapter` passes our batch to your loss: `lambda b: loss(b.logp, b.old_logp, b.advantages, b.mask)`."""
    return _plain(adapter, ignore) or judged(adapter, loss_rules.examine, ignore)


def check_advantages(adapter: Callable[[RewardBatch], Any], *, ignore: Iterable[str] = ()) -> Report:
    """`adapter` passes our batch to your function: `lambda b: advantages(b.rewards, b.group_size)`."""
    return _plain(adapter, ignore) or judged(adapter, advantage_rules.examine, ignore)


def _plain(function: Callable[..., Any], ignore: Iterable[str]) -> Report | None:
    """A function of several arguments is no adapter, so its parameters are matched by name."""
    if not inspect.isfunction(function) or function.__code__.co_argcount - len(function.__defaults__ or ()) < 2:
        return None
    try:
        return signatures.check(function, function.__name__, [], known_ids(ignore))
    except RefusalError as refusal:
        raise TypeError(str(refusal)) from None
