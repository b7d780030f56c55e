"""Reads prompts from JSON Lines, JSON, CSV and Parquet files, and from the folder of a saved dataset."""

from __future__ import annotations

import ast
import contextlib
import csv
import io
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo_debug import cells, extras, textfiles

LARGEST_FILE = 1 << 30  # every row is held in memory
_KINDS = ("parquet", "jsonl", "json", "csv", "tsv")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20  # lines; a title may stand above it
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
_FENCE = re.compile(r"\A\s*```\w*(\n.*\n)```\s*\Z", re.DOTALL)  # copied from a chat

log = logging.getLogger(__name__)
Numbered = Iterator[tuple[str, Any]]


class DataError(Exception):
    """The message names the cause and the fix."""


@dataclass(frozen=True)
class Row:
    prompt: str | list[dict[str, Any]]  # text, or chat messages
    columns: dict[str, Any]  # the others, for the reward
    place: str = ""  # where it stands, for error messages


def read(path: Path, split: str = "train", as_released: bool = False) -> list[Row]:
    """`split` chooses among a saved dataset's. `as_released` reads a CSV as older runs did, so that they can resume."""
    if shards := hub_shards(path, split):
        _check_size(path, shards)
        return [row for shard in shards for row in read(shard, as_released=as_released)]
    if path.is_dir():
        return rows_of(_saved_dataset(path / split if (path / split).is_dir() else path, split), str(path))
    try:
        _check_size(path, [path])
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
    except OSError as error:
        raise DataError(f"The data file {path} cannot be read: {error.strerror}. Check the path.") from None
    if is_parquet:
        records = _parquet(path)
    elif path.suffix.lower() in (".csv", ".tsv"):
        records = _csv(_text(path), path, as_released)
    else:
        records = _json(_text(path), path)
    return rows_of(records, str(path))


def count(path: Path) -> int:
    """Of its rows. Any warning is left to whoever reads them."""
    usual = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        return len(read(path))
    finally:
        logging.disable(usual)


def _check_size(source: Path, files: list[Path]) -> None:
    if sum(file.stat().st_size for file in files) > LARGEST_FILE:
        raise DataError(f"{source} is over {LARGEST_FILE >> 30} GiB, the most that is read. Use a part of it.")


def hub_shards(folder: Path, split: str) -> list[Path]:
    """As a dataset's repository on the hub keeps a split: in shards, or in one file that is named after it."""
    places = folder, folder / "data"
    shards = sorted(shard for own in places for shard in own.glob(f"{split}-*.parquet"))
    if shards or (folder / split).is_dir() or (folder / "state.json").exists():  # the last two: a saved dataset
        return shards
    whole = [file for own in places for kind in _KINDS if (file := own / f"{split}.{kind}").is_file()]
    if len(whole) > 1:
        raise DataError(f"{folder} has both {whole[0].name} and {whole[1].name}. Name the one to read.")
    return whole


def rows_of(records: Numbered, source: str) -> list[Row]:
    rows = [_row(record, f"{source}, {place}") for place, record in records]
    if not rows:
        raise DataError(f"{source} has no rows. Give it at least one, with a `prompt`.")
    return rows


def _text(path: Path) -> str:
    with textfiles.open_text(path) as file:
        text = file.read()
    if "\0" in text:
        raise DataError(f"{path} is not text. Save it as JSON Lines, JSON, CSV or Parquet.")
    if odd := re.search(r".{0,20}[^\0-\x7f].{0,20}" if file.encoding == textfiles.WINDOWS else "\ufffd.{0,20}", text):
        log.warning(f"{path} may not be UTF-8. If {odd[0]!r} looks wrong, save it as UTF-8.")
    return _FENCE.sub(r"\1", text)


def _json(text: str, path: Path) -> Numbered:
    """One value after another, which covers JSON Lines, a single array, and objects spread over several lines."""
    decoder, blank = json.JSONDecoder(), re.compile(r"[\s\ufeff]*")
    position, line, counted = 0, 1, 0
    while (position := blank.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"{path}, line {line}: not valid JSON ({error}). Each row must be an object, as in "
                '{"prompt": "..."}; a CSV file must be named *.csv.'
            ) from None
        if isinstance(value, dict) and len(value) == 1 and not any(map(_is_prompt, value)):  # {"data": [...]}
            value = next((inner for inner in value.values() if isinstance(inner, list)), value)
        if isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _is_prompt(name: str) -> bool:
    return name.strip().lower() == "prompt"


