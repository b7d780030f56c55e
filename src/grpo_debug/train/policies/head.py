"""From features to the drawn tokens' log-probs, with one vocabulary-wide tensor where autograd would make four."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

MOST_LOGITS = 1 << 26  # held at once: 256 MiB
_AT_A_TIME = 1 << 20


class _LogProb(torch.autograd.Function):
    """log_softmax(logits)[token]. The logits' memory becomes the log-probs, and then the gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor) -> Tensor:
        for rows in logits.split(max(_AT_A_TIME // logits.shape[1], 1)):
            rows.copy_(rows.log_softmax(-1))
        ctx.save_for_backward(logits, tokens)
        return logits.gather(-1, tokens[:, None])[:, 0]

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:
        logp, tokens = ctx.saved_tensors
        # The derivative by the logits is the token's one-hot vector less the probabilities.
        return logp.exp_().mul_(-slope[:, None]).scatter_add_(-1, tokens[:, None], slope[:, None]), None


def log_probs(head: nn.Linear, features: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """[N, width] and [N] in, [N] out."""

    def pick(features: Tensor, tokens: Tensor) -> Any:
        logits = head(features).float()
        return _LogProb.apply(logits if temperature == 1 else logits / temperature, tokens)  # type: ignore[no-untyped-call]

    size = max(MOST_LOGITS // head.out_features, 1)
    *earlier, last = zip(features.split(size), tokens.split(size), strict=True)
    # The earlier chunks' logits are dropped, and computed again in the backward pass.
    return torch.cat([*(checkpoint(pick, *chunk, use_reentrant=False) for chunk in earlier), pick(*last)])
