"""The parts of a recording. Times are microseconds of the clock, no two alike, and a parameter is known by a number."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from grpo_debug.check.model import Crash, Ending, FailOn, Location, TensorRole
from grpo_debug.check.recording.engines import Engine, Generated
from grpo_debug.check.recording.transcript import Transcript

Array = np.ndarray[Any, Any]

NONE = -1  # in an array of indices: no token, no draw or no slot
GREEDY, RANKED = DETERMINISTIC = ("argmax", "top-k selection")
IN_REWARD, ABSOLUTE = "k1 in the reward", "absolute log-ratio"
FEWEST_ENTRIES = 8  # of each distribution, that are kept even past the budget
MOST_UPDATES = 32  # measured in each rollout
SAME_NUMBER = 1e-5  # relative: a float64 and its copy in float32, after a little arithmetic
SAME_LOGP = 1e-3  # between two passes in float32, with a cache and without
SAME_SLOPE = 0.02  # temperatures that differ by less cannot be told from rounding in 16 bits
STRICT = "GRPO_DEBUG_STRICT"  # set it to see the traceback of a fault in the checker itself

WeightsKind = Literal["probabilities", "positive", "logits", "log-probs"]
Dependence = Literal["own", "group", "others"]
Selection = Literal["the policy's own probabilities", "chance"]


class UnknownError(Exception):
    """A fact could not be established. The message says why, in words fit for a report."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnknownError(reason)


def excuse(error: Exception) -> str:
    """The reason to give for a fact that could not be established."""
    if isinstance(error, UnknownError):
        return str(error)
    if os.environ.get(STRICT):
        raise error
    return f"the checker failed here ({type(error).__name__}: {error})"[:200]


@dataclass(eq=False)
class Place:
    """A call stack."""

    user: list[Location]  # innermost first
    library: Location | None = None  # set when a library did the work on the user's behalf

    @property
    def caller(self) -> Place:
        """Without the innermost line, which a comprehension has twice."""
        return Place([at for at in self.user[1:] if (at.file, at.line) != (self.user[0].file, self.user[0].line)])


Places = dict[str, Place]  # by the part that the line plays; one that nothing plays is left out
Where = list[tuple[Place | None, str]]  # with labels; the first that exists is a finding's location


def at(places: Places, **labels: str) -> Where:
    return [(places.get(part), label) for part, label in labels.items()]


@dataclass(eq=False)
class Weights:
    digests: dict[int, int]  # of each parameter's contents
    copied: Place | None = None  # where they were last overwritten, other than by an optimizer

    @cached_property
    def parameters(self) -> frozenset[int]:
        return frozenset(self.digests)

    @cached_property
    def contents(self) -> frozenset[int]:
        return frozenset(self.digests.values())


@dataclass(eq=False)
class Pass:
    """One call of a network."""

    weights: Weights
    place: Place
    inputs: Array | None  # what first met the weights: token ids or features
    dropout: Place | None
    rounding: float  # the coarsest machine epsilon in it
    time: int
    resumes: bool = False  # it was given a state that the same module had returned
    cut: Place | None = None  # where the script detached one of its activations
    severed: bool = False  # and this output was computed from what it detached


@dataclass(eq=False)
class Rows:
    """Distributions over a vocabulary, cut down to their likeliest entries."""

    ids: Array  # [rows, kept]
    logp: Array  # [rows, kept]
    support: Array  # [rows], how many entries have any probability
    vocabulary: int


@dataclass(eq=False)
class Tokens:
    """Flat arrays with one entry for each token."""

    ids: Array
    logp: Array
    rows: Rows | None  # None for a continuous distribution, or a scorer that shows no logits
    row: Array | None  # each token's distribution among `rows`
    source: Pass | None
    output_row: Array | None  # each token's distribution among those that the network returned
    output_rows: int  # how many it returned
    time: int
    places: Places


