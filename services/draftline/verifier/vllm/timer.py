"""The profiler's stopwatch for the vLLM engine."""

import random
import time
from collections.abc import Sequence

from draftline.costs.table import Identity
from draftline.packed import Entry, pack_batch
from draftline.verifier.vllm.engine import VllmEngine
from draftline_proto.v1.verifier_pb2 import VerifyRequest
from draftline_proto.v1.worker_pb2 import SequenceStart

_PROFILER_BLOCK_TOKENS = 16


class VllmTimer:
    """A sequence's rows beyond the deepest draft that vLLM takes are timed as prompt rows."""

    def __init__(self, engine: VllmEngine) -> None:
        self._engine = engine
        self._random = random.Random(0)
        info = engine.info()
        self._max_depth = info.limits.max_depth
        self.identity = Identity.from_proto(info.identity)
        self.max_model_len = info.max_model_len
        self.graph_rows: Sequence[int] = ()  # which graph vLLM replays depends on more than the rows
        # Larger blocks than the profiler reckons with hold fewer short sequences.
        self.kv_cache_tokens = info.kv_cache_tokens // -(-info.block_tokens // _PROFILER_BLOCK_TOKENS)

    def time_ms(self, sequences: int, rows: int, context: int) -> float:
        shares = [(rows + index) // sequences for index in range(sequences)]
        depths = [min(share - 1, self._max_depth) for share in shares]
        max_rows = [share - depth for share, depth in zip(shares, depths, strict=True)]
        held = [Entry(index, context - 1 + num_rows, [], None) for index, num_rows in enumerate(max_rows)]
        for entry, num_rows in zip(held, max_rows, strict=True):
            start = SequenceStart(sequence_id=entry.sequence_id, num_prompt_tokens=entry.base_length)
            self._engine.assume_computed(
                Entry(start.sequence_id, 0, self._tokens(entry.base_length), start), num_rows + 1
            )
        # vLLM sets a sequence up in its first step, so that one isn't timed.
        batch = pack_batch(held)
        self._engine.verify(VerifyRequest(batch=batch, max_rows=[1] * sequences, depths=[0] * sequences))

        request = VerifyRequest(
            batch=batch, max_rows=max_rows, depths=depths, draft_token_ids=self._tokens(sum(depths))
        )
        started = time.perf_counter()
        self._engine.verify(request)
        elapsed_ms = (time.perf_counter() - started) * 1000
        self._engine.forget_all()
        return elapsed_ms

    def _tokens(self, count: int) -> list[int]:
        """Varied, because repeated tokens would hide the cost of routing in a mixture of experts."""
        return self._random.choices(range(self._engine.vocab_size), k=count)
