"""A request's tokens and state in a lane."""

import secrets
from collections.abc import Sequence as Items

from draftline.packed import Entry
from draftline.scheduler.queue.contract import Claim
from draftline_proto.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, FINISH_REASON_UNSPECIFIED, Logprobs
from draftline_proto.v1.queue_pb2 import Failure, Update
from draftline_proto.v1.worker_pb2 import SequenceStart


class Sequence:
    def __init__(self, claim: Claim, max_length: int) -> None:
        self.id = secrets.randbits(64)
        self.claim = claim
        self.tokens = list(claim.request.token_ids)
        self.max_length = max_length
        self.num_computed = 0
        self.num_lapses = claim.num_lapses
        self.is_over = False  # finished, failed, cancelled or lost
        # How many of its tokens each service has been told.
        self.verifier_length = 0
        self.selector_length = len(self.tokens)
        self.drafter_lengths: dict[str, int] = {}
        self._stop_token_ids = frozenset(claim.request.stop_token_ids)

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def num_remaining(self) -> int:
        return self.max_length - len(self.tokens)

    @property
    def is_decoding(self) -> bool:
        return self.num_computed > 0 and self.num_uncomputed == 1

    def entry(self, base_length: int) -> Entry:
        """What a worker that holds `base_length` of its tokens needs."""
        start = None
        if base_length == 0:
            request = self.claim.request
            start = SequenceStart(
                sequence_id=self.id, sampling=request.sampling, num_prompt_tokens=request.num_prompt_tokens
            )
        return Entry(self.id, base_length, self.tokens[base_length:], start)

    def advance(self, emitted: list[int], num_kept: int, num_accepted: int, logprobs: Items[Logprobs]) -> Update:
        """Takes the tokens one at a time, as plain decoding would, and drops those past the end."""
        update = Update(id=self.claim.request.id, offset=len(self.tokens), num_kept=num_kept)
        for token in emitted:
            self.tokens.append(token)
            if token in self._stop_token_ids:
                update.finish_reason = FINISH_REASON_STOP
            elif self.num_remaining == 0:
                update.finish_reason = FINISH_REASON_LENGTH
            if update.finish_reason:
                self.is_over = True
                break
        count = len(self.tokens) - update.offset
        update.token_ids.extend(emitted[:count])
        update.logprobs.extend(logprobs[:count])
        update.num_accepted = min(count, num_accepted)
        self.num_lapses = 0
        return update

    def end(self, failure: Failure | None = None) -> Update:
        """Ends it with no more tokens: with this failure, or else for its length."""
        self.is_over = True
        reason = FINISH_REASON_UNSPECIFIED if failure else FINISH_REASON_LENGTH
        return Update(id=self.claim.request.id, offset=len(self.tokens), failure=failure, finish_reason=reason)
