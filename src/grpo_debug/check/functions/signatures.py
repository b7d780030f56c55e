"""Writes the adapter for a function whose parameters have plain names. The report says what was guessed."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from grpo_debug.check.functions import advantage_rules, loss_rules
from grpo_debug.check.functions.batches import LossBatch, RewardBatch
from grpo_debug.check.functions.loss_probe import LossProbe
from grpo_debug.check.functions.subject import Examination, Subject, UnusableError, judged, unwrapped
from grpo_debug.check.report.readable import Report
from grpo_debug.check.request import RefusalError
from grpo_debug.check.rules.base import Fault

_SCORES = r"(log_?p(rob)?(abilit(y|ies))?s?|lps?)"
# In order: the first that fits a parameter's name gives its value.
_TENSORS = {
    "old_logp": rf"(old|sampl(ed|er|ing)|behaviou?r).*{_SCORES}|{_SCORES}.*_old",
    "ref_logp": rf"ref.*{_SCORES}|{_SCORES}.*_ref(erence)?",
    "logp": rf".*{_SCORES}(_(new|current|policy))?",
    "advantages": r"(\w+_)?adv(antage)?s?",
    "mask": r"(?!.*(pad|ignore|prompt))(\w+_)?masks?",
    "token_rewards": r"token_(level_)?(rewards|scores)",
    "rewards": r"(\w+_)?(rewards?|returns|scores)|r",
    "group_size": r"group_size|num_generations|g|k|n_samples|num_samples|samples_per_prompt",
    "group_ids": r"index|(group|prompt)_(ids?|index)",
}
_NUMBERS = {
    r"(clip_?(eps(ilon)?|range|ratio|param)?|eps(ilon)?(_clip)?)(_(low|high))?": 0.2,
    r"beta|kl_\w*(coeff?|weight|beta)": 0.04,
}

_FLAT, _TABLE, _ONE_GROUP = "flat rewards", "rewards of shape [P, G]", "one group at a time"
_SINGLE_ACTIONS = "one action for each sample"
_NEED_PADDING = ("unsampled-token-trained", "stop-token-dropped", "non-finite")

Adapter = Callable[[Any], Any]


def check(function: Any, name: str, pairs: list[str], ignore: list[str]) -> Report:
    """`pairs` are further arguments, as NAME=VALUE."""
    if not callable(function):
        raise RefusalError(f"The file has no function {name}. Name one that is defined at its top level.")
    roles, fixed = _bind(function, name, dict(map(_pair, pairs)))

    def call(batch: Any, **instead: Any) -> Any:
        given = {key: instead[role] if role in instead else getattr(batch, role) for key, role in roles.items()}
        return function(**given, **fixed)

    is_loss = "logp" in roles.values()
    shape, adapter = _loss_adapter(call) if is_loss else _advantage_adapter(call, roles)

    def examine(subject: Subject) -> Examination:
        """Without the verdicts that rest on our guess of how it is called."""
        found = loss_rules.examine(subject) if is_loss else advantage_rules.examine(subject)
        if shape == _SINGLE_ACTIONS:
            padded = [check for check in _NEED_PADDING if check in found.verdicts and found.verdicts[check] is None]
            found.verdicts.update(dict.fromkeys(padded, "it is given no padding"))
        takes_groups = bool({"group_size", "group_ids"} & set(roles.values()))
        if shape == _ONE_GROUP:
            found.verdicts["wrong-grouping"] = "it takes one group at a time"
        elif not takes_groups and isinstance(found.verdicts.get("wrong-grouping"), Fault):
            raise UnusableError("its groups are not ours, and its signature does not tell them. Write an adapter.")
        return found

    report = judged(adapter, examine, ignore)
    given = [*(f"{key}={role}" for key, role in roles.items()), *(f"{key}={value!r}" for key, value in fixed.items())]
    report.remarks.append(f"It was called as {name}({', '.join(given)}), with {shape}.")
    return report


def _pair(text: str) -> tuple[str, Any]:
    key, equals, value = text.lstrip("-").partition("=")
    if not equals:
        raise RefusalError(f"A function's arguments are given as NAME=VALUE, and {text!r} is not.")
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return key, value


def _bind(function: Any, name: str, given: dict[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    parameters = [
        p for p in inspect.signature(function).parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    roles: dict[str, str] = {}
    for parameter in parameters:
        role = next((role for role, form in _TENSORS.items() if re.fullmatch(form, parameter.name.lower())), None)
        if role and role not in roles.values() and parameter.name not in given and type(parameter.default) is not bool:
            roles[parameter.name] = role
    is_loss = {"logp", "advantages"} <= set(roles.values())
    known = {part for part in _TENSORS if part in dir(LossBatch if is_loss else RewardBatch)}
    known |= LossBatch.__annotations__.keys() if is_loss else set()
    roles, fixed = {key: role for key, role in roles.items() if role in known}, dict(given)
    unknown = []
    for parameter in parameters:
        if parameter.name not in {*roles, *fixed} and parameter.default is parameter.empty:
            usual = [
                value for form, value in _NUMBERS.items() if is_loss and re.fullmatch(form, parameter.name.lower())
            ]
            fixed.update({parameter.name: usual[0]} if usual else {})
            unknown += [] if usual else [parameter.name]
    if unknown or not (is_loss or {"rewards", "token_rewards"} & set(roles.values())):
        problem = f"what to pass as {', '.join(unknown)}" if unknown else "whether it is a loss or computes advantages"
        raise RefusalError(
            f"The signature of {name} does not tell {problem}. Give plain values after `--`, as NAME=VALUE; or write "
            "an adapter in Python: grpo_debug.check_loss(lambda b: loss(b.logp, b.old_logp, b.advantages, b.mask))"
        )
    return roles, fixed


def _first_that_fits(options: list[tuple[str, Adapter]], fits: Callable[[Subject], bool]) -> tuple[str, Adapter]:
    """Failing that, the first that runs; failing that, the first, so that its error is the one reported."""
    runs = []
    for shape, adapter in options:
        try:
            if fits(Subject(adapter)):
                return shape, adapter
            runs.append((shape, adapter))
        except Exception:
            continue
    return (runs or options)[0]


def _loss_adapter(call: Callable[..., Any]) -> tuple[str, Adapter]:
    shapes: list[tuple[str, Adapter]] = [
        ("advantages of shape [B]", call),
        ("advantages of shape [B, 1]", lambda b: call(b, advantages=b.advantages[:, None])),
        ("advantages of shape [B, T]", lambda b: call(b, advantages=b.advantages[:, None].expand_as(b.logp))),
        (_SINGLE_ACTIONS, lambda b: _flat(call, b)),
    ]
    options = shapes + [(shape, _with_boolean_mask(adapter)) for shape, adapter in shapes]
    return _first_that_fits(options, lambda subject: LossProbe(subject).is_aligned)


def _flat(call: Callable[..., Any], batch: LossBatch) -> Any:
    parts = {role: getattr(batch, role) for role in ("logp", "old_logp", "ref_logp", "mask")}
    return call(
        batch, **{role: part[batch.mask > 0] for role, part in {**parts, "advantages": batch.token_advantages}.items()}
    )


def _with_boolean_mask(adapter: Adapter) -> Adapter:
    return lambda b: adapter(LossBatch(b.logp, b.old_logp, b.ref_logp, b.advantages, lambda: b.mask > 0))


def _advantage_adapter(call: Callable[..., Any], roles: Mapping[str, str]) -> tuple[str, Adapter]:
    def adapter(layout: str, container: Callable[[torch.Tensor], Any]) -> Adapter:
        def on(batch: RewardBatch, rewards: torch.Tensor) -> Any:
            return unwrapped(call(batch, rewards=container(rewards), group_ids=batch.group_ids.numpy()))

        if layout == _ONE_GROUP:
            return lambda b: [on(b, group) for group in b.grouped]
        return lambda b: on(b, b.rewards if layout == _FLAT else b.grouped)

    def is_centred_by_group(subject: Subject) -> bool:
        found = advantage_rules.read(subject)
        return bool(np.abs(found.mean(1)).max() < 0.01 * np.abs(found).max())

    layouts = (_FLAT, _TABLE) if {"group_size", "group_ids"} & set(roles.values()) else (_TABLE, _ONE_GROUP)
    containers = torch.Tensor.clone, torch.Tensor.numpy, torch.Tensor.tolist
    options = [(layout, adapter(layout, container)) for layout in layouts for container in containers]
    return _first_that_fits(options, is_centred_by_group)
