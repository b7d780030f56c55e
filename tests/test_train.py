"""Whole runs: that they learn, what they record, and how they survive."""

import json
import shutil
import signal
import statistics
import subprocess
import sys
import tomllib

import pytest
import tiny_models
import torch
from filelock import FileLock
from harness import ROOT, TORCHRUN, check_request, of_the_update, run_command
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo_debug.check.request import Request
from grpo_debug.core import PRESETS
from grpo_debug.train import TrainError, config, train


def rows(path):
    return [{**json.loads(line), "step_time": 0} for line in path.read_text().splitlines()]


def assert_same_run(first, second):
    ours, theirs = (load_file(folder / "checkpoint.safetensors") for folder in (first, second))
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    for log in first.glob("*.jsonl"):
        assert rows(log) == rows(second / log.name)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("task", ["bandit", "sequence"])
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.slow
def test_every_preset_learns(preset, task, seed):
    run = train(task, preset=preset, seed=seed)
    rewards = [row["reward"] for row in run.metrics]
    assert statistics.fmean(rewards[-5:]) > statistics.fmean(rewards[:5]) + 0.3
    assert run.evaluations[-1]["reward"] > run.evaluations[0]["reward"] + 0.3


def test_the_checker_passes_every_check_on_the_sequence_task(tmp_path):
    report = check_request(tmp_path, Request("grpo_debug", True, ["train", "sequence"], on_policy=True))
    assert (report.findings, report.remarks, report.verdict) == ([], [], "verified")
    assert [entry.check for entry in of_the_update(report)] == ["wrong-importance-weight"]


@pytest.mark.parametrize(
    ("name", "more"), [("wide", {}), ("llama", {"lora_rank": 2}), ("gpt2", {"micro_batch_tokens": 20})]
)
@pytest.mark.slow
def test_the_checker_passes_every_check_on_a_model(tiny, tmp_path, name, more):
    flags = tiny_models.flags(tiny_models.settings(tiny(name), out="run", **more))
    of_a_random_model = ["mostly-truncated", "prompt-format"]
    report = check_request(
        tmp_path, Request("grpo_debug", True, ["train", *flags], on_policy=True, ignore=of_a_random_model)
    )
    assert (report.findings, report.remarks, report.verdict) == ([], [], "verified")
    assert [entry.check for entry in of_the_update(report)] == ["wrong-importance-weight"]


@pytest.mark.parametrize("processes", ["1", "2"])
@pytest.mark.parametrize("packing", ["true", "false"])
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.slow
def test_the_checker_verifies_every_preset_with_no_critic(tiny, tmp_path, preset, packing, processes):
    (tmp_path / "run.toml").write_text(f"packing = {packing}")
    flags = tiny_models.flags(tiny_models.settings(tiny("llama"), out="run", preset=preset, config="run.toml"))
    options = f"--processes {processes} --format json --ignore mostly-truncated --ignore prompt-format".split()
    report = json.loads(run_command(tmp_path, "check", *options, "-m", "grpo_debug", "--", "train", *flags).stdout)
    assert [finding["check"] for finding in report["findings"] if finding["level"] != "note"] == []
    verdict = "unverified" if PRESETS[preset].baseline == "critic" else "verified"  # the audit knows no critic
    assert (report["verdict"], report["processes"]) == (verdict, int(processes)), report["audit"]


def test_the_checker_verifies_thin_products_and_a_shared_prompt(tiny, tmp_path):
    (tmp_path / "long.jsonl").write_text("\n".join(json.dumps({"prompt": "a b c d " * 17 + end}) for end in "abc"))
    flags = tiny_models.flags(tiny_models.settings(tiny("wide"), out="run", data=tmp_path / "long.jsonl"))
    options = "--format json --ignore mostly-truncated --ignore prompt-format".split()
    report = json.loads(run_command(tmp_path, "check", *options, "-m", "grpo_debug", "--", "train", *flags).stdout)
    assert report["verdict"] == "verified", report["audit"]


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.slow
def test_the_checker_finds_nothing_wrong_with_reused_rollouts(tmp_path, preset):
    flags = ["train", "sequence", "--preset", preset, "--epochs", "2", "--minibatches", "2"]
    report = check_request(tmp_path, Request("grpo_debug", True, flags))
    assert [finding.check for finding in report.findings] == ["update-within-batch"]
    assert {"objective-sign", "old-logprob-recomputed", "context-mismatch"} <= set(report.passed)


