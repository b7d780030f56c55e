"""Post-train a tiny Llama to answer on topic and briefly. Generation by transformers, statistics by NumPy."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, set_seed

TOPICS = {"pets": ["cat", "dog", "fish"], "food": ["rice", "soup", "fish"], "sky": ["sun", "moon", "star"]}
DATASET = [{"prompt": lead + topic, "topic": topic} for topic in TOPICS for lead in ("", "name ", "please name some ")]


@dataclass(frozen=True)
class Config:
    seed: int = 4
    max_steps: int = 12
    prompts_per_step: int = 4
    num_return_sequences: int = 6
    num_iterations: int = 2
    per_device_batch_size: int = 8
    max_new_tokens: int = 6
    temperature: float = 0.7
    learning_rate: float = 4e-3
    epsilon: float = 0.2
    beta: float = 0.04


class WordTokenizer:
    pad_token_id, bos_token_id, eos_token_id = 0, 1, 2

    def __init__(self):
        words = {w for row in DATASET for w in row["prompt"].split()} | {w for ws in TOPICS.values() for w in ws}
        self.vocab = ["<pad>", "<s>", "</s>", *sorted(words)]

    def encode(self, text):
        return [self.vocab.index(word) for word in text.split()]

    def decode(self, ids):
        return " ".join(self.vocab[i] for i in ids if i > self.eos_token_id)

    def __call__(self, texts):
        rows = [[self.bos_token_id, *self.encode(text)] for text in texts]
        input_ids = np.full((len(rows), max(map(len, rows))), self.pad_token_id)
        for target, row in zip(input_ids, rows):
            target[-len(row) :] = row
        input_ids = torch.from_numpy(input_ids)
        return {"input_ids": input_ids, "attention_mask": input_ids.ne(self.pad_token_id).long()}


def topic_reward(completion, topic):
    return sum(word in TOPICS[topic] for word in completion.split()) / 3


def brevity_reward(completion, topic):
    return -0.1 * abs(len(completion.split()) - 3)


class PolicyOptimizer:
    reward_funcs = (topic_reward, brevity_reward)

    def __init__(self, model, tokenizer, cfg):
        self.model, self.tokenizer, self.cfg = model, tokenizer, cfg
        self.ref_model = copy.deepcopy(model)
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.learning_rate, weight_decay=0.0)
        self.generation_config = GenerationConfig(
            do_sample=True,
            num_return_sequences=cfg.num_return_sequences,
            max_new_tokens=cfg.max_new_tokens,
            temperature=cfg.temperature,
            top_k=0,
            top_p=1.0,
            pad_token_id=tokenizer.pad_token_id,
            eos_token_id=tokenizer.eos_token_id,
        )

    def per_token_logps(self, model, batch):
        keep = batch["completion_mask"].size(1)
        out = model(input_ids=batch["sequences"], attention_mask=batch["attention_mask"], logits_to_keep=keep + 1)
        logits = out.logits[:, :-1].div(self.cfg.temperature)
        labels = batch["sequences"][:, -keep:]
        return torch.stack([row.log_softmax(-1).gather(1, ids[:, None])[:, 0] for row, ids in zip(logits, labels)])

    def compute_advantages(self, completions, examples):
        n = self.cfg.num_return_sequences
        topics = np.repeat([example["topic"] for example in examples], n)
        rewards = np.array([[f(c, t) for f in self.reward_funcs] for c, t in zip(completions, topics)]).sum(axis=1)
        groups = rewards.reshape(len(examples), n)
        z = (groups - groups.mean(-1, keepdims=True)) / (groups.std(-1, ddof=1, keepdims=True) + 1e-4)
        return torch.from_numpy(z.ravel()).float(), rewards

    @torch.no_grad()
    def rollout(self, examples):
        self.model.eval()
        inputs = self.tokenizer([example["prompt"] for example in examples])
        sequences = self.model.generate(**inputs, generation_config=self.generation_config)
        prompt_mask = inputs["attention_mask"].repeat_interleave(self.cfg.num_return_sequences, dim=0)
        completion_ids = sequences[:, prompt_mask.size(1) :]
        completions = [self.tokenizer.decode(ids) for ids in completion_ids.tolist()]

        is_eos = completion_ids == self.tokenizer.eos_token_id
        last = torch.where(is_eos.any(1), is_eos.int().argmax(1), is_eos.size(1))
        completion_mask = (torch.arange(is_eos.size(1)) <= last[:, None]).long()
        batch = {
            "sequences": sequences,
            "attention_mask": torch.cat([prompt_mask, completion_mask], dim=1),
            "completion_mask": completion_mask,
        }
        batch["old_logps"] = self.per_token_logps(self.model, batch)
        batch["ref_logps"] = self.per_token_logps(self.ref_model, batch)
        batch["advantages"], rewards = self.compute_advantages(completions, examples)
        return batch, rewards

    def compute_loss(self, batch):
        logps = self.per_token_logps(self.model, batch)
        advantages = batch["advantages"].unsqueeze(-1)
        coef_1 = torch.exp(logps - batch["old_logps"])
        coef_2 = torch.clamp(coef_1, 1 - self.cfg.epsilon, 1 + self.cfg.epsilon)
        per_token_loss = -torch.min(coef_1 * advantages, coef_2 * advantages)
        per_token_kl = torch.exp(batch["ref_logps"] - logps) - (batch["ref_logps"] - logps) - 1
        per_token_loss = per_token_loss + self.cfg.beta * per_token_kl
        mask = batch["completion_mask"]
        return ((per_token_loss * mask).sum(-1) / mask.sum(-1).clamp(min=1)).mean()

    def optimize(self, batch):
        self.model.train()
        total, size = len(batch["sequences"]), self.cfg.per_device_batch_size
        for i in range(0, total, size):
            micro = {name: value[i : i + size] for name, value in batch.items()}
            share = len(micro["sequences"]) / total
            (share * self.compute_loss(micro)).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), max_norm=1.0)
        self.optimizer.step()
        self.model.zero_grad()

    def train(self):
        means = []
        for step in range(self.cfg.max_steps):
            picks = np.random.choice(len(DATASET), self.cfg.prompts_per_step, replace=False)
            batch, rewards = self.rollout([DATASET[i] for i in picks])
            for _ in range(self.cfg.num_iterations):
                self.optimize(batch)
            means.append(rewards.mean())
            print({"step": step, "reward": round(float(means[-1]), 3)})
        return means


def load_model(tokenizer):
    config = LlamaConfig(
        vocab_size=len(tokenizer.vocab),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=32,
        initializer_range=0.1,
        pad_token_id=tokenizer.pad_token_id,
    )
    return LlamaForCausalLM(config)


def main():
    cfg = Config()
    set_seed(cfg.seed)
    tokenizer = WordTokenizer()
    trainer = PolicyOptimizer(load_model(tokenizer), tokenizer, cfg)
    means = trainer.train()
    print(f"mean reward: first {means[0]:.3f}, last {means[-1]:.3f}")


if __name__ == "__main__":
    main()
