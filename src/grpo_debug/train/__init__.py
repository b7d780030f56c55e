"""A GRPO trainer. `loop.py` is the place to start reading."""

from grpo_debug.train.errors import TrainError
from grpo_debug.train.session import Result, train

__all__ = ["Result", "TrainError", "train"]
