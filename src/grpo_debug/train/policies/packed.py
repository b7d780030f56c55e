"""The fast way to run a network: prompts are shared, finished rows are dropped, and no padding is computed."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from grpo_debug.train.policies import caches, head, linear
from grpo_debug.train.policies.attention import Attention, Packing
from grpo_debug.train.policies.base import Batch, Policy, Sampler, Scores
from grpo_debug.train.policies.reuse import Products


class PackedPolicy(Policy):
    @abstractmethod
    def features(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """What the head is applied to. Two [rows, tokens] in, [rows, tokens, width] out."""

    def linear_layers(self) -> list[nn.Linear]:
        """Those of `features` that are large enough to be worth speeding up."""
        return []

    def frozen_copy(self) -> Policy:
        return linear.frozen_copy(self, self.linear_layers())

    def generate(self, prompts: list[list[int]], group_size: int, sampler: Sampler, keep: bool) -> Products | None:
        ids, lengths = self._end_to_end(prompts)
        rows = torch.arange(len(prompts) * group_size, device=ids.device)
        owners = rows // group_size
        packing = Packing(lengths, owners, torch.zeros_like(owners))
        cache = caches.cache_for(packing, sampler.max_length - 1, self.head.weight)
        layers = self.linear_layers() if keep else []
        products = Products(layers, self.head, lengths, group_size, sampler.max_length)
        with torch.inference_mode(), products.recording() as next_pass:
            features = self.features(ids[None], packing.positions[None], cache.prefill)[0, packing.predictors[:, 0]]
            for position in range(sampler.max_length):
                token, going = sampler.draw(self.head(features), rows, position)
                if not going.any():
                    break
                rows = rows[going]
                cache.advance(going)
                next_pass(rows, position)
                features = self.features(token[going, None], lengths[owners[rows], None] + position, cache)[:, 0]
        return products

    def score(self, batch: Batch, temperature: float, products: Products | None = None) -> Scores:
        prompt_ids, prompt_lengths = self._end_to_end(batch.prompts)
        mask = batch.mask
        fed = mask[:, 1:]  # a completion's last token predicts nothing
        packing = Packing(prompt_lengths, prompt_ids.new_tensor(batch.owners), fed.sum(1))
        ids = torch.cat([prompt_ids, batch.tokens[:, :-1][fed]])
        with products.replaying(batch.rows, mask) if products else nullcontext():
            features = self.features(ids[None], packing.positions[None], packing)[0]
            features = features.index_select(0, packing.predictors[mask[:, : packing.predictors.shape[1]]])
            logp = head.log_probs(self.head, features, batch.tokens[mask], temperature)
        return self._scores(logp, features, mask)

    def tokens_computed(self, prompt_length: int, length: int, first_of_prompt: bool) -> int:
        return length + prompt_length * first_of_prompt

    def _end_to_end(self, prompts: list[list[int]]) -> tuple[Tensor, Tensor]:
        device = self.head.weight.device
        ids = torch.tensor([token for prompt in prompts for token in prompt], device=device)
        return ids, torch.tensor([len(prompt) for prompt in prompts], device=device)
