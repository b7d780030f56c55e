"""GRPO with LoRA on a toy Qwen2: answer a list of digits with digits from that list, then end the turn."""

import argparse
import random

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from peft import LoraConfig, get_peft_model
from transformers import GenerationConfig, Qwen2Config, Qwen2ForCausalLM

VOCAB = ["<|endoftext|>", "<|im_end|>", "<|im_start|>", *"0123456789", *"+-=?,. "]
END_OF_TEXT, IM_END, IM_START = 0, 1, 2
STOP_IDS = [IM_END, END_OF_TEXT]


def parse_args():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--prompts_per_step", type=int, default=4)
    parser.add_argument("--num_generations", type=int, default=6)
    parser.add_argument("--per_device_batch_size", type=int, default=8)
    parser.add_argument("--num_iterations", type=int, default=1)
    parser.add_argument("--max_new_tokens", type=int, default=10)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--learning_rate", type=float, default=3e-3)
    parser.add_argument("--epsilon", type=float, default=0.2)
    parser.add_argument("--beta", type=float, default=0.04)
    parser.add_argument("--seed", type=int, default=42)
    return parser.parse_args()


def load_model():
    config = Qwen2Config(
        vocab_size=len(VOCAB),
        hidden_size=48,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=64,
        initializer_range=0.08,
    )
    base = Qwen2ForCausalLM(config)
    base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    lora = LoraConfig(
        r=8, lora_alpha=16, lora_dropout=0.0, bias="none", target_modules="all-linear", task_type="CAUSAL_LM"
    )
    return get_peft_model(base, lora)


def tokenize_left_padded(questions, device):
    rows = [[IM_START] + [VOCAB.index(char) for char in question + "?"] for question in questions]
    width = max(map(len, rows))
    ids = [[END_OF_TEXT] * (width - len(row)) + row for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


def reward_fn(question, answer_ids):
    chars = [VOCAB[i] for i in answer_ids if i not in STOP_IDS]
    copied = sum(char in question for char in chars) / max(len(chars), 1)
    return copied + (0.25 if IM_END in answer_ids else 0.0)


def get_per_token_logps(model, input_ids, attention_mask, answer_len, temperature):
    position_ids = (attention_mask.cumsum(-1) - 1).clamp(min=0)
    outputs = model(
        input_ids=input_ids,
        attention_mask=attention_mask,
        position_ids=position_ids,
        use_cache=False,
        logits_to_keep=answer_len + 1,
    )
    logits = outputs.logits[:, :-1].float() / temperature
    labels = input_ids[:, -answer_len:]
    return logits.log_softmax(-1).gather(-1, labels.unsqueeze(-1)).squeeze(-1)


@torch.no_grad()
def collect_rollouts(model, questions, args, device):
    generation_config = GenerationConfig(
        do_sample=True,
        temperature=args.temperature,
        top_k=0,
        top_p=1.0,
        max_new_tokens=args.max_new_tokens,
        eos_token_id=STOP_IDS,
        pad_token_id=END_OF_TEXT,
    )
    questions = [question for question in questions for _ in range(args.num_generations)]
    prompt_ids, prompt_mask = tokenize_left_padded(questions, device)
    input_ids = model.generate(input_ids=prompt_ids, attention_mask=prompt_mask, generation_config=generation_config)
    answer_ids = input_ids[:, prompt_ids.size(1) :]
    is_stop = torch.isin(answer_ids, torch.tensor(STOP_IDS, device=device)).long()
    answer_mask = (is_stop.cumsum(-1) - is_stop == 0).long()
    attention_mask = torch.cat([prompt_mask, answer_mask], dim=-1)

    scoring_args = (input_ids, attention_mask, answer_ids.size(1), args.temperature)
    old_logps = get_per_token_logps(model, *scoring_args)
    with model.disable_adapter():
        ref_logps = get_per_token_logps(model, *scoring_args)

    rewards = torch.tensor([reward_fn(q, a) for q, a in zip(questions, answer_ids.tolist())], device=device)
    grouped = rewards.view(-1, args.num_generations)
    advantages = (grouped - grouped.mean(dim=1, keepdim=True)) / (grouped.std(dim=1, keepdim=True) + 1e-4)
    return {
        "input_ids": input_ids,
        "attention_mask": attention_mask,
        "answer_mask": answer_mask,
        "old_logps": old_logps,
        "ref_logps": ref_logps,
        "rewards": rewards,
        "advantages": advantages.flatten(),
    }


def compute_loss(model, batch, args):
    mask = batch["answer_mask"]
    logps = get_per_token_logps(model, batch["input_ids"], batch["attention_mask"], mask.size(1), args.temperature)
    ratio = torch.exp(logps - batch["old_logps"])
    adv = batch["advantages"].unsqueeze(1)
    pg_loss = torch.max(-adv * ratio, -adv * ratio.clamp(1 - args.epsilon, 1 + args.epsilon))
    ref_gap = batch["ref_logps"] - logps
    kl = ref_gap.exp() - ref_gap - 1
    per_token_loss = pg_loss + args.beta * kl
    loss = ((per_token_loss * mask).sum(-1) / mask.sum(-1).clamp(min=1)).mean()
    return loss, (kl.detach() * mask).sum() / mask.sum().clamp(min=1)


def main():
    args = parse_args()
    set_seed(args.seed)
    rollout_size = args.prompts_per_step * args.num_generations
    accelerator = Accelerator(gradient_accumulation_steps=rollout_size // args.per_device_batch_size)

    model = load_model()
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], lr=args.learning_rate, weight_decay=0.0
    )
    model, optimizer = accelerator.prepare(model, optimizer)

    for step in range(args.steps):
        questions = ["".join(random.sample("0123456789", random.randint(2, 6))) for _ in range(args.prompts_per_step)]
        model.eval()
        rollouts = collect_rollouts(accelerator.unwrap_model(model), questions, args, accelerator.device)

        model.train()
        for _ in range(args.num_iterations):
            for indices in torch.randperm(rollout_size).split(args.per_device_batch_size):
                batch = {key: value[indices] for key, value in rollouts.items()}
                with accelerator.accumulate(model):
                    loss, mean_kl = compute_loss(model, batch, args)
                    accelerator.backward(loss)
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                    optimizer.zero_grad()

        mean_reward = accelerator.gather(rollouts["rewards"]).mean().item()
        accelerator.print(
            f"step {step:2d} | reward {mean_reward:.3f} | loss {loss.item():+.4f} | kl {mean_kl.item():.5f}"
        )

    accelerator.end_training()


if __name__ == "__main__":
    main()
