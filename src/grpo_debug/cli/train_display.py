"""Shows a run as it goes: live on a terminal, and a line now and then in a log."""

from __future__ import annotations

import logging
import os
import statistics
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from grpo_debug.cli import terminal
from grpo_debug.figures.text import sparkline
from grpo_debug.safe_text import printable

if TYPE_CHECKING:
    from grpo_debug.train.config import Config
    from grpo_debug.train.session import Result

_FIGURES = {
    "reward": "reward {:.3f}",
    "kl": "KL {:.4f}",
    "entropy": "entropy {:.2f}",
    "tied_share": "tied {:.0%}",
    "clipped_share": "clipped {:.0%}",
    "length_mean": "length {:.1f}",
    "step_time": "{:.2f} s",
}
_LINES, _SECONDS_BETWEEN_LINES = 10, 10.0
_LOGGER = logging.getLogger("grpo_debug")


class Display(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._console, self._errors = Console(highlight=False), terminal.errors()
        self._live = Live(Text("Loading…"), console=self._console, transient=True, refresh_per_second=8)
        self._evaluations_shown: int | None = None
        self._step, self._printed_at = 0, time.monotonic()

    def __enter__(self) -> Display:
        _LOGGER.addHandler(self)
        if self._console.is_terminal and os.environ.get("RANK", "0") == "0":
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        _LOGGER.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        terminal.say(self._console if self._live.is_started else self._errors, "warning", record.getMessage())

    def show(self, config: Config, run: Result) -> None:
        step, overdue = len(run.metrics), time.monotonic() > self._printed_at + _SECONDS_BETWEEN_LINES
        if self._evaluations_shown is None:
            self._evaluations_shown = len(run.evaluations)
            if step:
                self._print(f"Resuming after step {step}.")
        elif step > self._step and (step % max(config.steps // _LINES, 1) == 0 or overdue):
            self._print(_line(run.metrics[-1], config.steps))
        for row in run.evaluations[self._evaluations_shown :]:
            self._print(f"step {row['step']:>{len(str(config.steps))}}/{config.steps}  held-out {_figures(row)}")
        self._step, self._evaluations_shown = step, len(run.evaluations)
        if self._live.is_started:
            self._live.update(self._panel(config, run))

    def conclude(self, run: Result) -> None:
        if self._evaluations_shown is None:  # not the first process
            return
        rewards, edge = _rewards(run), max(len(run.metrics) // 10, 1)
        if len(rewards) > 1:
            first, last = statistics.fmean(rewards[:edge]), statistics.fmean(rewards[-edge:])
            self._print(f"Mean reward went from {first:.3f} to {last:.3f}.")
        for sample in run.samples[-2:]:
            self._print(_sample(sample, 200))
        for warning in run.warnings:
            terminal.say(self._errors, "warning", warning)
        if run.out:
            self._print(f"The model and the logs are in {run.out}. Its report.html plots them.")

    def _print(self, line: str) -> None:
        self._console.print(Text(printable(line)), soft_wrap=True)
        self._printed_at = time.monotonic()

    def _panel(self, config: Config, run: Result) -> Group:
        width, recent = min(self._console.width, 100), run.metrics[-10:]
        lines = ["Starting…"]
        if recent:
            rewards = _rewards(run)[-(width - 7) :]
            left = statistics.fmean(row["step_time"] for row in recent) * (config.steps - len(run.metrics))
            lines = [
                f"step {len(run.metrics)} of {config.steps}, {timedelta(seconds=round(left))} left",
                _figures(recent[-1]),
                f"reward {sparkline(rewards, min(rewards, default=0), max(rewards, default=0))}",
                *(_sample(sample, width // 3) for sample in run.samples[-2:]),
            ]
        texts = (Text(printable(line), no_wrap=True, overflow="ellipsis") for line in lines)
        return Group(ProgressBar(config.steps, len(run.metrics), width), Text(), *texts)


def _figures(row: dict[str, Any]) -> str:
    return "  ".join(form.format(row[name]) for name, form in _FIGURES.items() if row.get(name) is not None)


def _line(row: dict[str, Any], steps: int) -> str:
    return f"step {row['step']:>{len(str(steps))}}/{steps}  {_figures(row)}"


def _rewards(run: Result) -> list[float]:
    return [row["reward"] for row in run.metrics if row["reward"] is not None]


def _sample(sample: dict[str, Any], room: int) -> str:
    prompt = sample["prompt"] if isinstance(sample["prompt"], str) else sample["prompt"][-1]["content"]
    reward = "none" if sample["reward"] is None else f"{sample['reward']:.2f}"
    return f"  {reward}  {prompt[-room:]!r} -> {sample['completion'][:room]!r}"
