"""`check_loss` and `check_advantages`, and the adapter for a function whose parameters have plain names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from grpo_debug.check.adapters import arguments, functions
from grpo_debug.check.adapters.batches import LossBatch, RewardBatch
from grpo_debug.check.adapters.functions import Adapter
from grpo_debug.check.adapters.subject import unwrapped
from grpo_debug.check.model import Crash, NotChecked
from grpo_debug.check.report.readable import Report
from grpo_debug.check.request import RefusalError
from grpo_debug.check.rules import RULES, known_ids

_FLAT, _TABLE, _ONE_GROUP = "flat rewards", "rewards of shape [P, G]", "one group at a time"
_OF_OUR_GUESS = {"advantage-misaligned", "wrong-grouping"}  # what a wrong shape or layout would look like

Option = tuple[str, Adapter, dict[str, str]]  # how it is called, and the checks that this leaves open


def check_loss(adapter: Callable[[LossBatch], Any], *, ignore: Iterable[str] = ()) -> Report:
    """`adapter` passes our batch to your loss: `lambda b: loss(b.logp, b.old_logp, b.advantages, b.mask)`."""
    return _either(adapter, functions.of_loss, known_ids(ignore))


def check_advantages(adapter: Callable[[RewardBatch], Any], *, ignore: Iterable[str] = ()) -> Report:
    """`adapter` passes our batch to your function: `lambda b: advantages(b.rewards, b.group_size)`."""
    return _either(adapter, functions.of_advantages, known_ids(ignore))


def _either(function: Any, as_adapter: Callable[[Adapter, list[str]], Report], ignore: list[str]) -> Report:
    """An adapter takes one batch. A function that wants more, or fails on it and names a part, is matched by names."""
    wanted = arguments.required(function)
    report = as_adapter(function, ignore) if len(wanted) < 2 else None
    if report and not (report.crash and wanted and arguments.roles(function, {})):
        return report
    try:
        return check(function, getattr(function, "__name__", type(function).__name__), {}, ignore)
    except RefusalError as refusal:
        raise TypeError(str(refusal)) from None


def check(function: Any, name: str, given: Mapping[str, Any], ignore: list[str]) -> Report:
    """Several shapes are tried. The first that fits is kept; failing that, the first that runs."""
    roles = arguments.roles(function, given)
    is_loss = "logp" in roles.values()
    fixed = arguments.others(function, name, roles, given, is_loss)
    if not ("advantages" in roles.values() if is_loss else {"rewards", "token_rewards"} & set(roles.values())):
        raise arguments.refusal(
            name, "which argument is the advantage" if is_loss else "whether it is a loss or computes advantages"
        )

    def call(batch: Any, **instead: Any) -> Any:
        return function(
            **{key: instead[role] if role in instead else getattr(batch, role) for key, role in roles.items()}, **fixed
        )

    takes_groups = bool({"group_size", "group_ids"} & set(roles.values())) or any(
        isinstance(part, arguments.Config) for part in fixed.values()
    )
    tried = []
    for shape, adapter, unchecked in _loss_shapes(call) if is_loss else _reward_layouts(call, takes_groups):
        tried.append((shape, (functions.of_loss if is_loss else functions.of_advantages)(adapter, ignore, unchecked)))
        if not _misfit(tried[-1][1]):
            break
    shape, report = min(tried, key=lambda option: _misfit(option[1]))
    if not takes_groups and any(finding.check == "wrong-grouping" for finding in report.findings):
        crash = Crash("its groups are not ours, and its signature does not tell them. Write an adapter.", None)
        unjudged = [NotChecked(check, "the function failed") for check in RULES]
        report = Report(report.script, "crashed", not_checked=unjudged, crash=crash, is_function=True)
    passed = [*(f"{key}={role}" for key, role in roles.items()), *(f"{key}={value!r}" for key, value in fixed.items())]
    report.remarks.append(f"It was called as {name}({', '.join(passed)}), with {shape}.")
    return report


def _misfit(report: Report) -> int:
    return 2 if report.crash else int(any(finding.check in _OF_OUR_GUESS for finding in report.findings))


def _loss_shapes(call: Callable[..., Any]) -> Iterator[Option]:
    def flat(batch: LossBatch) -> Any:
        parts = {role: getattr(batch, role) for role in ("logp", "old_logp", "ref_logp", "mask")}
        return call(
            batch,
            **{role: part[batch.mask > 0] for role, part in {**parts, "advantages": batch.token_advantages}.items()},
        )

    shapes: list[Option] = [
        ("advantages of shape [B]", call, {}),
        ("advantages of shape [B, 1]", lambda b: call(b, advantages=b.advantages[:, None]), {}),
        ("advantages of shape [B, T]", lambda b: call(b, advantages=b.advantages[:, None].expand_as(b.logp)), {}),
        ("one action for each sample", flat, dict.fromkeys(functions.ON_PADDING, "it is given no padding")),
    ]
    yield from shapes
    yield from ((shape, _with_boolean_mask(adapter), unchecked) for shape, adapter, unchecked in shapes)


def _with_boolean_mask(adapter: Adapter) -> Adapter:
    return lambda b: adapter(replace(b, _mask=lambda: b.mask > 0))


def _reward_layouts(call: Callable[..., Any], takes_groups: bool) -> Iterator[Option]:
    def adapter(layout: str, container: Callable[[torch.Tensor], Any]) -> Adapter:
        def on(batch: RewardBatch, rewards: torch.Tensor) -> Any:
            return unwrapped(call(batch, rewards=container(rewards), group_ids=batch.group_ids.numpy()))

        if layout == _ONE_GROUP:
            return lambda b: [on(b, group) for group in b.grouped]
        return lambda b: on(b, b.rewards if layout == _FLAT else b.grouped)

    for layout in (_FLAT, _TABLE) if takes_groups else (_TABLE, _ONE_GROUP):
        unchecked = {"wrong-grouping": "it takes one group at a time"} if layout == _ONE_GROUP else {}
        for container in (torch.Tensor.clone, torch.Tensor.numpy, torch.Tensor.tolist):
            yield layout, adapter(layout, container), unchecked
