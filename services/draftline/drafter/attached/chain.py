"""What EAGLE-3 and MTP share: each slot is one pass, which feeds its state to the next.

The row at position t pairs the target's feature at t with token t + 1, and predicts token t + 2. Past the
committed tokens there are no features, so the drafter's own output stands in for them.
"""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from draftline.drafter.attached.drafter import AttachedDrafter
from draftline.drafter.attached.network import Network
from draftline.drafter.paged import Work
from draftline.drafter.slots import draft_slot_by_slot
from draftline.runtime.builder import Norm
from draftline.runtime.features import Features
from draftline.runtime.kv_cache import KvCache
from draftline.runtime.layer import Layer
from draftline_kernels.attention import attend
from draftline_kernels.paging import LayerCache, Layout, Span
from draftline_proto.v1.drafter_pb2 import DrafterSpec, StopRule


class ChainNetwork(Network):
    _layers: list[Layer]
    _norm: Norm
    _norms_feedback: bool

    @abstractmethod
    def _enter(self, embedded: Tensor, features: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """The first layer's residual, and the input of its attention."""

    @torch.inference_mode()
    def forward(
        self,
        token_ids: Sequence[int],  # [rows]
        features: Tensor,  # [rows, hidden]
        spans: Sequence[Span],
        caches: Sequence[LayerCache],
        wanted_rows: list[int],
        slot: int,
    ) -> tuple[Tensor, Tensor]:  # for the wanted rows: logits, and what stands in for the next features
        rows = self._rope.rows(spans)
        x, normed = self._enter(self._embed(token_ids), features, rows.layout)
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            qkv = layer.store(layer.input_norm(x) if index else normed, cache, rows)
            is_last = index == len(self._layers) - 1
            if is_last and not wanted_rows:
                return x.new_empty(0, self.architecture.vocab_size), x[:0]
            # As in training, the window doesn't move on with the slots.
            attended = attend(qkv, cache, rows.layout, layer.window and layer.window + slot, self.backend.variant)
            if is_last and len(wanted_rows) < len(x):
                x, attended = x[wanted_rows], attended[wanted_rows]
            x = layer.finish(x, attended)
        normed = self._norm(x)
        return self._by_target_id(self._head(normed)), normed if self._norms_feedback else x


class ChainDrafter(AttachedDrafter):
    def __init__(self, spec: DrafterSpec, cache: KvCache, features: Features, network: ChainNetwork) -> None:
        super().__init__(spec, cache, features, network.architecture.vocab_size)
        self._network = network

    def _draft(self, works: list[Work], stop_rule: StopRule | None) -> None:
        feedback, feedback_rows = torch.empty(0), dict[int, int]()

        def forward(works: list[Work], ready: list[Work]) -> Tensor:
            nonlocal feedback, feedback_rows
            slot = len(works[0].draft.token_ids)
            spans, token_ids, last_rows = _rows(works)
            features = feedback[[feedback_rows[work.index] for work in works]] if slot else self._gather(works, spans)
            wanted_rows = [last_rows[work.index] for work in ready]
            logits, feedback = self._network.forward(token_ids, features, spans, self._cache.layers, wanted_rows, slot)
            feedback_rows = {work.index: row for row, work in enumerate(ready)}
            return logits

        try:
            draft_slot_by_slot(works, forward, stop_rule, self._network.backend.variant)
        finally:
            for work in works:  # rows that it fed itself are done anew from the target's states, accepted or not
                self._cache.rewind(work.sequence, min(work.sequence.num_computed, work.sequence.length))


def _rows(works: list[Work]) -> tuple[list[Span], list[int], dict[int, int]]:
    """A pass's spans and tokens, and each work's last row. The first token has no feature before it, and no row."""
    spans, token_ids, last_rows = [], list[int](), {}
    for work in works:
        sequence = work.sequence
        first, end = max(1, sequence.num_computed), sequence.num_computed + work.num_rows
        spans.append(Span(first - 1, end - first, sequence.blocks))
        token_ids += sequence.tokens[first:end]
        last_rows[work.index] = len(token_ids) - 1
    return spans, token_ids, last_rows
