"""The paged KV cache, and the sequences that hold its blocks."""

import heapq
from dataclasses import dataclass, field

from draftline.packed import Entry
from draftline.runtime.architecture import Architecture
from draftline.runtime.backend import Backend
from draftline_kernels.paging import BLOCK_TOKENS, LayerCache, Span
from draftline_proto.v1.worker_pb2 import SequenceStart


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS)


def bytes_per_token(architecture: Architecture, backend: Backend) -> int:
    return 2 * architecture.num_layers * architecture.num_kv_heads * architecture.head_dim * backend.dtype.itemsize


@dataclass(eq=False)
class CachedSequence:
    """There is no prefill or decode phase: only tokens, and how many of them are computed."""

    start: SequenceStart
    tokens: list[int] = field(default_factory=list)  # the committed ones, then any guesses
    length: int = 0  # how many are committed
    num_computed: int = 0
    blocks: list[int] = field(default_factory=list)

    def span(self, num_rows: int) -> Span:
        return Span(self.num_computed, num_rows, self.blocks)


class KvCache:
    def __init__(self, architecture: Architecture, backend: Backend, num_tokens: int) -> None:
        self.num_blocks = blocks_for(num_tokens)
        self.layers = [
            LayerCache(
                self.num_blocks,
                architecture.num_kv_heads,
                architecture.head_dim,
                backend.dtype,
                backend.device,
            )
            for _ in range(architecture.num_layers)
        ]
        self.sequences: dict[int, CachedSequence] = {}  # oldest first
        # Lowest first, so that on the CPU only as much memory is ever touched as was needed at once.
        self._free = list(range(self.num_blocks))

    @property
    def num_free_tokens(self) -> int:
        return len(self._free) * BLOCK_TOKENS

    def update(self, entry: Entry) -> CachedSequence | None:
        """Applies a batch's entry, keeping what is computed and still true. None if the sequence is missing."""
        if entry.start and entry.sequence_id not in self.sequences and entry.base_length == 0:
            start = SequenceStart()
            start.CopyFrom(entry.start)  # or it would keep its whole request alive
            self.sequences[entry.sequence_id] = CachedSequence(start)
        sequence = self.sequences.get(entry.sequence_id)
        if sequence is None or sequence.length < entry.base_length:
            return None
        num_same = entry.base_length
        for held, new in zip(sequence.tokens[num_same:], entry.token_ids, strict=False):
            if held != new:
                break
            num_same += 1
        sequence.tokens[entry.base_length :] = entry.token_ids
        sequence.length = len(sequence.tokens)
        # The last token is always computed anew: its logits aren't kept.
        self.rewind(sequence, min(sequence.num_computed, num_same, sequence.length - 1))
        return sequence

    def room_for(self, sequence: CachedSequence) -> int:
        """How many more rows it could compute with its own blocks and the free ones."""
        return len(sequence.blocks) * BLOCK_TOKENS + self.num_free_tokens - sequence.num_computed

    def reserve(self, sequence: CachedSequence, num_rows: int) -> None:
        while len(sequence.blocks) < blocks_for(sequence.num_computed + num_rows):
            sequence.blocks.append(heapq.heappop(self._free))

    def rewind(self, sequence: CachedSequence, num_computed: int) -> None:
        sequence.num_computed = num_computed
        while len(sequence.blocks) > blocks_for(num_computed):
            heapq.heappush(self._free, sequence.blocks.pop())

    def release(self, sequence_id: int) -> None:
        if sequence := self.sequences.pop(sequence_id, None):
            self.rewind(sequence, 0)

    def assume_computed(self, entry: Entry) -> None:
        """For timing only: a context of the right size, without the minutes that computing it would take."""
        sequence = self.update(entry)
        assert sequence is not None
        self.reserve(sequence, sequence.length - 1)
        sequence.num_computed = sequence.length - 1
        for layer in self.layers:  # written, because untouched memory reads faster than real memory
            layer.keys[sequence.blocks] = 0.01
            layer.values[sequence.blocks] = 0.01
