"""Takes the settings of TRL's `GRPOConfig` where they mean the same here, and refuses the others by name."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from grpo_debug import data
from grpo_debug.train.errors import TrainError

RENAMED = {
    "beta": "kl_coef",
    "dataset_name": "data",
    "delta": "dual_clip",
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "eval_steps": "eval_every",
    "importance_sampling_level": "ratio",
    "learning_rate": "lr",
    "lora_r": "lora_rank",
    "lora_target_modules": "lora_targets",
    "max_completion_length": "max_new_tokens",
    "max_prompt_length": "max_prompt_tokens",
    "max_steps": "steps",
    "model_name_or_path": "model",
    "num_generations": "group_size",
    "num_iterations": "epochs",
    "output_dir": "out",
    "reward_funcs": "reward",
    "save_steps": "checkpoint_every",
    "scale_rewards": "advantage_scale",
    "warmup_ratio": "warmup_steps",
}
_IN_UPDATES = ("max_steps", "eval_steps", "save_steps")  # TRL counts optimizer steps, and we count rollouts
_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")
# By each value that we can follow, what it sets here.
_CHOICES: dict[str, dict[object, dict[str, Any]]] = {
    "loss_type": {
        "grpo": {"aggregation": "sequence"},
        "dapo": {"aggregation": "token"},
        "dr_grpo": {"aggregation": "fixed_length"},
    },
    "lr_scheduler_type": {
        **{name: {"lr_schedule": name} for name in ("constant", "linear", "cosine")},
        "constant_with_warmup": {"lr_schedule": "constant"},
        "cosine_with_min_lr": {"lr_schedule": "cosine"},
    },
    "resume_from_checkpoint": {True: {"resume": True}, False: {}},
    "use_bias_correction_kl": {True: {"kl_estimator": "weighted_k3"}, False: {"kl_estimator": "k3"}},
    "bf16": {True: {"precision": "bfloat16"}, False: {"precision": "float32"}},
    "use_cpu": {True: {"device": "cpu"}, False: {}},
    "use_peft": {True: {"use_peft": True}, False: {}},
    "eval_strategy": {"steps": {}, "no": {}, False: {}},  # YAML reads `no` as false
    "optim": {"adamw_torch": {}, "adamw_torch_fused": {}},
    **{name: {"float32": {}, "auto": {}, "bfloat16": {"precision": "bfloat16"}} for name in ("dtype", "torch_dtype")},
    **{
        name: {value: {}}
        for name, value in {
            "adam_beta1": 0.9,
            "adam_beta2": 0.999,
            "adam_epsilon": 1e-8,
            "dataset_test_split": "test",
            "dataset_train_split": "train",
            "disable_dropout": True,
            "lora_task_type": "CAUSAL_LM",
            "model_revision": "main",
            "repetition_penalty": 1,
            "shuffle_dataset": True,
            "top_k": 0,
            "top_p": 1,
        }.items()
    },
    **{
        name: {False: {}}
        for name in """fp16 mask_truncated_completions push_to_hub remove_unused_columns sync_ref_model torch_compile
        trust_remote_code use_liger_kernel use_vllm""".split()
    },
}
# They change nothing that is learnt. Every step is logged, with samples, and only the last checkpoint is kept.
_IDLE = """attn_implementation dataloader_drop_last dataloader_num_workers dataloader_pin_memory
ddp_find_unused_parameters ddp_timeout disable_tqdm do_eval do_train gradient_checkpointing_kwargs hub_model_id
hub_private_repo hub_strategy log_completions log_level logging_dir logging_first_step logging_steps logging_strategy
num_completions_to_print overwrite_output_dir per_device_eval_batch_size run_name save_strategy
save_total_limit""".split()
_OWN_READING = ("lora_dropout", "lr_scheduler_kwargs", "report_to")
_INSTEAD = {
    "loss_type": "`preset` has cispo and others.",
    "resume_from_checkpoint": "It goes on from the last checkpoint in `output_dir`.",
    "steps_per_generation": "Give `prompts_per_step` and `minibatches`.",
    "generation_batch_size": "Give `prompts_per_step`.",
}
_LACKED = """chat_template_kwargs dataset_config deepspeed fsdp generation_kwargs load_in_4bit load_in_8bit
min_p model_init_kwargs ref_model_mixup_alpha ref_model_sync_steps reward_model_name_or_path system_prompt
top_entropy_quantile""".split()
_AS_OURS = (("max_steps", -1), ("lora_target_modules", "all-linear"))
_PEFT = {"lora_rank": 16, "lora_alpha": 32}
# Where TRL's defaults are not ours: our name and its value there, and how to ask for that.
_DEFAULTS = {
    "lr": (1e-6, "--learning_rate 1e-6"),
    "lr_schedule": ("linear", "--lr_scheduler_type linear"),
    "kl_coef": (0, "--beta 0"),
    "aggregation": ("token", "--loss_type dapo"),
    "max_new_tokens": (512, "--max_completion_length 512"),
}
KNOWN = [*RENAMED, *_BATCH, *_CHOICES, *_OWN_READING, "num_train_epochs"]

log = logging.getLogger(__name__)


class _Updates(int):
    """A number of optimizer steps."""


def knows(name: str) -> bool:
    return name in (*KNOWN, *_IDLE, *_INSTEAD, *_LACKED) or name.startswith("vllm_")


def renamed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of one source that are not refused, under our names. `resolved` finishes them."""
    ours: dict[str, Any] = {}
    givers: dict[str, str] = {}
    for name, value in settings.items():
        for own, meant in _meaning(name, value).items():
            if ours.setdefault(own, meant) is not meant and ours[own] != meant:
                raise TrainError(f"{givers[own]} and {name} both set {own}, and differ. Give one of them.")
            givers[own] = name
    if "epsilon" in settings:
        ours.setdefault("clip_high", settings["epsilon"])
    return ours


