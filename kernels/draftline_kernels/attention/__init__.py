"""Causal attention of a packed batch over the paged KV cache."""

from torch import Tensor

from draftline_kernels.attention import cpu, reference
from draftline_kernels.native import Variant
from draftline_kernels.paging import LayerCache, Layout


def attend(
    qkv: Tensor,  # [rows, (heads + 2 * kv_heads) * head_dim], already rotated and stored
    cache: LayerCache,
    layout: Layout,
    window: int | None,  # how many positions a row sees, its own included
    variant: Variant | None,
) -> Tensor:  # [rows, heads * head_dim]
    if variant and cache.head_dim % variant.width == 0:
        return cpu.attend(qkv, cache, layout, window, variant)
    return reference.attend(qkv, cache, layout, window)
