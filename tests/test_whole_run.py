"""`check --whole-run`, and the same from Python."""

import errno
import json
import re
import runpy
import shlex
import signal
import subprocess
import sys
import time

import late
import pytest
from harness import COMMAND, ROOT, edit, invoke, run_command, sampled
from late import FAULTS, LIVES, LONG_RUN

import grpo_debug
from grpo_debug.check.recording import shelf, store
from grpo_debug.cli import hooks

FLIPPED = edit(LONG_RUN, FAULTS["sign flips"][1])
TO_ITS_END = "import atexit\natexit.register(print, 'the script has cleaned up')\n"


def write(folder, source):
    (folder / "train.py").write_text(source)


def started(folder, source, *options):
    write(folder, source)
    command = [*COMMAND, "check", "--whole-run", *options, "train.py", "--", "1000000", "1000000", "0"]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def in_this_process(folder, monkeypatch, source, *args):
    write(folder, source)
    monkeypatch.setattr(sys, "argv", ["train.py", *map(str, args)])
    return runpy.run_path(str(folder / "train.py"))


@pytest.mark.parametrize("name", sampled({name: (name,) for name in FAULTS}, 5))
def test_a_late_fault_is_named_and_dated(tmp_path, name):
    assert late.flaw(name, late.check(tmp_path, [FAULTS[name][1]], 42, 23), 23) == ""


@pytest.mark.parametrize("name", sampled({name: (name,) for name in LIVES}, 5))
def test_a_healthy_life_is_no_finding(tmp_path, name):
    report = late.check(tmp_path, LIVES[name], 40, 23)
    assert (report.verdict, report.ending, report.rollouts) == ("verified", "finished", 40)
    assert len(report.audited) >= 3


def test_from_an_alert_to_the_page(tmp_path):
    write(tmp_path, FLIPPED + TO_ITS_END)
    bare = run_command(tmp_path, "train.py", "40", "23", "0", command=[sys.executable])
    options = ["--save", "run", "--on-finding", "cat >> findings; exit 7"]
    done = run_command(tmp_path, "check", "--whole-run", *options, "train.py", "--", "40", "23", "0")
    assert done.returncode == 1
    assert bare.stdout in done.stdout  # which has a sum of the weights
    assert done.stderr.count("error[objective-sign]") == 1
    assert "status 7" in done.stderr
    assert json.loads((tmp_path / "findings").read_text())["check"] == "objective-sign"

    page = tmp_path / "page.html"
    report = json.loads(invoke("report", tmp_path / "run", "--format", "json", "--html", page, status=1).stdout)
    after, by = report["findings"][0]["evidence"]["began_between"]
    assert after < 23 <= by
    assert report["audited"][0] == [1, 3]
    assert {after, by} <= set(map(int, re.findall(r'"step": ?(\d+)', page.read_text())))


def test_stop_on_ends_the_run_as_ctrl_c_would(tmp_path):
    write(tmp_path, TO_ITS_END + FLIPPED)
    done = run_command(tmp_path, "check", "--whole-run", "--stop-on", "error", "train.py", "--", "100000", "8", "0")
    assert done.returncode == 1
    assert "the script has cleaned up" in done.stdout
    assert "error[objective-sign]" in done.stdout


def test_a_hook_that_hangs_is_ended(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hooks, "TIME_LIMIT", 0.3)
    with hooks.running(f"cat > {shlex.quote(str(tmp_path / 'given'))}; sleep 600") as call:
        call({"message": "$(touch injected)"})
    assert json.loads((tmp_path / "given").read_text()) == {"message": "$(touch injected)"}
    assert "was ended after 0.3 s" in capsys.readouterr().err


def test_the_folder_is_read_while_the_run_goes_on_and_a_signal_reaches_the_script(tmp_path):
    saving = "import signal, sys\nsignal.signal(signal.SIGTERM, lambda *_: sys.exit(print('saved a checkpoint')))\n"
    process = started(tmp_path, saving + LONG_RUN, "--save", "run")
    wait_for(lambda: (tmp_path / "run").is_dir() and len(store.numbers(tmp_path / "run")) >= 3)
    for _ in range(5):
        report = json.loads(invoke("report", tmp_path / "run", "--format", "json").stdout)
        assert (report["verdict"], report["findings"]) == ("unverified", [])
    process.send_signal(signal.SIGTERM)
    assert "saved a checkpoint" in process.communicate(timeout=60)[0]


@pytest.mark.parametrize("call", sampled({f"write {n}": (n,) for n in (9, 1, 2, 3, 4, 5, 6, 7, 8, 12, 15, 18)}, 12))
def test_killed_while_it_writes_the_folder_still_gives_a_report(tmp_path, call):
    killing = f"""import os, sys
writes = []
def kill(event, args):
    if event in ("os.rename", "os.remove") and os.sep + "run" + os.sep in str(args[0]):
        writes.append(args)
        if len(writes) == {call}:
            os.kill(os.getppid(), 9), os.kill(os.getpid(), 9)
sys.addaudithook(kill)
"""
    process = started(tmp_path, killing + LONG_RUN, "--save", "run")
    process.communicate(timeout=120)
    assert process.returncode == -9
    done = run_command(tmp_path, "report", "run", "--format", "json")
    report = json.loads(done.stdout)
    assert (report["verdict"], report["findings"]) == ("unverified", [])


