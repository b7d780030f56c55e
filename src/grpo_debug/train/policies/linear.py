"""Linear layers that compute the usual product in less time, or from less memory."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)
_VERY_FEW, _FEW = 4, 32  # rows
_LARGE_WEIGHT = 1 << 16
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def while_sampling(layer: nn.Linear) -> Callable[[Tensor, Tensor], object]:
    """Writes the layer's product with a matrix of rows into a second matrix, with no gradient.

    A BLAS first copies its second matrix into a layout of its own. For a few rows on a CPU, copying the weights takes
    as long as multiplying by them, so the two trade places.
    """
    weight, bias = layer.weight, layer.bias
    can_trade = _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LARGE_WEIGHT

    def product(rows: Tensor, out: Tensor) -> object:
        count = rows.shape[0]
        if not (can_trade and 1 < count <= _FEW):
            return out.copy_(F.linear(rows, weight, bias))  # not `out=`, through which the checker loses the pass
        if count <= _VERY_FEW:
            columns = weight.mm(rows.t())
        else:
            columns = torch.ops.mkldnn._linear_pointwise.default(weight, rows, None, "none", [], "")
        return out.copy_(columns.t()) if bias is None else torch.add(columns.t(), bias, out=out)

    return product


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
