"""Looks inside a reward function: compiles a copy that reports its comparisons, matches, sums and caught errors."""

from __future__ import annotations

import ast
import linecache
import operator
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, get_args

from grpo_debug.check.capture import sites
from grpo_debug.check.model import Location
from grpo_debug.check.recording.transcript import Sight, SightKind
from grpo_debug.check.transcript.replies import bare
from grpo_debug.samples.model import shortened, typed

_HOOKS = "__grpo_debug_inside__"
_TESTS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.In: lambda left, right: left in right,
    ast.NotIn: lambda left, right: left not in right,
}
_SEARCHES = ("search", "match", "fullmatch", "findall")
_PLAIN = (str, int, float, type(None), list, tuple)
_NEARLY_ALL = 0.9


class _Rewriter(ast.NodeTransformer):
    def __init__(self, file: str, watched: list[tuple[Location, Any]]) -> None:
        self._file, self._watched = file, watched

    def _hook(self, name: str, node: Any, about: Any, *args: ast.expr) -> ast.expr:
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        self._watched.append((Location(self._file, node.lineno, "", node.col_offset, end), about))
        func = ast.Attribute(ast.Name(_HOOKS, ast.Load()), name, ast.Load())
        return ast.copy_location(ast.Call(func, [ast.Constant(len(self._watched) - 1), *args], []), node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        about = (
            type(node.ops[0]),
            ast.unparse(node),
            any(isinstance(n, ast.Constant) for n in (node.left, *node.comparators)),
        )
        self.generic_visit(node)
        is_known = len(node.ops) == 1 and about[0] in _TESTS
        return self._hook("compared", node, about, node.left, node.comparators[0]) if is_known else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = self._hook("callee", node, None, node.func)
        return node

    def visit_Try(self, node: ast.Try) -> ast.AST:
        self.generic_visit(node)
        node.body.insert(0, ast.Expr(self._hook("tried", node, None)))
        attempt = len(self._watched) - 1
        for handler in node.handlers:
            handler.body.insert(0, ast.Expr(self._hook("caught", handler, attempt)))
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        about = isinstance(node.op, ast.Add), ast.unparse(node.left), ast.unparse(node.right)
        self.generic_visit(node)
        return (
            self._hook("added", node, about, node.left, node.right) if isinstance(node.op, ast.Add | ast.Sub) else node
        )

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        about = isinstance(node.op, ast.Add), ast.unparse(node.target), ast.unparse(node.value)
        self.generic_visit(node)
        if not (isinstance(node.target, ast.Name) and isinstance(node.op, ast.Add | ast.Sub)):
            return node
        summed = self._hook("added", node, about, ast.Name(node.target.id, ast.Load()), node.value, ast.Constant(True))
        return ast.copy_location(ast.Assign([node.target], summed), node)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


def _key(code: CodeType) -> object:
    return code.co_qualname, code.co_firstlineno, code.co_freevars, code.co_varnames[: code.co_argcount]


def constants_of(function: Any) -> Iterator[Any]:
    """Its own, those of the functions that it names, and the texts and patterns among the globals that they name."""
    pending, seen = [function], set()
    while pending:
        if isinstance(each := pending.pop(0), FunctionType) and each.__code__ not in seen:
            seen.add(each.__code__)
            for code in _codes(each.__code__):
                named = [each.__globals__.get(name) for name in code.co_names]
                pending += [item for item in named if getattr(item, "__module__", "") == each.__module__]
                yield from (*code.co_consts, *(item for item in named if isinstance(item, str)))
                yield from (item.pattern for item in named if isinstance(item, re.Pattern))


def _normal(value: Any) -> Any:
    value = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
    text = str(value).strip(" \t\r\n.$").lower()
    with suppress(ValueError):
        return float(text.replace(",", ""))
    return text


def _family(value: Any) -> type:
    return float if isinstance(value, int | float) else type(value)


class _Search(NamedTuple):
    pattern: re.Pattern[Any]
    method: str
    text: Any
    matched: bool


def _looser(searches: list[_Search]) -> str:
    """The one small change with which it would match, if there is one."""
    changes: dict[str, Callable[[_Search], object]] = {
        "With `re.DOTALL`": lambda s: getattr(re.compile(s.pattern.pattern, s.pattern.flags | re.DOTALL), s.method)(
            s.text
        ),
        "With `re.IGNORECASE`": lambda s: getattr(re.compile(s.pattern.pattern, s.pattern.flags | re.I), s.method)(
            s.text
        ),
        "On the stripped text": lambda s: getattr(s.pattern, s.method)(s.text.strip()),
        "With `search`": lambda s: s.pattern.search(s.text),
    }
    counts = {words: sum(bool(change(search)) for search in searches) for words, change in changes.items()}
    best = max(counts, key=counts.__getitem__)
    return f" {best} it would match {counts[best]}." if counts[best] else ""


class Inside:
    def __init__(self) -> None:
        self._watched: list[tuple[Location, Any]] = []
        self._files: dict[str, dict[object, CodeType]] = {}
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._pairs: dict[int, list[tuple[Any, Any, bool]]] = defaultdict(list)
        self._searches: dict[int, list[_Search]] = defaultdict(list)
        self._attempts: Counter[int] = Counter()
        self._errors: dict[int, list[str]] = defaultdict(list)
        self._sums: dict[int, tuple[float, dict[tuple[str, Location], float]]] = {}  # each is held, to keep its id

    def copy_of(self, function: Any) -> Any:
        """The function itself, where its source cannot be had."""
        if isinstance(function, partial):
            return partial(self.copy_of(function.func), *function.args, **function.keywords)
        if isinstance(function, MethodType):
            return MethodType(self.copy_of(function.__func__), function.__self__)
        if isinstance(call := vars(type(function)).get("__call__"), FunctionType):
            return MethodType(self.copy_of(call), function)
        if not isinstance(function, FunctionType) or _HOOKS in function.__globals__:
            return function
        code = self._compiled(function.__code__.co_filename).get(_key(function.__code__))
        if code is None:
            return function
        copy = FunctionType(
            code, self._namespace(function.__globals__), None, function.__defaults__, function.__closure__
        )
        copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, dict(vars(function))
        return copy

    def _compiled(self, file: str) -> dict[object, CodeType]:
        if file not in self._files:
            self._files[file] = {}
            with suppress(SyntaxError, ValueError, RecursionError):
                tree = _Rewriter(file, self._watched).visit(ast.parse("".join(linecache.getlines(file))))
                codes = list(_codes(compile(ast.fix_missing_locations(tree), file, "exec", dont_inherit=True)))
                keys = list(map(_key, codes))
                self._files[file] = {key: code for key, code in zip(keys, codes, strict=True) if keys.count(key) == 1}
        return self._files[file]

    def _namespace(self, original: dict[str, Any]) -> dict[str, Any]:
        if id(original) not in self._namespaces:
            copy = self._namespaces[id(original)] = {**original, _HOOKS: self}
            for name, item in original.items():
                if isinstance(item, FunctionType) and sites.is_user_file(item.__code__.co_filename):
                    copy[name] = self.copy_of(item)
        return self._namespaces[id(original)]

    def compared(self, site: int, left: Any, right: Any) -> Any:
        test, _, has_literal = self._watched[site][1]
        result = _TESTS[test](left, right)
        if type(result) is bool and not has_literal and isinstance(left, _PLAIN) and isinstance(right, _PLAIN):
            self._pairs[site].append((left, right, result == (test in (ast.Eq, ast.In))))
        return result

    def callee(self, site: int, func: Any) -> Any:
        plain = func.__func__ if isinstance(func, MethodType) else vars(type(func)).get("__call__")
        if any(
            isinstance(each, FunctionType) and sites.is_user_file(each.__code__.co_filename) for each in (func, plain)
        ):
            return self.copy_of(func)
        is_of_pattern = isinstance(func, BuiltinMethodType) and isinstance(func.__self__, re.Pattern)
        if (is_of_pattern and func.__name__ in _SEARCHES) or any(func is getattr(re, name) for name in _SEARCHES):
            return partial(self._search, site, func)
        return func

    def _search(self, site: int, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        with suppress(TypeError, IndexError):  # the text may be given by name, and is then not kept
            is_bound = isinstance(func, BuiltinMethodType)
            pattern = func.__self__ if is_bound else re.compile(args[0], *args[2:], **kwargs)
            self._searches[site].append(_Search(pattern, func.__name__, args[not is_bound], bool(result)))
        return result

    def tried(self, site: int) -> None:
        self._attempts[site] += 1

    def caught(self, site: int) -> None:
        error = sys.exc_info()[1]
        self._errors[site].append(shortened(f"{type(error).__name__}: {error}", 120))

    def added(self, site: int, left: Any, right: Any, in_place: bool = False) -> Any:
        location, (is_plus, *names) = self._watched[site]
        total = ((operator.sub, operator.add), (operator.isub, operator.iadd))[in_place][is_plus](left, right)
        if type(total) is float:
            terms: dict[tuple[str, Location], float] = defaultdict(float)
            for operand, name, sign in zip((left, right), names, (1, 1 if is_plus else -1), strict=True):
                for term, value in (self.terms_of(operand) or {(name, location): float(operand)}).items():
                    terms[term] += sign * value
            self._sums[id(total)] = total, terms
        return total

    def terms_of(self, result: Any) -> dict[tuple[str, Location], float]:
        return self._sums.get(id(result), (0.0, {}))[1]

    def operands(self) -> set[str]:
        return {str(side) for pairs in self._pairs.values() for pair in pairs for side in pair[:2] if side is not None}

    def near_misses(self) -> list[tuple[str, str, Sight]]:
        """Texts that differ only in case, space or the spelling of a number, and that no comparison found equal.

        Or by a unit, if nothing was ever equal there: where some are, to give the unit may be part of the task.
        """
        equal = {
            (_normal(left), _normal(right))
            for pairs in self._pairs.values()
            for left, right, holds in pairs
            if holds and left != right
        }
        return [
            (str(left), str(right), self._comparison(site, [(left, right, False)]))
            for site, pairs in self._pairs.items()
            for left, right, holds in pairs
            if not holds and left is not None and _normal(left) == _normal(right) and (_normal(left),) * 2 not in equal
        ] + [
            (str(left), str(right), self._comparison(site, [(left, right, False)]))
            for site, pairs in self._pairs.items()
            if not any(holds for _, _, holds in pairs)
            for left, right, _ in pairs
            if bare(str(left)) == str(right) or bare(str(right)) == str(left)
        ]

    def sights(self) -> list[Sight]:
        found = [self._comparison(site, pairs) for site, pairs in self._pairs.items() if not any(p[2] for p in pairs)]
        for site, errors in self._errors.items():
            if len(errors) >= _NEARLY_ALL * self._attempts[self._watched[site][1]] > 1:
                found.append(Sight("swallowed", f"This `except` hides an error: {errors[0]}.", self._watched[site][0]))
        for site, searches in self._searches.items():
            if not any(search.matched for search in searches):
                words = f"The pattern matched none of the {len(searches)} texts that it was tried on."
                found.append(Sight("no match", words + _looser(searches), self._watched[site][0]))
        return sorted(found, key=lambda sight: get_args(SightKind).index(sight.kind))

    def _comparison(self, site: int, pairs: list[tuple[Any, Any, bool]]) -> Sight:
        location, (test, source, _) = self._watched[site]
        is_equality = test in (ast.Eq, ast.NotEq)
        both = [(left, right) for left, right, _ in pairs if left not in (None, "", []) and right not in (None, "", [])]
        near = [pair for pair in both if is_equality and _normal(pair[0]) == _normal(pair[1])]
        are_unlike = all(
            not any(_family(left) is _family(item) for item in ([right] if is_equality else right))
            for left, right in both
        )
        kind: SightKind = (
            "nothing compared" if not both else "unequal types" if are_unlike else "nearly equal" if near else "unequal"
        )
        left, right, *_ = (near or both or pairs)[0]
        verb = "==" if is_equality else "in"
        return Sight(kind, f"In `{shortened(source, 60)}`, {typed(left)} {verb} {typed(right)} is False.", location)
