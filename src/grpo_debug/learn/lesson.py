"""A topic together with one run of its experiment."""

from __future__ import annotations

from dataclasses import dataclass

from grpo_debug.figures.model import Figure
from grpo_debug.learn.experiments import EXPERIMENTS, lab
from grpo_debug.learn.experiments.base import Measurements
from grpo_debug.learn.topics import TOPICS, Topic

NOT_SHOWN = "Not borne out with this seed"


@dataclass(frozen=True)
class Lesson:
    topic: Topic
    seed: int
    setup: str
    measurements: Measurements
    figures: list[Figure]
    claims: dict[str, bool]  # each claim's text, and whether this run bears it out


@dataclass(frozen=True)
class CheckCard:
    """A check's explanation, for the head of its topic's lesson."""

    id: str
    level: str
    rows: list[tuple[str, str]]


def run(topic: str, seed: int) -> Lesson:
    experiment = EXPERIMENTS[topic]
    with lab.one_thread():
        found = experiment.measure(seed)
    claims = {claim.text: bool(claim.holds(found)) for claim in experiment.claims.values()}
    return Lesson(TOPICS[topic], seed, experiment.setup, found, experiment.figures(found), claims)
