from harness import ROOT, check_source, edit

SCRIPT = (ROOT / "tests/scripts/trl_grpo.py").read_text()
BROKEN = """
class Mine(GRPOTrainer):
    def _compute_loss(self, model, inputs):
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
        seen = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1)
        logp = self._get_per_token_logps_and_entropies(model, ids, seen, inputs["completion_ids"].size(1))[0]
        ratio, gain = (logp - logp.detach()).exp(), inputs["advantages"][:, None]
        objective = torch.max(ratio * gain, ratio.clamp(0.8, 1.2) * gain)
        return -(objective * inputs["completion_mask"]).sum() / inputs["completion_mask"].sum()


trainer = Mine(
"""


def test_trl_gets_no_finding_and_is_really_checked(tmp_path):
    report = check_source(tmp_path, SCRIPT)
    assert (report.findings, report.exit_status) == ([], 0)
    assert {entry.reason for entry in report.not_checked} == {"the loss has no KL term"}
    assert report.recognised["clip"] == "0.8 to 1.2"


def test_trl_with_a_reference_accumulation_and_reuse(tmp_path):
    options = (
        "per_device_train_batch_size=8, gradient_accumulation_steps=2, num_iterations=2, beta=0.04, temperature=0.7"
    )
    report = check_source(tmp_path, edit(SCRIPT, ("per_device_train_batch_size=16", options)))
    assert [(finding.check, finding.level) for finding in report.findings] == [("update-within-batch", "note")]
    assert report.not_checked == []
    assert report.recognised["kl"] == "k2 or ratio-weighted k3, coefficient 0.04"


def test_a_subclass_with_a_broken_loss_is_caught(tmp_path):
    source = edit(SCRIPT, ("trainer = GRPOTrainer(\n", BROKEN))
    (finding,) = check_source(tmp_path, source).findings
    assert finding.check == "broken-clip"
    assert "torch.max(" in source.splitlines()[finding.location.line - 1]
