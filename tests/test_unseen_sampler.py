"""A sampler in another thread is as far out of sight as vLLM or a server."""

import pytest
from harness import ROOT, check_source, edit

from grpo_debug.check.analysis.unseen import REASON
from grpo_debug.check.rules import RULES

UNSEEN = edit(
    (ROOT / "tests/cases/copier/trainer.py").read_text(),
    ("import copy\n", "import copy\nfrom concurrent.futures import ThreadPoolExecutor\n"),
    ("speak(actor, prompts)", "ThreadPoolExecutor().submit(speak, actor, prompts).result()"),
)


def test_all_but_the_sampling_checks_still_run(tmp_path):
    report = check_source(tmp_path, UNSEEN)
    assert [(finding.check, finding.level) for finding in report.findings] == [("update-within-batch", "note")]
    assert (report.exit_status, report.rollouts, report.updates) == (0, 3, 6)
    assert {entry.reason for entry in report.not_checked} == {REASON}
    assert report.passed == [check for check, rule in RULES.items() if not rule.needs_draws]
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
        ("no-signal", [("return sum(", "return 0.0 * sum(")]),
        ("broken-clip", [("torch.min", "torch.max")]),
        ("ratio-not-exp", [("(new - old[rows]).exp()", "new - old[rows]")]),
        ("old-logprob-recomputed", [("old[rows]", "new.detach()")]),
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
