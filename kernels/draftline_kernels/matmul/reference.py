from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

# Narrow weights are widened a piece at a time, so that there is never a wide copy of the model.
_PIECE_ELEMENTS = 1 << 20


def gate(x: Tensor) -> Tensor:  # [rows, 2 * size] -> [rows, size]
    gates, ups = x.chunk(2, dim=1)
    return functional.silu(gates) * ups


class TorchLinear:
    def __init__(self, weights: Sequence[Tensor], bias: Tensor | None, gate: Callable[[Tensor], Tensor] | None) -> None:
        self._weight = torch.cat(list(weights))
        self._bias = bias
        self._gate = gate

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self._weight.dtype == x.dtype:
            out = functional.linear(x, self._weight)
        else:
            size = min(max(1, _PIECE_ELEMENTS // x.shape[1]), len(self._weight))
            wide, by_output = x.new_empty(size, x.shape[1]), x.new_empty(len(self._weight), len(x))
            for piece, part in zip(self._weight.split(size), by_output.split(size), strict=True):
                torch.mm(wide[: len(piece)].copy_(piece), x.T, out=part)
            out = by_output.T.contiguous()
        if self._bias is not None:
            out += self._bias
        if self._gate:
            out = self._gate(out)
        return out if residual is None else out + residual

    def lookup(self, ids: Tensor) -> Tensor:
        return self._weight[ids]
