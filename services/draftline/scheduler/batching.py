"""Which requests a lane takes, and which sequences a step holds. Pure: no I/O and no clock."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from draftline.scheduler.queue.contract import MAX_LAPSES, Claim
from draftline.scheduler.sequence import Sequence
from draftline_proto.v1.queue_pb2 import Failure
from draftline_proto.v1.verifier_pb2 import VerifierInfo

# While anyone decodes, a step takes only this share of its usual prompt rows, so that streams keep flowing.
_BUSY_SHARE = 0.25


@dataclass
class Batch:
    rows: dict[Sequence, int] = field(default_factory=dict)  # uncomputed tokens to compute; oldest sequence first
    decoding: list[Sequence] = field(default_factory=list)
    starting: list[Sequence] = field(default_factory=list)  # their prompt ends in this step
    num_joining: int = 0  # the sequences that are neither
    num_prompt_rows: int = 0
    is_short_of_blocks: bool = False


def refusal(claim: Claim, verifier: VerifierInfo) -> Failure | None:
    """Why a request can't run, if it can't."""
    if claim.num_lapses >= MAX_LAPSES:
        message = f"The request lost its lane {MAX_LAPSES} times in a row and was given up. See the server's log."
        return Failure(code="INTERNAL", message=message)
    request = claim.request
    needed = request.num_prompt_tokens + 1
    if needed > verifier.max_model_len:
        problem = f"the verifier's context holds {verifier.max_model_len}. Shorten it or raise its --max-model-len."
    else:
        needed = needed if request.is_open_ended else min(request.max_length, verifier.max_model_len)
        if needed <= verifier.kv_cache_tokens:
            return None
        problem = (
            f"the KV cache holds {verifier.kv_cache_tokens}. Shorten it, lower max_tokens or raise --kv-cache-tokens."
        )
    return Failure(code="INVALID_ARGUMENT", message=f"The request needs room for {needed} tokens but {problem}")


def schedule(sequences: Iterable[Sequence], num_free_tokens: int, verifier: VerifierInfo) -> Batch:
    """Every decoding sequence advances. Prompts follow in order of age, in chunks, as far as blocks allow."""
    sequences = list(sequences)
    batch = Batch(decoding=[sequence for sequence in sequences if sequence.is_decoding])
    max_prompt_rows = max(1, int(verifier.max_prompt_rows * (_BUSY_SHARE if batch.decoding else 1)))
    # Each running sequence is owed the rest of its prompt and a block to grow into. Admitting beyond
    # that would only get the newcomer preempted.
    running = [sequence for sequence in sequences if sequence.num_computed]
    spare = num_free_tokens - sum(sequence.num_uncomputed + verifier.block_tokens for sequence in running)
    for sequence in sequences:
        if sequence.is_decoding:
            batch.rows[sequence] = 1
            continue
        if not sequence.num_computed:
            spare -= len(sequence.tokens) + verifier.block_tokens
            if spare < 0 and (running or batch.rows):
                batch.is_short_of_blocks = True
                continue
        if num_rows := min(sequence.num_uncomputed, max_prompt_rows - batch.num_prompt_rows):
            batch.rows[sequence] = num_rows
            batch.num_prompt_rows += num_rows
            if num_rows == sequence.num_uncomputed:
                batch.starting.append(sequence)
    batch.num_joining = len(sequences) - len(batch.decoding) - len(batch.starting)
    return batch
