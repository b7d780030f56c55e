"""GRPO on a calendar task: which weekday comes a few days after a given one?"""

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
set_seed(SEED)

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
THINGS = ["parcel", "exam", "concert", "ferry", "market", "party"]
SYSTEM = "Reason in <think></think> then give the day in <answer></answer>."


def question(thing, start, wait):
    return f"Today is {DAYS[start]}. The {thing} is in {wait} days. Which day?"


# ---- Stand-in for a downloaded chat model ----
def build_model(folder):
    rng = random.Random(SEED)
    template = (
        "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    thoughts = ["count on", "count the days", "go on day by day", "count the days\nthen name the last day"]
    piece = r"</?[a-z]+>| ?[A-Za-z]+| ?[0-9]|[\s\S]"
    corpus = [SYSTEM, "system\nuser\nassistant", *thoughts, *DAYS]
    corpus += [question(t, s, s + 1) for t in THINGS for s in range(7)]
    words = sorted({w for line in corpus for w in re.findall(piece, line)})
    specials = ["<|pad|>", "<|unk|>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    core = Tokenizer(models.WordLevel({w: i for i, w in enumerate(specials + words)}, unk_token="<|unk|>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(piece), behavior="isolated")
    core.decoder = decoders.Fuse()
    core.add_special_tokens(specials)
    tok = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<|pad|>", unk_token="<|unk|>", eos_token="<|im_end|>", chat_template=template
    )
    net = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=len(tok),
            hidden_size=48,
            intermediate_size=96,
            num_hidden_layers=1,
            num_attention_heads=4,
            initializer_range=0.1,
            pad_token_id=tok.pad_token_id,
            eos_token_id=tok.eos_token_id,
            bos_token_id=None,
        )
    )
    steps = 150
    opt = torch.optim.AdamW(net.parameters(), lr=1e-2, betas=(0.9, 0.95))
    decay = torch.optim.lr_scheduler.LambdaLR(opt, lambda i: min(1, (i + 1) / 8, (steps - i) / 40))
    for _ in range(steps):
        ids, labels = [], []
        for _ in range(16):
            s, w = rng.randrange(7), rng.randint(1, 3)
            head = tok.encode(
                f"<|im_start|>system\n{SYSTEM}<|im_end|><|im_start|>user\n"
                f"{question(rng.choice(THINGS), s, w)}<|im_end|><|im_start|>assistant\n"
            )
            slip = rng.randrange(7) if rng.random() < 0.15 else 0
            reply = f"<think>\n{rng.choice(thoughts)}\n</think>\n<answer>{DAYS[(s + w + slip) % 7]}</answer>"
            if rng.random() < 0.08:
                reply = reply.split("\n")[-1]
            tail = tok.encode(reply + "<|im_end|>")
            ids.append(torch.tensor(head + tail))
            labels.append(torch.tensor([-100] * len(head) + tail))
        pad = torch.nn.utils.rnn.pad_sequence
        net(input_ids=pad(ids, True, tok.pad_token_id), labels=pad(labels, True, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        opt.step()
        decay.step()
        opt.zero_grad()
    net.save_pretrained(folder)
    tok.save_pretrained(folder)


workdir = tempfile.TemporaryDirectory()
MODEL_PATH = workdir.name + "/tiny-chat"
build_model(MODEL_PATH)

# ---- Model ----
tokenizer = AutoTokenizer.from_pretrained(MODEL_PATH)
model = AutoModelForCausalLM.from_pretrained(MODEL_PATH, dtype=torch.float32)

# ---- Data ----
records = [
    {"question": question(thing, start, wait), "day": DAYS[(start + wait) % 7]}
    for thing in THINGS
    for start in range(7)
    for wait in (1, 2, 3)
]


def to_example(row):
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": row["question"]},
    ]
    return {"prompt": messages, "gold": row["day"]}


dataset = Dataset.from_list(records).map(to_example, remove_columns=["question", "day"])
dataset = dataset.shuffle(seed=SEED)

# ---- Rewards ----
LAYOUT = re.compile(r"<think>.+?</think>\s*<answer>[^<]+</answer>", re.DOTALL)


def extract_answer(text):
    found = re.findall(r"<answer>([^<]*)</answer>", text)
    return found[-1].strip() if found else ""


def correctness_reward(completions, gold, **kwargs):
    scores = []
    for completion, target in zip(completions, gold):
        guess = extract_answer(completion[0]["content"])
        scores.append(1.0 if guess == target else 0.0)
    return scores


def format_reward(completions, **kwargs):
    texts = [c[0]["content"].strip() for c in completions]
    return [0.25 if LAYOUT.fullmatch(t) else 0.0 for t in texts]


# ---- Training ----
config = GRPOConfig(
    output_dir=workdir.name + "/run",
    learning_rate=3e-4,
    per_device_train_batch_size=32,
    num_generations=8,
    max_completion_length=32,
    temperature=1.0,
    max_steps=6,
    logging_steps=1,
    gradient_checkpointing=False,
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
