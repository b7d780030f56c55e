"""Finds out what a path holds, and reads it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from grpo_debug import textfiles
from grpo_debug.logs import LogError, log, sampled
from grpo_debug.logs.log import Log
from grpo_debug.logs.meanings import Names
from grpo_debug.logs.readers import board, completions, delimited, documents, lines
from grpo_debug.logs.table import Table

LARGEST, _HEAD, _JUDGED = 2 << 30, 1 << 16, 1 << 24
_IN_A_FOLDER = ("trainer_state.json", "metrics.jsonl", "logging.jsonl", "metrics.csv")
_FORMATS = (
    "a run folder, trainer_state.json, console output (TRL's, verl's, or lines like `step 1 reward 0.5`), JSON "
    "Lines, CSV, TensorBoard folders, and the samples that TRL and verl log"
)


def read(paths: Sequence[Path], names: Names) -> list[Log]:
    """One for each run. A Weights & Biases export may hold several, or one metric of a run that has other files."""
    logs: list[Log] = []
    for path in dict.fromkeys(paths):
        for found in _read_path(path, names):
            same = next((other for other in logs if other.name == found.name), None)
            if same and found.kind == same.kind == delimited.EXPORT:
                same.join(found)
            else:
                logs.append(found)
    return logs


def _read_path(path: Path, names: Names) -> list[Log]:
    files = completions.files_in(path) if path.exists() and (path.is_dir() or path.is_file()) else []
    if path.is_dir():
        found = list(_read_folder(path, names, bool(files)))
    else:
        found = [] if files else list(map(log.of, _read_file(path, names)))
    if files:
        first = (found := found or [Log(str(path), completions.KIND)])[0]
        first.sampled_by = "TRL" if files[0].suffix == ".parquet" else "verl" if files[0].stem.isdecimal() else None
        try:
            sampled.add(first, completions.read(files, first.remarks))
        except LogError as error:
            if not first.metrics:
                raise
            first.remarks.append(f"The samples were not read. {error}")
    return found


def _read_folder(folder: Path, names: Names, has_samples: bool) -> Iterator[Log]:
    numbered = [path for path in folder.glob("checkpoint-*/trainer_state.json") if path.parent.name[11:].isdecimal()]
    latest = sorted(numbered, key=lambda path: -int(path.parent.name[11:]))
    if file := next((path for path in [*(folder / name for name in _IN_A_FOLDER), *latest] if path.is_file()), None):
        for found in map(log.of, _read_file(file, names)):
            found.name = str(folder)
            if (held_out := folder / "eval.jsonl").is_file() and held_out.stat().st_size:
                own = log.of(next(_read_file(held_out, Names(["reward=eval_reward"]))))
                found.metrics |= {key: metric for key, metric in own.metrics.items() if key == "eval_reward"}
            yield found
    elif runs := board.runs_in(folder):
        yield from (log.of(board.read(str(run), files, names)) for run, files in runs.items())
    elif not has_samples:
        raise LogError(f"{folder} holds no log that is known by its name. Name the file; `logs` reads {_FORMATS}.")


def _read_file(path: Path, names: Names) -> Iterator[Table]:
    if not path.exists():
        raise LogError(f"There is no file or folder {path}. Check the path.")
    if not path.is_file():
        raise LogError(f"{path} is a pipe or a device. Save what it gives to a file first.")
    if path.stat().st_size > LARGEST:
        raise LogError(f"{path} is over {LARGEST >> 30} GiB, the most that is read. Keep only its lines of metrics.")
    if "tfevents" in path.name:
        yield board.read(str(path), [path], names)
        return
    with textfiles.open_text(path, _JUDGED) as file:
        head = file.read(_HEAD)
        if not head.strip():
            raise LogError(f"{path} is empty. Has the run logged a step yet?")
        if len(re.findall("[\0-\x06\x0e-\x1a\ufffd]", head[:4096])) > len(head[:4096]) / 10:
            raise LogError(f"{path} is not text. Unpack it, or export it as CSV; `logs` reads {_FORMATS}.")
        file.seek(0)
        if documents.fits(head):
            tables = [documents.read(file, Table(str(path), "JSON", names))]
        elif layout := delimited.layout_of(head, names):
            tables = delimited.read(file, layout, str(path), names)
        else:
            tables = [
                lines.read(
                    file, Table(str(path), "JSON Lines" if head.lstrip()[:2] == '{"' else "console output", names)
                )
            ]
    for table in tables:
        table.flush()
        table.is_export = table.kind == delimited.EXPORT
    if not any(table.rows for table in tables):
        raise LogError(f"{path} holds no row of metrics. Has the run logged a step yet? `logs` reads {_FORMATS}.")
    yield from tables
