"""A run's settings. Flags, TOML keys and the arguments of `train` have the same names."""

from __future__ import annotations

import difflib
import math
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from grpo_debug import textfiles
from grpo_debug.core import GRPO, PRESETS, Algorithm
from grpo_debug.train import trl_names
from grpo_debug.train.errors import TrainError, missing_extra

RewardSpec = str | Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Config:
    # What to learn: a built-in task, or a model with data and rewards
    task: Literal["bandit", "sequence", ""] = ""
    model: str = ""
    data: str = ""
    eval_data: str = ""
    reward: tuple[RewardSpec, ...] = ()
    reward_weights: tuple[float, ...] = ()
    lora_rank: int = 0
    lora_alpha: float = 0.0  # 0 for twice the rank
    lora_targets: tuple[str, ...] = ()  # the names of modules; none for every linear layer
    # Sampling
    steps: int = 100
    prompts_per_step: int = 4
    group_size: int = 8
    max_new_tokens: int = 64
    max_prompt_tokens: int = 1024
    temperature: float = 1.0
    dynamic_sampling: int = 0  # how many times a tied group may give way to another prompt's
    seed: int = 0
    # The update
    preset: str = "grpo"
    algorithm: Algorithm = GRPO
    epochs: int = 1
    minibatches: int = 1
    lr: float = 1e-5
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: int = 0  # optimizer steps
    min_lr_share: float = 0.0  # of `lr`, where a decay ends
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    # How it is computed
    device: str = "auto"
    precision: Literal["float32", "bfloat16"] = "float32"
    micro_batch_tokens: int = 1024
    packing: bool = True
    gradient_checkpointing: bool = False
    # What is recorded
    eval_every: int = 20
    eval_samples: int = 1
    checkpoint_every: int = 20
    tensorboard: bool = False


_TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    "bandit": {"steps": 40, "prompts_per_step": 8, "max_new_tokens": 1, "lr": 1e-2, "eval_samples": 32},
    "sequence": {"steps": 80, "prompts_per_step": 8, "max_new_tokens": 5, "lr": 3e-3, "eval_samples": 8},
}
_LORA_LR = 1e-4
_ALGORITHM_KEYS = {field.name for field in fields(Algorithm)}
_KINDS = {name: kind for name, kind in get_type_hints(Config).items() if name != "algorithm"} | get_type_hints(
    Algorithm
)
_MAY_BE_ZERO = _ALGORITHM_KEYS | {
    "lora_rank",
    "lora_alpha",
    "seed",
    "lr",
    "weight_decay",
    "warmup_steps",
    "min_lr_share",
    "dynamic_sampling",
}
_PATHS = ("model", "data", "eval_data")
_EXPONENT = re.compile(r"\d+\.?\d*[eE][-+]?\d+")  # YAML reads 1e-5 as text
_MOST_TOKENS_A_STEP = 1 << 26
# The rest define the run. The model and the data may move, since their contents are compared.
_FREE_ON_RESUME = {
    *_PATHS,
    "reward",
    "reward_weights",
    "steps",
    "max_prompt_tokens",
    "device",
    "micro_batch_tokens",
    "packing",
    "gradient_checkpointing",
    "eval_every",
    "checkpoint_every",
    "tensorboard",
}


def make(settings: Mapping[str, Any]) -> Config:
    given = {name: _checked(name, value) for name, value in settings.items()}
    given = {**_TASK_DEFAULTS.get(given.get("task", ""), {"lr": _LORA_LR} if given.get("lora_rank") else {}), **given}
    preset = given["preset"] = given.get("preset", "grpo").lower().replace("-", "_")
    if preset not in PRESETS:
        raise TrainError(f"There is no preset {preset!r}. Choose from {', '.join(PRESETS)}.")
    try:
        algorithm = replace(PRESETS[preset], **{name: given.pop(name) for name in _ALGORITHM_KEYS & given.keys()})
    except ValueError as error:
        raise TrainError(str(error)) from None
    config = Config(algorithm=algorithm, **given)
    _require_coherent(config)
    return config


