"""The packed forward pass: the rows of all sequences end to end, with no padding.

The supported architectures are one decoder with options. It is written here, and not taken from
transformers, because a small drafter's step there is mostly the overhead of its many small operations.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from draftline.runtime.architecture import Architecture
from draftline.runtime.backend import Backend
from draftline.runtime.builder import Builder
from draftline.runtime.layer import Layer, Rope
from draftline.runtime.weights import Weights
from draftline_kernels.attention import attend
from draftline_kernels.matmul import linear
from draftline_kernels.paging import LayerCache, Layout, Span


class Tap(Protocol):
    """Reads hidden states in passing."""

    @property
    def state_ids(self) -> Sequence[int]:
        """State i is what the first i layers give. After the last of these comes the same, normed for the head."""

    def read(self, states: list[Tensor], layout: Layout) -> None:
        """Each is [rows, hidden]."""


class Model:
    def __init__(self, architecture: Architecture, weights: Weights, backend: Backend) -> None:
        self.architecture = architecture
        self.backend = backend
        build = Builder(architecture, weights, backend)
        # The largest tensors come first, while their passing copies add least to the peak of memory.
        embedding, head = build.matrix("model.embed_tokens"), build.matrix("lm_head")
        assert embedding is not None
        if head is None or torch.equal(head, embedding):
            self.head = self.embedding = linear([embedding], None, backend.variant, quantize=backend.quantize)
        else:
            self.head = linear([head], None, backend.variant, quantize=backend.quantize)
            self.embedding = linear([embedding], None, None)
        del embedding, head
        self._layers = [Layer(build, f"model.layers.{index}", index) for index in range(architecture.num_layers)]
        self._norm = build.norm("model.norm")
        self._rope = Rope(build)

    @torch.inference_mode()
    def forward(
        self,
        token_ids: Sequence[int],  # [rows]
        spans: Sequence[Span],
        caches: Sequence[LayerCache],
        wanted_rows: Sequence[int],  # those whose logits are needed, ascending
        taps: Sequence[Tap] = (),
    ) -> Tensor:  # [wanted rows, vocab]
        backend, num_layers, rows = self.backend, len(self._layers), self._rope.rows(spans)
        tapped = {state_id for tap in taps for state_id in tap.state_ids}
        # Past the last layer's keys and values, only the wanted rows matter.
        may_narrow = len(wanted_rows) < len(token_ids) and max(tapped, default=0) < num_layers

        x = self.embedding.lookup(torch.tensor(token_ids, device=backend.device)).to(backend.dtype).contiguous()
        states = {}
        for index, (layer, cache) in enumerate(zip(self._layers, caches, strict=True)):
            if index in tapped:
                states[index] = x
            qkv = layer.store(layer.input_norm(x), cache, rows)
            narrows = may_narrow and index == num_layers - 1
            if narrows and not wanted_rows:
                break
            attended = attend(qkv, cache, rows.layout, layer.window, backend.variant)
            if narrows:
                x, attended = x[list(wanted_rows)], attended[list(wanted_rows)]
            x = layer.finish(x, attended)
        normed = self._norm(x)
        states |= {num_layers: x, num_layers + 1: normed}
        for tap in taps:
            tap.read([states[state_id] for state_id in tap.state_ids], rows.layout)
        if not wanted_rows:
            return x.new_empty(0, self.architecture.vocab_size)
        return self.head(normed if len(normed) == len(wanted_rows) else normed[list(wanted_rows)])
