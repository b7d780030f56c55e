"""TensorBoard's event files."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpo_debug import extras
from grpo_debug.logs import LogError
from grpo_debug.logs.meanings import Names
from grpo_debug.logs.table import Table

_PLACES = ("*tfevents*", "*/*tfevents*", "*/*/*tfevents*")


def runs_in(folder: Path) -> dict[Path, list[Path]]:
    """Each folder with event files is a run. Their names sort by time."""
    runs: dict[Path, list[Path]] = {}
    for file in sorted(path for place in _PLACES for path in folder.glob(place) if path.is_file()):
        runs.setdefault(file.parent, []).append(file)
    return runs


def read(name: str, files: list[Path], names: Names) -> Table:
    table = Table(name, "TensorBoard", names)
    row: dict[str, Any] = {}
    for step, tag, value in (scalar for file in files for scalar in _scalars(file)):
        if row and (step != row["_step"] or tag in row):
            table.add(row)
            row = {}
        row |= {"_step": step, tag: value}
    if not row:
        raise LogError(f"{name} holds no scalars. Has the run logged a step yet?")
    table.add(row)
    return table


def _scalars(file: Path) -> Iterator[tuple[int, str, float]]:
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise LogError(extras.missing("Reading TensorBoard's files", "tensorboard")) from None
    logging.getLogger("tensorboard").setLevel(logging.ERROR)
    try:
        for event in LegacyEventFileLoader(str(file)).Load():
            for entry in event.summary.value:
                if entry.tag.endswith(
                    ("train_runtime", "train_loss", "_per_second", "total_flos")
                ):  # a closing summary
                    continue
                if entry.HasField("simple_value"):
                    yield event.step, entry.tag, entry.simple_value
                elif (
                    entry.HasField("tensor")
                    and (held := make_ndarray(entry.tensor)).size == 1
                    and held.dtype.kind == "f"
                ):
                    yield event.step, entry.tag, float(held.item())
    except DecodeError:
        raise LogError(f"{file} is damaged. Move it away to read the rest.") from None
