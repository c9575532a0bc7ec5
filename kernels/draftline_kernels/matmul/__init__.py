"""Matrix products with weights kept as they are stored."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from draftline_kernels.choice import Kernels, in_triton
from draftline_kernels.matmul import cpu, reference
from draftline_kernels.native import Variant


class Linear(Protocol):
    def __call__(
        self,
        x: Tensor,  # [rows, inputs]
        residual: Tensor | None = None,  # [rows, outputs], added to the result
    ) -> Tensor: ...  # [rows, outputs]

    def lookup(self, ids: Tensor) -> Tensor:
        """Rows of the weight matrix, so that a tied embedding needs no second copy."""


def linear(
    weights: Sequence[Tensor],  # each [outputs, inputs]; several projections of one input become one product
    bias: Tensor | None,  # [all outputs]
    kernels: Kernels,
    *,
    gated: bool = False,  # the weights are a gate and an up projection, and the result is silu(gate) * up
    quantize: bool = False,  # allows rounding the weights to 8 bits, and inputs to 16; never for a target
) -> Linear:
    """The weights are copied."""
    if isinstance(kernels, Variant) and weights[0].dtype in cpu.FORMATS and len({part.dtype for part in weights}) == 1:
        return cpu.PackedLinear(weights, bias, kernels, gated, quantize)
    if gated and in_triton(kernels, "gate"):
        from draftline_kernels.matmul import cuda

        return reference.TorchLinear(weights, bias, cuda.gate)
    return reference.TorchLinear(weights, bias, reference.gate if gated else None)
