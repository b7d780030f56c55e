"""Logs as people save them, and as accidents leave them."""

import json
import math
import subprocess
import sys
import textwrap

import pytest
from harness import COMMAND, ROOT, invoke
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from grpo_debug.logs import LogError, page, readers, reading, table
from grpo_debug.logs.meanings import Names

REWARDS, STEPS = [0.125, 0.25, 0.5, 0.75], [10, 20, 30, 40]
ROWS = [{"step": step, "loss": 0.0, "reward": reward, "kl": 1e-05} for step, reward in zip(STEPS, REWARDS, strict=True)]
CSV = "step,loss,reward,kl\n" + "".join(f"{r['step']},0.0,{r['reward']},1e-05\n" for r in ROWS)
VERL = "".join(
    f"\x1b[36m(TaskRunner pid=7)\x1b[0m step:{r['step']} - actor/ppo_kl:-0.000 - "
    f"critic/score/mean:np.float64({r['reward']})"
    " - prompt_length/clip_ratio:0.900 - actor/kl_loss:1e-05\n(Worker pid=8) loading: 3 - done\n"
    for r in ROWS
)
PLAIN_VERL = "".join(
    f"step:{r['step']} - actor/pg_loss:0.000 - critic/score/mean:{r['reward']} - actor/kl_loss:1e-05\n" for r in ROWS
)


def trl(quoted=False):
    def line(row):
        return {name: str(value) if quoted else value for name, value in row.items() if name != "step"}

    bars = "".join(f"\r {r['step']}%|██ | {r['step']}/100 [00:01<00:09]\r   \r{line(r)}\n" for r in ROWS)
    return f"INFO config: {{'beta': 0.04, 'name': 'x'}}\n{bars}{{'train_runtime': 3.0, 'train_loss': 0.0}}\n"


def wrapped(text, width):
    return "\n".join(line[start : start + width] for line in text.split("\n") for start in range(0, len(line), width))


FILES = {
    "csv": CSV,
    "csv with no last newline": CSV.strip(),
    "csv cut short": CSV + "50,0.",
    "csv from a German spreadsheet": "My run\n\n" + CSV.replace(",", ";").replace(".", ",") + ";;;\nTotal;0;1,625;0\n",
    "csv newest first": "\n".join([CSV.split()[0], *CSV.split()[:0:-1]]),
    "csv in percent": "Step\tReward\tKL\n" + "".join(f"{r['step']}\t{r['reward']:.1%}\t0.00001\n" for r in ROWS),
    "wandb": '"Step","a - b - train/reward","a - b - train/reward__MIN","a - b - train/kl"\n'
    + "".join(f'"{r["step"]}","{r["reward"]}","-1","1e-05"\n' for r in ROWS),
    "jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "jsonl cut short": "".join(json.dumps(row) + "\n" for row in ROWS) + '{"step": 50, "reward": 0.',
    "jsonl nested": "\n".join(json.dumps({"step": row["step"], "train": row}) for row in ROWS),
    "ms-swift": "\n".join(
        json.dumps({"reward": r["reward"], "kl": 1e-05, "global_step/max_steps": f"{r['step']}/99"}) for r in ROWS
    ),
    "trainer state": json.dumps(
        {"global_step": 40, "log_history": [*ROWS, {"train_runtime": 1, "step": 40}]}, indent=2
    ),
    "trainer state cut short": json.dumps({"log_history": [*ROWS, ROWS[0]]}, indent=2)[:-30],
    "json list": json.dumps(ROWS),
    "trl": trl(),
    "trl quoted": trl(quoted=True),
    "trl wrapped": trl().replace("'reward'", "'rew\nard'").replace("0.125", "0.1\n25"),
    "verl": VERL,
    "verl wrapped anywhere": wrapped(PLAIN_VERL, 25),
    "verl wrapped at spaces": "\n".join(
        textwrap.fill(line, 40, break_on_hyphens=False) for line in PLAIN_VERL.splitlines()
    ),
    "openrlhf": "".join(f"Global step {r['step']}: {{'reward': {r['reward']}, 'kl': 1e-05}}\n" for r in ROWS),
    "print with spaces": "".join(
        f"[step {r['step']}/80] mean reward {r['reward']} | KL 1e-05\nstep {r['step']}  held-out reward 9\n"
        for r in ROWS
    ),
    "print": "".join(f"[12:00:01] step={r['step']}, reward={r['reward']}, kl=1e-05\n" for r in ROWS),
}


def read(folder, text, encoding="utf-8", names=()):
    (folder / "log").write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
    return readers.read([folder / "log"], Names(names))


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_numbers(tmp_path, name):
    for text, encoding in (
        (FILES[name], "utf-8"),
        (FILES[name].replace("\n", "\r\n"), "utf-16"),
        (FILES[name], "utf-8-sig"),
    ):
        (log,) = read(tmp_path, text, encoding)
        reward = log.metrics["reward"]
        assert (log.rows, reward.steps.tolist(), reward.values.tolist()) == (4, STEPS, REWARDS)
        assert log.metrics["kl"].values.tolist() == [1e-05] * 4
        assert "truncated_share" not in log.metrics


def test_names_that_mislead_are_read_by_their_meaning():
    names = Names()
    assert [
        names.meaning(name)[0]
        for name in ("train/completions/clipped_ratio", "clip_ratio", "rewards/f/std", "rewards/f")
    ] == [
        "truncated_share",
        "clipped_share",
        "component_std",
        "component",
    ]
    assert not any(
        map(names.meaning, ["actor/ppo_kl", "actor/pg_clipfrac_lower", "actor/kl_coef", "critic/advantages/mean"])
    )


