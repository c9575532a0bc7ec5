"""The queue of a single process, with one gateway."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass

from draftline.scheduler.queue.contract import MAX_LAPSES, Claim, Commit, QueueLimits
from draftline_proto.v1.queue_pb2 import QueuedRequest, Update


@dataclass
class _Record:
    request: QueuedRequest
    expires_at: float
    owner: str = ""
    num_lapses: int = 0
    is_finished: bool = False


def _copy(request: QueuedRequest) -> QueuedRequest:
    return QueuedRequest.FromString(request.SerializeToString())


async def _wait(event: asyncio.Event, wait_s: float) -> None:
    event.clear()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(wait_s):
            await event.wait()


class MemoryQueue:
    def __init__(self, limits: QueueLimits) -> None:
        self.limits = limits
        self._records: dict[str, _Record] = {}
        self._waiting: dict[str, None] = {}  # an ordered set
        self._leases: dict[str, float] = {}  # when each lapses
        self._replies: list[Update] = []
        self._has_work = asyncio.Event()
        self._has_replies = asyncio.Event()

    def _find(self, request_id: str) -> _Record | None:
        record = self._records.get(request_id)
        if record and record.expires_at < time.monotonic():
            self._remove(request_id)
            return None
        return record

    def _remove(self, request_id: str) -> None:
        self._records.pop(request_id, None)
        self._waiting.pop(request_id, None)
        self._leases.pop(request_id, None)

    async def submit(self, request: QueuedRequest, is_accepted: bool = False) -> None:
        if request.id in self._records:
            return
        if len(self._waiting) >= self.limits.max_waiting and not is_accepted:
            raise self.limits.full()
        self._records[request.id] = _Record(_copy(request), time.monotonic() + self.limits.expiry_s)
        self._waiting[request.id] = None
        self._has_work.set()

    async def remove(self, request_ids: Sequence[str]) -> None:
        for request_id in request_ids:
            self._remove(request_id)

    async def keep_alive(self, request_ids: Sequence[str]) -> list[bool]:
        records = [self._find(request_id) for request_id in request_ids]
        for record in filter(None, records):
            record.expires_at = time.monotonic() + self.limits.expiry_s
        return [record is not None and not record.is_finished for record in records]

    async def read(self, wait_s: float) -> list[Update]:
        if not self._replies:
            await _wait(self._has_replies, wait_s)
        replies, self._replies = self._replies, []
        return replies

    async def claim(self, count: int, allow_suspect: bool, wait_s: float) -> list[Claim]:
        if claims := self._take(count, allow_suspect):
            return claims
        await _wait(self._has_work, wait_s)
        return self._take(count, allow_suspect)

    def _take(self, count: int, allow_suspect: bool) -> list[Claim]:
        now = time.monotonic()
        lapsed = sorted((id_ for id_, until in self._leases.items() if until < now), key=self._leases.__getitem__)
        claims: list[Claim] = []
        for request_id in [*lapsed, *self._waiting]:
            if len(claims) == count:
                break
            if not (record := self._find(request_id)):
                continue
            num_lapses = record.num_lapses + (request_id in self._leases)
            if num_lapses == MAX_LAPSES - 1:
                if not allow_suspect:
                    continue
                allow_suspect = False
            record.owner, record.num_lapses = secrets.token_hex(8), num_lapses
            self._waiting.pop(request_id, None)
            self._leases[request_id] = now + self.limits.lease_s
            claims.append(Claim(_copy(record.request), record.owner, num_lapses))
        return claims

    async def commit(self, commits: Sequence[Commit]) -> list[bool]:
        return [self._commit(commit) for commit in commits]

    def _commit(self, commit: Commit) -> bool:
        request_id = commit.claim.request.id
        record = self._find(request_id)
        if record is None or record.owner != commit.claim.key:
            return False
        if record.is_finished:
            return True
        held = record.request.token_ids
        if commit.updates and commit.updates[0].offset > len(held):
            return False
        self._leases[request_id] = time.monotonic() + self.limits.lease_s
        if commit.updates and commit.updates[0].offset == len(held):  # or else it is a resend
            if tokens := commit.token_ids:
                held.extend(tokens)
                record.num_lapses = 0
            if commit.is_final:
                record.is_finished = True
                del self._leases[request_id]
            self._replies += commit.updates
            self._has_replies.set()
        return True

    async def abandon(self, claims: Sequence[Claim]) -> None:
        for claim in claims:
            record = self._find(claim.request.id)
            if record and record.owner == claim.key and not record.is_finished:
                self._leases[claim.request.id] = -1.0
        self._has_work.set()
