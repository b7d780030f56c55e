"""Runs the checker on scripts, and reads folders of cases.

A folder holds one correct script, `trainer.py`, and changes to it in `cases.toml`:

    [[case]]
    name = "no-epsilon"
    edits = [["(std + 1e-4)", "std"]]     # each old text occurs exactly once
    expect.missing-epsilon = ["/ std"]    # a check that must fire, and text on a line that it must name
    passes = ["no-baseline"]              # checks that must be passed, not merely quiet
    allow = ["non-finite"]                # other findings that are true of this case
    flags = ["--on-policy"]
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tomllib
from dataclasses import asdict, dataclass, field
from pathlib import Path

from grpo_debug.check import request as protocol
from grpo_debug.check.model import Report

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "grpo_debug"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]

# Importing torch takes longer than checking a small script, so the scripts' processes are forked from one that has it.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["torch._dynamo", "grpo_debug.check.child", "harness"])


@dataclass
class Case:
    name: str
    source: str
    expect: dict = field(default_factory=dict)
    passes: list = field(default_factory=list)
    allow: list = field(default_factory=list)
    flags: list = field(default_factory=list)


def edit(source, *edits):
    for old, new in edits:
        assert source.count(old) == 1, f"{old!r} occurs {source.count(old)} times"
        source = source.replace(old, new)
    return source


def load_cases(parent):
    cases = []
    for folder in sorted(path.parent for path in parent.glob("*/cases.toml")):
        clean = (folder / "trainer.py").read_text()
        cases.append(Case(f"{folder.name}/clean", clean))
        for entry in tomllib.loads((folder / "cases.toml").read_text())["case"]:
            name, edits = entry.pop("name"), entry.pop("edits")
            cases.append(Case(f"{folder.name}/{name}", edit(clean, *edits), **entry))
    return cases


def _child(folder):
    from grpo_debug.check import child

    os.chdir(folder)
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    child.main(folder)


def check_source(folder, source, **options):
    (folder / "train.py").write_text(source)
    return check_request(folder, protocol.Request("train.py", **options))


def check_request(folder, request):
    """The report from the real child process, but without the command line around it."""
    (folder / protocol.REQUEST_FILE).write_text(json.dumps(asdict(request)))
    process = _processes.Process(target=_child, args=(folder,))
    process.start()
    process.join(300)
    process.kill()
    return Report.from_json(json.loads((folder / protocol.REPORT_FILE).read_text()))


def grade(case, folder, places=1):
    """`places` is how many of a finding's first locations may hold the expected line."""
    report = check_source(folder, case.source, on_policy="--on-policy" in case.flags)
    findings = {finding.check: finding for finding in report.findings if finding.level != "note"}
    lines = case.source.splitlines()

    def on_its_line(check):
        named = [findings[check].location, *findings[check].related][:places]
        named = [lines[place.line - 1] for place in named if Path(place.file).name == "train.py"]
        return any(mark in line for mark in case.expect[check] for line in named)

    # On a correct script, abstaining is not being right.
    required = case.passes if case.expect else [*case.passes, "sampled-from-logits", "objective-sign"]
    flaws = {
        "missed": case.expect.keys() - findings.keys(),
        "wrong line": {check for check in case.expect.keys() & findings.keys() if not on_its_line(check)},
        "stray": findings.keys() - case.expect.keys() - set(case.allow),
        "not passed": set(required) - set(report.passed),
        "ending": {report.ending} - {"stopped", "finished"},
    }
    return {kind: sorted(checks) for kind, checks in flaws.items() if checks}


def run_command(folder, *args, **options):
    return subprocess.run([*COMMAND, *args], cwd=folder, capture_output=True, text=True, timeout=300, **options)


def invoke(*args, status=0, typed=None):
    """The command in this process, which saves loading torch."""
    from typer.testing import CliRunner

    from grpo_debug.cli import app

    result = CliRunner().invoke(app, [*map(str, args)], input=typed, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result