def test_a_nan_is_not_a_blank_and_an_evaluation_is_not_a_step(tmp_path):
    (log,) = read(tmp_path, "step,loss,reward,eval_acc\n1,nan,,\n1,NaN,NaN,0.5\n2,0,1,\n3,oops,1,\n4,0,1,2,3\n")
    assert (log.rows, log.metrics["loss"].broken.tolist(), log.metrics["reward"].steps.tolist()) == (3, [1], [2, 3])
    assert log.remarks == [
        "Lines that looked like rows, but could not be read: 1.",
        "Values of loss that are not numbers: 1.",
    ]


def test_a_resumed_run_replaces_its_rows_and_a_restarted_one_loses_none(tmp_path):
    (resumed,) = read(tmp_path, "step,reward\n1,1\n2,2\n3,3\n2,4\n3,5\n")
    (restarted,) = read(tmp_path, "step,reward\n1,1\n2,2\n1,3\n2,4\n")
    assert [log.metrics["reward"].values.tolist() for log in (resumed, restarted)] == [[1, 4, 5], [1, 2, 3, 4]]
    assert all(log.remarks for log in (resumed, restarted))


def test_exports_are_split_by_run_and_joined_over_files(tmp_path):
    for metric in ("reward", "entropy"):
        (tmp_path / metric).write_text(
            f"train/global_step,one - train/{metric},two - train/{metric}\n1,0.1,\n2,0.2,0.3\n"
        )
    logs = readers.read([tmp_path / "reward", tmp_path / "entropy"], Names())
    assert [(log.name, len(log.metrics["reward"]), len(log.metrics["entropy"])) for log in logs] == [
        ("one", 2, 2),
        ("two", 1, 1),
    ]


def test_folders(tmp_path, monkeypatch):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "board/runs/one") as writer:
        for row in ROWS:
            writer.add_scalar("train/reward", row["reward"], row["step"])
            writer.add_scalar("train/kl", math.nan, row["step"], new_style=True)
            writer.add_text("sample", "text", row["step"])
    for number, rows in ((9, ROWS[:1]), (40, ROWS)):
        (tmp_path / f"trl/checkpoint-{number}").mkdir(parents=True)
        (tmp_path / f"trl/checkpoint-{number}/trainer_state.json").write_text(json.dumps({"log_history": rows}))
    board, state, ours = readers.read(
        [tmp_path / "board", tmp_path / "trl", ROOT / "tests/stored/run-format-1"], Names()
    )
    assert [(log.rows, log.metrics["reward"].values.tolist()) for log in (board, state)] == [(4, REWARDS)] * 2
    assert (board.metrics["kl"].broken.tolist(), ours.rows, len(ours.metrics["eval_reward"])) == (STEPS, 20, 2)

    monkeypatch.setitem(sys.modules, "tensorboard.backend.event_processing.event_file_loader", None)
    assert "pip install 'grpo-debug[tensorboard]'" in invoke("logs", tmp_path / "board", status=2).stderr


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b" \n", "is empty"),
        (bytes(range(256)) * 9, "not text"),
        (b"Dear diary,\nno luck.\n", "no row of metrics"),
        (b"step,reward\n", "no row"),
    ],
)
def test_what_is_no_log_gets_a_clear_message(tmp_path, content, complaint):
    (tmp_path / "log").write_bytes(content)
    assert complaint in invoke("logs", tmp_path / "log", status=2).stderr


def test_unknown_columns_are_named_and_can_be_mapped(tmp_path):
    (tmp_path / "log").write_text("t,payoff\n" + "".join(f"{n},{n / 10}\n" for n in range(10)))
    assert "payoff" in invoke("logs", tmp_path / "log", status=3).stdout
    assert "It learns" in invoke("logs", tmp_path / "log", "--map", "payoff=reward").stdout
    assert "other columns are: t, payoff" in invoke("logs", tmp_path / "log", "--map", "pay=reward", status=2).stderr


def test_the_limit_is_stated(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MOST_ROWS", 3)
    with pytest.raises(LogError, match="over what is read: 3 rows"):
        read(tmp_path, CSV)


def test_it_loads_no_torch(tmp_path):
    (tmp_path / "log").write_text(CSV)
    command = [
        sys.executable,
        "-X",
        "importtime",
        *COMMAND[1:],
        "logs",
        tmp_path / "log",
        "--html",
        tmp_path / "x.html",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, " torch" in done.stderr) == (3, False)  # four rows are too few for a verdict


SPLICES = st.sampled_from(
    [
        b"",
        b"\n",
        b"\r",
        b"\0",
        b"\xff",
        b'"',
        b"{",
        b"}",
        b"[",
        b",",
        b";",
        b"-",
        b"nan",
        b"inf",
        b"1e999",
        b"e308",
        b"9" * 30,
        b"null",
        b" - ",
    ]
)


@settings(max_examples=600, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(sorted(FILES)),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), SPLICES), max_size=5),
    st.integers(1, 3),
)
def test_a_mangled_log_gives_a_result_or_a_clear_error(tmp_path, name, splices, copies):
    content = FILES[name].encode() * copies
    for place, lost, added in splices:
        at = int(place * len(content))
        content = content[:at] + added + content[at + lost :]
    try:
        runs = [reading.examine(log) for log in read(tmp_path, content)]
    except LogError as error:
        message = str(error)
    else:
        message = json.dumps(reading.to_json(runs, "error"), allow_nan=False)
        assert "nan," not in page.render(runs)
    assert str(tmp_path) in message or "export" in message
