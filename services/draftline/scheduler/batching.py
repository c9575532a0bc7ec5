"""Which sequences a step holds. Pure: no I/O and no clock."""

from collections.abc import Collection
from dataclasses import dataclass, field

from draftline.scheduler.sequence import Sequence
from draftline_proto.v1.verifier_pb2 import VerifierInfo

# While anyone decodes, a step takes only this share of its usual prompt rows, so that streams keep flowing.
_BUSY_SHARE = 0.25


@dataclass
class Batch:
    cohort: int = 0
    rows: dict[Sequence, int] = field(default_factory=dict)  # uncomputed tokens to compute; oldest sequence first
    decoding: list[Sequence] = field(default_factory=list)
    starting: list[Sequence] = field(default_factory=list)  # their prompt ends in this step
    num_joining: int = 0  # the cohort's sequences that are neither
    num_elsewhere: int = 0  # in the other cohort
    num_prompt_rows: int = 0
    is_short_of_blocks: bool = False


def share_out(sequences: Collection[Sequence], cohort: int, num_cohorts: int) -> bool:
    """Evens the cohorts out, and says whether any sequence moved.

    A cohort only ever gives sequences away, since the other's may be in the middle of a step.
    """
    own = [sequence for sequence in sequences if sequence.cohort == cohort]
    num_kept = -(-len(sequences) // num_cohorts) if cohort < num_cohorts else 0
    for sequence in own[num_kept:]:
        sequence.cohort = 1 - cohort
    return len(own) > num_kept


def schedule(sequences: Collection[Sequence], cohort: int, num_free_tokens: int, verifier: VerifierInfo) -> Batch:
    """Every decoding sequence advances. Prompts follow in order of age, in chunks, as far as blocks allow."""
    own = [sequence for sequence in sequences if sequence.cohort == cohort]
    decoding = [sequence for sequence in own if 0 < sequence.num_computed == len(sequence.tokens) - 1]
    batch = Batch(cohort, dict.fromkeys(decoding, 1), decoding, num_elsewhere=len(sequences) - len(own))
    if len(decoding) < len(own):
        _add_prompts(batch, sequences, num_free_tokens, verifier)
        batch.rows = {sequence: batch.rows[sequence] for sequence in own if sequence in batch.rows}
        batch.num_joining = len(own) - len(decoding) - len(batch.starting)
    return batch


def _add_prompts(batch: Batch, sequences: Collection[Sequence], num_free_tokens: int, verifier: VerifierInfo) -> None:
    is_busy = bool(batch.decoding or batch.num_elsewhere)
    max_prompt_rows = max(1, int(verifier.max_prompt_rows * (_BUSY_SHARE if is_busy else 1)))
    # Each running sequence is owed the rest of its prompt and a block to grow into. Admitting beyond
    # that would only get the newcomer preempted.
    running = [sequence for sequence in sequences if sequence.num_computed]
    spare = num_free_tokens - sum(sequence.num_uncomputed + verifier.block_tokens for sequence in running)
    is_alone = not running
    # A suspect's next lapse is its last, so no other prompt starts, and might kill the lane, until it has a token.
    has_suspect = any(sequence.is_suspect for sequence in sequences)
    for sequence in sequences:
        if not sequence.num_computed:
            if has_suspect and not sequence.is_suspect:
                continue
            spare -= len(sequence.tokens) + verifier.block_tokens
            if spare < 0 and not is_alone:
                batch.is_short_of_blocks = True
                continue
            is_alone = False
        num_rows = min(sequence.num_uncomputed, max_prompt_rows - batch.num_prompt_rows)
        if num_rows and sequence.cohort == batch.cohort and sequence not in batch.rows:
            batch.rows[sequence] = num_rows
            batch.num_prompt_rows += num_rows
            if num_rows == sequence.num_uncomputed:
                batch.starting.append(sequence)