@dataclass(eq=False)
class Call(Tokens):
    """One call of a sampler."""

    method: str
    first: int  # the number of its first draw, counting through the whole run
    thread: int  # 0 for the one that trains
    follows: int  # the time of the latest draw that its input was made from
    logits: Array | None  # the network's own output at `rows.ids`, before any shaping
    plain_logp: Array | None  # of each token, under a plain softmax of that output
    weights_are: WeightsKind
    without_replacement: bool
    noise: Array | None = None  # some of what a Gumbel-max sampler added to the logits
    chance: int | None = None  # a digest of its random numbers, or of their generator's state
    lane: int = 0  # tells apart the threads and processes whose calls are pooled
    engine: Engine | None = None  # that reported these draws, which we did not see
    is_linked: bool = False  # it is known which draws its own go on from
    continues: Array | None = None  # for each, the one in the call before; None if they begin their sequences
    finishes: Array | None = None  # why its sequence ended here, as a place in `FINISHES`


@dataclass(eq=False)
class Reported:
    """One answer of an engine."""

    engine: Engine
    source: Pass  # with no weights, unless the engine runs the script's own model
    samples: list[Generated]


@dataclass(eq=False)
class Score(Tokens):
    """One selection of tokens' entries from a network's output."""

    shape: tuple[int, ...]
    normalised: bool
    is_probability: bool
    first_value: float  # as the script had it
    distortion: float  # how far its values typically are from the tokens' log-probs, as under label smoothing
    sharpness: float | None  # the factor that the script put on the module's logits
    is_fed_its_ids: bool = False  # a decoder was given the very ids that are scored, with no shift
    first_logp: float | None = None  # that goes with `first_value`, if the first token was not kept
    plain_logp: Array | None = None  # of each token without that factor, if it is not 1


@dataclass(eq=False)
class OtherPolicy:
    """The old or the reference policy, as a loss meets it."""

    source: Pass | None
    scores: list[Score]  # kept only where it differs from the policy
    places: Places


@dataclass(eq=False)
class Ratio:
    old: OtherPolicy
    log_ratio: Array  # for each token, as the script computed it
    with_itself: bool  # the denominator is a copy of the numerator
    attached: bool
    of_probabilities: bool
    is_quotient: bool
    per_token: bool  # the two are compared before any sum over tokens
    factors: int  # how many different ratios multiply one advantage


@dataclass(eq=False)
class Response:
    """A token's weight as a function of its ratio. Keys begin with the sign of the advantage."""

    alive_at_one: dict[int, bool]
    slope: float  # of log weight by log-ratio: 1 for a ratio, 0 with no `exp`, -1 upside down
    steepest: float  # over tokens: the sequence's length when log-ratios are summed
    curve: dict[tuple[int, float], float] = field(default_factory=dict)  # by log-ratio
    cuts: dict[tuple[int, int], float] = field(default_factory=dict)  # by direction: where the gradient stops
    bends: bool = False  # no cut, but far from 1 the weight is less than the ratio
    cap: float | None = None  # and there it stays the same
    pooled: bool = False  # one token's ratio changes the weight of others
    ignores_size: bool = False  # a large positive advantage counts as a small one, and a negative one does not
    dead_sign: int = 0  # an advantage of this sign gets no gradient at any ratio
    branched: bool = False  # the script branches on these values, so the curve may not be its own

    @property
    def is_summed(self) -> bool:
        """Some ratio holds the log-ratios of two tokens or more."""
        return self.steepest > 1.5 and self.pooled


# Each sampled KL form's pull on a token, by its log-ratio to the reference, for a coefficient of 1.
KL_PULLS: dict[str, Callable[[Any], Any]] = {
    "k3": lambda gap: -np.expm1(-gap),
    "k2 or ratio-weighted k3": lambda gap: gap,
    "k3, reversed": np.expm1,
}
Effect = Literal["pulls", "pushes", "detached", "zero-mean", "unknown"]


