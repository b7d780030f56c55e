"""Tiny random Hugging Face models with a word-level tokenizer, and data and rewards to go with them."""

import json

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]
PROMPTS = ["a b", "c d e", "f", "g h i j", "k l", "m n a", "b", "d d c"]
REWARDS = """
def early(completion_ids, **_):
    return [sum(token in (2, 3, 4) for token in ids) / 6 for ids in completion_ids]
"""

_SHARED = {"vocab_size": len(WORDS), "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 1}
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = {**_SIZES, "num_key_value_heads": 2, "max_position_embeddings": 64}
ARCHITECTURES = {
    "llama": ("llama", {**_GROUPED, "tie_word_embeddings": True}),
    "wide": (
        "llama",
        {
            **_GROUPED,
            "hidden_size": 256,
            "intermediate_size": 256,
            "mlp_bias": True,
            "initializer_range": 0.05,
            "max_position_embeddings": 128,
        },
    ),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}),  # with dropout
    "qwen2": ("qwen2", _GROUPED),  # with biases
    "window": ("mistral", {**_GROUPED, "sliding_window": 3}),
    "capped": ("gemma2", {**_GROUPED, "head_dim": 8, "attn_logit_softcapping": None, "final_logit_softcapping": 2.0}),
    "alibi": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "recurrent": ("mamba", {"hidden_size": 32, "num_hidden_layers": 1, "state_size": 4}),
}


def save(name, folder):
    kind, sizes = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **_SHARED | sizes))
    model.to(torch.bfloat16 if name == "wide" else torch.float32).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    tokenizer.chat_template = "{% for m in messages %}m {{ m.content }} {% endfor %}{{ 'n' if add_generation_prompt }}"
    tokenizer.save_pretrained(folder)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
    (folder / "rewards.py").write_text(REWARDS)
    return folder


def settings(folder, **more):
    return {
        "model": str(folder),
        "data": str(folder / "prompts.jsonl"),
        "reward": f"{folder / 'rewards.py'}:early",
        "max_new_tokens": 6,
        "group_size": 4,
        "lr": 3e-3,
        **more,
    }


def flags(settings):
    return [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", str(value))]
