"""Linear layers that compute the usual product in less time, or from less memory."""

from __future__ import annotations

import copy
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)
_FEW_ROWS = range(3, 33)
_LARGE_WEIGHT = 1 << 16
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def while_sampling(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """The layer's output, with no gradient.

    A BLAS first copies its second matrix into a layout of its own. For a few rows on a CPU, copying the weights takes
    as long as multiplying by them, so the two trade places.
    """
    rows, weight = inputs.reshape(-1, inputs.shape[-1]), layer.weight
    on_cpu = _HAS_ONEDNN and rows.is_cpu and rows.dtype == weight.dtype == torch.float32
    if not on_cpu or len(rows) not in _FEW_ROWS or weight.numel() < _LARGE_WEIGHT:
        return F.linear(inputs, weight, layer.bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(weight, rows, None, "none", [], "").T.contiguous()
    return (product if layer.bias is None else product + layer.bias).view(*inputs.shape[:-1], -1)


class _HalfStored(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(layer.weight.detach().bfloat16(), requires_grad=False),
            copy.deepcopy(layer.bias),
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight.float(), self.bias)


def frozen_copy(network: Network, layers: list[nn.Linear]) -> Network:
    """Most models are published in bfloat16. Those of `layers` that it holds exactly take half the memory."""
    exact = (layer for layer in layers if torch.equal(layer.weight.bfloat16().float(), layer.weight))
    stand_ins = {id(layer): _HalfStored(layer) for layer in exact}
    return copy.deepcopy(network, stand_ins).requires_grad_(False)  # the memo puts them in the layers' places
