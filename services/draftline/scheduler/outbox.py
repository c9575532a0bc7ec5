"""Commits a lane's tokens in the background, and keeps its leases alive."""

import asyncio
import contextlib
import logging

from draftline.errors import DraftlineError
from draftline.scheduler.queue.contract import Commit, LaneQueue
from draftline.scheduler.sequence import Sequence
from draftline_proto.v1.queue_pb2 import Update

log = logging.getLogger(__name__)

_MAX_STEPS_AHEAD = 16
_RETRY_S = 0.25


class Outbox:
    def __init__(self, queue: LaneQueue, sequences: dict[int, Sequence]) -> None:
        self._queue = queue
        self._sequences = sequences  # the lane's own, live
        self._unsent: dict[Sequence, Commit] = {}
        self._num_steps_ahead = 0
        self._is_due = asyncio.Event()
        self._has_room = asyncio.Event()

    def add(self, sequence: Sequence, update: Update) -> None:
        self._unsent.setdefault(sequence, Commit(sequence.claim)).updates.append(update)
        self._is_due.set()

    async def end_step(self) -> None:
        """Returns at once, unless the lane is too far ahead of its commits."""
        self._is_due.set()
        self._num_steps_ahead += 1
        if self._num_steps_ahead > _MAX_STEPS_AHEAD:
            self._has_room.clear()
            await self._has_room.wait()

    async def run(self) -> None:
        """One round trip after each step, and a heartbeat during a step that outlasts part of a lease."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._queue.limits.lease_s / 4):
                    await self._is_due.wait()
            self._is_due.clear()
            renewals = {each: Commit(each.claim) for each in self._sequences.values() if not each.is_over}
            commits, self._unsent = renewals | self._unsent, {}
            self._num_steps_ahead = 0
            self._has_room.set()
            if commits:
                for sequence, is_held in zip(commits, await self._send(list(commits.values())), strict=True):
                    sequence.is_over |= not is_held

    async def _send(self, commits: list[Commit]) -> list[bool]:
        """A resend is only harmless if it is the very same, so nothing is added between tries."""
        has_failed = False
        while True:
            try:
                return await self._queue.commit(commits)
            except DraftlineError as error:
                if not has_failed:
                    log.warning("Commits wait: %s", error)
                has_failed = True
                await asyncio.sleep(_RETRY_S)
