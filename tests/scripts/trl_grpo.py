"""TRL's own GRPOTrainer over a tiny random Llama."""

import tempfile

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]
PROMPTS = ["a b", "c d e", "f", "g h i j", "k l", "m n a", "b", "d d c"]


def reward(completions, **_):
    return [sum(word in "abc" for word in text.split()) / 8 for text in completions]


torch.manual_seed(0)
words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<pad>"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.1,
        pad_token_id=0,
        eos_token_id=1,
    )
)
folder = tempfile.mkdtemp(dir=".")
model.save_pretrained(folder)
config = GRPOConfig(
    output_dir=folder,
    per_device_train_batch_size=16,
    num_generations=4,
    max_completion_length=8,
    learning_rate=1e-2,
    max_steps=12,
    report_to="none",
    save_strategy="no",
    use_cpu=True,
)
trainer = GRPOTrainer(
    model=folder,
    reward_funcs=reward,
    args=config,
    train_dataset=Dataset.from_dict({"prompt": PROMPTS * 4}),
    processing_class=tokenizer,
)
trainer.train()
