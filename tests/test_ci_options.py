"""SARIF, `--fail-on`, and settings in pyproject.toml."""

import json

import pytest
from harness import ROOT, edit, invoke

from grpo_debug.check.model import Crash, Report
from grpo_debug.check.report import sarif

COPIER = (ROOT / "tests/cases/copier/trainer.py").read_text()


def test_settings_come_from_the_project_and_flags_override_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my src").mkdir()
    source = edit(COPIER, ("/ mask.sum()", "/ mask[rows].sum()"))
    (tmp_path / "my src/train.py").write_text(source)
    settings = 'fail-on = "warning"\nformat = "sarif"\non_policy = true\nignore = ["kl-sign"]\nrollouts = 2'
    (tmp_path / "pyproject.toml").write_text(f"[tool.grpo-debug]\n{settings}")

    (run,) = json.loads(invoke("check", "my src/train.py", "--no-on-policy", status=1).stdout)["runs"]
    assert [(r["ruleId"], r["level"]) for r in run["results"]] == [
        ("uneven-normalization", "warning"),
        ("update-within-batch", "note"),
    ]
    assert all(run["tool"]["driver"]["rules"][r["ruleIndex"]]["id"] == r["ruleId"] for r in run["results"])
    place = run["results"][0]["locations"][0]["physicalLocation"]
    assert place["artifactLocation"]["uri"] == "my%20src/train.py"
    assert "mask[rows].sum()" in source.splitlines()[place["region"]["startLine"] - 1]
    assert "kl-sign was not checked" in json.dumps(run["invocations"])

    flags = "--fail-on error --ignore update-within-batch --format json".split()
    report = json.loads(invoke("check", "my src/train.py", *flags).stdout)
    assert (report["rollouts"], report["ignored"], report["exit_status"]) == (2, ["update-within-batch", "kl-sign"], 0)


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ("rolouts = 2", "no setting 'rolouts'"),
        ("rollouts = true", "a whole number"),
        ("ignore = 'x'", "a list"),
        ("=", "not TOML"),
    ],
)
def test_a_wrong_setting_is_refused(tmp_path, table, complaint):
    (tmp_path / "pyproject.toml").write_text(f"[tool.grpo-debug]\n{table}")
    assert complaint in invoke("check", tmp_path / "train.py", status=2).stderr


@pytest.mark.parametrize("report", [Report("a", "finished"), Report("a", "crashed", crash=Crash("{oops}", None))])
def test_sarif_with_no_results_is_not_all_clear(report):
    (run,) = json.loads(sarif.render(report))["runs"]
    assert (run["results"], run["invocations"][0]["executionSuccessful"]) == ([], False)