@pytest.mark.parametrize("more", [{}, {"lora_rank": 4, "lr": 2e-2}, {"precision": "bfloat16"}])
def test_a_model_learns_and_loads(tiny, tmp_path, more):
    folder = tiny("llama")
    settings = tiny_models.settings(folder, steps=25, eval_data=folder / "prompts.jsonl", eval_samples=8, **more)
    run = train(out=tmp_path, **settings)
    assert run.evaluations[-1]["reward"] > run.evaluations[0]["reward"] + 0.2

    def share_of_rewarded_words(source):
        ids = AutoTokenizer.from_pretrained(source)("c d e", return_tensors="pt")["input_ids"]
        return AutoModelForCausalLM.from_pretrained(source)(ids).logits[0, -1].softmax(0)[2:5].sum()

    assert share_of_rewarded_words(tmp_path) > share_of_rewarded_words(folder) + 0.1


@pytest.mark.slow
def test_the_command_with_a_config_file(tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path / "project")
    (tmp_path / "project/chats.csv").write_text('prompt,n\n"[{""role"": ""user"", ""content"": ""[bold]a""}]",7\n')
    (tmp_path / "project/mine.py").write_text(
        "def seven(prompts, completions, n, log_metric, **_):\n"
        "    assert prompts[0][0]['role'] == 'user' and completions[0][0]['role'] == 'assistant'\n"
        "    log_metric('seen', len(n))\n"
        "    return n\n"
        "import asyncio\n"
        "loops = set()\n"
        "async def some(completions):\n"
        "    loops.add(asyncio.get_running_loop())\n"
        "    assert len(loops) == 1\n"
        "    return [None, 1.0] * (len(completions) // 2)\n"
    )
    (tmp_path / "project/run.toml").write_text(
        'model = "."\ndata = "chats.csv"\nreward = ["mine.py:seven", "mine.py:some"]\nreward-weights = [1, 2]\n'
        "steps = 9\nmax_new_tokens = 4\nclip_high = 0.3\ntensorboard = true\n"
    )
    done = run_command(tmp_path, "train", "--config", "project/run.toml", "--steps", "2", "--out", "run")
    assert done.returncode == 0
    assert [line.count("(reward-missing)") for line in done.stderr.splitlines()] == [1, 1]  # early, and in the summary
    assert "[bold]a" in done.stdout
    first, _ = rows(tmp_path / "run/metrics.jsonl")
    assert [first[key] for key in ("step", "reward", "rewards/some", "logged/seen", "tied_share")] == [1, 8, 1, 32, 0]
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["clip_high"] == 0.3
    assert list((tmp_path / "run/tensorboard").glob("events.*"))


KILLED_WHILE_SAVING = """
import json, os, signal, sys
from grpo_debug.train import checkpoint, train

def save_file(tensors, path, facts, save=checkpoint.save_file):
    save(tensors, path, facts)
    if facts["step"] == "4":
        os.truncate(path, os.path.getsize(path) // 2)
        os.kill(os.getpid(), signal.SIGKILL)

checkpoint.save_file = save_file
train(**json.loads(sys.argv[1]))
"""


