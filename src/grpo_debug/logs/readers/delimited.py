"""CSV, with commas, semicolons or tabs; and Weights & Biases exports, which hold a column for each run."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from grpo_debug.logs import LogError
from grpo_debug.logs.meanings import STEP, Names
from grpo_debug.logs.readers.lines import bounded
from grpo_debug.logs.table import BATCH, Table, number

EXPORT = "Weights & Biases export"
_MOST_TITLES = 20  # lines above the header


@dataclass(frozen=True)
class Layout:
    delimiter: str
    titles: int
    decimal_comma: bool


def _is_number(cell: str) -> bool:
    try:
        return number(cell, decimal_comma="," in cell and cell.rfind(",") > cell.rfind(".")) is not None
    except ValueError:
        return False


def layout_of(head: str, names: Names) -> Layout | None:
    """A header is a row of names with a row of numbers under it. None if the text has none."""
    lines, best = head.split("\n"), None
    for titles, delimiter in itertools.product(range(min(_MOST_TITLES, len(lines))), ",;\t"):
        if re.search(r"""\{\s*['"]|\bstep:\d""", lines[titles]):
            break
        try:
            header, *rows = csv.reader(lines[titles : titles + 200], delimiter=delimiter, skipinitialspace=True)
        except csv.Error:
            continue
        rows = [row for row in rows if any(row)]
        known = sum(names.meaning(cell.strip().rpartition(" - ")[2]) is not None for cell in header)
        numeric = sum(any(map(_is_number, row)) and len(row) == len(header) for row in rows[:10])
        is_table = known or (len(header) > 1 and numeric > len(rows[:10]) / 2 and sum(map(bool, header)) > 1)
        if is_table and (numeric or (known > 1 and len(rows) < 2)) and not any(map(_is_number, header)):
            commas = any(
                re.fullmatch(r"[-+\d. ]*,(\d{1,2}|\d{4,}|\d+e\S+)%?|-?0,\d+", c.strip().lower())
                for r in rows
                for c in r
            )
            cells = "\n".join(cell for row in rows for cell in row)
            # "1,234" could be either. With no decimal point anywhere, it is not a thousand in a table of metrics.
            commas |= bool(re.search(r"\d,\d", cells)) and not re.search(r"\d\.\d", cells)
            found = (known, len(header)), Layout(delimiter, titles, commas)
            best = found if best is None or found[0] > best[0] else best
    return best[1] if best else None


def read(file: TextIO, layout: Layout, name: str, names: Names) -> list[Table]:
    ends_whole = True

    def lines() -> Iterator[str]:
        nonlocal ends_whole
        for line in itertools.islice(bounded(file), layout.titles, None):
            ends_whole = line.endswith("\n")
            yield line.replace("\0", "")

    rows = csv.reader(lines(), delimiter=layout.delimiter, skipinitialspace=True)
    try:
        header = [cell.strip() for cell in next(rows)]
        tables = _tables(header, name, names)
        step = next((n for n, cell in enumerate(header) if (found := names.meaning(cell)) and found[0] == STEP), None)
        while batch := list(itertools.islice(rows, BATCH)):
            if not ends_whole and len(batch[-1]) < len(header):  # half written
                batch.pop()
            filled = [row for row in batch if any(row) and row != header]
            whole = [row for row in filled if _is_row(row, len(header), step)]
            cells = list(itertools.zip_longest(*whole, fillvalue=""))
            for table, places in tables:
                table.decimal_comma, table.skipped = layout.decimal_comma, table.skipped + len(filled) - len(whole)
                table.add_columns({key: cells[n] for key, n in places.items() if n < len(cells)}, len(whole))
    except csv.Error as error:
        raise LogError(
            f"{name} cannot be read as CSV at line {layout.titles + rows.line_num} ({error}). Mend it there."
        ) from None
    return [table for table, _ in tables]


def _is_row(row: list[str], width: int, step: int | None) -> bool:
    """Not one with more cells than the header, whose cells may be in the wrong columns; nor a total or a footnote."""
    label = row[step or 0] if len(row) > (step or 0) else ""
    is_labelled = not label.isdecimal() and label.strip() and not _is_number(label)
    is_aside = is_labelled and (step is not None or re.match(r"#|(total|sum|average|mean)\b", label, re.IGNORECASE))
    return not any(row[width:]) and not is_aside


def _tables(header: list[str], name: str, names: Names) -> list[tuple[Table, dict[str, int]]]:
    """Each run's table, with the places of its columns."""
    own = {cell: n for n, cell in reversed(list(enumerate(header))) if " - " not in cell or cell in names.mapped}
    runs: dict[str, dict[str, int]] = {}
    for position, cell in enumerate(header):
        run, _, metric = cell.rpartition(" - ")
        if cell not in own and not metric.endswith(("__MIN", "__MAX")):
            runs.setdefault(run, {})[metric] = position
    is_export = bool(runs) and not any(map(names.is_metric, own))
    tables = [(Table(run, EXPORT, names), places | own) for run, places in runs.items()] if is_export else []
    tables = tables or [(Table(name, "CSV", names), {cell: header.index(cell) for cell in header})]
    for table, _ in tables:
        repeated = {cell for cell in header if header.count(cell) > 1 and names.is_metric(cell)}
        table.remarks += [f"Several columns are named {cell}. The first was read." for cell in sorted(repeated)]
    return [(table, {key: n for key, n in places.items() if key and table.wants(key)}) for table, places in tables]
