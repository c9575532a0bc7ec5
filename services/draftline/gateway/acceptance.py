"""Predicts how well a request's drafts will be accepted, from how those of like requests were.

Alike are, first, requests of one tenant and drafter that are sampled alike and whose prompts repeat themselves about
as much. Among those, requests whose prompts open alike, as those of one application do, are more alike still.
"""

from collections.abc import Hashable

from draftline_proto.v1.queue_pb2 import QueuedRequest

_OPENING_TOKENS = 64
_TAIL_TOKENS = 256
_PRIOR_TRIALS = 20.0  # a kind needs about this many labelled slots before they outweigh the wider guess
_MAX_TRIALS = 1000.0
_MAX_KINDS = 4096


class AcceptanceModel:
    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}  # hits and trials; the least recently seen first

    def predict(self, request: QueuedRequest) -> float:
        if request.drafter == "off":
            return 0.0
        estimate, kinds = _describe(request)
        for kind in kinds:
            hits, trials = self._counts.get(kind, (0, 0))
            estimate = (hits + _PRIOR_TRIALS * estimate) / (trials + _PRIOR_TRIALS)
        return estimate

    def learn(self, request: QueuedRequest, num_accepted: int, num_rejected: int) -> None:
        """Only the first wrong slot of a draft counts as rejected."""
        if not num_accepted + num_rejected:
            return
        for kind in _describe(request)[1]:
            hits, trials = self._counts.pop(kind, (0, 0))
            hits, trials = hits + num_accepted, trials + num_accepted + num_rejected
            kept = min(1, _MAX_TRIALS / trials)
            self._counts[kind] = hits * kept, trials * kept
        while len(self._counts) > _MAX_KINDS:
            del self._counts[next(iter(self._counts))]


def _describe(request: QueuedRequest) -> tuple[float, list[Hashable]]:
    """A first guess, and its kinds, the widest first."""
    end = request.num_prompt_tokens
    tail = request.token_ids[max(0, end - _TAIL_TOKENS) : end]
    repetition = 1 - len(set(zip(tail, tail[1:], tail[2:], strict=False))) / (len(tail) - 2) if len(tail) > 2 else 0
    heat = min(request.sampling.temperature, 1.5)
    kind = request.cache_salt, hash(request.drafter), round(2 * heat), int(4 * repetition)
    opening = hash(tuple(request.token_ids[: min(end, _OPENING_TOKENS)]))
    return 0.5 + 0.4 * repetition - 0.15 * heat, [kind, (kind, opening)]
