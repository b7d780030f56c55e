"""Reading and editing a script's syntax tree."""

import ast
import random
import re
from typing import NamedTuple

LIBRARIES = {"torch", "F", "nn.functional", "torch.nn.functional", "np", "numpy", "math", "statistics"}


class Variant(NamedTuple):
    name: str  # where and what, fit for a file name: "L106c17-62_advantage_std_to_var"
    source: str
    line: int  # of the edit, in `source`
    keeps_stream: bool = True  # False where other samples are drawn, so gradients cannot be compared
    scale: float = 1.0  # what a rewrite multiplies the gradient by
    first_change: int | None = None  # the first update in which a labelled mutant's gradient differs, from 0


class Call(NamedTuple):
    name: str
    args: list
    method: bool


def call(node):
    """`x.f(y)` and `torch.f(x, y)` alike as f of [x, y]. The name is empty for anything but a call."""
    if not isinstance(node, ast.Call):
        return Call("", [], False)
    method = isinstance(node.func, ast.Attribute) and ast.unparse(node.func.value) not in LIBRARIES
    name = getattr(node.func, "attr", getattr(node.func, "id", ""))
    return Call(name, [node.func.value, *node.args] if method else node.args, method)


def label(node):
    """The name under which a value is stored: a variable, an attribute, a string key or "function()"."""
    if isinstance(node, ast.Subscript):
        key = getattr(node.slice, "value", None)
        return key if isinstance(key, str) else label(node.value)
    return call(node).name + "()" if isinstance(node, ast.Call) else getattr(node, "id", getattr(node, "attr", None))


def span(node):
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def text(node):
    return f"({ast.unparse(node)})"


def named(kind, node):
    """Nested expressions can start in one column, so the name has both ends."""
    return f"L{node.lineno}c{node.col_offset}-{node.end_col_offset}_{re.sub(r'[^A-Za-z0-9]+', '_', kind)}"


def in_turns(kinds, source, seed):
    """Shuffles {kind: edits} into (kind, edit) pairs, one of each kind a round, so that none crowds out the rest."""
    rng, queue = random.Random(f"{seed}{source}"), []  # with the source, so that similar scripts get different edits
    for kind, edits in kinds.items():
        queue += [(turn + rng.random(), kind, edit) for turn, edit in enumerate(rng.sample(edits, len(edits)))]
    return [(kind, edit) for _, kind, edit in sorted(queue, key=lambda entry: entry[0])]


def splice(source, edits):
    """Replaces each node by its text, and leaves the rest of the file, comments and line numbers too, as it was."""
    lines = source.encode().splitlines(keepends=True)  # columns count bytes
    for node, new in sorted(edits.items(), key=lambda edit: span(edit[0]), reverse=True):
        first, start, last, end = span(node)
        new = "(" + ast.unparse(ast.parse(new)) + "\n" * (last - first) + ")"
        lines[first - 1 : last] = [lines[first - 1][:start] + new.encode() + lines[last - 1][end:]]
    return b"".join(lines).decode()