def _alone(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _least_rate(value: Any) -> Any:
    """On a command line, the table is given as JSON. None if it holds anything else."""
    with contextlib.suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    return value.get("min_lr_rate", 0) if isinstance(value, dict) and value.keys() <= {"min_lr_rate"} else None


def refusal(name: str, value: Any) -> str:
    advice = _INSTEAD.get(name, "Leave it out.")
    if name == "lr_scheduler_kwargs" and _least_rate(value) is None:
        return f"TRL's {name} = {value!r} is not offered here. It may hold `min_lr_rate` alone."
    if name in _CHOICES:
        if isinstance(_alone(value), (list, dict)) or _alone(value) not in _CHOICES[name]:
            offered = " or ".join(map(repr, _CHOICES[name]))
            return f"TRL's {name} = {value!r} is not offered here, only {offered}. {advice}"
    elif name in _INSTEAD or name in _LACKED or name.startswith("vllm_"):
        return f"{name} is a setting of TRL's that this trainer lacks. {advice}"
    return ""


def _meaning(name: str, value: Any) -> dict[str, Any]:
    if name in _CHOICES:
        return _CHOICES[name][_alone(value)]
    if name == "lr_scheduler_kwargs":
        return {"min_lr_share": _least_rate(value)}
    if name == "report_to":
        services = value if isinstance(value, list) else [value]
        if others := [str(each) for each in services if each not in ("none", "tensorboard")]:
            log.warning(f"Nothing is reported to {' or '.join(others)}. The metrics are in the run's folder.")
        return {"tensorboard": True} if "tensorboard" in services else {}
    if name == "lora_dropout" and value:
        log.warning(f"lora_dropout = {value} is not applied: with dropout, each pass would be another policy.")
    if name in (*_IDLE, "lora_dropout") or (name, _alone(value)) in _AS_OURS:
        return {}
    if name == "scale_rewards" and isinstance(value, bool):
        value = "group" if value else "none"
    if name in _IN_UPDATES and type(value) is int:
        value = _Updates(value)
    return {RENAMED.get(name, name): value}


def resolved(settings: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    """Works out those that depend on others. `usual` holds the values of the settings that are not given."""
    ours = dict(settings)

    def count(name: str) -> int:
        value = ours.get(name, usual.get(name, 1))
        if type(value) is not int or value < 1:
            raise TrainError(f"{name} is {value!r}; it must be a whole number above 0.")
        return value

    if ours.keys() & _BATCH:
        if "prompts_per_step" in ours:
            raise TrainError(f"Give either prompts_per_step, or {_BATCH[0]} and {_BATCH[1]}.")
        ours.setdefault(_BATCH[0], 8)
        samples, size = math.prod(map(count, _BATCH)) * int(os.environ.get("WORLD_SIZE", "1")), count("group_size")
        if samples % size:
            raise TrainError(f"A batch of {samples} samples is no whole number of groups of {size}. Change either.")
        ours = {name: value for name, value in ours.items() if name not in _BATCH}
        ours["prompts_per_step"] = samples // size
    if ours.pop("use_peft", False):
        ours = _PEFT | ours
    if isinstance(ours.get("eval_every"), _Updates) and not (ours.get("eval_data") or usual.get("eval_data")):
        ours |= _test_split(str(ours.get("data", "")))
    updates = count("epochs") * count("minibatches")
    ours = {name: math.ceil(value / updates) if isinstance(value, _Updates) else value for name, value in ours.items()}
    if (passes := ours.pop("num_train_epochs", None)) is not None and "steps" not in ours:
        ours["steps"] = _steps_of(passes, ours.get("data", usual.get("data")), count("prompts_per_step"))
    if type(share := ours.get("warmup_steps")) is float and 0 <= share < 1:
        ours["warmup_steps"] = math.ceil(share * count("steps") * updates)
    return ours


def _test_split(source: str) -> dict[str, str]:
    try:
        if source and (Path(source, "test").is_dir() or data.hub_shards(Path(source), "test")):
            return {"eval_data": source}
    except data.DataError as error:
        raise TrainError(str(error)) from None
    log.warning("eval_steps is given, and there is nothing to evaluate on. Give --eval-data.")
    return {}


def _steps_of(passes: Any, source: Any, prompts_per_step: int) -> int:
    if type(passes) not in (int, float) or not 0 < passes < math.inf or not source:
        raise TrainError(f"num_train_epochs is {passes!r}. It must be a number above 0, beside the data to pass over.")
    try:
        rows = data.count(Path(str(source)).expanduser())
    except data.DataError as error:
        raise TrainError(str(error)) from None
    return math.ceil(float(passes) * max(rows // prompts_per_step, 1))


def warn_of_defaults(names: Collection[str], given: Collection[str], settings: Mapping[str, Any]) -> None:
    """To one who uses TRL's `names`. `given` are ours for them, and `settings` hold every value."""
    differing = [name for name, (value, _) in _DEFAULTS.items() if name not in given and settings[name] != value]
    if differing and not {*names}.isdisjoint(KNOWN):
        ours = ", ".join(f"{name} = {settings[name]}" for name in differing)
        flags = " ".join(_DEFAULTS[name][1] for name in differing)
        log.warning(f"These defaults are not TRL's: {ours}. For TRL's, add: {flags}")
