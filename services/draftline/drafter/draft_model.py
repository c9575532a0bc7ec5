"""Drafts with a small model that shares the target's tokenizer, and its noise."""

from dataclasses import dataclass, replace

from torch import Tensor

from draftline.drafter.family import MAX_DEPTH, MAX_SEQUENCES, Draft
from draftline.drafter.stop_rule import Stopper
from draftline.packed import Entry
from draftline.runtime.kv_cache import CachedSequence
from draftline.runtime.loading import LoadedModel
from draftline.runtime.sampling import sample
from draftline_kernels.paging import BLOCK_TOKENS
from draftline_kernels.pick import NO_PICK
from draftline_proto.v1.drafter_pb2 import DrafterSpec, StopRule

# Longer backlogs are read over several calls, so that one prompt can't stall every stream.
_MAX_CATCH_UP_ROWS = 512


@dataclass
class _Work:
    sequence: CachedSequence
    draft: Draft
    max_depth: int
    index: int  # in the batch
    num_rows: int = 0  # in the next pass


class DraftModel:
    def __init__(self, loaded: LoadedModel, vocab_size: int) -> None:
        self._loaded = loaded
        self._cache = loaded.cache
        self.vocab_size = vocab_size
        self.kv_cache_tokens: int | None = loaded.cache.num_blocks * BLOCK_TOKENS
        self._max_length = min(loaded.max_model_len, self.kv_cache_tokens)

    def spec(self) -> DrafterSpec:
        identity = self._loaded.identity
        return DrafterSpec(
            name=identity.model,
            identity=identity,
            max_depth=MAX_DEPTH,
            max_model_len=self._max_length,
            hardware_id=self._loaded.model.backend.hardware_id,
        )

    def release(self, sequence_id: int) -> None:
        self._cache.release(sequence_id)

    def forget_all(self) -> None:
        self._cache.clear()

    def propose(self, entries: list[Entry], max_depths: list[int], stop_rule: StopRule | None) -> list[Draft | None]:
        works = [self._update(entry, max_depths[index], index) for index, entry in enumerate(entries)]
        known = [work for work in works if work]
        running = self._make_room([work for work in known if work.max_depth > 0], len(known))
        stopper = Stopper(stop_rule) if stop_rule else None
        while running:
            running = self._draft_one_slot(running, stopper)
        for work in known:
            self._cache.publish(work.sequence)
            work.draft.num_behind = max(0, work.sequence.length - 1 - work.sequence.num_computed)
        return [work.draft if work else None for work in works]

    def _update(self, entry: Entry, max_depth: int, index: int) -> _Work | None:
        # The target may emit a padding id that this model has no embedding for.
        tokens = [token if token < self.vocab_size else 0 for token in entry.token_ids]
        sequence = self._cache.update(replace(entry, token_ids=tokens))
        if sequence is None:
            return None
        self._cache.sequences[entry.sequence_id] = self._cache.sequences.pop(entry.sequence_id)  # most recently used
        return _Work(sequence, Draft(), min(max_depth, self._max_length - sequence.length), index)

    def _make_room(self, works: list[_Work], num_in_call: int) -> list[_Work]:
        """Takes blocks from the sequences that have waited longest. Those that still don't fit go undrafted."""
        cache = self._cache
        while len(cache.sequences) > max(MAX_SEQUENCES, num_in_call):
            cache.release(next(iter(cache.sequences)))
        idle = None
        rows_left = _MAX_CATCH_UP_ROWS
        running = []
        for work in works:
            sequence = work.sequence
            cache.reuse(sequence)
            backlog = sequence.length - sequence.num_computed
            needed = backlog + work.max_depth - 1
            if cache.room_for(sequence) < needed:
                idle = idle or iter(list(cache.sequences.values())[:-num_in_call])
                while cache.room_for(sequence) < needed and (victim := next(idle, None)):
                    cache.rewind(victim, 0)
            if cache.room_for(sequence) >= backlog:
                work.max_depth = min(work.max_depth, cache.room_for(sequence) - backlog + 1)
                cache.reserve(sequence, backlog + work.max_depth - 1)
                # Two rows are ordinary: the last slot of a fully accepted draft, and the bonus.
                work.num_rows = min(backlog, 2 + rows_left)
                rows_left -= max(0, work.num_rows - 2)
                work.draft.num_catch_up_tokens = work.num_rows - 1
                running.append(work)
        return running

    def _draft_one_slot(self, works: list[_Work], stopper: Stopper | None) -> list[_Work]:
        """One pass for the whole batch. Returns those that should go deeper."""
        logits, ready = self._forward(works)
        if not ready:
            return []
        owners = [(work.sequence, 1) for work in ready]
        picks, confidences = sample(logits[:, : self.vocab_size], owners, self._loaded.model.backend.variant)

        deeper = {}
        for work, pick, confidence in zip(ready, picks, confidences, strict=True):
            if pick == NO_PICK:
                continue
            work.sequence.tokens.append(pick)
            work.draft.token_ids.append(pick)
            work.draft.confidences.append(confidence)
            work.num_rows = 1
            if stopper:
                stopper.add_slot(work.index, confidence)
            if len(work.draft.token_ids) < work.max_depth:
                deeper[work.index] = work
        return [deeper[index] for index in (stopper.go_on(list(deeper)) if stopper else deeper)]

    def _forward(self, works: list[_Work]) -> tuple[Tensor, list[_Work]]:
        """Logits for the sequences that have caught up, and those sequences."""
        spans = [work.sequence.span(work.num_rows) for work in works]
        token_ids: list[int] = []
        wanted_rows, ready = [], []
        for work, span in zip(works, spans, strict=True):
            token_ids += work.sequence.tokens[span.start : span.start + span.num_rows]
            if span.start + span.num_rows == len(work.sequence.tokens):
                wanted_rows.append(len(token_ids) - 1)
                ready.append(work)
        logits = self._loaded.model.forward(token_ids, spans, self._cache.layers, wanted_rows)
        for work in works:
            work.sequence.num_computed += work.num_rows
        return logits, ready
