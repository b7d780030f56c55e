"""Reads the roles in a loss off its dataflow: scores, advantages, and what the scores are compared with."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from grpo_debug.check.capture import distributions, gradients, kinds
from grpo_debug.check.capture.sites import Site
from grpo_debug.check.capture.tape import Pick, Value, ancestors, descendants
from grpo_debug.check.measure import advantages
from grpo_debug.check.measure.advantages import Advantage, operands
from grpo_debug.check.measure.replay import as_array, at_start

_JOINS = ("add", "sub")


@dataclass(eq=False)
class Comparison:
    """Where the policy's scores meet another policy's: a log-ratio, a ratio, or the gap in a KL term."""

    result: Value
    ours: Value
    theirs: Value
    of_probabilities: bool
    with_itself: bool  # `theirs` is a copy of the very same scores


@dataclass(eq=False)
class Structure:
    values: list[Value]
    scores: list[Value]
    advantages: list[Advantage]
    guessed: bool = False  # no centring was seen, so the advantages were picked out by their looks
    comparisons: list[Comparison] = field(default_factory=list)
    ratios: list[Comparison] = field(default_factory=list)  # those that multiply an advantage
    normalised: bool = False  # raw scores have a log-sum-exp taken off them
    probability_use: Value | None = None  # where a probability stands in for a log-probability
    weighted_distance: Value | None = None  # where a KL estimator is multiplied by an advantage
    products: list[Value] = field(default_factory=list)  # where scores and advantages are multiplied
    corrections: list[Value] = field(default_factory=list)  # log-ratios of two frozen policies that weigh the tokens

    @cached_property
    def scored(self) -> set[Value]:
        return descendants([value for value in self.values if value not in self.in_rewards], self.scores)

    @cached_property
    def in_rewards(self) -> set[Value]:
        """The arithmetic behind the advantages. Detached scores may enter it, as a KL in the reward does."""
        behind = ancestors([advantage.value for advantage in self.advantages], at_start)
        return {
            value for value in behind if not value.requires_grad and value.name not in kinds.COPIES and not value.pick
        }

    @cached_property
    def weighted(self) -> set[Value]:
        return descendants(self.values, [advantage.value for advantage in self.advantages])

    @cached_property
    def policy(self) -> frozenset[int]:
        return frozenset().union(*map(addresses, self.scores))

    @cached_property
    def factors(self) -> int:
        """How many different denominators the scores are divided by, on their way to one advantage."""
        own = [ratio for ratio in self.ratios if _undetached(ratio.ours) is _undetached(self.ratios[0].ours)]
        return len({origin(ratio.theirs).site for ratio in own})


def _undetached(value: Value) -> Value:
    return value.inputs[0] if value.name == "detach" else value


def addresses(value: Value) -> frozenset[int]:
    return frozenset(value.source.weights) if value.source else frozenset()


def origin(value: Value) -> Value:
    """The pick, or failing that the network output, that `value` is a copy or a sum of."""
    behind = ancestors([value], lambda v: v.pick is not None or not v.floating)
    picks = [v for v in behind if v.pick is not None]
    return picks[-1] if picks else next((v for v in reversed(behind) if v.name == "network"), value)


def read(losses: list[Value], stepped: Collection[int], sampling: Collection[int]) -> Structure | None:
    """None if the loss holds no scores of tokens, or nothing that could be an advantage."""
    values = ancestors(losses, at_start)
    found = advantages.find(losses)
    scores, flowing = _policy_scores(values, found, stepped, sampling), set(gradients.flow(losses))
    # Scores that are taken with a gradient and only used detached are another policy's, if the rest make a surrogate.
    if 0 < len(live := [score for score in scores if score in flowing]) < len(scores):
        structure = _with_scores(values, live, found)
        if structure and structure.products:
            return structure
    return _with_scores(values, scores, found) if scores else None


def _with_scores(values: list[Value], scores: list[Value], found: list[Advantage]) -> Structure | None:
    structure = Structure(values, scores, found)
    if not found:
        structure.advantages, structure.guessed = advantages.guess(values, descendants(values, scores)), True
    if not structure.advantages:
        return None
    if demoted := _compare(structure):
        structure = Structure(values, [s for s in scores if s.site not in demoted], structure.advantages, not found)
        _compare(structure)
    _find_ratios(structure)
    _find_corrections(structure)
    return structure


def _policy_scores(
    values: list[Value], found: list[Advantage], stepped: Collection[int], sampling: Collection[int]
) -> list[Value]:
    still_logits = set(ancestors([v for v in values if v.name in kinds.SOFTMAXES], at_start))
    picks = [v for v in values if v.pick is not None and v not in still_logits]
    scores = [v for v in picks if v.requires_grad] or [v for v in values if _adopt_opaque_scores(v)]
    if not scores and found:  # nothing can learn, which is for a rule to say
        scores = [v for v in picks if v.site == picks[-1].site]

    def rank(value: Value) -> tuple[bool, bool]:
        return not addresses(value).isdisjoint(stepped), not addresses(value).isdisjoint(sampling)

    best = max(map(rank, scores), default=None)
    return [score for score in scores if rank(score) == best]


def _adopt_opaque_scores(value: Value) -> bool:
    """Log-probs that come straight out of a module or a fused kernel, with no logits on show."""
    if not value.requires_grad or value.inputs or value.data is None or value.size < 2:
        return False
    if value.op is None and value.source is not None:  # a parameter
        return False
    logp = value.data.detach().float()
    if (
        bool((logp > 1e-4).any())
        or not bool(logp.any())
        or distributions.mostly(distributions.log_normalise(logp, False)[1])
    ):
        return False
    ids = value.source.inputs if value.source else None
    fits = (
        ids is not None and not ids.is_floating_point() and ids.ndim == logp.ndim and ids.shape[:-1] == logp.shape[:-1]
    )
    tokens = ids[..., -logp.shape[-1] :] if ids is not None and fits and ids.shape[-1] >= logp.shape[-1] else None
    value.pick = Pick("log", True, tokens, logp)
    return True


@dataclass(frozen=True)
class _Stage:
    """A value that is still the scores and nothing else: moved about, masked or summed."""

    owners: frozenset[Site | None]
    probability: bool
    raw: bool = False


def _compare(structure: Structure) -> set[Site | None]:
    """Fill in the comparisons. Returns the sites of any scores that turn out to be another policy's."""
    weighted = descendants(structure.values, [advantage.value for advantage in structure.advantages])
    stages = {
        score: _Stage(frozenset([score.site]), score.pick.scale == "probability", not score.pick.normalised)
        for score in structure.scores
        if score.pick
    }
    spent: set[Value] = set()
    exits: Counter[Site | None] = Counter()
    rivals: list[tuple[_Stage, _Stage]] = []
    for value in structure.values:
        staged = [parent for parent in value.inputs if parent in stages]
        if value in stages or not value.floating or (value in structure.in_rewards and value not in weighted):
            continue
        if value in weighted or not spent.isdisjoint(value.inputs):
            spent.add(value)
            exits.update(owner for parent in staged for owner in stages[parent].owners)
            if staged and value.name == "mul" and value in weighted and stages[staged[0]].probability:
                structure.probability_use = value
            continue
        if not staged:
            continue
        stage = stages[staged[0]]
        if stage.raw and value.name in ("sub", "div") and any(parent.wide for parent in value.inputs):
            stages[value], structure.normalised = _Stage(stage.owners, stage.probability), True
        elif comparison := _as_comparison(value, stages):
            structure.comparisons.append(comparison)
            spent.add(value)
            exits.update(owner for parent in staged for owner in stages[parent].owners)
            if comparison.theirs in stages and stages[comparison.theirs].owners.isdisjoint(stage.owners):
                rivals.append((stages[comparison.ours], stages[comparison.theirs]))
        else:
            owners = stage.owners.union(*(stages[parent].owners for parent in staged[1:]))
            probability = value.name == "exp" or (stage.probability and value.name != "log")
            stages[value] = _Stage(owners, probability, stage.raw)
    # Of two passes with a gradient, the policy's is the one put to more uses.
    return {
        owner
        for first, second in rivals
        for owner in min((second, first), key=lambda stage: max(exits[owner] for owner in stage.owners)).owners
    }


