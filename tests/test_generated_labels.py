import multiprocessing
import re
import sys

import pytest
from generated import labelled_mutants, mutants, proven_rewrites, rewrites
from generated.gradients import changes, same, trace

# It updates by hand, since the first use of an optimizer costs a second of imports.
SCRIPT = """
import torch

torch.manual_seed(0)
theta = torch.randn(3, 5, requires_grad=True)
for step in range(10):
    arms = torch.multinomial(theta.softmax(-1), 8, replacement=True)
    rewards = arms * torch.tensor([[0.1], [1.0], [3.0]])
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    mask = torch.arange(8) < torch.tensor([[8], [6], [5]])
    loss = -(advantages * theta.log_softmax(-1).gather(1, arms) * mask).mean()
    loss.backward()
    with torch.no_grad():
        theta -= 0.5 * theta.grad
    theta.grad = None
"""
ADVANTAGE, MASK, LOSS, BACKWARD = 9, 10, 11, 12  # lines


@pytest.fixture(scope="module", autouse=True)
def original():
    if "harness" not in sys.modules:  # it sets a longer list, which must stand
        multiprocessing.set_forkserver_preload(["torch", "pytest"])
    return trace(SCRIPT)


def test_a_rescaled_loss_is_no_change_though_later_samples_differ(original):
    rescaled = trace(SCRIPT.replace("loss.backward()", "(20 * loss).backward()"))
    assert len(original.gradients) == 3
    assert not changes(original, rescaled)
    assert not same(original, rescaled)
    assert same(original, rescaled, scale=20)


@pytest.mark.parametrize(
    ("old", "new", "update"),
    [(".std(", ".var(", 0), ("loss = -", "loss = ", 0), ("loss = -", "loss = (step != 1) * -", 1)],
)
def test_a_change_is_found_in_the_update_where_it_starts(original, old, new, update):
    assert changes(original, trace(SCRIPT.replace(old, new)))[0] == update


def test_zero_gradients_prove_nothing():
    late = SCRIPT.replace("loss = -", "loss = (step > 0) * -")
    assert not same(trace(late), trace(late.replace(".std(", ".var(")))


def test_a_wanted_script_must_run_to_its_end():
    late_crash = SCRIPT + "raise ValueError"
    assert trace(late_crash)
    assert trace(late_crash, wanted=bool) is None
    assert trace(SCRIPT, wanted=bool)


def test_a_script_that_differs_from_itself_is_refused():
    with pytest.raises(ValueError, match="seed all"):
        labelled_mutants(SCRIPT.replace("torch.manual_seed(0)", "torch.seed()"))


def test_mutants_edit_one_line_of_the_advantage_the_mask_or_the_loss():
    touched = set()
    for mutant in mutants(SCRIPT):
        lines = zip(SCRIPT.splitlines(), mutant.source.splitlines(), strict=True)
        assert [number for number, (old, new) in enumerate(lines, 1) if old != new] == [mutant.line]
        touched.add(mutant.line)
    assert touched == {ADVANTAGE, MASK, LOSS, BACKWARD}


@pytest.mark.parametrize("make", [mutants, rewrites])
def test_names_are_distinct_file_names_that_no_seed_changes(make):
    first, second = list(make(SCRIPT)), list(make(SCRIPT, seed=1))
    assert len({variant.name for variant in first}) == len(first)
    assert all(re.fullmatch(r"L\d+c\d+-\d+_\w+", variant.name) for variant in first)
    assert first == list(make(SCRIPT))
    assert first != second
    sources = {variant.name: variant.source for variant in first}
    assert all(sources.get(variant.name, variant.source) == variant.source for variant in second)


def test_only_mutants_that_turn_the_gradient_are_kept(monkeypatch):
    kinds = ("advantage_std_to_var", "loss_mean_to_sum")  # a bug and a rescaling
    candidates = [mutant for mutant in mutants(SCRIPT) if mutant.name.endswith(kinds)]
    crash = candidates[0]._replace(name="crash", source=SCRIPT.replace(".std(", ".var(") + "raise ValueError")
    monkeypatch.setattr("generated.mutants", lambda *_: [*candidates, crash])
    assert len(candidates) == 2
    assert [(m.name, m.first_change) for m in labelled_mutants(SCRIPT)] == [("L9c62-90_advantage_std_to_var", 0)]


def test_only_rewrites_that_keep_the_gradient_are_proven(monkeypatch):
    # The one-hot pick assumes one token a row, so here it is wrong.
    kinds = ("std_as_norm", "loss_as_its_triple", "seeds_plus_1", "gather_as_one_hot_product")
    candidates = [rewrite for rewrite in rewrites(SCRIPT) if rewrite.name.endswith(kinds)]
    monkeypatch.setattr("generated.rewrites", lambda *_: candidates)
    assert len(candidates) == 4
    assert {rewrite.name.split("_", 1)[1] for rewrite in proven_rewrites(SCRIPT)} == set(kinds[:3])
