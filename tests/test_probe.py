"""The replay's measurements against values worked by hand, and what must not change them."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpo_debug.check.capture import taps
from grpo_debug.check.facts import groups
from grpo_debug.check.facts.run import Run
from grpo_debug.check.measure.replay import neutral_torch
from grpo_debug.check.request import Request
from grpo_debug.check.watch import Watch


@pytest.fixture(autouse=True)
def _analysis_conditions():
    with neutral_torch():
        yield


def record(loss_of, rewards, order=None, seed=0):
    """One rollout of a bandit with a context for each row of `rewards`."""
    torch.manual_seed(seed)
    rewards = torch.tensor(rewards)
    order = torch.arange(rewards.numel()) if order is None else torch.tensor(order)
    watch = Watch(Request(""), on_rollout=None)
    with taps.installed(watch.recorder):
        table = torch.randn(len(rewards), 11, requires_grad=True)
        arms = torch.multinomial(table.softmax(-1), rewards.shape[1], replacement=True)
        advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()[order]
        logp = table.log_softmax(-1).gather(1, arms).flatten()[order]
        loss_of(logp, advantages).backward()
    assert not watch.recorder.faults
    return Run(watch.finish("finished")).rollouts[0]


def clipped(low, high, start=1.0):
    def loss(logp, advantages):
        ratio = (logp - (logp.detach() - math.log(start))).exp()
        return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages).mean()

    return loss


# The weight is ratio * advantage / 2, except where the move has gone far enough in its own direction.
@pytest.mark.parametrize(("ratio", "weights"), [(1.5, [0, -1.5]), (0.5, [0.5, 0]), (1.1, [1.1, -1.1])])
def test_weights_are_those_worked_by_hand(ratio, weights):
    measured = record(clipped(0.2, 0.2, ratio), [[4.0, 0.0]]).updates[0].measured
    assert measured.advantage == pytest.approx([2, -2])
    assert measured.unit == pytest.approx([0.5, 0.5])
    assert measured.weight == pytest.approx(weights)
    assert measured.gradient.misfit < 1e-6


def test_a_gradient_that_the_tape_does_not_explain_is_a_misfit():
    def doubled_behind_our_back(logp, advantages):
        logp.register_hook(lambda gradient: 2 * gradient)
        return clipped(0.2, 0.2)(logp, advantages)

    assert record(doubled_behind_our_back, [[4.0, 0.0]]).updates[0].measured.gradient.misfit == pytest.approx(0.5)


@given(low=st.floats(0.01, 0.6), high=st.floats(0.01, 1.5))
def test_any_clip_range_is_recovered_though_nothing_was_clipped(low, high):
    cuts = record(clipped(low, high), [[1.0, 0.0, 0.5]]).updates[0].measured.response.cuts
    assert cuts == pytest.approx({(1, 1): 1 + high, (-1, -1): 1 - low}, rel=2e-3)


@given(data=st.data(), prompts=st.integers(1, 4), size=st.integers(2, 5), seed=st.integers(0, 99))
def test_groups_are_found_whatever_the_order_of_the_rows(data, prompts, size, seed):
    rewards = np.random.default_rng(seed).random((prompts, size)).tolist()
    order = data.draw(st.permutations(range(prompts * size)))
    found = groups.of(record(clipped(0.2, 0.2), rewards, order, seed))
    expected = {frozenset(range(start, start + size)) for start in range(0, prompts * size, size)}
    for partition in (found.by_pool, found.by_prompt):
        assert {frozenset(sample.draws[0] for sample in members) for members in partition.values()} == expected
    assert [sample.slot.reward for sample in sorted(found.samples, key=lambda s: s.draws[0])] == pytest.approx(
        np.ravel(rewards)
    )