@pytest.mark.parametrize("kind", ["ppo", "lora", "first checkpoint"])
@pytest.mark.slow
def test_a_run_killed_mid_checkpoint_resumes_bit_for_bit(tiny, tmp_path, kind):
    (tmp_path / "dice.py").write_text("import random\ndef roll(prompts): return [random.random() for _ in prompts]\n")
    settings = {"steps": 7, "checkpoint_every": 2, "eval_every": 2, "epochs": 2, "minibatches": 2} | {
        "ppo": {"task": "sequence", "preset": "ppo"},
        "lora": tiny_models.settings(tiny("gpt2"), lora_rank=2, reward=f"{tmp_path / 'dice.py'}:roll"),
        "first checkpoint": tiny_models.settings(tiny("llama"), checkpoint_every=4),
    }[kind]
    killed = tmp_path / "killed"
    done = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, json.dumps({**settings, "out": str(killed)})])
    assert done.returncode == -signal.SIGKILL
    assert (killed / ".checkpoint.safetensors.partial").exists()
    with (killed / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "rew')
    assert len(train(out=killed, resume=True).metrics) == 7
    train(out=tmp_path / "whole", **settings)
    assert_same_run(killed, tmp_path / "whole")


def test_a_failing_reward_loses_no_step(tiny, tmp_path):
    def reward(completions, trainer_state):
        return [len(text) / (trainer_state.global_step != breaks_at) for text in completions]

    settings, breaks_at = tiny_models.settings(tiny("llama"), reward=reward, steps=5), 3
    with pytest.raises(TrainError, match=r"reward raised ZeroDivisionError.*test_train.py, line \d+"):
        train(out=tmp_path / "broken", **settings)
    assert len(rows(tmp_path / "broken/metrics.jsonl")) == 3
    assert (tmp_path / "broken/checkpoint.safetensors").exists()
    breaks_at = None
    train(out=tmp_path / "broken", resume=True, **settings)
    train(out=tmp_path / "whole", **settings)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.slow
def test_a_reward_that_fails_on_another_rank_loses_no_step(tiny, tmp_path):
    (tmp_path / "flaky.py").write_text(
        "import os\n"
        "def reward(completions, trainer_state):\n"
        "    assert (os.environ['RANK'], trainer_state.global_step) != ('1', 3), 'out of luck'\n"
        "    return [len(text) for text in completions]\n"
    )
    flags = tiny_models.flags(tiny_models.settings(tiny("llama"), reward="flaky.py:reward", out="run"))
    done = subprocess.run(
        [*TORCHRUN, "-m", "grpo_debug", "train", *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert "out of luck" in done.stderr
    assert "Step 3 is saved" in done.stderr
    assert len(rows(tmp_path / "run/metrics.jsonl")) == 3


def test_a_finished_run_without_its_checkpoint_is_not_begun_again(tmp_path):
    train("bandit", steps=2, out=tmp_path)
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(TrainError, match="its checkpoint is gone"):
        train(out=tmp_path, resume=True)
    assert len(rows(tmp_path / "metrics.jsonl")) == 2


def test_a_run_of_format_1_resumes(tmp_path):
    shutil.copytree(ROOT / "tests/stored/run-format-1", tmp_path, dirs_exist_ok=True)
    before = rows(tmp_path / "metrics.jsonl")
    run = train(out=tmp_path, resume=True, steps=len(before) + 1)
    assert rows(tmp_path / "metrics.jsonl")[:-1] == before
    assert run.metrics[-1]["reward"] > before[0]["reward"] + 0.3


def test_a_folder_is_never_overwritten(tmp_path):
    train("bandit", steps=2, out=tmp_path / "run")
    (tmp_path / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for settings, message in [
        ({"out": tmp_path / "run"}, "holds a run already"),
        ({"out": tmp_path, "resume": True}, "not an empty folder"),
        ({"out": tmp_path / "notes.txt"}, "not an empty folder"),
        ({"out": tmp_path / "notes.txt/run"}, "cannot be written"),
        ({"out": tmp_path / "run", "resume": True, "lr": 0.5}, "This run has lr = 0.01, not 0.5"),
        ({"out": tmp_path / "run", "resume": True, "steps": 1}, "taken 2 steps already"),
    ]:
        with pytest.raises(TrainError, match=message):
            train("bandit", **settings)
    with FileLock(tmp_path / "run/.lock"), pytest.raises(TrainError, match="Another process"):
        train(out=tmp_path / "run", resume=True)
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("run/checkpoint.safetensors", "junk", "is damaged"),
        ("run/run.json", "[", "is damaged"),
        ("run/run.json", '{"format": 2}', "newer grpo-debug"),
        ("data.jsonl", '{"prompt": "b"}', "has changed since"),
    ],
)
def test_what_cannot_be_resumed(tiny, tmp_path, file, content, message):
    (tmp_path / "data.jsonl").write_text('{"prompt": "a"}')
    train(out=tmp_path / "run", **tiny_models.settings(tiny("llama"), steps=1, data=tmp_path / "data.jsonl"))
    (tmp_path / file).write_text(content)
    with pytest.raises(TrainError, match=message):
        train(out=tmp_path / "run", resume=True, steps=2)
    assert len(rows(tmp_path / "run/metrics.jsonl")) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group_size": 1}, "nothing to be compared with"),
        ({"step": 3}, "Did you mean steps"),
        ({"steps": "3"}, "must be a whole number"),
        ({"lr": float("nan")}, "finite"),
        ({"temperature": 0}, "above 0"),
        ({"clip_low": 2}, "between 0 and 1"),
        ({"preset": "grop"}, "Choose from grpo"),
        ({"minibatches": 99}, "too few"),
        ({"max_new_tokens": 10**9}, "the most for one step"),
        ({"device": "toaster"}, "cannot be used"),
        ({"task": "bandit"}, "Leave out model"),
        ({"data": None}, "Give --data"),
        ({"out": None}, "with --out"),
        ({"model": "./nowhere/at/all"}, "cannot be loaded"),
        ({"max_prompt_tokens": 3}, r"line 4: the prompt has 4 tokens"),
        ({"max_new_tokens": 63}, "context of 64"),
        ({"reward": "nothing.py:f"}, "no Python file"),
        ({"reward": "rewards.py"}, "FILE.py:FUNCTION"),
        ({"reward": f"{tiny_models.__file__}:late"}, "no function late. It has: save"),
        ({"reward_weights": [1, 2]}, "one weight each"),
        ({"reward": lambda answer: answer}, "missing a required argument: 'answer'"),
        ({"reward": lambda: [1.0]}, "returned 1 values for 16 completions"),
        ({"reward": lambda: 1.0}, "returned 1.0 for 16"),
        ({"reward": lambda: ["1"] * 16}, "None or a number"),
        ({"reward": lambda: [float("inf")] * 16}, "None or a number"),
    ],
)
def test_bad_input_is_explained_and_leaves_the_folder_free(tiny, tmp_path, change, message):
    with pytest.raises(TrainError, match=message):
        train(**{**tiny_models.settings(tiny("llama"), out=tmp_path), **change})
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


def test_the_command_explains_without_a_traceback(tmp_path):
    (tmp_path / "bad.toml").write_text("steps: 3")
    done = run_command(tmp_path, "train", "bandit", "--config", "bad.toml")
    assert done.returncode == 2
    assert done.stderr.startswith("error: bad.toml is not TOML")
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("value", [0.7, None])
def test_no_signal_is_warned_of_early(tiny, tmp_path, caplog, value):
    run = train(out=tmp_path, **tiny_models.settings(tiny("llama"), reward=lambda: [value] * 16, steps=3, kl_coef=0))
    assert "No signal" in caplog.text
    assert [(row["grad_norm"], row["tied_share"]) for row in run.metrics] == [(0, 1)] * 3


def test_the_manual_lists_every_setting_and_metric():
    manual = (ROOT / "docs/train.md").read_text()
    names = [*config.to_settings(config.Config()), *train("sequence", steps=1).metrics[0]]
    assert [name for name in names if f"`{name}`" not in manual and "/" not in name] == []
    example = ROOT / "examples/arithmetic/run.toml"
    assert (
        config.make(config.beside(example, config.read_file(example))).steps
        == tomllib.loads(example.read_text())["steps"]
    )
