"""Random numbers that depend only on the run's seed and on what they are for."""

from __future__ import annotations

import random

import numpy as np
import torch


def stream(*key: object) -> random.Random:
    return random.Random("/".join(map(str, key)))


def uniform(rows: int, columns: int, *key: object) -> torch.Tensor:
    return torch.rand(rows, columns, generator=torch.Generator().manual_seed(stream(*key).getrandbits(32)))


def reset_globals(*key: object) -> None:
    """For code that is not ours: a model's initialisation, and rewards that roll dice."""
    seed = stream(*key).getrandbits(32)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
