"""GRPO from scratch: teaching a tiny GPT-2 to answer "12+7=" with "<19>"."""

import copy
import random
import re

import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel


# Part 1: the tokenizer. As in GPT-2, the end-of-text token is also the padding token.
class CharTokenizer:
    def __init__(self, alphabet="0123456789+=<> "):
        self.alphabet = alphabet
        self.eos_token_id = self.pad_token_id = len(alphabet)
        self.vocab_size = len(alphabet) + 1

    def encode(self, text):
        return [self.alphabet.index(char) for char in text]

    def __call__(self, texts):
        """Pad on the left, so that every completion starts in the same column."""
        rows = [self.encode(text) for text in texts]
        width = max(map(len, rows))
        input_ids = [[self.pad_token_id] * (width - len(row)) + row for row in rows]
        attention_mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
        return torch.tensor(input_ids), torch.tensor(attention_mask)

    def batch_decode(self, ids):
        return ["".join(self.alphabet[i] for i in row if i != self.eos_token_id) for row in ids.tolist()]


# Part 2: the rewards. Partial credit gives an untrained model something to climb.
def format_reward(completions):
    return [0.25 * ("<" in text) + 0.25 * text.endswith(">") + 0.25 * (2 < len(text) < 6) for text in completions]


def correctness_reward(completions, answers):
    rewards = []
    for text, answer in zip(completions, answers):
        if f"<{answer}>" in text:
            rewards.append(2.0)
        else:
            number = re.search(r"\d+", text)
            rewards.append(1.0 / (1 + abs(int(number.group()) - answer) / 4) if number else 0.0)
    return rewards


def combined_reward(completions, answers):
    return [f + c for f, c in zip(format_reward(completions), correctness_reward(completions, answers))]


# Part 3: evaluation, with greedy decoding.
def evaluate_model(model, tokenizer, examples):
    model.eval()
    input_ids, attention_mask = tokenizer([example["prompt"] for example in examples])
    outputs = model.generate(input_ids, attention_mask=attention_mask, max_new_tokens=8, do_sample=False)
    responses = tokenizer.batch_decode(outputs[:, input_ids.size(1) :])
    model.train()
    return sum(combined_reward(responses, [example["answer"] for example in examples])) / len(examples)


# Part 4: log-probabilities.
def selective_log_softmax(logits, input_ids):
    log_probs = F.log_softmax(logits, dim=-1)
    return log_probs.gather(dim=-1, index=input_ids.unsqueeze(-1)).squeeze(-1)


def compute_log_probs(model, input_ids, attention_mask, logits_to_keep):
    # GPT-2 has absolute positions, and generate() counts them from the first real token.
    position_ids = (attention_mask.cumsum(dim=1) - 1).clamp(min=0)
    logits = model(
        input_ids, attention_mask=attention_mask, position_ids=position_ids, logits_to_keep=logits_to_keep + 1
    ).logits
    logits = logits[:, :-1, :]
    return selective_log_softmax(logits / TEMPERATURE, input_ids[:, -logits_to_keep:])


def create_completion_mask(completion_ids, eos_token_id):
    is_eos = completion_ids == eos_token_id
    eos_idx = torch.full((is_eos.size(0),), is_eos.size(1), dtype=torch.long)
    has_eos = is_eos.any(dim=1)
    eos_idx[has_eos] = is_eos.int().argmax(dim=1)[has_eos]
    sequence_indices = torch.arange(is_eos.size(1)).expand(is_eos.size(0), -1)
    return (sequence_indices <= eos_idx.unsqueeze(1)).int()


