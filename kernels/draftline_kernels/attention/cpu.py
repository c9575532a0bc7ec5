import torch
from torch import Tensor

from draftline_kernels.native import Variant, extension
from draftline_kernels.paging import LayerCache, Layout


def attend(qkv: Tensor, cache: LayerCache, layout: Layout, window: int | None, variant: Variant) -> Tensor:
    out = torch.empty(layout.num_rows, layout.num_heads(qkv, cache) * cache.head_dim, dtype=torch.float32)
    extension.attention(variant.index, layout.native_args(qkv, cache), out.data_ptr(), window or 0)
    return out
