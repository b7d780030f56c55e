"""The function under test: calls it, and finds where it is written."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch

from grpo_debug.check.capture import sites
from grpo_debug.check.capture.sites import Site

_RESULT_NAMES = ("loss", "total_loss", "policy_loss", "pg_loss", "advantages")


class UnusableError(Exception):
    """The function ran, and what it returned cannot be probed. The message names the cause and the fix."""


def unwrapped(result: Any) -> Any:
    """The result itself; or the first of a tuple, or the entry of a record that is named for it."""
    if is_dataclass(result):
        result = {part.name: getattr(result, part.name) for part in fields(result)}
    if isinstance(result, Mapping):
        named = [name for name in _RESULT_NAMES if name in result] or (list(result) if len(result) == 1 else [])
        if not named:
            raise UnusableError(f"it returned {', '.join(map(str, result))}. Let an adapter pick the one to judge.")
        return result[named[0]]
    return result[0] if isinstance(result, tuple) and result else result


class Subject:
    def __init__(self, adapter: Callable[[Any], Any]) -> None:
        self._adapter = adapter
        self.site: Site | None = None
        self.takes_mask = self.is_per_token = False
        self._errors: list[Exception] = []

    def __call__(self, batch: Any) -> Any:
        try:
            return unwrapped(self._adapter(batch) if self.site else self._traced(batch))
        except Exception as error:
            self._errors.append(error)
            raise

    def has_raised(self, error: Exception) -> bool:
        """If not, the fault is the checker's."""
        return error in self._errors

    def _traced(self, batch: Any) -> Any:
        """The first named function that is given our data is the one that the adapter leads to."""
        entered: list[Site] = []

        def note(frame: FrameType, event: str, _: Any) -> None:
            visible = event == "call" and not sites.is_hidden_file(frame.f_code.co_filename)
            given = frame.f_locals.values() if visible else ()
            if any(item is batch or isinstance(item, (torch.Tensor, np.ndarray, list)) for item in given):
                entered.append(Site(((frame.f_code, 0),)))

        before = sys.getprofile()
        sys.setprofile(note)
        try:
            return self._adapter(batch)
        finally:
            sys.setprofile(before)
            named = [site for site in entered if not site.user[0][0].co_name.startswith("<")]
            self.site = next(iter(named or entered), None)
