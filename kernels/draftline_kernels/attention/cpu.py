import torch
from torch import Tensor

from draftline_kernels.native import Variant, extension
from draftline_kernels.paging import LayerCache, TableLayout


def attend(
    qkv: Tensor,
    cache: LayerCache,
    layout: TableLayout,
    window: int | None,
    sees_ahead: bool,
    is_anchored: bool,
    variant: Variant,
) -> Tensor:
    out = torch.empty(layout.num_rows, layout.num_heads(qkv, cache) * cache.head_dim, dtype=torch.float32)
    flags = (sees_ahead, is_anchored) if sees_ahead or is_anchored else ()
    window = window + layout.widening if window else 0
    extension.attention(variant.index, layout.native_args(qkv, cache), out.data_ptr(), window, *flags)
    return out
