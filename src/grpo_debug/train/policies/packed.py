"""The fast way to run a network: prompts are shared, finished rows are dropped, and no padding is computed."""

from __future__ import annotations

from abc import abstractmethod

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from grpo_debug.train.policies.attention import Attention, Cache, Packing
from grpo_debug.train.policies.base import Batch, Policy, Sampler, Scores, log_distribution

MOST_LOGITS = 1 << 25  # held at once: 128 MiB


class PackedPolicy(Policy):
    @abstractmethod
    def features(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """What the head is applied to. Two [rows, tokens] in, [rows, tokens, width] out."""

    def generate(self, prompts: list[list[int]], group_size: int, sampler: Sampler) -> None:
        ids, lengths = self._end_to_end(prompts)
        rows = torch.arange(len(prompts) * group_size, device=ids.device)
        owners = rows // group_size
        packing = Packing(lengths, owners, torch.zeros_like(owners))
        cache = Cache(packing, sampler.max_length - 1)
        features = self.features(ids[None], packing.positions[None], cache.prefill)[0, packing.predictors[:, 0]]
        for position in range(sampler.max_length):
            token, going = sampler.draw(self.head(features), rows, position)
            if not going.any():
                return
            rows = rows[going]
            cache.advance(going)
            features = self.features(token[going, None], lengths[owners[rows], None] + position, cache)[:, 0]

    def score(self, batch: Batch, temperature: float) -> Scores:
        prompt_ids, prompt_lengths = self._end_to_end(batch.prompts)
        mask = batch.mask
        fed = mask[:, 1:]  # a completion's last token predicts nothing
        packing = Packing(prompt_lengths, prompt_ids.new_tensor(batch.owners), fed.sum(1))
        ids = torch.cat([prompt_ids, batch.tokens[:, :-1][fed]])
        features = self.features(ids[None], packing.positions[None], packing)[0]
        features = features.index_select(0, packing.predictors[mask[:, : packing.predictors.shape[1]]])
        return self._scores(self._log_probs(features, batch.tokens[mask], temperature), features, mask)

    def tokens_computed(self, prompt_length: int, length: int, first_of_prompt: bool) -> int:
        return length + prompt_length * first_of_prompt

    def _end_to_end(self, prompts: list[list[int]]) -> tuple[Tensor, Tensor]:
        device = self.head.weight.device
        ids = torch.tensor([token for prompt in prompts for token in prompt], device=device)
        return ids, torch.tensor([len(prompt) for prompt in prompts], device=device)

    def _log_probs(self, features: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        def pick(features: Tensor, tokens: Tensor) -> Tensor:
            return log_distribution(self.head(features), temperature).gather(-1, tokens[:, None])[:, 0]

        size = max(MOST_LOGITS // self.head.out_features, 1)
        *earlier, last = zip(features.split(size), tokens.split(size), strict=True)
        # The earlier chunks' logits are dropped, and computed again in the backward pass.
        return torch.cat([*(checkpoint(pick, *chunk, use_reentrant=False) for chunk in earlier), pick(*last)])
