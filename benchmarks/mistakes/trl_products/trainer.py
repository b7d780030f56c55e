"""GRPO on a bakery task: how many buns are in some trays?"""

import random
import re
import tempfile

import torch
from datasets import Dataset
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    set_seed,
)
from trl import GRPOConfig, GRPOTrainer

SEED = 11
BAKERS = ["Ana", "Bo", "Cleo", "Dev", "Eli", "Fay"]
SYSTEM = "Think in <think></think>, then give the number in <answer></answer>."
QUESTION = "{baker} bakes {trays} trays of {buns} buns. How many buns?"


def build_model(folder):
    """Stand-in for a download: a tiny chat model with a short warm-up."""
    set_seed(0)
    rng = random.Random(0)
    split = pre_tokenizers.Split(Regex(r"</?[a-z]+>| ?[A-Za-z]+| ?\d+|[\s\S]"), "isolated")
    text = " ".join([SYSTEM, QUESTION, *BAKERS]) + " times so multiply\nsystem\nuser\nassistant\n" + "\n".join(BAKERS)
    pieces = {p for p, _ in split.pre_tokenize_str(text)} | {str(n) for n in range(82)} | {f" {n}" for n in range(10)}
    words = ["<|pad|>", "<|unk|>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"] + sorted(pieces)
    core = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="<|unk|>"))
    core.pre_tokenizer = split
    core.decoder = decoders.Fuse()
    tok = PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<|pad|>",
        unk_token="<|unk|>",
        eos_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>", "<|endoftext|>"],
    )
    tok.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    net = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=len(tok),
            hidden_size=48,
            intermediate_size=96,
            num_hidden_layers=1,
            num_attention_heads=4,
            max_position_embeddings=256,
            initializer_range=0.08,
            pad_token_id=tok.pad_token_id,
            eos_token_id=tok.eos_token_id,
            bos_token_id=None,
        )
    )

    def example():
        a, b = rng.randint(2, 5), rng.randint(2, 5)
        ask = QUESTION.format(baker=rng.choice(BAKERS), trays=a, buns=b)
        chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": ask}]
        head = tok.encode(tok.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))
        guess = a * b if rng.random() < 0.55 else a * b + rng.choice([-2, -1, 1, 2])
        lead = rng.choice(["", "", " multiply", " so multiply"])
        reply = (
            f"<think>\n{lead} {a} times {b}\n</think>\n<answer>{guess}</answer>" if rng.random() < 0.92 else str(guess)
        )
        tail = tok.encode(reply + "<|im_end|>")
        return torch.tensor(head + tail), torch.tensor([-100] * len(head) + tail)

    pad = torch.nn.utils.rnn.pad_sequence
    steps = 260
    opt = torch.optim.AdamW(net.parameters(), lr=8e-3, betas=(0.9, 0.95))
    for step in range(steps):
        opt.param_groups[0]["lr"] = 8e-3 * min(1, 2.5 * (1 - step / steps))
        ids, labels = zip(*[example() for _ in range(16)])
        net(input_ids=pad(ids, True, tok.pad_token_id), labels=pad(labels, True, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        opt.step()
        opt.zero_grad()
    net.save_pretrained(folder)
    tok.save_pretrained(folder)


workdir = tempfile.TemporaryDirectory()
MODEL_ID = workdir.name + "/bakery-chat"
build_model(MODEL_ID)

set_seed(SEED)
tokenizer = AutoTokenizer.from_pretrained(MODEL_ID)
model = AutoModelForCausalLM.from_pretrained(MODEL_ID)


# Data
def load_orders():
    rows = []
    for baker in BAKERS:
        for trays in range(2, 6):
            for buns in range(2, 6):
                rows.append(
                    {
                        "question": QUESTION.format(baker=baker, trays=trays, buns=buns),
                        "solution": f"{trays} times {buns}\n#### {trays * buns}",
                    }
                )
    return Dataset.from_list(rows)


def to_prompt(row):
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": row["question"]},
    ]
    gold = row["solution"].split("####")[-1].strip()
    return {"prompt": messages, "answer": gold}


dataset = load_orders().map(to_prompt).shuffle(seed=SEED)


# Rewards
LAYOUT = re.compile(r"<think>.+?</think>\s*<answer>\d+</answer>", re.DOTALL)


def reply_text(completion):
    return completion[0]["content"]


def extract_answer(text):
    found = re.search(r"<answer>(.*?)</answer>", text)
    return found.group(1).strip() if found else None


def correctness_reward(completions, answer, **kwargs):
    scores = []
    for completion, gold in zip(completions, answer):
        guess = extract_answer(reply_text(completion))
        scores.append(1.0 if guess == gold else 0.0)
    return scores


def format_reward(completions, **kwargs):
    return [1.0 if LAYOUT.fullmatch(reply_text(c).strip()) else 0.0 for c in completions]


# Training
config = GRPOConfig(
    output_dir=workdir.name + "/out",
    learning_rate=3e-4,
    lr_scheduler_type="constant",
    per_device_train_batch_size=32,
    num_generations=8,
    max_completion_length=32,
    temperature=1.0,
    reward_weights=[1.0, 0.25],
    max_steps=6,
    logging_steps=1,
    seed=SEED,
    use_cpu=True,
    bf16=False,
    report_to="none",
    save_strategy="no",
)

trainer = GRPOTrainer(
    model=model,
    processing_class=tokenizer,
    reward_funcs=[correctness_reward, format_reward],
    args=config,
    train_dataset=dataset,
)
trainer.train()