@dataclass(eq=False)
class Penalty:
    """A KL term."""

    reference: OtherPolicy
    estimator: str
    effect: Effect
    places: Places
    coefficient: float | None = None
    gap: float | None = None  # the largest difference of log-probs between policy and reference
    log_ratio: Array | None = None  # for each token, the policy's over the reference's
    stiffness: Array | None = None  # for each token, the pull for each unit of that, near 0
    reached: Array | None = None  # the tokens that it gives gradient to
    by_ratio: bool = False  # it is multiplied by the importance ratio
    pooled: bool = False  # one token's log-ratio changes the pull on others
    one_sided: bool = False  # in the reward, it ignores log-ratios of one sign
    is_old: bool = False  # the reference is the ratio's denominator


@dataclass(eq=False)
class Formula:
    """The lines that make advantages."""

    sign: int  # 1 for the reward less a baseline, -1 for the reverse, 0 with no centring
    divides: bool
    staged: bool  # its rewards were normalised already
    networks: frozenset[int]  # the parameters behind it, as a critic's are
    places: Places


@dataclass(eq=False)
class Pool:
    """The rewards that share a baseline."""

    rewards: list[float]


@dataclass(eq=False)
class Slot:
    """One advantage, and the reward that it was made from."""

    value: float
    reward: float
    formula: Formula
    time: int
    reward_time: int
    pool: Pool | None = None
    first: Slot | None = None  # where rewards are normalised twice, the first round
    terms: dict[str, float] = field(default_factory=dict)  # the numbers from Python that it is a weighted sum of
    moved_by: Dependence | None = None  # whose tokens change the reward, through tensors
    filled_in: float = 0.0  # the weight in its reward of the NaNs that were taken for numbers
    unshifted: float | None = None  # the reward before one of its group's was taken off them all, if one was

    @property
    def given(self) -> float:
        return self.reward if self.unshifted is None else self.unshifted


@dataclass(eq=False)
class Grading:
    """A line of the user's that gave numbers while it had samples in hand."""

    place: Place
    values: list[float] = field(default_factory=list)
    times: list[int] = field(default_factory=list)
    clues: list[dict[str, list[Array]]] = field(
        default_factory=list
    )  # by variable, the token ids that it may stand for
    feeds_rewards: bool = False  # its very floats were followed into them


@dataclass(eq=False)
class Tie:
    """What the script's advantage code makes of equal rewards."""

    outcome: Literal["finite", "guarded", "broken"]
    formula: Formula
    reward: float = 0.0
    result: str = ""  # what came out, when broken
    epsilon: float | None = None
    centred: bool | None = None  # whether equal rewards cancel


@dataclass(eq=False)
class TieTest:
    """The script's own test of a group's spread. A group that fails it may never reach a loss."""

    place: Place
    tied: bool


@dataclass(eq=False)
class Gradient:
    """The real gradient where it enters the network, against what the replayed token weights imply."""

    misfit: float  # the share of it that they, an exact KL and an entropy bonus leave over
    kl: tuple[str, float] | None = None  # with its coefficient
    entropy: float | None = None
    unnormalised: bool = False  # it is the gradient of raw logits
    shapeless: bool = False  # no KL or entropy term fits, even with a size of its own in each row
    elsewhere: Place | None = None  # another term that reaches the policy's weights


@dataclass(eq=False)
class Blowup:
    operation: str | None  # None: inside the network
    kind: str
    in_loss: bool  # False: the loss is finite, and its gradient is not
    from_tie: bool
    places: Places


@dataclass(eq=False)
class Backward:
    place: Place
    time: int
    finite: bool  # it ran, and left no NaN or inf
    stale: frozenset[int]  # parameters that still held an earlier step's gradient


@dataclass(eq=False)
class Movement:
    """Of the weights' entries that had a gradient in a step."""

    share: float  # that changed
    within_reach: float  # the share that a change the size of `peak_rate` would not be rounded off
    largest: float  # change
    peak_rate: float  # the learning rate once it has warmed up
    dtype: str
    from_zero: bool = False  # they were all in matrices of zeros, as a fresh adapter's are


