"""What verifier.proto promises, for every engine."""

import pytest

from draftline.cli import workers
from draftline.cli.settings import Settings
from draftline.errors import DraftlineError
from draftline.packed import Entry, pack_batch
from draftline.verifier.service import VerifierService
from draftline_proto.v1.verifier_pb2 import VerifyRequest
from draftline_proto.v1.worker_pb2 import InfoRequest, SequenceStart
from tests.support import reference

PROMPT = [0, 5, 9, 4, 4, 20]


@pytest.fixture(params=["torch"])
def verifier(request, zoo):
    settings = Settings(engine=request.param, dtype="float64", kv_cache_tokens=64)
    return VerifierService(workers.load_engine(workers.find_model(zoo.model()), settings), "")


@pytest.fixture
def picks(zoo):
    return reference.sample(zoo.model(), PROMPT, 8)


def start(id_, tokens=PROMPT):
    return Entry(id_, 0, tokens, SequenceStart(sequence_id=id_, num_prompt_tokens=len(tokens)))


def held(id_, length):
    return Entry(id_, length, [], None)


def ask(*entries, drafts=None, max_rows=99, released=(), lane_id=1):
    drafts = drafts or [[] for _ in entries]
    return VerifyRequest(
        lane_id=lane_id,
        step=7,
        batch=pack_batch(entries, released),
        max_rows=[max_rows] * len(entries),
        depths=map(len, drafts),
        draft_token_ids=[token for draft in drafts for token in draft],
    )


def test_ragged_drafts_yield_a_correction_or_a_bonus(verifier, picks):
    verifier.verify(ask(start(1), start(2), start(3)))
    drafts = [[], [picks[1], picks[2] ^ 1, picks[3]], picks[1:6]]
    response = verifier.verify(ask(held(1, 7), held(2, 7), held(3, 7), drafts=drafts))
    assert response.token_ids == picks[1:2] + picks[1:3] + picks[1:7]
    assert (response.num_emitted, response.num_verified, response.num_computed) == ([1, 2, 6], [0, 3, 5], [7, 8, 12])
    assert response.step == 7 and response.verify_ms > 0


def test_a_chunk_within_a_prompt_emits_nothing_and_verifies_no_draft(verifier, picks):
    first = verifier.verify(ask(start(1), drafts=[picks[:2]], max_rows=4))
    assert (first.num_computed, first.num_emitted, first.num_verified) == ([4], [0], [0])
    assert verifier.verify(ask(held(1, 6), drafts=[picks[:2]], max_rows=4)).token_ids == picks[:3]


def test_a_repeated_call_gives_the_same_answer(verifier, picks):
    for request in ask(start(1)), ask(held(1, 7), drafts=[picks[1:4]]):
        first, second = verifier.verify(request), verifier.verify(request)
        first.verify_ms = second.verify_ms
        assert first == second


def test_a_sequence_that_is_unknown_or_too_short_is_missing(verifier, picks):
    verifier.verify(ask(start(1)))
    response = verifier.verify(ask(held(1, 9), held(2, 3), start(3)))
    assert (response.missing_ids, response.num_emitted, response.token_ids) == ([1, 2], [0, 0, 1], picks[:1])


def test_releasing_or_a_new_lane_frees_the_blocks(verifier):
    info = verifier.info(InfoRequest())
    assert verifier.verify(ask(start(1), start(2))).num_free_tokens == info.kv_cache_tokens - 2 * info.block_tokens
    assert verifier.verify(ask(released=[1, 99])).num_free_tokens == info.kv_cache_tokens - info.block_tokens
    assert verifier.verify(ask(lane_id=2)).num_free_tokens == info.kv_cache_tokens


def test_short_of_blocks_it_trims_drafts_and_then_preempts_the_newest(verifier, zoo):
    prompt = [5] * 30
    picks = reference.sample(zoo.model(), prompt, 8)
    verifier.verify(ask(start(1, prompt), start(2, prompt)))
    trimmed = verifier.verify(ask(held(1, 31), drafts=[picks[1:6]]))
    assert (trimmed.num_verified, trimmed.preempted_ids) == ([1], [])
    grown = verifier.verify(ask(held(1, 33), held(2, 31)))
    assert (grown.preempted_ids, grown.num_computed, grown.token_ids) == ([2], [33, 0], picks[3:4])
    assert verifier.verify(ask(held(2, 31), released=[1])).token_ids == picks[1:2]


def test_a_sequence_that_can_never_fit_fails_and_evicts_nobody(verifier, picks):
    response = verifier.verify(ask(start(1, [5] * 65), start(2)))
    assert (list(response.failures), response.preempted_ids, response.token_ids) == ([1], [], picks[:1])


@pytest.mark.parametrize(
    "request_",
    [
        ask(start(2, [10**6]), released=[1]),
        ask(start(2), start(2), released=[1]),
        ask(held(2, 0), released=[1]),
        ask(start(2), max_rows=0, released=[1]),
        ask(start(2), drafts=[[1], [2]], released=[1]),
    ],
)
def test_a_malformed_request_is_refused_and_changes_nothing(verifier, picks, request_):
    verifier.verify(ask(start(1)))
    with pytest.raises(DraftlineError):
        verifier.verify(request_)
    assert verifier.verify(ask(held(1, 7))).token_ids == picks[1:2]
