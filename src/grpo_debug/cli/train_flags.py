"""Reads the flags of `train` that its help does not list: the other settings, and TRL's names for them."""

from __future__ import annotations

import contextlib
from typing import Any

from grpo_debug.cli import terminal

_TASKS = ("bandit", "sequence")
_SWITCHES = ("gradient_checkpointing", "bf16", "use_cpu", "packing", "log_completions", "use_peft")
_LISTS = ("task", "reward_funcs", "reward_weights", "report_to", "lora_target_modules", "lora_targets")
_PATHS = ("output_dir", "model_name_or_path", "dataset_name", "eval_data")


def settings_of(words: list[str]) -> dict[str, Any]:
    """`--name VALUE`, `--name=VALUE`, `--name VALUE VALUE` for a list, and `--name` alone for true."""
    found: dict[str, list[str]] = {}
    name = "task"
    for word in words:
        if word.startswith("--"):
            flag, has_value, value = word[2:].partition("=")
            name = flag.replace("-", "_")
            if name not in _LISTS:
                found.pop(name, None)  # the last wins
            found.setdefault(name, []).extend([value] if has_value else [])
        else:
            is_task = word in _TASKS and (name in _SWITCHES or bool(found.get(name)))
            if found.get(name) and not is_task and name not in _LISTS:  # the flags in the help are gone from `words`
                terminal.fail(f"{word} follows no flag that takes it. Repeat the flag for each of several values.")
            found.setdefault("task" if is_task else name, []).append(word)
    if len(found.get("task", ())) > 1:
        terminal.fail(f"Name one task, not {' and '.join(found['task'])}. See `grpo-debug train --help`.")
    values = {name: [word if name in _PATHS else _typed(word) for word in own] for name, own in found.items()}
    return {name: own[0] if len(own) == 1 else own or True for name, own in values.items()}


def _typed(word: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(word)
    return {"true": True, "false": False}.get(word.lower(), word)
