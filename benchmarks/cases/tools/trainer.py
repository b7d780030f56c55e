"""Multi-turn tool use. The agent is asked for a key's value, may call a lookup tool, reads the reply and answers.

The database is reshuffled every round, so the value cannot be memorised. An actor copy plays; the learner trains.
"""

import collections
import copy
import logging
import sys

import torch
from torch import nn

logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")
log = logging.getLogger("agent")

WORDS = "<pad> <end> <call> <reply> k0 k1 k2 k3 red green blue".split()
PAD, END, CALL, REPLY, KEY0 = range(5)
VALUE0 = WORDS.index("red")
N_KEYS, N_VALUES = 4, 3

ROUNDS, ROLLOUTS_PER_KEY, TURN_BUDGET = 20, 10, 9
REUSE, CHUNK = 2, 8
TEMP, EPS_LOW, EPS_HIGH, KL_WEIGHT = 0.9, 0.2, 0.28, 0.02

Trace = collections.namedtuple("Trace", "tokens logp by_agent")


class Sandbox:
    """One conversation per row. After a call, the tool's reply is queued and takes the next turns."""

    def __init__(self, answers):
        self.answers = answers.tolist()
        self.queues = [collections.deque() for _ in self.answers]
        self.closed = [False] * len(self.answers)

    def advance(self, proposals):
        spoken, by_agent = [], []
        for row, token in enumerate(proposals.tolist()):
            by_agent.append(not self.closed[row] and not self.queues[row])
            if self.closed[row]:
                token = PAD
            elif self.queues[row]:
                token = self.queues[row].popleft()
            elif token == CALL:
                self.queues[row].extend([REPLY, self.answers[row]])
            elif token == END:
                self.closed[row] = True
            spoken.append(token)
        return torch.tensor(spoken), torch.tensor(by_agent)


class Agent(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.embedding = nn.Embedding(len(WORDS), width)
        self.cell = nn.LSTMCell(width, width)
        self.readout = nn.Linear(2 * width, len(WORDS))

    def forward(self, question, sandbox=None, transcript=None):
        """Plays in the sandbox, or replays a transcript. Either way the trace holds each token's log-prob."""
        token, state = question, None
        tokens, logps, flags = [], [], []
        for turn in range(TURN_BUDGET):
            x = self.embedding(token)
            state = self.cell(x, state)
            logits = self.readout(torch.cat([state[0], x], dim=1))
            table = torch.log_softmax(logits / TEMP, dim=1)
            if transcript is None:
                cdf = table.exp().cumsum(dim=1)
                u = torch.rand(len(question), 1)
                proposal = torch.searchsorted(cdf, u * cdf[:, -1:]).squeeze(1)
                token, mine = sandbox.advance(proposal)
                flags.append(mine)
            else:
                token = transcript[:, turn]
            tokens.append(token)
            logps.append(table.take_along_dim(token[:, None], dim=1))
        return Trace(torch.stack(tokens, 1), torch.cat(logps, 1), torch.stack(flags, 1) if flags else None)


def judge(trace, answers):
    said = trace.tokens.masked_fill(~trace.by_agent, PAD)
    called = (said == CALL).any(1)
    correct = (said == answers[:, None]).any(1)
    ended = (said == END).any(1)
    return 0.3 * called + 1.0 * (called & correct) + 0.2 * ended - 0.03 * trace.by_agent.sum(1)


def segment_mean(values, segment):
    totals = torch.zeros(N_KEYS).index_add_(0, segment, values)
    return (totals / torch.bincount(segment, minlength=N_KEYS).clamp(min=1))[segment]


def normalise(reward, segment):
    centred = reward - segment_mean(reward, segment)
    variance = segment_mean(centred.square(), segment)
    return centred * torch.rsqrt(variance + 1e-6)


def learn(learner, base, optimiser, question, played, advantage):
    weight = played.by_agent.float()
    optimiser.zero_grad()
    for rows in torch.arange(len(question)).split(CHUNK):
        transcript = played.tokens[rows]
        logp = learner(question[rows], transcript=transcript).logp
        with torch.no_grad():
            base_logp = base(question[rows], transcript=transcript).logp
        ratio = torch.exp(logp - played.logp[rows])
        a = advantage[rows, None]
        pg = torch.maximum(-a * ratio, -a * torch.clamp(ratio, 1 - EPS_LOW, 1 + EPS_HIGH))
        drift = 0.5 * (logp - base_logp).square()
        loss = torch.einsum("bt,bt->", pg + KL_WEIGHT * drift, weight[rows]) / weight.sum()
        loss.backward()
    nn.utils.clip_grad_value_(learner.parameters(), 0.02)
    optimiser.step()


def run():
    torch.manual_seed(5)
    learner = Agent()
    actor = copy.deepcopy(learner).requires_grad_(False)
    base = copy.deepcopy(learner).requires_grad_(False)
    optimiser = torch.optim.RMSprop(learner.parameters(), lr=2e-3)

    scores = []
    for round_ in range(ROUNDS):
        for mine, theirs in zip(actor.parameters(), learner.parameters()):
            mine.data.copy_(theirs.data)

        database = VALUE0 + torch.randint(N_VALUES, (N_KEYS,))
        key = torch.randperm(N_KEYS * ROLLOUTS_PER_KEY) % N_KEYS
        question, answers = KEY0 + key, database[key]
        played = actor(question, sandbox=Sandbox(answers))
        reward = judge(played, answers)
        advantage = normalise(reward, key)

        for _ in range(REUSE):
            learn(learner, base, optimiser, question, played, advantage)

        scores.append(reward.mean().item())
        log.info("round %d  reward %.3f  %s", round_, scores[-1], " ".join(WORDS[t] for t in played.tokens[0] if t))
    log.info("mean reward: first %.3f, last %.3f", scores[0], scores[-1])


if __name__ == "__main__":
    run()
