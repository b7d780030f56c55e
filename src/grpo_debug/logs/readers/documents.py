"""JSON that is one document: trainer_state.json, or a list of rows. It is read row by row, however large."""

from __future__ import annotations

import json
import re
from typing import Any, TextIO

from grpo_debug.logs import LogError
from grpo_debug.logs.table import Table

LONGEST_ROW = 1 << 20
_HISTORY = re.compile(r'"log_history"\s*:\s*\[')
_BETWEEN = re.compile(r"[\s,]*")


def fits(head: str) -> bool:
    return bool(re.match(r'\s*(\[\s*\{\s*"|\{[ \t]*\n\s*")', head) or _HISTORY.search(head))


def flattened(row: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    if not prefix and dict not in map(type, row.values()):
        return row
    flat: dict[str, Any] = {}
    for key, value in row.items():
        flat |= flattened(value, f"{prefix}{key}/") if isinstance(value, dict) else {prefix + key: value}
    return flat


def read(file: TextIO, table: Table) -> Table:
    decode, text = json.JSONDecoder().raw_decode, file.read(LONGEST_ROW)
    start = _HISTORY.search(text) or re.match(r"\s*\[?", text)
    position = start.end() if start else 0
    while True:
        if len(text) - position < LONGEST_ROW:
            text, position = text[position:] + file.read(4 * LONGEST_ROW), 0
        between = _BETWEEN.match(text, position)
        position = between.end() if between else position
        if text[position : position + 1] in ("]", ""):
            return table
        try:
            row, position = decode(text, position)
            table.add(flattened(row))
        except (ValueError, AttributeError, RecursionError):
            if not re.search(r"\}\s*[,\]{]", text[position:]) and len(text) - position < LONGEST_ROW:
                return table  # the last row is half written
            table.flush()
            raise LogError(
                f"{table.name} is not valid JSON after row {table.rows}, at {text[position : position + 40]!r}. Mend "
                f"it there."
            ) from None
