"""A whole run: sets it up, takes the steps, and evaluates, records and saves along the way."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from grpo_debug.train import checkpoint, health, memory, metrics, ranks, rollouts, seeds, trl_names
from grpo_debug.train import config as configs
from grpo_debug.train.config import Config
from grpo_debug.train.errors import TrainError, summary
from grpo_debug.train.folder import EVALUATIONS, LOGS, METRICS, SAMPLES, RunFolder
from grpo_debug.train.loop import Trainer
from grpo_debug.train.metrics import Metrics
from grpo_debug.train.ranks import Ranks
from grpo_debug.train.tasks import builtin, text
from grpo_debug.train.tasks.base import Task

_SIGNAL_WINDOW, _NO_SIGNAL = 3, 0.9  # steps, and the share of their groups that are tied

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """The rows of the run's three logs, from its first step on."""

    metrics: list[Metrics]
    samples: list[Metrics]
    evaluations: list[Metrics]
    warnings: list[str] = field(default_factory=list)  # about its rewards, once it has ended
    out: Path | None = None  # its folder


Observer = Callable[[Config, Result], None]


def train(
    task: str | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Result:
    """Train on a built-in `task`, or with `model`, `data` and `reward`. docs/train.md lists the settings.

    A reward may be a function, or "FILE.py:FUNCTION". `config` is a TOML or YAML file of further settings.
    """
    return run({"task": task, "out": out, **settings}, config, resume, lambda *_: None)


def run(given: Mapping[str, Any], file: str | os.PathLike[str] | None, resume: bool, observer: Observer) -> Result:
    """`observer` is called before the first step and after each, in the first process only."""
    written = configs.read_file(Path(file)) if file else {}
    given = {name: value for name, value in given.items() if value is not None}
    settings = (configs.beside(Path(file), written) if file else {}) | configs.translated(given)
    out, resume = settings.pop("out", None), bool(settings.pop("resume", False) or resume)
    folder = RunFolder(Path(str(out)).expanduser()) if out else None
    try:
        stored = folder.stored(resume) if folder else None
        if resume and not stored and not settings.keys() & {"task", "model"}:
            raise TrainError(f"There is no run in {out} to resume." if out else "Give the run's folder with --out.")
        settings = trl_names.resolved(settings, stored["settings"] if stored else configs.to_settings(Config()))
        config = configs.resumed(stored["settings"], settings) if stored else configs.make(settings)
        if folder is None and (resume or config.model or config.tensorboard):
            raise TrainError("Give a folder for the run with --out.")
        with ranks.join(config.device) as joined, ExitStack() as stack:
            if config.model and not stored and joined.rank == 0:
                trl_names.warn_of_defaults({*written, *given}, settings, configs.to_settings(config))
            if config.model and joined.device.type == "cpu":
                stack.enter_context(memory.keeping_pages())
            return _Session(config, joined, folder, stored, observer, stack).run()
    except (OSError, SafetensorError) as error:
        raise TrainError(
            f"The run's folder {out} cannot be written ({summary(error)}). Check it and its disk."
        ) from error


def load_task(config: Config, joined: Ranks, as_released: bool = False) -> Task:
    seeds.reset_globals(config.seed, "weights")
    if config.task:
        return builtin.bandit(config) if config.task == "bandit" else builtin.sequence(config)
    return text.load(config, joined.device, as_released)


def _fingerprint(task: Task, config: Config) -> str:
    """Of the prompts and the starting weights, which a resumed run reads again."""
    digest = hashlib.sha256()
    for prompt in [*task.prompts, *task.held_out]:
        digest.update(json.dumps([prompt.ids, prompt.row.columns], sort_keys=True, default=str).encode())
    # Not the weights that are drawn from the seed: another torch or machine may round them otherwise.
    loaded = [weight for name, weight in task.policy.named_parameters() if config.model and "lora_" not in name]
    for weight in loaded:
        entries = weight.detach().flatten()
        digest.update(entries[:: len(entries) // 1024 | 1].cpu().numpy().tobytes())
    return digest.hexdigest()


class _Session:
    def __init__(
        self,
        config: Config,
        joined: Ranks,
        folder: RunFolder | None,
        stored: dict[str, Any] | None,
        observer: Observer,
        stack: ExitStack,
    ) -> None:
        if config.prompts_per_step % joined.count:
            raise TrainError(f"prompts_per_step must be a multiple of the {joined.count} processes.")
        self._config, self._ranks, self._observer = config, joined, observer
        self._folder = folder if joined.rank == 0 else None  # the others only read
        self._task = load_task(config, joined)
        fingerprint = _fingerprint(self._task, config)
        is_csv = any(file.lower().endswith((".csv", ".tsv")) for file in (config.data, config.eval_data))
        if stored and stored["fingerprint"] != fingerprint and is_csv:  # it goes on with the answers that it began with
            del self._task
            self._task = load_task(config, joined, as_released=True)
            fingerprint = _fingerprint(self._task, config)
        if stored and stored["fingerprint"] != fingerprint:
            raise TrainError("The data or the starting model has changed since this run began. Restore it to resume.")
        self._trainer = Trainer(self._task, config, joined)
        self._health, self._warned = health.Health(), set[tuple[str, str]]()
        if self._folder:
            stack.enter_context(self._folder.locked())
            self._folder.stored(resume=stored is not None)  # another run may have come and gone while this one loaded
        if folder and stored and folder.checkpoint.exists():
            checkpoint.load(self._trainer, folder.checkpoint)
        memory.place_moments(self._trainer.optimizer)
        self._saved_at = done = self._trainer.steps_done
        if done > config.steps:
            raise TrainError(f"This run has taken {done} steps already. Raise --steps to go on.")
        self._logs = {name: folder.read(name, done) if folder and done else [] for name in LOGS}
        if self._folder:
            stack.enter_context(self._folder.recording(configs.to_settings(config), fingerprint, done, self._logs))

    def run(self) -> Result:
        trainer, config = self._trainer, self._config
        try:
            self._notify()
            self._evaluate_if_due()
            self._notify()
            while trainer.steps_done < config.steps:
                row, rollout = trainer.step()
                self._record(METRICS, [row])
                samples = metrics.samples(trainer.steps_done, rollout, self._task)
                self._record(SAMPLES, metrics.best_and_worst(samples[: config.group_size]))
                self._health.add(samples)
                self._warn_of_rewards()
                self._warn_of_no_signal()
                self._evaluate_if_due()
                if trainer.steps_done % config.checkpoint_every == 0:
                    self._save()
                self._notify()
        except (Exception, KeyboardInterrupt) as error:
            if trainer.between_steps and len(self._logs[METRICS]) == trainer.steps_done:
                self._save()
            if self._folder and self._saved_at:
                log.warning(f"Step {self._saved_at} is saved. Continue with: --resume --out {self._folder.path}")
            if isinstance(error, ranks.SharedError):  # torchrun kills the first process as soon as another exits
                self._ranks.wait_for_all()
            raise
        self._save()
        if self._folder:
            self._folder.save_model(self._task.save)
            self._folder.write_page()
        warnings = list(self._health.warnings(self._logs[METRICS]).values())
        return replace(self._result(), warnings=warnings, out=self._folder.path if self._folder else None)

    def _result(self) -> Result:
        return Result(self._logs[METRICS], self._logs[SAMPLES], self._logs[EVALUATIONS])

    def _notify(self) -> None:
        if self._ranks.rank == 0:
            self._observer(self._config, self._result())

    def _record(self, name: str, rows: list[Metrics]) -> None:
        if self._folder:
            self._folder.append(name, rows)
        self._logs[name] += rows

    def _save(self) -> None:
        if self._folder and self._trainer.steps_done > self._saved_at:
            checkpoint.save(self._trainer, self._folder.checkpoint)
            self._saved_at = self._trainer.steps_done

    def _evaluate_if_due(self) -> None:
        step, config = self._trainer.steps_done, self._config
        due = step % config.eval_every == 0 or step == config.steps
        if due and self._task.held_out and all(row["step"] != step for row in self._logs[EVALUATIONS]):
            parts, lengths = rollouts.evaluate(self._task, config, self._ranks, step)
            row = {"step": step, **metrics.of_rewards(parts, self._task), "length_mean": float(lengths.float().mean())}
            self._record(EVALUATIONS, [row])

    def _warn_of_rewards(self) -> None:
        if self._ranks.rank == 0 and self._trainer.steps_done <= health.FIRST_STEPS:
            for about, words in self._health.warnings(self._logs[METRICS]).items():
                if about not in self._warned:
                    self._warned.add(about)
                    log.warning(words)

    def _warn_of_no_signal(self) -> None:
        """Only at the start: later, groups also tie because the task is solved."""
        rows = self._logs[METRICS]
        early = len(rows) == min(_SIGNAL_WINDOW, self._config.steps)
        if early and self._ranks.rank == 0 and sum(row["tied_share"] for row in rows) >= _NO_SIGNAL * len(rows):
            log.warning(
                "No signal: almost every group's rewards are equal, so there is nothing to learn from. Read the "
                "samples for a reward that never fires; then try partial credit, easier prompts or larger groups."
            )
