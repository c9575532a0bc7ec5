"""Root-mean-square normalisation."""

from torch import Tensor

from draftline_kernels.native import Variant
from draftline_kernels.norm import cpu, reference


def rms_norm(
    x: Tensor,  # [rows, size]
    weight: Tensor,  # [size]
    eps: float,
    variant: Variant | None,
) -> Tensor:  # [rows, size]
    return cpu.rms_norm(x, weight, eps, variant) if variant else reference.rms_norm(x, weight, eps)
