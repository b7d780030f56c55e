"""Writes the manual's page of checks from the rules, so that the two cannot drift apart."""

from __future__ import annotations

import itertools

from grpo_debug.check.rules import RULES

_HEAD = """\
# The checks

<!-- Generated from src/grpo_debug/check/rules by `make docs`. -->

An **error** means that the update is not the one GRPO prescribes. A **warning** is a choice with a known bias, or a
run that cannot learn. A **note** is correct, but worth understanding. Every check ends as failed, passed, or not
checked with the reason. While a check that hides another fails, the hidden one is not checked.
"""


def page() -> str:
    parts = [_HEAD]
    for family, rules in itertools.groupby(RULES.values(), key=lambda rule: rule.family):
        parts.append(f"## {family}\n")
        for rule in rules:
            lines = [
                f"### `{rule.id}` ({rule.level})\n",
                f"{rule.wrong}\n",
                f"- Effect: {rule.effect}",
                f"- Fix: {rule.fix}",
            ]
            if rule.masked_by:
                lines.append(f"- Hidden by: {', '.join(f'`{other}`' for other in rule.masked_by)}")
            parts.append("\n".join(lines) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
