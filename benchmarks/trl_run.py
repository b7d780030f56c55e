"""A TRL run as a user would write it, for the benchmarks to check: `trl_run.py MODEL [SETTING=VALUE ...]`.

The settings are GRPOConfig's, and `lora` and `chat`. It works with TRL from 0.14 on.
"""

import ast
import json
import os
import resource
import sys
import tempfile
import time

from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

QUESTIONS = [
    "Name a fruit.",
    "What is 2 + 3? Answer with one number, and say nothing else at all.",
    "Say yes or no: is the sky green?",
    "Give one word for a very large body of salt water that lies between continents.",
]


def vowels(completions, **_):
    texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
    return [sum(letter in "aeiou" for letter in text) / (len(text) + 1) for text in texts]


class Meter(TrainerCallback):
    """Notes the time and the peak memory after each step, in the file that METER names."""

    def on_step_end(self, *_, **__):
        with open(os.environ.get("METER", os.devnull), "a") as file:
            print(json.dumps([time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]), file=file)


def main(model, *pairs):
    given = {name: ast.literal_eval(value) for name, value in (pair.split("=") for pair in pairs)}
    lora, chat = given.pop("lora", False), given.pop("chat", True)
    defaults = {
        "per_device_train_batch_size": 8,
        "num_generations": 4,
        "max_completion_length": 12,
        "learning_rate": 1e-4 if lora else 1e-5,
        "max_steps": 20,
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
        "use_cpu": True,
    }
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    adapters = None
    if lora:
        from peft import LoraConfig

        adapters = LoraConfig(r=8, task_type="CAUSAL_LM")
    prompts = [[{"role": "user", "content": text}] if chat else text for text in QUESTIONS]
    with tempfile.TemporaryDirectory() as folder:
        GRPOTrainer(
            model=model,
            reward_funcs=vowels,
            args=GRPOConfig(output_dir=folder, **defaults | given),
            train_dataset=Dataset.from_dict({"prompt": prompts * 16}),
            processing_class=tokenizer,
            peft_config=adapters,
            callbacks=[Meter()],
        ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
