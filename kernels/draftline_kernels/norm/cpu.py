import torch
from torch import Tensor

from draftline_kernels.native import Variant, address, extension


def rms_norm(x: Tensor, weight: Tensor, eps: float, variant: Variant) -> Tensor:
    num_rows, size = x.shape
    out = torch.empty_like(x)
    extension.norm(
        variant.index, address(x, num_rows, size), address(weight, size), out.data_ptr(), num_rows, size, eps
    )
    return out
