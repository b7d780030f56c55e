"""Checks one function by calling it on inputs of our own. Only its results and their gradients are read."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from grpo_debug.check.functions import advantage_rules, loss_rules
from grpo_debug.check.functions.batches import LossBatch, RewardBatch
from grpo_debug.check.functions.subject import judged
from grpo_debug.check.report.readable import Report


def check_loss(adapter: Callable[[LossBatch], Any], *, ignore: Iterable[str] = ()) -> Report:
    """`adapter` passes our batch to your loss: `lambda b: loss(b.logp, b.old_logp, b.advantages, b.mask)`."""
    return judged(adapter, loss_rules.examine, ignore)


def check_advantages(adapter: Callable[[RewardBatch], Any], *, ignore: Iterable[str] = ()) -> Report:
    """`adapter` passes our batch to your function: `lambda b: advantages(b.rewards, b.group_size)`."""
    return judged(adapter, advantage_rules.examine, ignore)
