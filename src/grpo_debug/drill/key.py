"""All that there is to know about one drill. It is stored whole, so a drill outlives any change to the templates."""

from __future__ import annotations

import base64
import difflib
import json
import zlib
from dataclasses import asdict, dataclass

from grpo_debug.drill.catalogue import Edits, edit

FORMAT = 1


@dataclass(frozen=True)
class Bug:
    check: str
    difficulty: int
    symptom: str
    probe: str
    lesson: str
    edits: Edits  # from the solution to the script with this bug
    other_fix: Edits


@dataclass(frozen=True)
class Key:
    seed: int
    level: str  # or "classic", "chosen" or "scratch"
    template: str
    regime: str
    table: list[int]  # the task: each visitor's best offer, or each letter's translation
    clip: float
    kl_coef: float
    group_size: int
    script: str  # as dealt
    solution: str
    bugs: list[Bug]
    decoys: list[tuple[str, str]]  # a line that looks wrong, and why it is right

    def with_bugs(self, bugs: list[Bug]) -> str:
        return edit(self.solution, *(bug.edits for bug in bugs))

    def lines_of(self, bug: Bug) -> list[int]:
        """Where the bug stands in the script as dealt; for a missing line, the line before it."""
        mended = self.with_bugs([other for other in self.bugs if other != bug]).splitlines()
        changes = difflib.SequenceMatcher(None, mended, self.script.splitlines(), autojunk=False).get_opcodes()
        written = [line + 1 for kind, *_, start, end in changes if kind != "equal" for line in range(start, end)]
        return written or [start for kind, *_, start, _ in changes if kind == "delete"]

    def seal(self) -> str:
        """Safe from a glance and from a search, not from someone who sets out to cheat."""
        return base64.b85encode(zlib.compress(json.dumps(asdict(self)).encode())).decode()

    @classmethod
    def unseal(cls, sealed: str) -> Key:
        fields = json.loads(zlib.decompress(base64.b85decode(sealed)))
        bugs, decoys = [Bug(**bug) for bug in fields["bugs"]], [(line, why) for line, why in fields["decoys"]]
        return cls(**{**fields, "bugs": bugs, "decoys": decoys})