# Part 5: rollouts.
@torch.no_grad()
def generate_rollout_data(model, ref_model, tokenizer, batch, num_generations):
    prompt_ids, prompt_mask = tokenizer([sample["prompt"] for sample in batch])
    outputs = model.generate(
        prompt_ids,
        attention_mask=prompt_mask,
        max_new_tokens=8,
        num_return_sequences=num_generations,
        do_sample=True,
        temperature=TEMPERATURE,
        top_k=0,
        top_p=1.0,
    )
    completion_ids = outputs[:, prompt_ids.size(1) :]
    completion_mask = create_completion_mask(completion_ids, tokenizer.eos_token_id)
    attention_mask = torch.cat([prompt_mask.repeat_interleave(num_generations, dim=0), completion_mask], dim=1)
    logits_to_keep = completion_ids.size(1)
    answers = [sample["answer"] for sample in batch for _ in range(num_generations)]
    return {
        "inputs": (outputs, attention_mask, logits_to_keep),
        "completion_mask": completion_mask,
        "old_log_probs": compute_log_probs(model, outputs, attention_mask, logits_to_keep),
        "ref_log_probs": compute_log_probs(ref_model, outputs, attention_mask, logits_to_keep),
        "rewards": torch.tensor(combined_reward(tokenizer.batch_decode(completion_ids), answers)),
    }


# Part 6: the loss.
def compute_group_relative_advantages(rewards, num_generations):
    rewards_by_group = rewards.view(-1, num_generations)
    group_means = rewards_by_group.mean(dim=1).repeat_interleave(num_generations)
    group_stds = rewards_by_group.std(dim=1).repeat_interleave(num_generations)
    advantages = (rewards - group_means) / (group_stds + 1e-4)
    return advantages.unsqueeze(1)


def grpo_loss(model, rollout, num_generations, beta, epsilon):
    completion_mask = rollout["completion_mask"]
    token_log_probs = compute_log_probs(model, *rollout["inputs"])
    advantages = compute_group_relative_advantages(rollout["rewards"], num_generations)
    ratio = torch.exp(token_log_probs - rollout["old_log_probs"])
    surrogate = torch.min(ratio * advantages, torch.clamp(ratio, 1 - epsilon, 1 + epsilon) * advantages)
    ref_log_ratio = rollout["ref_log_probs"] - token_log_probs
    kl_div = torch.exp(ref_log_ratio) - ref_log_ratio - 1
    per_token_loss = -(surrogate - beta * kl_div)
    return ((per_token_loss * completion_mask).sum(dim=1) / completion_mask.sum(dim=1)).mean()


# Part 7: the training loop. Each outer iteration starts from a new reference model.
def train_with_grpo(
    model,
    tokenizer,
    train_data,
    eval_data,
    num_iterations=3,
    steps_per_iteration=5,
    batch_size=4,
    num_generations=6,
    mu=2,
    beta=0.04,
    epsilon=0.2,
):
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for iteration in range(1, num_iterations + 1):
        ref_model = copy.deepcopy(model).eval().requires_grad_(False)
        for step in range(1, steps_per_iteration + 1):
            batch = random.sample(train_data, batch_size)
            rollout = generate_rollout_data(model, ref_model, tokenizer, batch, num_generations)
            for _ in range(mu):
                loss = grpo_loss(model, rollout, num_generations, beta, epsilon)
                optimizer.zero_grad()
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.5)
                optimizer.step()
            print(f"Iteration {iteration}, step {step}: loss {loss.item():.4f}, reward {rollout['rewards'].mean():.3f}")
        print(f"Evaluation after iteration {iteration}: {evaluate_model(model, tokenizer, eval_data):.3f}")


# Part 8: putting it all together.
TEMPERATURE = 0.9
random.seed(42)
torch.manual_seed(42)

tokenizer = CharTokenizer()
dataset = [{"prompt": f"{a}+{b}=", "answer": a + b} for a in range(16) for b in range(16)]
random.shuffle(dataset)
eval_data, train_data = dataset[:16], dataset[16:]

config = GPT2Config(
    vocab_size=tokenizer.vocab_size,
    n_positions=32,
    n_embd=32,
    n_layer=2,
    n_head=2,
    initializer_range=0.08,
    resid_pdrop=0.0,
    embd_pdrop=0.0,
    attn_pdrop=0.0,
    bos_token_id=tokenizer.eos_token_id,
    eos_token_id=tokenizer.eos_token_id,
    pad_token_id=tokenizer.pad_token_id,
)
model = GPT2LMHeadModel(config)

print(f"Evaluation before training: {evaluate_model(model, tokenizer, eval_data):.3f}")
train_with_grpo(model, tokenizer, train_data, eval_data)
