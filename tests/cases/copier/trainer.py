"""GRPO on sequences: say the prompt's letter a few times, then stop."""

import copy

import torch
from torch import nn

PAD, STOP, VOCAB = 0, 1, 7
NEW, PROMPTS, GROUP = 5, 4, 6
TEMPERATURE, CLIP, BETA = 0.8, 0.2, 0.05


class Speaker(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 16)
        self.drop = nn.Dropout(0.0)
        self.rnn = nn.GRU(16, 16, batch_first=True)
        self.head = nn.Linear(16, VOCAB)

    def forward(self, ids):
        return 3 * self.head(self.rnn(self.drop(self.embed(ids)))[0])


@torch.no_grad()
def speak(model, ids):
    done = torch.zeros(len(ids), dtype=torch.bool)
    live = []
    for _ in range(NEW):
        logits = model(ids)[:, -1] / TEMPERATURE
        weights = logits.softmax(-1)
        token = torch.multinomial(weights, 1)[:, 0]
        live.append(~done)
        ids = torch.cat([ids, torch.where(done, PAD, token)[:, None]], 1)
        done = done | (token == STOP)
    return ids, torch.stack(live, 1)


def score(model, ids):
    table = model(ids)[:, -NEW - 1 : -1] / TEMPERATURE
    table = table.log_softmax(-1)
    return table.gather(-1, ids[:, -NEW:, None])[..., 0]


def earn(row):
    return sum(0.3 * (token == row[1]) - 0.01 * token for token in row[2:])


torch.manual_seed(0)
policy = Speaker()
actor = copy.deepcopy(policy)
reference = copy.deepcopy(policy)
optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)

for _rollout in range(14):
    actor.load_state_dict(policy.state_dict())
    letters = 2 + torch.randperm(VOCAB - 2)[:PROMPTS]
    prompts = torch.stack([letters.flip(0), letters], 1).repeat_interleave(GROUP, 0)
    ids, mask = speak(actor, prompts)
    rewards = torch.tensor([earn(row) for row in ids.tolist()]).view(PROMPTS, GROUP)
    centred = rewards - rewards.mean(1, keepdim=True)
    advantages = (centred / (rewards.std(1, keepdim=True) + 1e-4)).reshape(-1, 1)
    with torch.no_grad():
        old = score(actor, ids)
        anchor = score(reference, ids)

    for _epoch in range(2):
        optimizer.zero_grad()
        for rows in torch.randperm(len(ids)).split(NEW):
            new = score(policy, ids[rows])
            ratio = (new - old[rows]).exp()
            gain = advantages[rows]
            surrogate = torch.min(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain)
            gap = anchor[rows] - new
            kl = gap.exp() - gap - 1
            per_token = BETA * kl - surrogate
            loss = (per_token * mask[rows]).sum() / mask.sum()
            loss.backward()
        norm = nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        if norm.isfinite():
            optimizer.step()
