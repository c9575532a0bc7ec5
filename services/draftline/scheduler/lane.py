"""The step loop of one lane: requests join and leave at every step."""

import asyncio
import contextlib
import logging
import secrets
import time
from itertools import islice

from draftline import rpc
from draftline.errors import DraftlineError
from draftline.packed import pack_batch, split
from draftline.scheduler.batching import Batch, refusal, schedule
from draftline.scheduler.outbox import Outbox
from draftline.scheduler.queue.contract import MAX_LAPSES, Claim, LaneQueue
from draftline.scheduler.sequence import Sequence
from draftline.scheduler.speculation import Speculation
from draftline_proto.v1.queue_pb2 import Failure
from draftline_proto.v1.selector_pb2 import StepTiming
from draftline_proto.v1.verifier_pb2 import VerifierInfo, VerifyRequest, VerifyResponse
from draftline_proto.v1.worker_pb2 import InfoRequest

log = logging.getLogger(__name__)

_VERIFY_TIMEOUT_S = 600.0  # a large model's prompt chunk on a small CPU takes minutes
_RETRY_S = 0.25


class Lane:
    def __init__(
        self,
        queue: LaneQueue,
        verifier: rpc.Link,
        selector: rpc.Link,
        drafter: rpc.Link | None,
        max_num_seqs: int,
    ) -> None:
        self.is_ready = asyncio.Event()
        self._id = secrets.randbits(64)
        self._queue = queue
        self._verifier = verifier
        self._max_num_seqs = max_num_seqs
        self._sequences: dict[int, Sequence] = {}  # oldest first
        self._speculation = Speculation(self._id, selector, drafter)
        self._outbox = Outbox(queue, self._sequences)
        self._info = VerifierInfo()
        self._num_steps = 0
        self._num_free_tokens = 0
        self._released_ids: list[int] = []
        self._has_work = asyncio.Event()
        self._has_room = asyncio.Event()
        self._claiming = asyncio.Lock()

    async def run(self) -> None:
        """Until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._outbox.run())
            tasks.create_task(self._speculation.keep_connected())
            tasks.create_task(self._claim_requests())
            while True:
                await self._connect()
                try:
                    while True:
                        await self._wait_for_work()
                        await self._step()
                except DraftlineError as error:
                    log.warning("The verifier failed, so its requests go back to the queue: %s", error)
                    await self._abandon_all()

    async def _step(self) -> None:
        started = time.perf_counter()
        batch = self._schedule()
        drafts = await self._speculation.propose(batch)  # no call when every depth is 0
        kept = await self._speculation.select(batch, drafts)
        verified = await self._verify(batch, kept)
        self._advance(batch, verified)
        if batch.rows:
            step_ms = (time.perf_counter() - started) * 1000 - sum(each.round_trip_ms for each in drafts)
            self._speculation.record(_timing(batch, verified, step_ms))
        await self._outbox.end_step()

    def _schedule(self) -> Batch:
        for sequence in [sequence for sequence in self._sequences.values() if sequence.is_over]:
            del self._sequences[sequence.id]
            self._released_ids.append(sequence.id)
            self._speculation.release(sequence)
        batch = schedule(self._sequences.values(), self._num_free_tokens, self._info)
        if batch.is_short_of_blocks or len(self._sequences) >= self._max_num_seqs:
            self._has_room.clear()  # another lane may do better with what waits
        else:
            self._has_room.set()
        return batch

    async def _verify(self, batch: Batch, kept: dict[Sequence, list[int]]) -> VerifyResponse:
        """An empty batch is sent too: it carries the last releases."""
        self._num_steps += 1
        drafts = [kept.get(sequence, ()) for sequence in batch.rows]
        request = VerifyRequest(
            lane_id=self._id,
            step=self._num_steps,
            batch=pack_batch([sequence.entry(sequence.verifier_length) for sequence in batch.rows], self._released_ids),
            max_rows=batch.rows.values(),
            depths=[len(draft) for draft in drafts],
            draft_token_ids=[token for draft in drafts for token in draft],
        )
        response = await self._verifier.call(rpc.VERIFY, request, _VERIFY_TIMEOUT_S)
        if response.step != request.step:
            raise DraftlineError(f"It answered step {response.step} when asked for {request.step}.", "INTERNAL")
        self._released_ids.clear()
        return response

    def _advance(self, batch: Batch, verified: VerifyResponse) -> None:
        """Believes the response and not the request: an engine may chunk, trim or preempt on its own."""
        self._num_free_tokens = verified.num_free_tokens
        missing, failures = set(verified.missing_ids), dict(verified.failures)
        all_logprobs = iter(verified.logprobs)
        all_emitted = split(verified.token_ids, verified.num_emitted)
        columns = zip(batch.rows, verified.num_computed, verified.num_verified, all_emitted, strict=True)
        for sequence, num_computed, num_verified, emitted in columns:
            wants_logprobs = sequence.claim.request.sampling.HasField("logprobs")
            logprobs = list(islice(all_logprobs, len(emitted))) if wants_logprobs else []
            failure = failures.get(sequence.id)
            if emitted and not sequence.is_over:
                num_accepted = len(emitted) if failure else len(emitted) - 1
                self._outbox.add(sequence, sequence.advance(emitted, num_verified, num_accepted, logprobs))
            if failure and not sequence.is_over:
                self._outbox.add(sequence, sequence.end(Failure(code="INTERNAL", message=failure)))
            sequence.num_computed = num_computed
            sequence.verifier_length = 0 if sequence.id in missing else len(sequence.tokens)
        for sequence_id in verified.preempted_ids:
            if preempted := self._sequences.get(sequence_id):
                preempted.num_computed = 0

    async def _wait_for_work(self) -> None:
        if not self._sequences:
            await self._speculation.flush_releases()
        while not self._sequences:
            self._has_work.clear()
            await self._has_work.wait()

    async def _claim_requests(self) -> None:
        while True:
            await self.is_ready.wait()
            await self._has_room.wait()
            async with self._claiming:
                room = self._max_num_seqs - len(self._sequences)
                if room <= 0:
                    self._has_room.clear()
                elif self.is_ready.is_set():
                    await self._claim(room)

    async def _claim(self, room: int) -> None:
        has_suspect = any(sequence.num_lapses == MAX_LAPSES - 1 for sequence in self._sequences.values())
        try:
            for claim in await self._queue.claim(room, not has_suspect, wait_s=0.5):
                self._admit(claim)
        except DraftlineError:  # the gateway and the outbox report an outage
            await asyncio.sleep(_RETRY_S)

    def _admit(self, claim: Claim) -> None:
        room = min(self._info.max_model_len, self._info.kv_cache_tokens)
        sequence = Sequence(claim, max_length=min(claim.request.max_length, room))
        failure = refusal(claim, self._info)
        if failure or sequence.num_remaining <= 0:  # it is that long if a lane with more room had it before
            self._outbox.add(sequence, sequence.end(failure))
        else:
            self._sequences[sequence.id] = sequence
            self._has_work.set()

    async def _connect(self) -> None:
        while True:
            try:
                info = await self._verifier.call(rpc.VERIFIER_INFO, InfoRequest(), timeout_s=5)
                break
            except DraftlineError:
                await asyncio.sleep(_RETRY_S)
        if self._info.HasField("identity") and info.identity.revision != self._info.identity.revision:
            raise DraftlineError(  # or one stream would hold the tokens of two models
                "The verifier came back with another model revision than this lane's queue is for. "
                "Start the scheduler again.",
                "FAILED_PRECONDITION",
            )
        self._info, self._num_free_tokens = info, info.kv_cache_tokens
        await self._speculation.connect(self._info)
        self._has_room.set()
        self.is_ready.set()

    async def _abandon_all(self) -> None:
        self.is_ready.clear()
        async with self._claiming:  # a claim under way would take them straight back, and cost each a second lapse
            claims = [sequence.claim for sequence in self._sequences.values() if not sequence.is_over]
        for sequence in self._sequences.values():
            sequence.is_over = True
        self._schedule()
        if claims:
            with contextlib.suppress(DraftlineError):  # they lapse all the same, only later
                await self._queue.abandon(claims)


def _timing(batch: Batch, verified: VerifyResponse, step_ms: float) -> StepTiming:
    return StepTiming(
        num_sequences=len(batch.rows),
        num_rows=sum(batch.rows.values()) + sum(verified.num_verified),
        num_prompt_rows=batch.num_prompt_rows,
        context=sum(verified.num_computed) // len(batch.rows),
        verify_ms=verified.verify_ms,
        overhead_ms=max(0.0, step_ms - verified.verify_ms),
    )
