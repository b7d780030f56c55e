"""Loads reward functions, calls them as TRL does, and checks what they return."""

from __future__ import annotations

import asyncio
import copy
import functools
import importlib.util
import inspect
import math
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from grpo_debug.data import Row
from grpo_debug.train.config import RewardSpec
from grpo_debug.train.errors import TrainError, summary


@dataclass(frozen=True)
class Judged:
    parts: Tensor  # [samples, functions]; NaN where a function gave None
    logged: dict[str, float]  # through `log_metric`
    extra: dict[str, list[Any]]  # through `log_extra`


class Rewards:
    def __init__(self, specs: Sequence[RewardSpec], weights: Sequence[float] = ()) -> None:
        modules: dict[str, ModuleType] = {}
        self._functions = [spec if callable(spec) else _load(spec, modules) for spec in specs]
        self._weights = torch.tensor(weights or [1.0] * len(specs))
        names = list(map(_name_of, self._functions))
        self.names = [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names, 1)]

    def total(self, parts: Tensor) -> Tensor:
        """The weighted sum of the parts that were given; NaN where none was."""
        return (parts * self._weights).nansum(1).masked_fill(parts.isnan().all(1), torch.nan)

    def judge(
        self,
        rows: list[Row],
        completions: list[Any],
        ids: list[list[int]],
        columns: list[str],
        state: Mapping[str, float],
    ) -> Judged:
        """There is one of `rows`, `completions` and `ids` for each sample."""
        logged: dict[str, list[float]] = defaultdict(list)
        extra: dict[str, list[Any]] = {}
        arguments = {
            **{name: [row.columns.get(name) for row in rows] for name in columns},
            "prompts": [row.prompt for row in rows],
            "completions": completions,
            "completion_ids": ids,
            "trainer_state": SimpleNamespace(**state),
            "log_metric": lambda name, value: logged[str(name)].append(float(value)),
            "log_extra": lambda column, values: extra.update({str(column): list(values)}),
        }
        named = list(zip(self._functions, self.names, strict=True))
        results = [_call(function, name, arguments) for function, name in named]  # the async ones run side by side
        parts = []
        for (function, name), result in zip(named, results, strict=True):
            with _blaming(function, name):
                values = result.result() if isinstance(result, Future) else result
            parts.append(_as_numbers(values, name, len(rows)))
        means = {name: sum(values) / len(values) for name, values in logged.items()}
        return Judged(torch.tensor(parts, dtype=torch.float32).T, means, extra)


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return _unwrapped(function.func) if isinstance(function, functools.partial) else function


def _name_of(function: Callable[..., Any]) -> str:
    inner = function if hasattr(function, "__name__") else _unwrapped(function)
    return str(getattr(inner, "__name__", type(inner).__name__))


def _load(spec: str, modules: dict[str, ModuleType]) -> Callable[..., Any]:
    is_path = ":" in spec
    file, _, name = spec.rpartition(":" if is_path else ".")
    file = file or ("" if is_path else "trl.rewards")
    if not file or not name.isidentifier() or (name == "py" and not is_path):
        raise TrainError(f"The reward {spec!r} must be written FILE.py:FUNCTION.")
    if file not in modules:
        modules[file] = _import(Path(file), f"_grpo_debug_reward_{len(modules)}") if is_path else _installed(file, spec)
    function = getattr(modules[file], name, None)
    if not callable(function):
        found = [key for key, item in vars(modules[file]).items() if inspect.isfunction(item)]
        raise TrainError(f"{file} has no function {name}. It has: {', '.join(found) or 'none'}.")
    return function  # type: ignore[no-any-return]


def _installed(module: str, spec: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        raise TrainError(
            f"The reward {spec!r} was looked for in {module}, which raised {summary(error)}. Write it FILE.py:FUNCTION."
        ) from error


def _import(path: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise TrainError(f"There is no Python file {path}. Check the path of the reward.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for its sibling imports
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise TrainError(f"Importing {path} raised {summary(error)}{_where(error, str(path))}.") from error
    return module


def _call(function: Callable[..., Any], name: str, arguments: dict[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        accepted = {key: item for key, item in arguments.items() if key in parameters}
    else:
        accepted = arguments
    try:
        inspect.signature(function).bind(**accepted)
    except TypeError as error:
        raise TrainError(f"The reward {name} cannot be called: {error}. It may take: {', '.join(arguments)}.") from None
    with _blaming(function, name):
        result = function(**copy.deepcopy(accepted))  # a copy, so that it cannot change the data
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, _event_loop())
        return list(result) if inspect.isgenerator(result) else result


@contextmanager
def _blaming(function: Callable[..., Any], name: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        file = getattr(getattr(_unwrapped(function), "__code__", None), "co_filename", "")
        raise TrainError(
            f"The reward {name} raised {summary(error)}{_where(error, file)}. "
            "Make it handle any completion; it may return None for one that it cannot judge."
        ) from error


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as clients and semaphores bind to theirs; in a thread, as a notebook's own is running."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _where(error: BaseException, file: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f" ({file}, line {lines[-1]})" if lines else ""


def _as_numbers(result: Any, name: str, count: int) -> list[float]:
    result = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(result, (list, tuple)) or len(result) != count:
        given = f"{len(result)} values" if isinstance(result, (list, tuple)) else f"{result!r:.60}"
        raise TrainError(
            f"The reward {name} returned {given} for {count} completions. Return a list with one for each."
        )
    for item in result:
        is_number = hasattr(item, "__float__") and math.prod(getattr(item, "shape", ())) == 1
        if item is not None and (not is_number or abs(float(item)) > 1e15):  # the std squares it, in float32
            raise TrainError(f"The reward {name} returned {item!r:.60}. Each must be None or a number within ±1e15.")
    return [math.nan if item is None else float(item) for item in result]