@dataclass(eq=False)
class Step:
    place: Place
    time: int
    held: frozenset[int]
    with_gradient: frozenset[int]
    moved: frozenset[int]
    repeated: frozenset[int]  # parameters whose gradient the step before applied too
    learning_rate: float | None
    ascends: bool
    created: Place | None
    passed_over: frozenset[int] = frozenset()  # parameters with a gradient that this optimizer does not hold
    sizes: dict[int, float] = field(default_factory=dict)  # if there are any: every gradient's squared norm
    altered: float = 0.0  # the share of its gradient that is no multiple of what the backward pass gave
    turned: Place | None = None  # the line that left some parameter's gradient pointing elsewhere, or at 0
    starved: dict[int, Place] = field(default_factory=dict)  # held, and only ever used with no gradient: last, here
    starts_afresh: bool = False  # the optimizer keeps a state, and had none yet
    after_clip: float = 1.0  # the factor on its gradients since they were clipped
    finds_other_weights: bool = False  # than the step before left
    movement: Movement | None = None


@dataclass(eq=False)
class Clip:
    place: Place
    time: int
    limit: float
    held: frozenset[int]


@dataclass(eq=False)
class Whole:
    """What was counted of an update before it was cut down."""

    samples: list[int]  # in each micro-batch
    tokens: list[int]
    reached: Array  # the slots whose advantage some token gets


@dataclass(eq=False)
class Update:
    """The backward passes that one step applies. Arrays have one entry for each scored token.

    A token's weight is minus the derivative of the loss by its log-probability.
    """

    backwards: list[Backward]
    steps: list[Step]
    scores: list[Score]
    slots: list[Slot]
    guessed: bool  # no centring was seen, so the advantages were picked out by their looks
    is_weighted: bool  # the scores are multiplied by them
    weight: Array
    idle: Array  # the weight that is left with every advantage at 0
    resting: Array  # and with every other policy equal to this one as well
    unit: Array  # what an advantage of 1 adds at a ratio of 1: the mask and the averaging
    advantage: Array  # as it arrives, after whatever is done to it on the way
    slot: Array  # whose advantage that is
    blended: Array  # it gets several at once
    micro_batch: Array
    draw: Array  # the draw's number, where `traced`
    traced: Array  # the ids were followed here from the sampler
    places: Places
    complete: bool = True  # False: the script was cut off before its step might have come
    selection: Selection | None = None  # what a mask looks at, beside the tokens
    correction: Array | None = None  # a constant importance weight
    correction_has_floor: bool = False  # it is clamped from below, at more than 1
    ratio: Ratio | None = None
    response: Response | None = None
    penalties: list[Penalty] = field(default_factory=list)
    tie: Tie | None = None
    gradient: Gradient | None = None
    blowup: Blowup | None = None
    broadcast: list[tuple[int, ...]] = field(default_factory=list)  # two shapes, and their outer product's
    roles: list[TensorRole] = field(default_factory=list)
    unknown: dict[str, str] = field(default_factory=dict)  # why a part above could not be measured
    abandoned: int = 0  # scores from the same line that had a gradient, and reached no backward pass
    later: int = 0  # further updates on the same samples, which were only counted
    whole: Whole | None = None  # set if the arrays hold only a sample of its groups
    arrived: bool = False  # the advantages came ready-made, as from another process

    @property
    def has_both_signs(self) -> bool:
        """Gradient flows, and some tokens have advantages above 0 and some below."""
        values = np.array([slot.value for slot in self.slots])
        used = values if self.blended.any() else values[self.slot[self.slot != NONE]]
        return bool(self.unit.any() and (used > 0).any() and (used < 0).any())


@dataclass(eq=False)
class Failure:
    """What the tape says about the exception that ended the script."""

    places: Places
    lowest_weight: float | None = None  # of those that a sampler refused
    division: Formula | None = None  # an advantage was divided by a spread of 0
    operation: str | None = None  # where the NaN that was tripped over began
    inside_network: bool = False


