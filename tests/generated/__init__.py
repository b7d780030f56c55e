"""Variants of any GRPO script, made by program and labelled by their real gradient.

Every run is forked from multiprocessing's fork server. The caller sets its preload, once: without PRELOAD there, each
run pays seconds for its imports.
"""

import functools
import itertools

import numpy as np

from .gradients import changes, same, trace
from .mutants import mutants
from .rewrites import rewrites

# Optimizers import torch._dynamo on first use, and transformers loads each model lazily.
PRELOAD = [
    *"torch torch._dynamo accelerate peft".split(),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "qwen2")),
]


def labelled_mutants(source, limit=45, seed=0):
    """Mutants that change the gradient and run to the end. Each costs a whole run; `limit=None` gives them all."""
    original = _original(source)

    def labelled():
        for variant in mutants(source, seed):
            if other := trace(variant.source, functools.partial(changes, original)):
                yield variant._replace(first_change=changes(original, other)[0])

    return itertools.islice(labelled(), limit)


def proven_rewrites(source, limit=None, seed=0):
    """Rewrites that run to the end and, unless they draw other samples, keep the gradient."""
    original = _original(source)
    proven = (v for v in rewrites(source, seed) if trace(v.source, functools.partial(_proven, v, original)))
    return itertools.islice(proven, limit)


def _proven(variant, original, other):
    if not variant.keeps_stream:
        return np.isfinite(other.gradients).all() and np.any(other.gradients)
    # The clip and the KL term are idle in the first update, so the later ones must agree as well.
    return same(original, other, variant.scale) and not changes(original, other)


@functools.lru_cache(maxsize=32)
def _original(source):
    first, second = trace(source), trace(source)
    if not (first and second):
        raise ValueError("The script must run and update its weights before variants can be made of it.")
    # Otherwise every mutant would seem to change the gradient.
    if not same(first, second) or changes(first, second):
        raise ValueError("The script must give the same nonzero gradient in every run: seed all its generators.")
    return first