def _as_comparison(value: Value, stages: dict[Value, _Stage]) -> Comparison | None:
    pair = operands(value) if value.name in ("sub", "div", "add", "kl_div") else None
    if pair is None or pair[0].size != pair[1].size or pair[1].data is None or pair[0].data is None:
        return None
    first_is_ours = pair[0] in stages and (pair[0].requires_grad or not (pair[1] in stages and pair[1].requires_grad))
    ours, theirs = pair if first_is_ours else pair[::-1]
    probability = stages[ours].probability
    if value.name == "add" and (theirs in stages or not theirs.picked):  # before any data is read off the device
        return None
    mine, other = as_array(ours.data), as_array(theirs.data)
    if value.name == "add":
        if np.nansum(mine) * np.nansum(other) >= 0:
            return None
    elif (
        theirs not in stages
        and not (theirs.picked and value.name != "div")
        and not _alike(value, theirs, mine, other, probability)
    ):
        return None
    return Comparison(value, ours, theirs, probability, theirs in stages)


def _alike(value: Value, theirs: Value, mine: np.ndarray, other: np.ndarray, probability: bool) -> bool:
    """Whether numbers of unknown descent look like scores, and not like a length or a constant."""
    if not (theirs.floating or (other <= 0).all()) or not other.any() or (theirs.wide and theirs.requires_grad):
        return False
    if probability:
        return theirs.picked or bool((other >= 0).all() and (other <= 1).all() and (other < 1).any())
    if value.name == "div" and not theirs.picked and np.nansum(mine) > 0:
        return False
    return bool(np.nansum(mine) * np.nansum(other) > 0)


