"""`verified` needs the whole gradient accounted for, and what it names was measured."""

import pytest
from harness import ROOT, check_source, edit

from grpo_debug.check.report.readable import Report

COPIER = (ROOT / "tests/cases/copier/trainer.py").read_text()


def test_a_correct_run_is_verified_with_its_numbers_and_evidence(tmp_path):
    report = check_source(tmp_path, edit(COPIER, ("1 + CLIP)", "1.28)")))
    expected = {"baseline": "mean", "divisor": "std", "epsilon": 1e-4, "clip_low": 0.8, "clip_high": 1.28}
    expected |= {"kl_form": "k3", "kl_coefficient": 0.05, "averaging": "token", "updates_per_rollout": 2}
    assert {name: report.algorithm[name] for name in expected} == expected
    assert (report.verdict, report.audit.updates, report.audit.residual < 1e-4) == ("verified", 6, True)
    assert list(report.evidence) == report.passed
    assert f"{report.audit.tokens:,} tokens in 6 updates" in str(Report(**vars(report))).splitlines()[-1]


def test_a_variance_is_not_called_a_std(tmp_path):
    report = check_source(tmp_path, edit(COPIER, ("rewards.std(1", "rewards.var(1")))
    assert (report.verdict, report.algorithm["divisor"]) == ("faulty", "variance")


def test_a_fault_that_is_ignored_is_not_verified(tmp_path):
    source = edit(COPIER, ("(rewards.std(1, keepdim=True) + 1e-4)", "rewards.std(1, keepdim=True)"))
    report = Report(**vars(check_source(tmp_path, source, ignore=["missing-epsilon"])))
    assert (report.verdict, report.exit_status) == ("unverified", 0)
    report.assert_clean("warning")
    with pytest.raises(AssertionError, match="missing-epsilon fails, and is ignored"):
        report.assert_clean("unverified")


@pytest.mark.parametrize(
    ("change", "link"),
    [
        (("        norm = nn", "        policy.head.weight.grad.mul_(2)\n        norm = nn"), "step"),
        (("optimizer.zero_grad()", "optimizer.zero_grad(); other = policy(ids[:1]).square().mean()"), "gradient"),
    ],
    ids=["gradients changed before the step", "a second loss"],
)
def test_a_link_that_is_missing_is_named(tmp_path, change, link):
    source = edit(
        COPIER,
        change,
        ("loss.backward()", "(loss + other).backward(retain_graph=True)" if link == "gradient" else "loss.backward()"),
    )
    report = check_source(tmp_path, source)
    assert (report.verdict, [gap.link for gap in report.gaps]) == ("unverified", [link])


def test_weights_that_are_new_tensors_at_each_step_are_not_blamed(tmp_path):
    source = """
import torch
torch.manual_seed(0)
weights, states = torch.randn(3, 5), torch.eye(3).repeat_interleave(4, 0)
for _ in range(4):
    arms = torch.multinomial((states @ weights).softmax(-1), 1)
    rewards = arms.view(3, 4).float()
    advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)
    leaf = weights.detach().requires_grad_()
    loss = -((states @ leaf).log_softmax(-1).gather(1, arms) * advantages).mean()
    weights = weights - 0.1 * torch.autograd.grad(loss, leaf)[0]
"""
    report = check_source(tmp_path, source)
    assert (report.findings, report.passed, [gap.link for gap in report.gaps]) == ([], [], ["step"])
