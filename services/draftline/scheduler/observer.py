"""What a lane tells whoever watches it. Metrics and traces are built on this, so the step loop knows of neither."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from draftline_proto.v1.drafter_pb2 import Drafts
from draftline_proto.v1.queue_pb2 import QueuedRequest
from draftline_proto.v1.status_pb2 import LaneStatus
from draftline_proto.v1.verifier_pb2 import VerifyResponse

# "dropped" is a request that was cancelled, or that another lane took over. "returned" went back to the queue.
Outcome = Literal["finished", "failed", "dropped", "returned"]


@dataclass(frozen=True, slots=True)
class StepReport:
    sequence_ids: Sequence[int]
    num_decoding: int
    num_prompt_rows: int
    drafts: Sequence[Drafts]  # empty if nothing was proposed
    verified: VerifyResponse  # its `num_verified` add up to the budget
    predicted_verify_ms: float  # 0 if the selector wasn't asked
    row_tile: int  # of the cost table in use; 0 if the selector is away

    # By time.time_ns(). Propose, Select and Verify follow one another.
    started_ns: int
    proposed_ns: int
    selected_ns: int
    verified_ns: int


class LaneObserver:
    """Does nothing. Its methods run on the lane's event loop, so they must be quick and never raise."""

    def admitted(self, sequence_id: int, request: QueuedRequest, is_failover: bool) -> None:
        """`is_failover` if the request comes from a lane that was lost or drained, or from a queue that lost it."""

    def left(self, sequence_id: int, outcome: Outcome) -> None:
        """Once for each admitted sequence, after the report of its last step."""

    def stepped(self, report: StepReport) -> None:
        """While a later call is under way, so that it adds nothing to a step."""

    def reported(self, status: LaneStatus) -> None:
        """About once a second."""
