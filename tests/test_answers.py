"""Answers as people type them."""

import contextlib
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_debug.learn.answers import Choice, Line, Number, Words
from grpo_debug.learn.expression import UnclearError
from grpo_debug.learn.questions import BANK
from grpo_debug.learn.subject import Subject

CHOICE = Choice(["Above 0", "Below 0", "0"], 1)


@pytest.mark.parametrize(
    "typed",
    [
        "0.5",
        "0,5",
        ",5",
        ".5",
        " 1 / 2 ",
        "50%",
        "50 %",
        "5e-1",
        "+0.5",
        "0.5.",
        "½",
        "half",
        "0.5x",
        "0.5 (half of them)",
        "0.5, since it is fair",
        "~0.5",
        "x = 0.5",
        "1/√4",
    ],
)
def test_a_number(typed):
    assert (Number(0.5).judge(typed), Number(0.6).judge(typed), Number(-0.5).judge(typed)) == (True, False, False)


@pytest.mark.parametrize(
    "typed", ["B", "b)", " (b) ", "b.", "option B", "I think b", "b, it's minus the KL", "b) Below 0", "below 0"]
)
def test_a_choice(typed):
    assert CHOICE.judge(typed)
    assert not Choice(CHOICE.options, 0).judge(typed)


@pytest.mark.parametrize(
    ("key", "typed"),
    [
        *((Number(1), typed) for typed in ["", "b", "1 or 2", "1/0", "nan", "1 2", "1,2,3", "9**9**9**9"]),
        *((CHOICE, typed) for typed in ["", "d", "a or b", "a, or b", "a) Below 0", "a lot", "2"]),
        *((Line([4], [3, 4]), typed) for typed in ["", "9", "3 4", "²"]),
        (Words("", ()), "maybe"),
    ],
)
def test_what_is_unclear_is_asked_again_and_not_marked(key, typed):
    with pytest.raises(UnclearError):
        key.judge(typed)


FORMULAS = {
    "advantage": (
        [
            "A_i = (r_i - mean(r)) / (std(r) + ε)",
            "(r - r.mean()) / (r.std() + 1e-8)",
            "(rewards - rewards.mean(dim=-1, keepdim=True)) / rewards.std(-1).clamp(min=eps)",
            "(r-mean(r))/(sqrt(sum((r-mean(r))^2)/(len(r)-1))+eps)",
            "c = r - mean(r); A = c / [sqrt(mean(c²)) + eps]",
            "(r - sum(r)/len(r)) / sqrt(var(r) + eps^2)",
        ],
        [
            "(r - mean(r)) / std(r)",
            "(r - mean(r)) / std(r) + eps",
            "(r - mean(r)) / (var(r) + eps)",
            "(r-mean(r))/(std(r)+1)",
        ],
    ),
    "clipped-loss": (
        [
            "max(-ρ·A, -clip(ρ, 1-ε, 1+ε) A)",
            "-torch.min(ratio*A, torch.clamp(ratio, 0.8, 1.2)*A)",
            "-where(A > 0, min(ratio, 1+eps), max(ratio, 1-eps))*A",
        ],
        [
            "min(ratio*A, clip(ratio,1-eps,1+eps)*A)",
            "-clip(ratio,1-eps,1+eps)*A",
            "-min(ratio, clip(ratio,1-eps,1+eps))*A",
            "-ratio*A",
        ],
    ),
    "ratio": (
        ["e^(logp - old_logp)", "exp(logp)/exp(old_logp)", "(logp - old_logp).exp()"],
        ["logp - old_logp", "logp/old_logp", "exp(old_logp-logp)"],
    ),
    "k3": (
        [
            "expm1(ref_logp - logp) + logp - ref_logp",
            "exp(d)-d-1, d=ref_logp-logp",
            "k3 = e^d - d - 1 where d = ref_logp - new_logp",
        ],
        ["logp - ref_logp", "exp(logp-ref_logp) - (logp-ref_logp) - 1"],
    ),
    "masked-mean": (
        ["(x*mask).sum()/mask.sum()", "x[mask].mean()", "mean(x[mask == 1])"],
        ["mean(x*mask)", "sum(x)/sum(mask)"],
    ),
    "softmax": (["softmax(z/T)", "F.softmax(logits / T, dim=-1)"], ["z/sum(z)", "softmax(z)", "softmax(z)/T"]),
    "norm-clip": (
        ["g*c/max(c, norm(g))", "g*min(1,c/|g|)", "g * (c / g.norm(2)).clamp(0, max=1)"],
        ["clip(g,-c,c)", "g*c/norm(g)"],
    ),
    "leave-one-out": (["G/(G-1) (r - mean(r))"], ["r - mean(r)"]),
    "td-error": (["r - v + gamma v_next"], ["r + v_next - v", "r + gamma*(v_next - v)"]),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_any_equivalent_formula_passes_and_near_misses_fail(name):
    right, wrong = FORMULAS[name]
    for seed in range(20):
        key = BANK[f"formula/{name}"].make(Random(seed), Subject()).key
        assert [typed for typed in right + wrong if key.judge(typed)] == right


@pytest.mark.parametrize(
    "typed", ["open('made', 'w')", "r.__class__", "r.tofile('made')", "[x for x in r]", "(" * 250, "r" * 999]
)
def test_a_formula_is_never_run(typed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UnclearError):
        BANK["formula/advantage"].make(Random(0), Subject()).key.judge(typed)
    assert not list(tmp_path.iterdir())


PIECES = st.sampled_from([*"r()+-*/^,.=<%1 0e\0√", "mean", "min", "eps", "clip", "where", "dim=", "1e999"])


@given(st.text(max_size=12) | st.lists(PIECES, max_size=12).map("".join))
def test_anything_typed_is_judged_or_asked_again(typed):
    for key in (Number(1), CHOICE, Line([1], [1, 2]), BANK["formula/advantage"].make(Random(0), Subject()).key):
        with contextlib.suppress(UnclearError):
            assert key.judge(typed) in (True, False)
