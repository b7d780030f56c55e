"""Gives a CSV column its type, and names the cells that a spreadsheet may have changed."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

_INTEGER = re.compile(r"-?(0|[1-9]\d{0,17})", re.ASCII)  # 007 and long ids stay text
_DECIMAL = re.compile(r"-?(0|[1-9]\d*)(\.\d+([eE][-+]?\d+)?|[eE][-+]\d+)", re.ASCII)
_NUMBER_LIKE = re.compile(r"[-+]?\d[\d.,\s]*")
_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_DAMAGE = {
    r"#(N/A|DIV/0!|NAME\?|VALUE!|REF!|NUM!|NULL!|SPILL!|#+)": "is a spreadsheet's error. Mend it, or delete its row",
    rf"\d\d?(-|\. ){_MONTH}|{_MONTH}-\d\d": "is a date, as a spreadsheet makes of 1/2. Format the column as text",
    r"-?\d[.,]\d{1,5}E\+(1[1-9]|[2-9]\d)": "is a long number whose last digits are lost. Format the column as text",
    "TRUE|FALSE": "reaches the reward as text, and any text is true in Python. Compare it with 'TRUE'",
}
_GROUPED = {r"-?[1-9]\d{0,2}\.\d{3}": "has a point, which stays. If it only groups digits, take it out"}

log = logging.getLogger(__name__)


def _as_number(cell: str) -> int | float:
    return int(cell) if _INTEGER.fullmatch(cell) else float(cell)


def conversion(name: str, cells: Mapping[str, str], as_released: bool) -> Callable[[str], Any]:
    """A column becomes numbers if each would still be written as it was typed. `cells` are by their places."""
    odd = [place for place, cell in cells.items() if not (_INTEGER.fullmatch(cell) or _DECIMAL.fullmatch(cell))]
    if odd and 2 * sum(bool(_NUMBER_LIKE.fullmatch(cell)) for cell in cells.values()) > len(cells):
        log.warning(f"{odd[0]}: {cells[odd[0]]!r:.40} is no plain number, so the reward gets all of `{name}` as text.")
    if odd:
        return str
    if as_released:
        return int if all(map(_INTEGER.fullmatch, cells.values())) else float
    if changed := next((place for place, cell in cells.items() if str(_as_number(cell)) != cell), None):
        log.warning(
            f"{changed}: as a number, {cells[changed]!r:.40} would become {_as_number(cells[changed])}, so the reward "
            f"gets all of `{name}` as text. To get numbers, write it that way, or call `float` in the reward."
        )
        return str
    return _as_number


def warn_of_damage(name: str, cells: Mapping[str, str], delimiter: str) -> None:
    """A spreadsheet saves with semicolons where the comma is the decimal mark, and the point groups digits."""
    for pattern, words in (_DAMAGE | (_GROUPED if delimiter == ";" else {})).items():
        fits = re.compile(pattern).fullmatch
        if places := [place for place, cell in cells.items() if fits(cell)]:
            more = f" {len(places) - 1} more are like it." if places[1:] else ""
            log.warning(f"{places[0]}: {cells[places[0]]!r} in `{name}` {words}.{more}")
