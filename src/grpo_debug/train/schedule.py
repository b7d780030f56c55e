"""The learning rate of each optimizer step. It depends on the step's number alone, so a resume needs no state."""

from __future__ import annotations

import math

from grpo_debug.train.config import Config


def rate(config: Config, updates_done: int) -> float:
    """As in transformers, a warm-up begins at 0 and a decay would reach its end one step after the last."""
    if updates_done < config.warmup_steps:
        return config.lr * updates_done / config.warmup_steps
    total = config.steps * config.epochs * config.minibatches
    spent = (updates_done - config.warmup_steps) / max(total - config.warmup_steps, 1)
    shares = {"constant": 1.0, "linear": 1 - spent, "cosine": (1 + math.cos(math.pi * spent)) / 2}
    return config.lr * (config.min_lr_share + (1 - config.min_lr_share) * shares[config.lr_schedule])
