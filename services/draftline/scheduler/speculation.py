"""A lane's dealings with its drafter and its selector. If either fails, the lane decodes plainly meanwhile."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from dataclasses import dataclass, field

from draftline import rpc
from draftline.errors import DraftlineError
from draftline.packed import pack_batch, split
from draftline.scheduler.batching import Batch
from draftline.scheduler.sequence import Sequence
from draftline_proto.v1.drafter_pb2 import DrafterSpec, Drafts, ProposeRequest
from draftline_proto.v1.selector_pb2 import ConfigureRequest, DraftPlan, SelectRequest, StepTiming
from draftline_proto.v1.verifier_pb2 import VerifierInfo
from draftline_proto.v1.worker_pb2 import InfoRequest

log = logging.getLogger(__name__)

_CALL_TIMEOUT_S = 2.0
_RETRY_S = 1.0
_MAX_RETRY_S = 30.0


@dataclass
class _Selection:
    """What lasts for as long as the selector remembers this lane."""

    plans: list[DraftPlan] = field(default_factory=list)
    timings: list[StepTiming] = field(default_factory=list)
    released_ids: list[int] = field(default_factory=list)
    num_idle_steps: int = 0


class Speculation:
    def __init__(self, lane_id: int, selector: rpc.Link, drafter: rpc.Link | None) -> None:
        self._lane_id = lane_id
        self._selector = selector
        self._drafter = drafter
        self._verifier = VerifierInfo()
        self._selection: _Selection | None = None  # None while there is no speculation
        self._released_ids: dict[str, list[int]] = defaultdict(list)  # by drafter
        self._is_broken = asyncio.Event()
        self._retry_s = _RETRY_S

    async def connect(self, verifier: VerifierInfo) -> None:
        """Introduces the workers to the selector. If that fails, `keep_connected` goes on trying."""
        self._verifier = verifier
        try:
            drafters = await self._find_drafters()
            request = ConfigureRequest(lane_id=self._lane_id, verifier=verifier, drafters=drafters)
            await self._selector.call(rpc.CONFIGURE, request, _CALL_TIMEOUT_S)
        except DraftlineError as error:
            self._give_up(error)
        else:
            self._selection = _Selection() if drafters else None
            self._is_broken.clear()

    async def _find_drafters(self) -> list[DrafterSpec]:
        if self._drafter is None:
            return []
        info = await self._drafter.call(rpc.DRAFTER_INFO, InfoRequest(), _CALL_TIMEOUT_S)
        if info.target_revision != self._verifier.identity.revision:
            raise DraftlineError("The drafter was started for another model. Give both services the same MODEL.")
        return list(info.drafters)

    async def keep_connected(self) -> None:
        """Backs off further each time, until drafts arrive again."""
        while True:
            await self._is_broken.wait()
            await asyncio.sleep(self._retry_s)
            self._retry_s = min(2 * self._retry_s, _MAX_RETRY_S)
            await self.connect(self._verifier)
            if self._selection:
                log.info("Speculation is back.")

    def _give_up(self, error: DraftlineError) -> None:
        if not self._is_broken.is_set():
            log.warning("Decoding without drafts until the drafter and the selector answer: %s", error)
        self._selection = None
        self._is_broken.set()

    def release(self, sequence: Sequence) -> None:
        for name in sequence.drafter_lengths:
            self._released_ids[name].append(sequence.id)
        if self._selection:
            self._selection.released_ids.append(sequence.id)

    async def flush_releases(self) -> None:
        """Releases ride on the next Propose. This is for when none may come."""
        while self._drafter and self._selection and self._released_ids:
            name, ids = self._released_ids.popitem()
            with contextlib.suppress(DraftlineError):  # a drafter evicts what is never released
                request = ProposeRequest(drafter=name, batch=pack_batch([], ids))
                await self._drafter.call(rpc.PROPOSE, request, _CALL_TIMEOUT_S)

    def record(self, timing: StepTiming) -> None:
        if self._selection:
            self._selection.timings.append(timing)

    async def propose(self, batch: Batch) -> list[Drafts]:
        """Carries out the selector's plans. In turn, so that each drafter's round trip is its own."""
        plans = self._selection.plans if self._selection else []
        decoding = {sequence.id: sequence for sequence in batch.decoding} if plans else {}
        try:
            return [drafts for plan in plans if (drafts := await self._propose(plan, decoding))]
        except DraftlineError as error:
            self._give_up(error)
            return []

    async def _propose(self, plan: DraftPlan, decoding: dict[int, Sequence]) -> Drafts | None:
        planned = [(place, decoding[id_]) for place, id_ in enumerate(plan.sequence_ids) if id_ in decoding]
        planned = [(place, sequence) for place, sequence in planned if sequence.num_remaining > 1]
        if not planned or self._drafter is None:
            return None
        name, sequences = plan.drafter, [sequence for _, sequence in planned]
        entries = [sequence.entry(sequence.drafter_lengths.setdefault(name, 0)) for sequence in sequences]
        request = ProposeRequest(
            drafter=name,
            batch=pack_batch(entries, self._released_ids.pop(name, [])),
            max_depths=[min(plan.max_depths[place], sequence.num_remaining - 1) for place, sequence in planned],
        )
        if plan.HasField("stop_rule"):
            request.stop_rule.CopyFrom(plan.stop_rule)
            request.stop_rule.confidence_biases[:] = [plan.stop_rule.confidence_biases[place] for place, _ in planned]

        started = time.perf_counter()
        drafts = await self._drafter.call(rpc.PROPOSE, request, timeout_s=1 + 5 * plan.predicted_ms / 1000)
        drafts.round_trip_ms = (time.perf_counter() - started) * 1000
        self._retry_s = _RETRY_S
        for sequence, length in zip(sequences, drafts.lengths, strict=True):
            sequence.drafter_lengths[name] = length
        return drafts

    async def select(self, batch: Batch, all_drafts: list[Drafts]) -> dict[Sequence, list[int]]:
        """Returns the kept drafts. While nothing is drafted and the batch stays the same, there is no call."""
        state = self._selection
        sequences = batch.decoding + batch.starting
        if state is None or not sequences:
            return {}
        if state.num_idle_steps and not (state.plans or batch.starting or state.released_ids):
            state.num_idle_steps -= 1
            return {}

        new_tokens = [sequence.tokens[sequence.selector_length :] for sequence in sequences]
        request = SelectRequest(
            lane_id=self._lane_id,
            released_ids=state.released_ids,
            sequence_ids=[sequence.id for sequence in sequences],
            lengths=[len(sequence.tokens) for sequence in sequences],
            num_remaining=[sequence.num_remaining for sequence in sequences],
            num_new_tokens=[len(tokens) for tokens in new_tokens],
            new_token_ids=[token for tokens in new_tokens for token in tokens],
            num_decoding=len(batch.decoding),
            num_prompt_rows=batch.num_prompt_rows,
            drafts=all_drafts,
            timings=state.timings,
            num_joining=batch.num_joining,
        )
        try:
            response = await self._selector.call(rpc.SELECT, request, _CALL_TIMEOUT_S)
        except DraftlineError as error:
            self._give_up(error)
            return {}
        self._selection = _Selection(list(response.plans), num_idle_steps=response.num_idle_steps)
        for sequence in sequences:
            sequence.selector_length = len(sequence.tokens)
        if not response.plans:
            await self.flush_releases()

        offers = [dict(zip(d.sequence_ids, split(d.token_ids, d.depths), strict=True)) for d in all_drafts]
        choices = zip(batch.decoding, response.num_kept, response.draft_indices, strict=True)
        return {sequence: offers[index][sequence.id][:depth] for sequence, depth, index in choices if depth}
