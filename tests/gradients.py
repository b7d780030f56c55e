"""The gradients that a trainer hands its optimizer. Under torchrun, this saves them for the settings in argv[1]."""

import json
import sys

import torch
from safetensors.torch import save_file

from grpo_debug.train import config, ranks, session
from grpo_debug.train.loop import Trainer


def make_trainer(settings, joined=None):
    joined, made = joined or ranks.Ranks(), config.make({"max_grad_norm": 1e9, **settings})
    return Trainer(session.load_task(made, joined), made, joined)


def of_steps(trainer, steps=2):
    """One flat gradient for each update. Plain SGD stands in for Adam, which would magnify rounding."""
    weights, found = list(trainer.parameters.values()), []
    trainer.optimizer = torch.optim.SGD(weights, lr=0.02)
    trainer.optimizer.register_step_pre_hook(lambda *_: found.append(torch.cat([w.grad.flatten() for w in weights])))
    rows = [trainer.step()[0] for _ in range(steps)]
    return torch.stack(found), rows


def assert_same(first, second):
    assert first.abs().amax(1).median() > 1e-3  # not all: a minibatch may hold tied groups only
    torch.testing.assert_close(first, second, rtol=0, atol=2e-4 * float(first.abs().max()))


if __name__ == "__main__":
    with ranks.join("cpu") as joined:
        results = {name: of_steps(make_trainer(each, joined))[0] for name, each in json.loads(sys.argv[1]).items()}
        save_file(results, f"rank{joined.rank}.safetensors")
