import torch
from torch import Tensor

from draftline_kernels.paging import LayerCache, Layout
from draftline_kernels.transfer import upload

_ROWS_AT_ONCE = 64  # bounds the memory of the scores


def attend(
    qkv: Tensor, cache: LayerCache, layout: Layout, window: int | None, sees_ahead: bool, is_anchored: bool
) -> Tensor:
    size = layout.num_heads(qkv, cache) * cache.head_dim
    all_queries = qkv[:, :size].unflatten(1, (cache.num_kv_heads, -1, cache.head_dim))
    wide = torch.promote_types(qkv.dtype, torch.float32)
    window = window and window + layout.widening
    outs = []
    by_sequence = all_queries.split([span.num_rows for span in layout.spans])
    for span, queries in zip(layout.spans, by_sequence, strict=True):
        end = span.start + span.num_rows
        blocks = upload(span.blocks, qkv.device)
        keys = cache.keys[blocks].permute(1, 0, 3, 2).flatten(1, 2)[:, :end].to(wide)  # [kv_heads, end, dim]
        # A rejected draft's NaN must not reach the rows before it, and zero times NaN is NaN.
        values = cache.values[blocks].transpose(0, 1).flatten(1, 2)[:, :end].to(wide).nan_to_num()
        positions = torch.arange(end, device=qkv.device)
        pieces = zip(queries.split(_ROWS_AT_ONCE), positions[span.start :].split(_ROWS_AT_ONCE), strict=True)
        for piece, own in pieces:
            lasts = torch.full_like(own, end - 1) if sees_ahead else own
            firsts = (torch.full_like(own, span.start) if is_anchored else own + 1) - (window or end)
            unseen = (positions < firsts[:, None]) | (positions > lasts[:, None])
            scores = torch.einsum("rhgd,hpd->hgrp", piece.to(wide), keys) * cache.head_dim**-0.5
            weights = scores.masked_fill(unseen, -torch.inf).softmax(dim=-1)
            outs.append(torch.einsum("hgrp,hpd->rhgd", weights, values).flatten(1))
    return torch.cat(outs).to(qkv.dtype)
