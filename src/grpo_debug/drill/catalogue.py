"""The templates, the faults and the decoys, and which of them go together."""

from __future__ import annotations

import functools
import itertools
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TEMPLATES, REGIMES = ("bandit", "sequence"), ("on-policy", "reuse")
CLASSIC = ("sampled-from-logits", "missing-epsilon", "update-within-batch")
_HERE = Path(__file__).parent
_FAULTS, _VARIATIONS = (
    tomllib.loads((_HERE / name).read_text(encoding="utf-8")) for name in ("faults.toml", "variations.toml")
)
FAULT_IDS = tuple(_FAULTS)
NAMES: dict[str, list[str]] = _VARIATIONS["names"]

Edits = Sequence[Sequence[str]]  # pairs of an old text and a new one


class ClashError(Exception):
    """An edit's old text is not there exactly once."""


def edit(source: str, *changes: Edits) -> str:
    for old, new in itertools.chain(*changes):
        if source.count(old) != 1:
            raise ClashError(old)
        source = source.replace(old, new)
    return source


def _edits(entry: dict[str, Any], template: str, key: str = "edits") -> Edits:
    return [*entry.get(key, []), *entry.get(template, {}).get(key, [])]


@dataclass(frozen=True)
class Fault:
    check: str
    difficulty: int
    symptom: str
    probe: str
    lesson: str
    edits: Edits
    other_fix: Edits
    hides: Sequence[str]


@dataclass(frozen=True)
class Decoy:
    why: str
    edits: Edits


@dataclass(frozen=True)
class Base:
    """A correct script: a template under one regime."""

    template: str
    regime: str

    @functools.cached_property
    def source(self) -> str:
        source = (_HERE / "templates" / f"{self.template}.py").read_text(encoding="utf-8")
        return edit(source, _edits(_VARIATIONS["reuse"], self.template)) if self.regime == "reuse" else source

    @functools.cached_property
    def faults(self) -> dict[str, Fault]:
        return {
            check: Fault(
                check,
                **{key: entry[key] for key in ("difficulty", "symptom", "probe", "lesson")},
                edits=edits,
                other_fix=_edits(entry, self.template, "other_fix"),
                hides=entry.get("hides", []),
            )
            for check, entry in _FAULTS.items()
            if (edits := _edits(entry, self.template)) and entry.get("regime", self.regime) == self.regime
        }

    @functools.cached_property
    def decoys(self) -> list[Decoy]:
        return [Decoy(entry["why"], _edits(entry, self.template)) for entry in _VARIATIONS["decoys"].values()]

    def can_deal(self, checks: Sequence[str], source: str | None = None) -> bool:
        """Whether these faults can be implanted in `source`, and graded in whatever order they are fixed."""
        if not set(checks) <= self.faults.keys():
            return False
        faults = [self.faults[check] for check in checks]
        return all(second.check not in first.hides for first, second in itertools.permutations(faults, 2)) and all(
            _applies(source or self.source, (fault.edits for fault in order))
            for order in itertools.permutations(faults, min(len(faults), 2))
        )


def _applies(source: str, changes: Iterable[Edits]) -> bool:
    try:
        edit(source, *changes)
    except ClashError:
        return False
    return True


BASES = tuple(Base(template, regime) for template in TEMPLATES for regime in REGIMES)
