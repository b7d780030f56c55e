"""What a script drew, as plain sequences, for a judge who knows the task."""

from __future__ import annotations

import hashlib

import numpy as np

from grpo_debug.check.analysis import groups
from grpo_debug.check.analysis.run import Rollout
from grpo_debug.check.analysis.sequences import Sequences, inputs_of
from grpo_debug.check.capture.draws import DETERMINISTIC
from grpo_debug.check.capture.tape import Period
from grpo_debug.check.model import Episode


def of(period: Period, rollout: Rollout | None) -> list[Episode]:
    """Without greedy decoding, which is evaluation. With `rollout`, the analysis of the period, rewards are known."""
    if not period.draws:
        return []
    sequences = rollout.sequences if rollout and rollout.sequences.calls == period.draws else Sequences(period.draws)
    samples = groups.of(rollout).samples if rollout and rollout.sequences is sequences else []
    rewards = {sequences.first_of(s.draws[0]): s.reward for s in samples if s.sure and np.isfinite(s.reward)}
    found: dict[int, Episode] = {}
    prompts: dict[int, dict[int, list[int]]] = {}
    for draw, token in enumerate(sequences.token.tolist()):
        first, call = sequences.first_of(draw), int(sequences.call[draw])
        if first == draw and sequences.calls[call].method not in DETERMINISTIC:
            if call not in prompts:
                prompts[call] = _prompts(sequences, call)
            found[draw] = Episode(prompts[call].get(draw, []), [], rewards.get(draw))
        if first in found:
            found[first].tokens.append(token)
    return list(found.values())


def fingerprints(rollout: Rollout) -> list[tuple[str, float]]:
    """For each trained call of the sampler, a digest of its tokens, and their log-probability."""
    calls = dict.fromkeys(call for update in rollout.updates for call in update.calls)
    return [
        (
            hashlib.sha256(call.tokens.cpu().numpy().tobytes()).hexdigest()[:16],
            float(np.nan_to_num(call.logp.sum().item())),
        )
        for call in calls
    ]


def _prompts(sequences: Sequences, call: int) -> dict[int, list[int]]:
    """The ids behind each draw of a call, where they can be told."""
    draws, inputs = list(range(*sequences.offsets[call : call + 2])), inputs_of(sequences.calls[call].source)
    if inputs is None or inputs.dtype.kind == "f":
        return {}
    known = {draw: context.tolist() for draw in draws if (context := sequences.context(draw)) is not None}
    if known:
        return known
    # The logits were repeated after the network. Distinct distributions still come in the order of distinct prompts.
    distinct = list(dict.fromkeys(map(tuple, inputs.reshape(len(inputs), -1).tolist())))
    labels = sequences.prompts(draws)
    fits = len(distinct) == max(labels) + 1
    return {draw: list(distinct[label]) for draw, label in zip(draws, labels, strict=True)} if fits else {}
