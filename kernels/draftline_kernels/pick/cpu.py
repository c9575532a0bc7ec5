import torch
from torch import Tensor

from draftline_kernels.native import Variant, address, extension


def pick(logits: Tensor, keys: Tensor, variant: Variant) -> tuple[Tensor, Tensor]:
    logits = logits.contiguous()
    num_rows, vocab = logits.shape
    picks = torch.empty(num_rows, dtype=torch.int64)
    confidences = torch.empty(num_rows, dtype=torch.float32)
    extension.pick(
        variant.index,
        address(logits, num_rows, vocab),
        address(keys, num_rows, 3, dtype=torch.int64),
        picks.data_ptr(),
        confidences.data_ptr(),
        num_rows,
        vocab,
    )
    return picks, confidences
