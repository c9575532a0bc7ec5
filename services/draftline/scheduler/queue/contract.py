"""The queue as a lane sees it. The gateway states its own side, in gateway/queue.py."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from draftline.errors import DraftlineError
from draftline_proto.v1.queue_pb2 import QueuedRequest, Update

MAX_LAPSES = 3


@dataclass(frozen=True)
class QueueLimits:
    max_waiting: int = 4096
    lease_s: float = 6.0
    expiry_s: float = 30.0  # of a request whose gateway no longer keeps it alive

    def full(self) -> DraftlineError:
        return DraftlineError(
            f"The queue is full, with {self.max_waiting} requests waiting. Try again shortly.",
            "RESOURCE_EXHAUSTED",
        )


@dataclass(frozen=True)
class Claim:
    request: QueuedRequest  # its tokens include all that were committed
    key: str  # random; only its holder may write
    num_lapses: int  # leases lost since the last new token


@dataclass
class Commit:
    claim: Claim
    updates: list[Update] = field(default_factory=list)  # consecutive; with none, it only renews the lease

    @property
    def token_ids(self) -> list[int]:
        return [token for update in self.updates for token in update.token_ids]

    @property
    def is_final(self) -> bool:
        return any(update.finish_reason or update.HasField("failure") for update in self.updates[-1:])


class LaneQueue(Protocol):
    """Every method raises an UNAVAILABLE DraftlineError while the queue can't be reached."""

    limits: QueueLimits

    async def claim(self, count: int, allow_suspect: bool, wait_s: float) -> list[Claim]:
        """Leases up to `count` requests: those whose lease lapsed first, and then the oldest.

        A suspect has lapsed one time short of MAX_LAPSES, and may be what kills its lanes. At most one is given.
        """

    async def commit(self, commits: Sequence[Commit]) -> list[bool]:
        """Appends tokens and renews leases. Sending the same commits again is harmless, and succeeds.

        False tells the lane to drop a request: it was cancelled, it expired, or another lane has it.
        """

    async def abandon(self, claims: Sequence[Claim]) -> None:
        """Lets these leases lapse at once."""
