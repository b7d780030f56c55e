"""A sampler in a thread that `threading` did not start is as far out of sight as vLLM or a server."""

import pytest
from harness import ROOT, check_source, edit

from grpo_debug.check.facts.unseen import REASON
from grpo_debug.check.rules import RULES

UNSEEN = edit(
    (ROOT / "tests/cases/copier/trainer.py").read_text(),
    ("import copy\n", "import copy\nfrom elsewhere import unseen\n"),
    ("speak(actor, prompts)", "unseen(speak, actor, prompts)"),
)
# Without the samples, no reward can be tied to its own; and this loss has no importance weight.
UNTOLD = ("advantage-misaligned", "wrong-importance-weight")
STILL_PASSED = [check for check, rule in RULES.items() if not rule.needs_draws and check not in UNTOLD]


def test_all_but_the_sampling_checks_still_run(tmp_path):
    report = check_source(tmp_path, UNSEEN)
    assert [(finding.check, finding.level) for finding in report.findings] == [("update-within-batch", "note")]
    assert (report.exit_status, report.rollouts, report.updates) == (0, 3, 6)
    assert (report.verdict, report.gaps[0].reason) == ("unverified", REASON)
    assert {entry.reason for entry in report.not_checked if RULES[entry.check].needs_draws} == {REASON}
    assert report.passed == STILL_PASSED
    assert [report.recognised[part] for part in ("sampler", "group_size", "clip")] == [
        "out of sight",
        "6",
        "0.8 to 1.2",
    ]


@pytest.mark.parametrize(
    ("check", "edits"),
    [
        ("missing-epsilon", [(" + 1e-4", "")]),
        ("wrong-grouping", [("rewards.mean(1, keepdim=True)", "rewards.mean()")]),
        ("wrong-grouping", [("repeat_interleave(GROUP, 0)", "repeat(GROUP, 1)")]),
        ("advantage-misaligned", [("advantages[rows]", "advantages[rows, 0]"), ("5, 4, 6", "5, 5, 6")]),
        ("no-baseline", [("rewards - rewards.mean(1, keepdim=True)", "rewards + 1")]),
        pytest.param("no-signal", [("return sum(", "return 0.0 * sum(")], marks=pytest.mark.slow),
        ("broken-clip", [("torch.min", "torch.max")]),
        ("ratio-not-exp", [("(new - old[rows]).exp()", "new - old[rows]")]),
        ("old-logprob-recomputed", [("old[rows]", "new.detach()")]),
        ("broken-clip", [("1 + CLIP) * gain)", "1 + CLIP))")]),
        ("wrong-old-policy", [("old = score(actor, ids)", "old = torch.tensor((1.3 * score(actor, ids)).tolist())")]),
        ("kl-sign", [("BETA * kl -", "-BETA * kl -")]),
        ("kl-to-old", [("anchor[rows]", "old[rows]")]),
        ("stale-gradients", [("        optimizer.zero_grad()\n", "")]),
        ("dropout-active", [("Dropout(0.0)", "Dropout(0.2)")]),
        ("not-a-logprob", [("    table = table.log_softmax(-1)\n", "")]),
    ],
)
def test_a_fault_is_found_and_no_other(tmp_path, check, edits):
    report = check_source(tmp_path, edit(UNSEEN, *edits))
    assert [finding.check for finding in report.findings if finding.level != "note"] == [check]


def test_supervised_training_is_still_nothing_to_judge(tmp_path):
    source = edit(UNSEEN, ("BETA * kl - surrogate", "-new * torch.rand(len(new), 1)"))
    assert check_source(tmp_path, source).exit_status == 3


@pytest.mark.parametrize(
    "printed",
    [
        ("    rewards =", "    speak(actor, prompts[:2])\n    rewards ="),
        ("for _rollout", "speak(actor, torch.tensor([[2, 3]]))\nfor _rollout"),
    ],
    ids=["every rollout", "once"],
)
def test_a_sample_that_is_drawn_only_to_be_printed_changes_nothing(tmp_path, printed):
    report = check_source(tmp_path, edit(UNSEEN, printed))
    assert ([finding.check for finding in report.findings], report.rollouts) == (["update-within-batch"], 3)
    assert report.passed == STILL_PASSED


@pytest.mark.parametrize(("averaged", "faults"), [("group", []), ("everyone", ["wrong-grouping"])])
def test_advantages_made_from_floats(tmp_path, averaged, faults):
    start, end = UNSEEN.index("    rewards = "), UNSEEN.index("    with torch.no_grad():\n        old")
    floats = f"""    everyone, advantages = [earn(row) for row in ids.tolist()], []
    for first in range(0, len(everyone), GROUP):
        group = everyone[first : first + GROUP]
        mean = statistics.fmean({averaged})
        advantages += [reward - mean for reward in group]
    advantages = torch.tensor(advantages)[:, None]
"""
    report = check_source(tmp_path, "import statistics\n" + UNSEEN[:start] + floats + UNSEEN[end:])
    assert [finding.check for finding in report.findings if finding.level != "note"] == faults
    assert report.recognised["updates_per_rollout"] == "2"