def _csv(text: str, path: Path, as_released: bool) -> Numbered:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text).readlines()
    headers = (
        (number, delimiter)
        for number, line in enumerate(lines[:_HEADER_WITHIN])
        for delimiter in _DELIMITERS
        if any(map(_is_prompt, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])))
    )
    top, delimiter = next(headers, (0, ""))
    if not delimiter:
        raise DataError(f"{path} has no `prompt` column. Its first line is {text[:80].partition(chr(10))[0]!r}.")
    spaced = f"{delimiter} " in lines[top]  # typed with a space after each delimiter
    reader = csv.reader(lines[top:], delimiter=delimiter, skipinitialspace=spaced, strict=True)
    records: list[tuple[str, dict[str, Any]]] = []
    place = f"line {top + 1}"
    try:
        names = [name.strip() for name in next(reader)]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise DataError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
        place = f"line {top + reader.line_num + 1}"
        for row in reader:
            if any(cell.strip() for cell in row[len(names) :]):
                raise csv.Error(f"{len(row)} cells under {len(names)} columns")
            if any(cell.strip() for cell in row):
                records.append((place, {name: cell for name, cell in zip(names, row, strict=False) if name}))
            place = f"line {top + reader.line_num + 1}"
    except csv.Error as error:
        raise DataError(f"{path}, {place}: {error}. Put cells that hold {delimiter!r} or quotes in quotes.") from None
    if len(records) > 1 and not as_released and _is_total(records[-1][1]):
        log.warning(f"{path}, {records.pop()[0]}: the closing row is a total, and is left out.")
    for name in filter(None, names):
        _retype(
            {f"{path}, {place}": record for place, record in records if name in record}, name, delimiter, as_released
        )
    return iter(records)


def _is_total(record: dict[str, str]) -> bool:
    prompt = next((cell for name, cell in record.items() if _is_prompt(name)), "")
    return any(_TOTAL.fullmatch(cell.strip()) for cell in ([prompt] if prompt.strip() else record.values()))


def _retype(records: dict[str, dict[str, Any]], name: str, delimiter: str, as_released: bool) -> None:
    if _is_prompt(name):
        for place, record in records.items():
            record[name] = _as_chat(record[name], place)
        return
    filled = {place: cell for place, record in records.items() if (cell := record[name].strip())}
    cells.warn_of_damage(name, filled, delimiter)
    convert = cells.conversion(name, filled, as_released)
    for place, record in records.items():
        record[name] = convert(filled[place]) if place in filled else None


def _as_chat(cell: str, place: str) -> Any:
    if not re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", cell):
        return cell
    for parse in (json.loads, ast.literal_eval):  # pandas writes a list as Python does
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    raise DataError(f"{place}: the prompt begins like a list of messages, but is not a whole one. Write it as JSON.")


def _parquet(path: Path) -> Numbered:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise DataError(extras.missing("Reading Parquet", "hf")) from None
    try:
        table = parquet.read_table(path)
    except (ArrowException, OSError) as error:
        raise DataError(f"{path} is not a whole Parquet file ({error!s:.200}). Export it again.") from None
    return ((f"row {number}", record) for number, record in enumerate(table.to_pylist(), 1))


def _saved_dataset(folder: Path, split: str) -> Numbered:
    """What `save_to_disk` of the datasets library writes: Arrow streams, which `state.json` lists in their order."""
    try:
        from pyarrow import ArrowException, ipc
    except ImportError:
        raise DataError(extras.missing("Reading a saved dataset", "hf")) from None
    if not (folder / "state.json").is_file():
        splits = ", ".join(sorted(state.parent.name for state in folder.glob("*/state.json")))
        if splits:
            raise DataError(f"{folder} has no `{split}` split, only {splits}. Name the folder of one.")
        raise DataError(f"{folder} is a folder, and no saved dataset. Name a file, or what `save_to_disk` wrote.")
    try:
        listed = json.loads((folder / "state.json").read_bytes())["_data_files"]
        shards = [folder / Path(entry["filename"]).name for entry in listed]
        _check_size(folder, shards)
        records = [row for shard in shards for row in ipc.open_stream(shard.read_bytes()).read_all().to_pylist()]
    except (ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{folder} is not a whole saved dataset ({error!s:.200}). Save it again.") from None
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def _row(record: Any, place: str) -> Row:
    if not isinstance(record, dict):
        raise DataError(f'{place}: a row must be an object, as in {{"prompt": "..."}}, not {record!r:.60}.')
    key = "prompt" if "prompt" in record else next(filter(_is_prompt, record), None)
    if key is None:
        raise DataError(f"{place}: there is no `prompt`, only {list(record)!r:.200}. Rename the column that holds it.")
    prompt = record[key]
    is_chat = isinstance(prompt, list) and all(
        isinstance(message, dict) and isinstance(message.get("role"), str) and isinstance(message.get("content"), str)
        for message in prompt
    )
    if not (prompt if is_chat else isinstance(prompt, str) and prompt.strip()):
        raise DataError(
            f"{place}: the prompt is {prompt!r:.60}. It must be text, or a list of messages with a role and content."
        )
    return Row(prompt, {name: cell for name, cell in record.items() if name != key}, place)