def translated(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of one source, under our names. All that cannot be followed are named at once."""
    if problems := [words for name, value in settings.items() if (words := _problem(name, value))]:
        raise TrainError("\n".join(problems))
    return trl_names.renamed(settings)


def _problem(name: str, value: Any) -> str:
    if trl_names.knows(name):
        return trl_names.refusal(name, value)
    return "" if name in (*_KINDS, "out") else _unknown(name, value)


def _unknown(name: str, value: Any = None) -> str:
    if isinstance(value, dict):
        return f"The config has a section [{name}]. Put every setting at the top level."
    close = difflib.get_close_matches(name, [*_KINDS, *trl_names.KNOWN], n=1, cutoff=0.7)
    return f"There is no setting {name!r}. " + (f"Did you mean {close[0]}?" if close else "docs/train.md lists them.")


def _checked(name: str, value: Any) -> Any:
    if name not in _KINDS:
        raise TrainError(_unknown(name))
    kind = _KINDS[name]
    if get_origin(kind) is tuple:
        items = value if isinstance(value, (list, tuple)) else [value]
        if name == "reward":
            return tuple(item if callable(item) else _located_reward(_of_kind(name, item, str)) for item in items)
        return tuple(_of_kind(name, item, get_args(kind)[0]) for item in items)
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise TrainError(f"{name} is {value!r}; choose from {', '.join(filter(None, get_args(kind)))}.")
        return value
    value = _of_kind(name, os.fspath(value) if isinstance(value, os.PathLike) else value, kind)
    if kind in (int, float) and (value < 0 or (value == 0 and name not in _MAY_BE_ZERO)):
        raise TrainError(f"{name} is {value}; it must be {'0 or more' if name in _MAY_BE_ZERO else 'above 0'}.")
    return _located(value) if name in _PATHS else value


def _of_kind(name: str, value: Any, kind: type) -> Any:
    value = float(value) if kind is float and type(value) is int else value
    if not isinstance(value, kind) or isinstance(value, bool) != (kind is bool):
        wanted = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}[kind]
        raise TrainError(f"{name} is {value!r}; it must be {wanted}.")
    if isinstance(value, float) and not math.isfinite(value):
        raise TrainError(f"{name} is {value}; it must be a finite number.")
    return value


def _located(name: str, folder: Path = Path()) -> str:
    """Absolute if it exists under `folder`, so that the run can be resumed from anywhere."""
    path = os.path.join(folder, os.path.expanduser(name))
    return os.path.abspath(path) if name and os.path.exists(path) else name


def _located_reward(spec: str, folder: Path = Path()) -> str:
    file, colon, function = spec.rpartition(":")
    module, _, name = spec.rpartition(".")  # as `trl grpo` takes it
    if not colon and os.path.isabs(found := _located(module.replace(".", os.sep) + ".py", folder)):
        return f"{found}:{name}"
    return _located(file, folder) + colon + function


def _require_coherent(config: Config) -> None:
    if config.task:
        if extra := [name for name in (*_PATHS, "reward", "lora_rank") if getattr(config, name)]:
            raise TrainError(f"The task {config.task} brings its own model, data and reward. Leave out {extra[0]}.")
    elif missing := [f"--{name}" for name in ("model", "data", "reward") if not getattr(config, name)]:
        raise TrainError(f"Give {' and '.join(missing)}, or name a built-in task: bandit or sequence.")
    if config.min_lr_share > 1:
        raise TrainError(f"min_lr_share is {config.min_lr_share}; it is a share of lr, so it must be 1 or less.")
    samples = config.prompts_per_step * config.group_size
    if config.group_size < 2:
        raise TrainError("group_size is 1, and a lone sample has nothing to be compared with. Use 2 or more.")
    if config.minibatches > samples:
        raise TrainError(f"A step has {samples} samples, too few for {config.minibatches} minibatches. Use fewer.")
    if samples * config.max_new_tokens > _MOST_TOKENS_A_STEP:
        raise TrainError(
            f"prompts_per_step * group_size * max_new_tokens is over {_MOST_TOKENS_A_STEP:,}, the most for one step."
        )
    if config.reward_weights and len(config.reward_weights) != len(config.reward):
        raise TrainError(
            f"There are {len(config.reward)} rewards and {len(config.reward_weights)} weights. Give one weight each."
        )


def _yaml(text: str) -> dict[str, Any]:
    try:
        import yaml
    except ImportError:
        raise missing_extra("Reading YAML", "hf") from None
    try:
        table = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None
    if not isinstance(table, dict):
        raise ValueError("it holds no names")
    given = {str(name): value for name, value in table.items() if value is not None}
    return {name: float(v) if isinstance(v, str) and _EXPONENT.fullmatch(v) else v for name, v in given.items()}


def read_file(path: Path) -> dict[str, Any]:
    """Under the names that it uses."""
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    try:
        with textfiles.open_text(path) as file:
            table = (_yaml if is_yaml else tomllib.loads)(file.read())
    except OSError as error:
        raise TrainError(f"The config {path} cannot be read: {error.strerror}. Check the path.") from None
    except ValueError as error:
        kind, line = ("YAML", "name: value") if is_yaml else ("TOML", "name = value")
        raise TrainError(f"{path} is not {kind}: {error}. Write one `{line}` on each line.") from None
    return {name.replace("-", "_"): value for name, value in table.items()}


def beside(path: Path, written: Mapping[str, Any]) -> dict[str, Any]:
    """A file's settings under our names. Paths in it are looked for beside it first."""
    settings = translated(written)
    for name, value in settings.items():
        if name in _PATHS and isinstance(value, str):
            settings[name] = _located(value, path.parent)
        elif name == "reward":
            specs = value if isinstance(value, list) else [value]
            settings[name] = [_located_reward(_of_kind(name, spec, str), path.parent) for spec in specs]
    return settings


def to_settings(config: Config) -> dict[str, Any]:
    """Every setting as JSON holds it. A reward given as a function cannot be kept, and must be given again."""
    settings = {field.name: getattr(config, field.name) for field in fields(config) if field.name != "algorithm"}
    settings["reward"] = list(config.reward) if all(isinstance(spec, str) for spec in config.reward) else []
    lists = {"reward_weights": list(config.reward_weights), "lora_targets": list(config.lora_targets)}
    return {**settings, **lists, **asdict(config.algorithm)}


def resumed(stored: Mapping[str, Any], given: Mapping[str, Any]) -> Config:
    others = "reward" in given and "reward_weights" not in given
    if others and len(_checked("reward", given["reward"])) != len(stored.get("reward_weights", ())):
        given = {**given, "reward_weights": ()}  # the old weights were for other rewards
    config, stored = make({**stored, **given}), {**to_settings(Config()), **stored}  # an older run lacks the newer ones
    if config.lr_schedule != "constant" and config.steps != stored["steps"]:
        raise TrainError(
            f"This run's learning rate decays over {stored['steps']} steps, so their number cannot change. "
            "To go further, start a new run with its model."
        )
    for name, value in to_settings(config).items():
        if name not in _FREE_ON_RESUME and stored[name] != value:
            raise TrainError(
                f"This run has {name} = {stored[name]!r}, not {value!r}. Resume without changing it, "
                "or start a new run."
            )
    return config
