"""A drill's script as a notebook, and back."""

from __future__ import annotations

import json

from grpo_debug import notebooks

_ENTRY = 'if __name__ == "__main__":\n    main()'


def from_script(source: str, sheet: str) -> str:
    parts = [part.strip("\n") for part in source.replace(_ENTRY, "history = main()").split("\n\n\n")]
    code: dict[str, object] = {"cell_type": "code", "execution_count": None, "outputs": []}
    prose: dict[str, object] = {"cell_type": "markdown"}
    contents = [(prose, sheet), *((code, part) for part in parts)]
    cells = [
        {**kind, "id": f"cell-{number}", "metadata": {}, "source": text.splitlines(keepends=True)}
        for number, (kind, text) in enumerate(contents)
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return json.dumps(
        {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}, indent=1
    )


def to_script(text: str) -> tuple[str, list[str]]:
    """The code cells from top to bottom without IPython's magics, and the place of each of their lines."""
    lines, places = [], []
    for number, cell in enumerate(notebooks.cells(text), 1):
        for position, line in enumerate(notebooks.as_python(cell).split("\n"), 1):
            lines.append(line)
            places.append(f"code cell {number}, line {position}")
    return "\n".join(lines) + "\n", places
