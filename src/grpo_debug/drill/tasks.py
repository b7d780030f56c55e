"""The grader's own copy of each task, so that it need not believe the reward that a script reports."""

from __future__ import annotations

import statistics
from collections import defaultdict

from grpo_debug.check.model import Episode
from grpo_debug.drill.key import Key

_STOP = 3  # the sequence task's; it also pads
_LEAST_GAIN, _LEAST_COVERAGE = 0.15, 0.5


def reward(key: Key, episode: Episode) -> float | None:
    """None for a prompt that is not one of the task's."""
    prompt, tokens = episode.prompt, episode.tokens
    if key.template == "bandit":
        is_visitor = len(prompt) == len(tokens) == 1 and 0 <= prompt[0] < len(key.table)
        return 0.5 ** abs(tokens[0] - key.table[prompt[0]]) if is_visitor else None
    letters = [token for token in prompt if token != _STOP]
    if not letters or not 0 <= letters[-1] < len(key.table):
        return None
    wanted = [key.table[letters[-1]]] * len(letters) + [_STOP]
    written = tokens[: tokens.index(_STOP) + 1] if _STOP in tokens else tokens
    right = sum(ours == theirs for ours, theirs in zip(written, wanted, strict=False))
    return 0.75 * right / len(wanted) + 0.25 * 0.5 ** abs(len(written) - len(wanted))


def curve(key: Key, rollouts: list[list[Episode]]) -> list[float]:
    rewards = ([found for episode in rollout if (found := reward(key, episode)) is not None] for rollout in rollouts)
    return [statistics.fmean(found) for found in rewards if found]


def ends(rewards: list[float]) -> tuple[float, float]:
    """At the start, and over the last fifth."""
    return statistics.fmean(rewards[:3]), statistics.fmean(rewards[-max(len(rewards) // 5, 1) :])


def why_not_learnt(key: Key, rollouts: list[list[Episode]]) -> str | None:
    rewards = curve(key, rollouts)
    if not rewards:
        return "The samples could not be read as answers to the task. Feed the model the prompts as the script did."
    # What decides the answer: the visitor, or the last letter and the length.
    kinds = {
        (e.prompt[-1], e.prompt.count(_STOP) * (len(e.prompt) > 1)) for rollout in rollouts for e in rollout if e.prompt
    }
    first, last = ends(rewards)
    if last < first + _LEAST_GAIN:
        return (
            f"It does not learn: by the task's own reward, its samples went from {first:.2f} to {last:.2f}. "
            "Put back the number of rollouts and the learning rate, if you changed them."
        )
    if len(kinds) <= _LEAST_COVERAGE * (len(key.table) if key.template == "bandit" else len(key.table) ** 2):
        return "It trains on only a few of the task's prompts. Draw them as the script did."
    return None


def is_rigged(key: Key, rollouts: list[list[Episode]]) -> bool:
    """Whether the rewards that became advantages are not the task's. A group may be shifted by one of its own."""
    for rollout in rollouts:
        groups: dict[tuple[int, ...], list[tuple[float, float]]] = defaultdict(list)
        for episode in rollout:
            if episode.reward is not None and (ours := reward(key, episode)) is not None:
                groups[tuple(episode.prompt)].append((ours, episode.reward))
        for pairs in groups.values():
            shifts = [0.0, *(ours for ours, _ in pairs)]
            if not all(any(abs(ours - shift - theirs) < 1e-4 for shift in shifts) for ours, theirs in pairs):
                return True
    return False
