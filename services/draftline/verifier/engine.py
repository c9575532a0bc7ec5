from typing import Protocol

from draftline.packed import Entry
from draftline_proto.v1.verifier_pb2 import VerifierInfo, VerifyRequest, VerifyResponse


class Engine(Protocol):
    """Runs the target, as verifier.proto describes."""

    vocab_size: int

    def info(self) -> VerifierInfo:
        """All but the cost table."""

    def verify(self, request: VerifyRequest) -> VerifyResponse:
        """All but the step and its time."""

    def forget_all(self) -> None: ...

    def assume_computed(self, entry: Entry) -> None:
        """For timing only: starts a sequence as if all but its last token were computed."""
