"""GRPO for an encoder-decoder that extracts the distinct symbols of its input. Batches are dicts of columns."""

import copy
import uuid
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

PAD_ID, START_ID, EOS_ID, VOCAB_SIZE = 0, 1, 2, 8

config = SimpleNamespace(
    total_steps=10,
    train_batch_size=6,
    rollout_n=6,
    max_prompt_length=5,
    response_length=6,
    temperature=0.7,
    ppo_epochs=1,
    ppo_mini_batch_size=18,
    ppo_micro_batch_size=6,
    clip_ratio_low=0.2,
    clip_ratio_high=0.2,
    kl_loss_coef=0.02,
    grad_clip=0.5,
    lr=4e-3,
)


class Seq2Seq(nn.Module):
    def __init__(self, d_model=32):
        super().__init__()
        self.shared = nn.Embedding(VOCAB_SIZE, d_model)
        self.position = nn.Embedding(16, d_model)
        self.transformer = nn.Transformer(d_model, 2, 1, 1, 64, dropout=0.0, batch_first=True)
        self.lm_head = nn.Linear(d_model, VOCAB_SIZE)

    def embed(self, ids):
        return self.shared(ids) + self.position.weight[: ids.shape[1]]

    def forward(self, input_ids, decoder_input_ids, attention_mask=None):
        padding = None if attention_mask is None else attention_mask == 0
        causal = nn.Transformer.generate_square_subsequent_mask(decoder_input_ids.shape[1])
        hidden = self.transformer(
            self.embed(input_ids),
            self.embed(decoder_input_ids),
            tgt_mask=causal,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
        return self.lm_head(hidden)


# ---- protocol ----


def select(batch, index):
    return {key: column[index] for key, column in batch.items()}


def split(batch, size):
    return [select(batch, slice(i, i + size)) for i in range(0, len(batch["input_ids"]), size)]


def make_uids(batch):
    return np.array([str(uuid.uuid4()) for _ in range(len(batch["input_ids"]))], dtype=object)


def load_batch():
    shape = (config.train_batch_size, config.max_prompt_length)
    lengths = torch.randint(2, shape[1] + 1, (shape[0], 1))
    attention_mask = (torch.arange(shape[1]) < lengths).long()
    return {"input_ids": torch.randint(3, VOCAB_SIZE, shape) * attention_mask, "attention_mask": attention_mask}


# ---- core algos ----


def masked_sum(values, mask, axis=None):
    return (values * mask).sum(axis=axis)


def masked_mean(values, mask, axis=None):
    return masked_sum(values, mask, axis) / (mask.sum(axis=axis) + 1e-8)


def logprobs_from_logits(logits, labels):
    label_logits = torch.gather(logits, dim=-1, index=labels.unsqueeze(-1)).squeeze(-1)
    return label_logits - torch.stack([torch.logsumexp(row, dim=-1) for row in logits])


def get_response_mask(responses):
    eos = responses.eq(EOS_ID).int()
    return (eos.cumsum(dim=1) - eos).eq(0).long()


def compute_grpo_outcome_advantage(token_level_rewards, response_mask, index, epsilon=1e-4):
    scores = token_level_rewards.sum(dim=-1)
    id2score, id2mean, id2std = defaultdict(list), {}, {}
    with torch.no_grad():
        for i in range(len(scores)):
            id2score[index[i]].append(scores[i])
        for idx, members in id2score.items():
            if len(members) == 1:
                id2mean[idx], id2std[idx] = torch.tensor(0.0), torch.tensor(1.0)
            else:
                id2mean[idx] = torch.mean(torch.tensor(members))
                id2std[idx] = torch.std(torch.tensor(members))
        for i in range(len(scores)):
            scores[i] = (scores[i] - id2mean[index[i]]) / (id2std[index[i]] + epsilon)
    return scores.unsqueeze(-1) * response_mask


def compute_policy_loss(old_log_prob, log_prob, advantages, response_mask):
    negative_approx_kl = torch.clamp(log_prob - old_log_prob, min=-20.0, max=20.0)
    ratio = torch.exp(negative_approx_kl)
    pg_losses1 = -advantages * ratio
    pg_losses2 = -advantages * torch.clamp(ratio, 1 - config.clip_ratio_low, 1 + config.clip_ratio_high)
    pg_losses = torch.maximum(pg_losses1, pg_losses2)
    pg_clipfrac = masked_mean(torch.gt(pg_losses2, pg_losses1).float(), response_mask)
    return masked_mean(pg_losses, response_mask), pg_clipfrac


def kl_penalty(logprob, ref_logprob):
    kl = torch.clamp(ref_logprob - logprob, min=-20, max=20)
    kld = (torch.exp(kl) - kl - 1).contiguous()
    return torch.clamp(kld, min=-10, max=10)


# ---- workers ----


@torch.no_grad()
def generate_sequences(module, batch):
    decoded = torch.full((len(batch["input_ids"]), 1), START_ID)
    for _ in range(config.response_length):
        next_logits = module(batch["input_ids"], decoded, batch["attention_mask"])[:, -1]
        next_ids = torch.multinomial(torch.softmax(next_logits / config.temperature, dim=-1), num_samples=1)
        decoded = torch.cat((decoded, next_ids), dim=1)
    responses = decoded[:, 1:]
    return {"responses": responses, "response_mask": get_response_mask(responses)}


def forward_micro_batch(module, data):
    responses = data["responses"]
    decoder_input_ids = responses.roll(1, dims=1)
    decoder_input_ids[:, 0] = START_ID
    logits = module(data["input_ids"], decoder_input_ids, data["attention_mask"])
    logits.div_(config.temperature)
    return logprobs_from_logits(logits, responses)


@torch.no_grad()
def compute_log_prob(module, batch):
    return torch.concat([forward_micro_batch(module, data) for data in split(batch, 12)])


def compute_reward(batch):
    reward_tensor = torch.zeros_like(batch["responses"], dtype=torch.float32)
    for i in range(len(reward_tensor)):
        valid_length = int(batch["response_mask"][i].sum())
        response = batch["responses"][i, :valid_length].tolist()
        wanted, got = set(batch["input_ids"][i].tolist()) - {PAD_ID}, set(response) - {EOS_ID}
        reward_tensor[i, valid_length - 1] = len(wanted & got) / len(wanted | got) - 0.02 * valid_length
    return reward_tensor


def update_policy(actor, optimizer, batch):
    metrics = defaultdict(list)
    for _ in range(config.ppo_epochs):
        for mini_batch in split(batch, config.ppo_mini_batch_size):
            optimizer.zero_grad()
            for data in split(mini_batch, config.ppo_micro_batch_size):
                response_mask = data["response_mask"]
                log_prob = forward_micro_batch(actor, data)
                old_log_prob = data["old_log_probs"]
                policy_loss, clipfrac = compute_policy_loss(old_log_prob, log_prob, data["advantages"], response_mask)
                kl_loss = masked_mean(kl_penalty(log_prob, data["ref_log_prob"]), response_mask)
                policy_loss = policy_loss + kl_loss * config.kl_loss_coef
                loss = policy_loss * (response_mask.sum() / mini_batch["response_mask"].sum())
                loss.backward()
                metrics["actor/pg_clipfrac"].append(clipfrac.item())
            grad_norm = nn.utils.clip_grad_norm_(actor.parameters(), max_norm=config.grad_clip)
            optimizer.step()
            metrics["actor/grad_norm"].append(grad_norm.item())
    return {key: round(float(np.mean(values)), 3) for key, values in metrics.items()}


def fit():
    torch.manual_seed(0)
    actor = Seq2Seq()
    ref = copy.deepcopy(actor)
    optimizer = torch.optim.AdamW(actor.parameters(), lr=config.lr, weight_decay=0.01)
    for global_step in range(1, config.total_steps + 1):
        batch = load_batch()
        batch["uid"] = make_uids(batch)
        batch = select(batch, np.repeat(np.arange(config.train_batch_size), config.rollout_n))
        batch |= generate_sequences(actor, batch)

        # Balance the batch: rows of similar length share a micro-batch.
        order = np.argsort(batch["response_mask"].sum(-1).numpy(), kind="stable")
        batch = select(batch, order)

        batch["old_log_probs"] = compute_log_prob(actor, batch)
        batch["ref_log_prob"] = compute_log_prob(ref, batch)
        batch["token_level_scores"] = compute_reward(batch)
        token_level_rewards = batch["token_level_scores"]
        batch["advantages"] = compute_grpo_outcome_advantage(token_level_rewards, batch["response_mask"], batch["uid"])
        metrics = update_policy(actor, optimizer, batch)
        print(f"step:{global_step} score/mean:{batch['token_level_scores'].sum(-1).mean():.3f} {metrics}")


if __name__ == "__main__":
    fit()
