"""Reads the code out of a Jupyter notebook, as plain Python with its lines where they were."""

from __future__ import annotations

import json
import linecache
import re
from pathlib import Path

LARGEST = 64 << 20  # a notebook holds its outputs
_PYTHON_CELLS = ("%%time", "%%capture", "%%prun")
_CELL = re.compile(r"(.*\.ipynb) \[cell (\d+)\]", re.DOTALL)


def cells(text: str) -> list[str]:
    """The code cells as they were typed. Raises ValueError, KeyError or TypeError if it is no notebook."""
    return ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]


def as_python(cell: str) -> str:
    """Without IPython's magics and shell lines."""
    try:
        compile(cell, "cell", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        pass
    else:
        return cell  # so a line of it that begins with % is arithmetic or text
    lines = cell.split("\n")
    if cell.lstrip().startswith("%%") and not cell.lstrip().startswith(_PYTHON_CELLS):  # in another language
        return "\n" * (len(lines) - 1)
    timed = (re.sub(r"^(\s*)%time\s+", r"\1", line) for line in lines)
    return "\n".join(re.sub(r"^(\s*)(%+[a-z]|![^=]).*", r"\1pass", line) for line in timed)


def load(path: Path) -> dict[str, str]:
    """Each code cell's Python under a file name of its own, which `linecache` then knows too."""
    found = {}
    for number, cell in enumerate(cells(path.read_text(encoding="utf-8-sig")), 1):
        name = f"{path.absolute()} [cell {number}]"
        found[name] = as_python(cell)
        linecache.cache[name] = (len(cell), None, found[name].splitlines(keepends=True), name)
    return found


def place(file: str) -> tuple[str, int | None]:
    """The real file behind a name, and the number of the code cell if it is a notebook's."""
    found = _CELL.fullmatch(file)
    return (found[1], int(found[2])) if found else (file, None)