@dataclass(eq=False)
class Stretch:
    """A later audit of a whole run, and what the earlier ones tell about it."""

    first: int  # its first rollout, counting from 1
    sound_from: int  # the first rollout of the latest audit that found nothing new
    cause: str = ""  # the change that set it off, with its rollout
    best: dict[str, list[float]] = field(default_factory=dict)  # by part, "" for the total: its best audit's values
    still: dict[str, int] = field(default_factory=dict)  # and for how many samples it has had one value since
    changed: Place | None = None  # a line that began to run, or to run otherwise, since the last sound audit
    engine_gap: float | None = None  # before any step
    follows_fault: bool = False
    is_queued: bool = False  # in an earlier audit, steps came between a draw and its first use
    lead_in: list[int] = field(default_factory=list)  # the backward passes before `first`, when only draws were kept
    blowup: Blowup | None = None  # seen between audits


@dataclass(eq=False)
class Course:
    """What became of one process of a whole run."""

    interval: int = 0  # in rollouts, between audits that nothing set off
    rollouts: int = 0
    audited: list[tuple[int, int]] = field(default_factory=list)  # the first and the last rollout of each audit
    tokens: int = 0  # in the later audits that were verified
    updates: int = 0
    residual: float = 0.0
    without_signal: int = 0  # audits
    unaudited: str = ""  # a change that came too late for one
    aside: str = ""  # why the checker stepped aside


@dataclass(eq=False)
class Recording:
    script: str
    on_policy: bool = False
    ignore: list[str] = field(default_factory=list)
    heed_comments: bool = True
    fail_on: FailOn = "error"
    ending: Ending = "stopped"
    rank: int = 0
    processes: int = 1
    calls: list[Call] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    clips: list[Clip] = field(default_factory=list)
    gradings: list[Grading] = field(default_factory=list)
    tie_tests: list[TieTest] = field(default_factory=list)
    places: Places = field(default_factory=dict)
    sought: dict[int, Place] = field(default_factory=dict)  # ids whose first place in the samples was looked for
    subject: Place | None = None  # the one function that is judged, if it ran in a harness
    backwards: int = 0
    sampler: TensorRole | None = None
    crash: Crash | None = None
    failure: Failure | None = None
    truncated: float = 0.0  # the share that a cast to whole numbers took off a factor of the loss
    unreadable: str | None = None  # why a loss was passed over
    has_gaps: bool = False  # a fault of ours lost something that the rules take to be complete
    remarks: list[str] = field(default_factory=list)
    lines: dict[str, dict[int, str]] = field(default_factory=dict)  # the source of every place, by file
    settings: list[Location] = field(default_factory=list)  # keywords and keys in the user's files, labelled by name
    transcript: Transcript | None = None
    untranscribed: str | None = None  # why there is none
    began: int = 0
    ended: int = 0
    is_open: bool = False  # its process was still running when this was written
    reported: list[Reported] = field(default_factory=list)
    # What this process made for no loss of its own, and another may have trained on:
    spare_slots: list[Slot] = field(default_factory=list)
    spare_ties: list[Tie] = field(default_factory=list)
    spare_gradings: list[Grading] = field(default_factory=list)
    stretch: Stretch | None = None
    course: Course | None = None  # a recording that has one holds nothing else
    sharers: int = 1  # once pooled: how many processes train on these draws

    @property
    def is_empty(self) -> bool:
        made = self.calls or self.reported or self.backwards or self.spare_slots or self.spare_gradings
        return not (made or self.failure or self.processes > 1)


def same_weights(first: Pass | None, second: Pass | None) -> bool | None:
    """Whether two passes ran on equal weights, in one network or in copies. None if unknown."""
    if first is None or second is None or not first.weights.digests or not second.weights.digests:
        return None
    return first.weights.contents <= second.weights.contents or second.weights.contents <= first.weights.contents


def parameters(source: Pass | None) -> frozenset[int]:
    return source.weights.parameters if source else frozenset()
