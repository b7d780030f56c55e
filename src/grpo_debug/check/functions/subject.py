"""The function under test: calls it, finds where it is written, and turns verdicts on it into a report."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch

from grpo_debug.check import verdicts
from grpo_debug.check.analysis.replay import neutral_torch
from grpo_debug.check.capture import sites
from grpo_debug.check.capture.sites import Site
from grpo_debug.check.model import Crash
from grpo_debug.check.report.readable import Report
from grpo_debug.check.rules import RULES, known_ids
from grpo_debug.check.rules.base import Fault
from grpo_debug.check.verdicts import Verdict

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

    def fault(self, message: str, detail: str, evidence: dict[str, Any], **more: Any) -> Fault:
        return Fault(message, detail, evidence, [(self.site, "in this function")], **more)


@dataclass
class Examination:
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    recognised: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)


Examiner = Callable[[Subject], Examination]


def judged(adapter: Callable[[Any], Any], examine: Examiner, ignore: Iterable[str]) -> Report:
    if not callable(adapter):
        raise TypeError("Pass a function of one batch, such as `lambda b: my_function(b.rewards, b.group_size)`.")
    ignored, subject = known_ids(ignore), Subject(adapter)
    report = Report("", "finished", is_function=True)
    found = Examination()
    try:
        with neutral_torch(), torch.random.fork_rng(devices=[]):
            found = examine(subject)
    except UnusableError as error:
        report.ending, report.crash = "crashed", Crash(str(error), None)
    except Exception as error:
        where = sites.of_traceback(error.__traceback__)
        report.ending = "crashed"
        report.crash = (
            verdicts.crash(error, where) if subject.has_raised(error) else Crash(verdicts.excuse(error), None)
        )
    report.script = next((place.file for place in (subject.site.locations() if subject.site else ())), "")
    elsewhere = "the function failed" if report.crash else "this function alone cannot show it"
    verdicts.enter({**dict.fromkeys(RULES, elsewhere), **found.verdicts}, report, ignored, heed_comments=True)
    report.recognised, report.remarks = found.recognised, found.remarks
    return report
