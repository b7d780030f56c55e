"""A Hugging Face model on the user's prompts and rewards."""

from __future__ import annotations

import functools
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from grpo_debug import data
from grpo_debug.data import Row
from grpo_debug.train.config import Config
from grpo_debug.train.errors import TrainError, missing_extra, summary
from grpo_debug.train.policies.base import Batch, Scores
from grpo_debug.train.rewards import Rewards
from grpo_debug.train.tasks.base import Prompt, Task


def load(config: Config, device: torch.device, as_released: bool = False) -> Task:
    # What is quick to find wrong comes before what is slow to load.
    try:
        files = {"train": config.data, "test": config.eval_data}
        rows, held_out_rows = (
            data.read(Path(file), split, as_released) if file else [] for split, file in files.items()
        )
    except data.DataError as error:
        raise TrainError(str(error)) from None
    rewards = Rewards(config.reward, config.reward_weights)
    try:
        import transformers

        from grpo_debug.train.policies import hf
    except ImportError:
        raise missing_extra("Training a Hugging Face model", "hf") from None
    transformers.logging.disable_progress_bar()

    architecture = _pretrained(transformers.AutoConfig, config.model)
    tokenizer = _pretrained(transformers.AutoTokenizer, config.model)
    context = getattr(architecture.get_text_config(), "max_position_embeddings", None)
    prompts, held_out = ([_encode(row, tokenizer, config, context) for row in part] for part in (rows, held_out_rows))
    model = _pretrained(transformers.AutoModelForCausalLM, config.model, dtype=torch.float32, use_safetensors=True)
    saved = _with_lora(model, config) if config.lora_rank else model
    model.to(device).eval()
    table = model.get_input_embeddings()
    if device.type == "cpu" and table.weight is model.get_output_embeddings().weight:
        table.sparse = True  # its few rows are then added to the head's gradient, not to a second table of zeros
    longest = max(len(prompt.ids) for prompt in prompts + held_out)
    policy = hf.choose(model, longest, config.max_new_tokens, config.packing)

    def without_adapter(batch: Batch, temperature: float) -> Scores:
        with saved.disable_adapter():
            return policy.score(batch, temperature)

    def save(folder: Path) -> None:
        saved.save_pretrained(folder, **({"save_embedding_layers": False} if config.lora_rank else {}))
        tokenizer.save_pretrained(folder)

    stops = model.generation_config.eos_token_id
    stop_ids = frozenset([*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id]) - {None}
    return Task(
        policy,
        prompts,
        held_out,
        rewards,
        stop_ids,
        decode=lambda ids: tokenizer.decode(ids, skip_special_tokens=True),
        save=save,
        starting_policy=without_adapter if config.lora_rank else None,
        parse=functools.partial(_parsed, tokenizer),
    )


def _parsed(tokenizer: Any, prompt: list[int], reply: list[int]) -> dict[str, Any] | None:
    """The message, with its reasoning and tool calls set apart, if the tokenizer knows their form and finds it."""
    has_template = getattr(tokenizer, "response_template", None) is not None
    if not has_template and getattr(tokenizer, "response_schema", None) is None:
        return None
    try:
        message = tokenizer.parse_response(reply, **({"prefix": prompt} if has_template else {}))
    except (ValueError, TypeError):
        return None
    if not message:
        return None
    content = message.get("content") or ""
    return {**message, "content": content.removesuffix(tokenizer.eos_token or "") if type(content) is str else content}


def _pretrained(loader: Any, name: str, **options: Any) -> Any:
    if os.path.isfile(os.path.join(name, "adapter_config.json")):
        raise TrainError(f"{name} holds a LoRA adapter. Merge it into its model first, with peft's `merge_and_unload`.")
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the hub, the tokenizers and safetensors each have errors of their own
        raise TrainError(
            f"The model {name} cannot be loaded ({summary(error)}). Give a name on the Hugging Face hub, or a folder "
            "with a causal LM in safetensors and its tokenizer."
        ) from error


def _encode(row: Row, tokenizer: Any, config: Config, context: int | None) -> Prompt:
    is_text = isinstance(row.prompt, str)
    if not is_text and not tokenizer.chat_template:
        raise TrainError(f"{row.place}: the prompt is a chat, and {config.model} has no chat template. Give text.")
    try:
        text = (
            row.prompt
            if is_text
            else tokenizer.apply_chat_template(row.prompt, add_generation_prompt=True, tokenize=False)
        )
        ids = tokenizer(text, add_special_tokens=is_text, verbose=False)["input_ids"]  # a template adds its own
    except Exception as error:  # a template raises what its author chose
        raise TrainError(f"{row.place}: the tokenizer refuses this prompt ({summary(error)}). Correct it.") from error
    if not ids:
        raise TrainError(f"{row.place}: the prompt has no tokens. Check it, and that {config.model} has a tokenizer.")
    if len(ids) > config.max_prompt_tokens:
        raise TrainError(
            f"{row.place}: the prompt has {len(ids)} tokens, and the limit is {config.max_prompt_tokens}. "
            "Shorten it, or raise --max-prompt-tokens."
        )
    if context and len(ids) + config.max_new_tokens > context:
        raise TrainError(
            f"{row.place}: the prompt's {len(ids)} tokens and {config.max_new_tokens} new ones exceed the model's "
            f"context of {context}. Shorten it, or lower --max-new-tokens."
        )
    return Prompt(ids, row)


def _with_lora(model: Any, config: Config) -> Any:
    """Puts the adapters into `model` itself. The wrapper that is returned can switch them off, and save them."""
    try:
        import peft
    except ImportError:
        raise missing_extra("LoRA", "hf") from None
    lora = peft.LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank,
        target_modules=list(config.lora_targets) or "all-linear",
        task_type="CAUSAL_LM",
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for GPT-2's layers
        try:
            return peft.get_peft_model(model, lora)
        except ValueError as error:
            raise TrainError(f"LoRA cannot be added ({summary(error)}). Check the names of its modules.") from None
