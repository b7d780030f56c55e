"""The checker inside the caller's own process, and on a notebook."""

import gc
import itertools
import json
import subprocess
import sys

import nbformat
import pytest
import torch
from harness import ROOT, check_request, edit, run_command
from torch.utils._python_dispatch import TorchDispatchMode

import grpo_debug
from grpo_debug.check.capture import draws
from grpo_debug.check.capture.tape import Value
from grpo_debug.check.request import Request
from grpo_debug.check.rules import RULES

COPIER = (ROOT / "tests/cases/copier/trainer.py").read_text()
BROKEN = edit(COPIER, ("torch.min", "torch.max"))


def run(source, folder):
    (folder / "mine.py").write_text(source)
    scope = {}
    exec(compile(source, str(folder / "mine.py"), "exec"), scope)
    return scope


def tape_size():
    gc.collect()
    return sum(type(item) is Value for item in gc.get_objects())


def test_a_block_runs_to_its_end_unchanged_and_leaves_nothing_behind(tmp_path):
    hooks, before = (torch.nn.Module._call_impl, torch.compile), tape_size()
    with grpo_debug.watch() as report:
        watched = run(COPIER, tmp_path)["policy"]
        with pytest.raises(AssertionError, match="when the `with` block ends"):
            report.assert_clean()
    report.assert_clean("unverified")
    assert (report.rollouts, len(report.passed)) == (3, 45)
    assert all(map(torch.equal, watched.parameters(), run(COPIER, tmp_path)["policy"].parameters()))
    assert ((torch.nn.Module._call_impl, torch.compile), tape_size()) == (hooks, before)


@pytest.mark.slow
def test_the_tape_does_not_grow_with_the_steps_that_follow(tmp_path):
    sizes = []
    for steps in (5, 14):
        with grpo_debug.watch():
            run(edit(COPIER, ("range(14)", f"range({steps})")), tmp_path)
            sizes.append(tape_size())
    assert sizes[1] <= 1.01 * sizes[0]


def test_a_finding_fails_the_test_and_is_shown_as_text(tmp_path):
    with grpo_debug.watch() as report:
        run(edit(BROKEN, ("CLIP) * gain)", "CLIP) * gain)  # <script>[bold]")), tmp_path)
    with pytest.raises(AssertionError, match=r"error\[broken-clip\](.|\n)*<script>\[bold\]"):
        report.assert_clean()
    assert "&amp;lt;script&amp;gt;[bold]" in report._repr_html_()  # text in a page that is text in a frame


def test_nothing_judged_is_not_clean_and_an_exception_goes_on():
    with grpo_debug.watch() as report, pytest.raises(RuntimeError, match="watching already"):
        grpo_debug.watch().__enter__()
    with pytest.raises(AssertionError, match="Nothing could be judged"):
        report.assert_clean()
    with pytest.raises(KeyError), grpo_debug.watch() as report:
        raise KeyError("mine")
    assert (report.ending, report.exit_status) == ("crashed", 2)


@pytest.mark.parametrize("source", [COPIER, BROKEN], ids=["correct", "broken"])
def test_a_gap_in_the_recording_gives_neither_a_pass_nor_a_finding(source, tmp_path, monkeypatch):
    describe, calls = draws.describe, itertools.count(1)

    def unreliable(*args, **kwargs):
        if next(calls) % 7 == 0:
            raise MemoryError("no room")
        return describe(*args, **kwargs)

    monkeypatch.setattr(draws, "describe", unreliable)
    monkeypatch.delenv("GRPO_DEBUG_STRICT", raising=False)
    with grpo_debug.watch() as report:
        run(source, tmp_path)
    assert (report.exit_status, report.passed, report.findings, len(report.not_checked)) == (3, [], [], len(RULES))
    with pytest.raises(AssertionError, match=r"no room(.|\n)*Nothing could be judged: the checker failed to record"):
        report.assert_clean()


def test_importing_the_package_loads_no_torch():
    assert not subprocess.call([sys.executable, "-c", "import sys, grpo_debug; sys.exit('torch' in sys.modules)"])


def notebook(path, *sources):
    cells = [nbformat.v4.new_markdown_cell("# Mine"), *map(nbformat.v4.new_code_cell, sources)]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)


def test_a_notebook_is_checked_by_cell(tmp_path):
    setup, loop = BROKEN.split("\nfor _rollout")
    notebook(
        tmp_path / "n.ipynb", "%%bash\nexit 1", f"%matplotlib inline\n!echo\n{setup}", f"%%time\nfor _rollout{loop}"
    )
    done = run_command(tmp_path, "check", "n.ipynb", "--format", "json")
    place = json.loads(done.stdout)["findings"][0]["location"]
    assert (done.returncode, place["file"], place["cell"]) == (1, "n.ipynb", 3)
    assert "torch.max" in f"\n{loop}".splitlines()[place["line"] - 1]


def test_a_notebook_that_fails_or_is_none(tmp_path):
    notebook(tmp_path / "n.ipynb", "x = 1", "\nx / 0")
    assert check_request(tmp_path, Request("n.ipynb")).crash.location.file.endswith("n.ipynb [cell 2]")
    (tmp_path / "n.ipynb").write_text("[]")
    assert "cannot be read as a notebook" in run_command(tmp_path, "check", "n.ipynb").stderr


WIDE = edit(
    COPIER,
    ("0, 1, 7", "0, 1, 30_000"),
    (
        "        if norm.isfinite",
        "        logged.append(sum(p.grad.norm() for p in policy.parameters()).item())\n        if norm.isfinite",
    ),
    ("for _rollout in range(14)", "logged = []\nfor _rollout in range(2)"),
    ("split(NEW)", "split(12)"),
    ("logits.softmax(-1)", "logits.masked_fill(logits < logits.sort().values[:, :1], -1e9).softmax(-1)"),
)


def test_neither_logits_nor_gradients_are_kept(tmp_path):
    with grpo_debug.watch() as report:
        scope = run(WIDE, tmp_path)
        gc.collect()
        kept = [item.data.numel() for item in gc.get_objects() if type(item) is Value and torch.is_tensor(item.data)]
    assert (len(scope["logged"]), "context-mismatch" in report.passed) == (4, True)
    assert sum(kept) < 30_000 * 8  # a rollout has 120 rows of logits, and the gradients are as large as 33


class Reads(TorchDispatchMode):
    """Counts the operations that would wait for a device."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
def test_reads_from_the_device_do_not_grow_with_the_operations(tmp_path, monkeypatch):
    counts, to_cpu = [], torch.Tensor.cpu

    def transfer(tensor):
        reads.count += 1
        return to_cpu(tensor)

    monkeypatch.setattr(torch.Tensor, "cpu", transfer)
    for depth in (1, 20):
        deeper = ("nn.Dropout(0.0)", f"nn.Sequential(*(nn.Tanh() for _ in range({depth})))")
        longer = ("ratio = (new", f"new = sum(new * 1.0 for _ in range({depth})) / {depth}\n            ratio = (new")
        with grpo_debug.watch(), Reads() as reads:
            run(edit(COPIER, deeper, longer, ("range(14)", "range(1)"), ("Adam(", "SGD(")), tmp_path)
            counts.append(reads.count)
    assert counts[1] <= counts[0] + 30  # of over 1,000 more operations; a few reads depend on the numbers
