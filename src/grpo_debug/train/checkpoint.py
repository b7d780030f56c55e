"""The trainable weights and Adam's state, in one safetensors file that is replaced whole or not at all."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from grpo_debug import files
from grpo_debug.train.errors import TrainError, summary
from grpo_debug.train.loop import Trainer

FORMAT = "1"


def save(trainer: Trainer, path: Path) -> None:
    tensors = {}
    for name, weight in trainer.parameters.items():
        tensors[f"weight/{name}"] = weight.detach().contiguous()
        tensors.update({f"{key}/{name}": part.contiguous() for key, part in trainer.optimizer.state[weight].items()})
    with files.replacing(path) as partial:
        save_file(tensors, partial, {"grpo_debug_format": FORMAT, "step": str(trainer.steps_done)})


def load(trainer: Trainer, path: Path) -> None:
    numbers = {name: number for number, name in enumerate(trainer.parameters)}
    state: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    try:
        with safe_open(path, "pt") as stored, torch.no_grad():
            facts = stored.metadata() or {}
            if facts["grpo_debug_format"] != FORMAT:
                raise TrainError(f"{path} was written by a newer grpo-debug. Upgrade to resume it.")
            for name, weight in trainer.parameters.items():
                weight.copy_(stored.get_tensor(f"weight/{name}"))
            for key in stored.keys():  # noqa: SIM118  # it is no dict
                kind, _, name = key.partition("/")
                if kind != "weight":
                    state[numbers[name]][kind] = stored.get_tensor(key).clone()  # not a view of the file
            trainer.steps_done = int(facts["step"])
    except (SafetensorError, OSError, KeyError, RuntimeError) as error:
        raise TrainError(
            f"{path} is damaged, or another run's ({summary(error)}). Restore it, or remove it to resume from step 0."
        ) from None
    trainer.optimizer.load_state_dict({**trainer.optimizer.state_dict(), "state": state})
