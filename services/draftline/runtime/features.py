"""What the target keeps for an attached drafter: one projection of its hidden states for each token.

Features lie in the target's KV blocks and are written in every pass, also while nothing is drafted. So
whatever restores a sequence's keys and values restores them: a prefix hit, a preemption or a failover.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from draftline.runtime.kv_cache import KvCache
from draftline_kernels.paging import Layout, Span
from draftline_kernels.tiling import lay_out


class Features:
    """A tap on the target's passes."""

    def __init__(
        self, cache: KvCache, state_ids: Sequence[int], project: Callable[[list[Tensor]], Tensor], width: int
    ) -> None:
        self.cache = cache
        self.state_ids = state_ids
        self._project = project
        self._rows = cache.add_features(width).flatten(0, 1)
        self.bytes_per_token = self._rows[0].nbytes

    def read(self, states: list[Tensor], layout: Layout) -> None:
        self._rows[layout.places] = self._project(states)

    def gather(self, spans: Sequence[Span]) -> Tensor:  # [rows, width]
        backend = self.cache.backend
        return self._rows[lay_out(spans, backend.device, backend.kernels).places]
