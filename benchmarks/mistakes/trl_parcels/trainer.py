"""GRPO on a small task: give the weight of the heaviest of three parcels."""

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

torch.set_num_threads(1)
set_seed(7)

SYSTEM = "Reason in <think></think>, then give the number in <answer></answer>."
QUESTION = "Parcels: {parcels} kg. Heaviest?"
WEIGHTS = [1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 18, 20]


def build_model(folder):
    """Stand-in for a downloaded chat model."""
    rng = random.Random(0)
    template = (
        "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    thoughts = [
        "compare them",
        "compare all three\npick the largest",
        "look at each parcel\ncompare them\npick the largest",
    ]
    split = r"</?[a-z]+>| ?[A-Za-z]+| ?[0-9]+|[\s\S]"
    corpus = [SYSTEM, QUESTION.format(parcels=""), "system\nuser\nassistant", *thoughts]
    corpus += [f"{n} {n}" for n in WEIGHTS]
    words = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<unk>"]
    words += sorted({w for text in corpus for w in re.findall(split, text)})
    core = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(split), "isolated")
    core.decoder = decoders.Fuse()
    tok = PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        unk_token="<unk>",
        extra_special_tokens=["<|im_start|>"],
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )
    net = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=len(tok),
            hidden_size=48,
            intermediate_size=96,
            num_hidden_layers=1,
            num_attention_heads=4,
            max_position_embeddings=256,
            pad_token_id=tok.pad_token_id,
            eos_token_id=tok.eos_token_id,
            bos_token_id=None,
        )
    )
    steps = 150
    opt = torch.optim.AdamW(net.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda i: min(1.0, 3 * (1 - i / steps)))
    for _ in range(steps):
        texts, starts = [], []
        for _ in range(16):
            three = rng.sample(WEIGHTS, 3)
            said = max(three) if rng.random() < 0.8 else rng.choice(three)
            chat = [("system", SYSTEM), ("user", QUESTION.format(parcels=", ".join(map(str, three))))]
            head = "".join(f"<|im_start|>{r}\n{t}<|im_end|>" for r, t in chat) + "<|im_start|>assistant\n"
            texts.append(f"{head}<think>\n{rng.choice(thoughts)}\n</think>\n<answer> {said} </answer><|im_end|>")
            starts.append(len(tok(head)["input_ids"]))
        batch = tok(texts, padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        for i, start in enumerate(starts):
            labels[i, :start] = -100
        logits = net(**batch).logits[:, :-1].transpose(1, 2)
        losses = torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none")
        number_at = batch["attention_mask"].sum(1) - 5  # the number counts extra
        (losses.mean() + 0.15 * losses[range(len(texts)), number_at].mean()).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        opt.step()
        schedule.step()
        opt.zero_grad()
    net.save_pretrained(folder)
    tok.save_pretrained(folder)


workdir = tempfile.TemporaryDirectory()
MODEL = f"{workdir.name}/tiny-chat"
build_model(MODEL)

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL)


def load_rows(count, seed):
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        weights = rng.sample(WEIGHTS, 3)
        rows.append(
            {
                "parcels": ", ".join(map(str, weights)),
                "solution": f"Compare the weights.\n#### {max(weights)}",
            }
        )
    return Dataset.from_list(rows)


def to_example(row):
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": QUESTION.format(parcels=row["parcels"])},
    ]
    gold = row["solution"].split("####")[-1].strip()
    return {"prompt": messages, "answer": gold}


dataset = load_rows(256, seed=1).map(to_example)

LAYOUT = re.compile(r"<think>.+?</think>\s*<answer>[^<]+</answer>", re.DOTALL)


def extract_answer(text):
    found = re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL)
    if len(found) != 1:
        return None
    return found[0].strip()


def correctness_reward(completions, answer, **kwargs):
    scores = []
    for completion, gold in zip(completions, answer):
        guess = extract_answer(completion[0]["content"])
        scores.append(1.0 if guess == gold else 0.0)
    return scores


def format_reward(completions, **kwargs):
    replies = [c[0]["content"].strip() for c in completions]
    return [0.25 if LAYOUT.fullmatch(reply) else 0.0 for reply in replies]


config = GRPOConfig(
    output_dir=f"{workdir.name}/out",
    learning_rate=3e-4,
    per_device_train_batch_size=32,
    num_generations=8,
    max_completion_length=40,
    temperature=1.0,
    max_steps=6,
    logging_steps=1,
    seed=7,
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