def _find_corrections(structure: Structure) -> None:
    in_rewards = set(ancestors([advantage.value for advantage in structure.advantages], at_start)) | structure.weighted
    for value in structure.values:
        pair = operands(value) if value.name in ("sub", "div") and value not in structure.scored else None
        if pair is None or value in in_rewards or pair[0].size != pair[1].size or not any(side.picked for side in pair):
            continue
        if any(side.wide or side.data is None for side in pair) or (value.name == "div") != all(
            side.exponentiated for side in pair if side.picked
        ):
            continue
        # What is added to the advantages or to the loss, as a KL term may be, weighs nothing.
        factors = [
            v
            for v in structure.values
            if v.name not in _JOINS or not (v in structure.weighted or v in structure.scored)
        ]
        later = descendants(factors, [value], floats_only=False)
        if any(step.name == "mul" and step in structure.scored for step in later):
            structure.corrections.append(value)


def _weighted_distance(structure: Structure, gaps: list[Value]) -> Value | None:
    """The product that a log-ratio reaches only as k2 or k3: squared, or taken off its own exponential."""
    values = [value for value in structure.values if value not in structure.weighted]
    plain = descendants([v for v in values if v.name not in ("exp", "expm1")], gaps)
    raised = descendants(values, gaps) - plain
    distances = [
        value
        for value in values
        if (value.name in _JOINS and not plain.isdisjoint(value.inputs) and not raised.isdisjoint(value.inputs))
        or (value.name in ("pow", "square") and value.inputs[0] in plain)
    ]
    distances = [value for value in distances if value.requires_grad]  # without, it is a weight, as VESPO's is
    others = descendants([value for value in values if value not in distances], gaps)
    products = [value for value in structure.products if not others.isdisjoint(value.inputs)]
    reached = descendants(values, distances)
    return None if products else next((v for v in structure.products if not reached.isdisjoint(v.inputs)), None)


def _find_ratios(structure: Structure) -> None:
    values, weighted, scored = structure.values, structure.weighted, structure.scored
    carried: dict[Value, frozenset[Site | None]] = defaultdict(frozenset)
    carried.update({c.result: frozenset([c.result.site]) for c in structure.comparisons if c.result not in weighted})
    multiplied: set[Site | None] = set()
    for value in values:
        incoming = frozenset().union(*(carried[parent] for parent in value.inputs if parent in carried))
        if value not in weighted:
            if incoming and value.floating:
                carried[value] |= incoming
        elif value.name not in _JOINS and value.name not in kinds.COPIES:
            multiplied |= incoming
            if value.name == "mul" and any(parent in scored and parent not in weighted for parent in value.inputs):
                structure.products.append(value)
    ratios = [comparison for comparison in structure.comparisons if comparison.result.site in multiplied]
    for site in dict.fromkeys(ratio.theirs.site for ratio in ratios):
        if product := _weighted_distance(structure, [ratio.result for ratio in ratios if ratio.theirs.site == site]):
            structure.weighted_distance, ratios = product, [ratio for ratio in ratios if ratio.theirs.site != site]
    # Beside a real denominator, `logp - logp.detach()` only routes the gradient.
    real = [comparison for comparison in ratios if not comparison.with_itself]
    routing = [comparison for comparison in ratios if real and comparison.with_itself]
    structure.ratios = real or ratios
    structure.comparisons = [comparison for comparison in structure.comparisons if comparison not in routing]
    for ratio in structure.ratios:
        if ratio.of_probabilities and ratio.result.name != "div":
            structure.probability_use = ratio.result