@pytest.mark.slow
def test_two_processes(tmp_path):
    shared = [
        ("torch.manual_seed(SEED)\n", "torch.distributed.init_process_group('gloo')\ntorch.manual_seed(SEED)\n"),
        ("temperature = 1.0\n", "temperature = 1.0\ntorch.manual_seed(torch.distributed.get_rank())\n"),
        ("new = score(policy", "new = score(wrapped"),
        ("\nfor rollout in", "wrapped = nn.parallel.DistributedDataParallel(policy)\nfor rollout in"),
    ]
    write(tmp_path, edit(FLIPPED, *shared))
    for start, found in ((99, []), (23, ["objective-sign"])):
        options = ["--whole-run", "--processes", "2", "--format", "json"]
        report = json.loads(run_command(tmp_path, "check", *options, "train.py", "--", "40", str(start), "0").stdout)
        assert [finding["check"] for finding in report["findings"]] == found
        assert (report["verdict"], report["processes"]) == ("faulty" if found else "verified", 2)


def ahead(line):
    """The sampler's log-probs are kept with its samples, which `line` draws into the queue."""
    return [
        ("temperature = 1.0\n", "temperature, queue = 1.0, []\n"),
        ("def spell(", "@torch.no_grad()\ndef put(prompts):\n    ids, mask = sample(prompts)\n"
         "    queue.append((ids, mask, score(sampler, ids)))\n\n\ndef spell("),
        ("\n    ids, mask = sample(prompts)\n    texts", f"\n    {line}\n    ids, mask, old = queue.pop(0)\n    texts"),
        ("old, anchor = score(sampler, ids), score", "anchor = score"),
    ]  # fmt: skip


IN_A_THREAD = "worker = threading.Thread(target=put, args=[prompts]); queue or put(prompts); worker.start()"
AHEAD = {
    "a queue": ahead("put(prompts); rollout > 1 or put(prompts)"),
    "a queue that begins late": ahead("put(prompts); rollout != 9 or put(prompts)"),
    "a thread": [
        *ahead(IN_A_THREAD),
        ("import sys\n", "import sys\nimport threading\n"),
        ("    schedule.step()\n", "    schedule.step()\n    worker.join()\n"),
    ],
}


@pytest.mark.parametrize("edits", sampled({name: [edits] for name, edits in AHEAD.items()}, 2))
def test_later_audits_behind_a_sampler_that_runs_ahead(tmp_path, edits):
    untrained = ("surrogate) * mask).sum()", "surrogate) * mask * (torch.arange(NEW) >= late)).sum()")
    report = late.check(tmp_path, [*edits, untrained], 40, 29, audit_every=12)
    (finding,) = [finding for finding in report.findings if finding.level != "note"]
    after, by = finding.evidence["began_between"]
    assert (finding.check, 3 < after <= 29 <= by) == ("sampled-token-untrained", True)


def test_samples_that_are_altered_late_are_not_taken_for_a_queue(tmp_path):
    altered = (
        "    ids = torch.cat([ids[:, :-2], ids[:, -2:].masked_fill((ids[:, -2:] == 3) & late, 2)], 1)\n    texts ="
    )
    report = late.check(tmp_path, [("    texts =", altered)], 32, 9)
    assert "unsampled-token-trained" in [finding.check for finding in report.findings]


def test_watch_tells_of_a_finding_when_it_is_found(tmp_path, monkeypatch):
    found = []
    with grpo_debug.watch(whole_run=True, on_finding=found.append, save=tmp_path / "run") as report:
        in_this_process(tmp_path, monkeypatch, FLIPPED, 20, 9, 0)
        assert [finding.check for finding in found] == ["objective-sign"]
    assert report.verdict == "faulty"
    assert "objective-sign" in invoke("report", tmp_path / "run", status=1).stdout


@pytest.mark.parametrize("cause", ["No space left", "its cap", "ZeroDivisionError"])
def test_it_steps_aside_once_and_the_training_goes_on(tmp_path, monkeypatch, capsys, cause):
    def failing(usual, error):
        def call(recording, *args, **options):
            if recording.stretch:
                raise error
            return usual(recording, *args, **options)

        return call

    if cause == "its cap":
        monkeypatch.setattr(shelf, "CAP", 1)
    else:
        error = OSError(errno.ENOSPC, cause) if " " in cause else ZeroDivisionError()
        monkeypatch.setattr(store, "save", failing(store.save, error))
    with grpo_debug.watch(whole_run=True, audit_every=5, save=tmp_path / "run") as report:
        assert in_this_process(tmp_path, monkeypatch, LONG_RUN, 20, 99, 0)["rollout"] == 20
    assert report.verdict == "unverified"
    assert any(cause in gap.reason for gap in report.gaps)
    assert capsys.readouterr().err.count("stepped aside") == 1


@pytest.mark.slow
def test_the_callback_stops_a_trainer_of_trls(tmp_path):
    guarded = """import grpo_debug
guard = grpo_debug.GuardCallback(stop_on="warning")
trainer.add_callback(guard)
trainer.train()
print("ended:", trainer.state.global_step < 60, [finding.check for finding in guard.report.findings])"""
    down = "    if trainer.state.global_step > 20:\n        return [0.0] * len(completions)\n    return [sum("
    source = (ROOT / "tests/scripts/trl_grpo.py").read_text()
    source = edit(source, ("trainer.train()", guarded), ("    return [sum(", down), ("max_steps=12", "max_steps=60"))
    write(tmp_path, edit(source, ("1e-2", "1e-3")))
    assert "ended: True ['dead-reward']" in run_command(tmp_path, "train.py", command=[sys.executable]).stdout
