"""What a script drew, as plain sequences, for a judge who knows the task."""

from __future__ import annotations

import hashlib

import numpy as np

from grpo_debug.check.facts import groups
from grpo_debug.check.facts.draws import Draws
from grpo_debug.check.facts.run import Rollout
from grpo_debug.check.model import Episode
from grpo_debug.check.recording.schema import DETERMINISTIC


def of(draws: Draws, rollouts: list[Rollout]) -> list[list[Episode]]:
    """Batch by batch, without greedy decoding, which is evaluation. Rewards are known in the rollouts given."""
    samples = [sample for rollout in rollouts for sample in groups.of(rollout).samples if sample.sure]
    rewards = {sample.first_draw: sample.slot.reward for sample in samples if np.isfinite(sample.slot.reward)}
    found: dict[int, list[Episode]] = {}
    for number, call in enumerate(draws.calls):
        if call.method not in DETERMINISTIC and draws.start[call.first] == call.first:
            prompts = _prompts(draws, number)
            for draw in draws.span(number).tolist():
                episode = Episode(prompts.get(draw, []), draws.token[draws.lane(draw)].tolist(), rewards.get(draw))
                found.setdefault(int(draws.batch[draw]), []).append(episode)
    return list(found.values())


def fingerprints(rollout: Rollout) -> list[tuple[str, float]]:
    """For each trained call of the sampler, a digest of its tokens, and their log-probability."""
    calls = dict.fromkeys(call for update in rollout.updates for call in update.calls)
    return [
        (hashlib.sha256(call.ids.tobytes()).hexdigest()[:16], float(np.nan_to_num(call.logp.sum()))) for call in calls
    ]


def _prompts(draws: Draws, call: int) -> dict[int, list[int]]:
    """The ids behind each draw of a call, where they can be told."""
    span, source = draws.span(call).tolist(), draws.calls[call].source
    if source is None or source.inputs is None or source.inputs.dtype.kind == "f":
        return {}
    known = {draw: context.tolist() for draw in span if (context := draws.context(draw)) is not None}
    if known:
        return known
    # The logits were repeated inside the network. Distinct distributions still come in the order of distinct prompts.
    distinct = list(dict.fromkeys(map(tuple, source.inputs.reshape(len(source.inputs), -1).tolist())))
    labels = draws.prompts(span)
    fits = len(distinct) == max(labels) + 1
    return {draw: list(distinct[label]) for draw, label in zip(span, labels, strict=True)} if fits else {}
