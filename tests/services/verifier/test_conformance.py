"""What verifier.proto promises, for every engine."""

import pytest
import torch

from draftline.cli import workers
from draftline.cli.settings import Settings
from draftline.errors import DraftlineError
from draftline.packed import Entry, pack_batch
from draftline.verifier import prompt_scores
from draftline.verifier.service import VerifierService
from draftline_proto.v1.verifier_pb2 import VerifyRequest
from draftline_proto.v1.worker_pb2 import InfoRequest, SequenceStart
from tests.support import reference

PROMPT = [0, 5, 9, 4, 4, 20]
LONG = [(7 * index) % 29 for index in range(37)]  # two blocks and a bit


@pytest.fixture(params=["torch"])
def verifier(request, zoo):
    settings = Settings(engine=request.param, dtype="float64", kv_cache_tokens=64)
    return VerifierService(workers.load_engine(workers.find_model(zoo.model()), settings), "")


@pytest.fixture
def picks(zoo):
    return reference.sample(zoo.model(), PROMPT, 8)


def start(id_, tokens=PROMPT, **fields):
    return Entry(id_, 0, tokens, SequenceStart(sequence_id=id_, num_prompt_tokens=len(tokens), **fields))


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
    verifier.verify(ask(start(1, prompt), start(2, prompt, cache_salt=b"shares no block")))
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


def test_a_later_prompt_takes_full_blocks_from_the_cache_unless_its_salt_differs(verifier, zoo):
    assert not verifier.verify(ask(start(1, LONG))).num_cached_tokens
    for id_, (prompt, salt, expected) in enumerate(
        [
            (LONG, b"", 32),
            (LONG[:32], b"", 16),  # the last token is computed anew
            ([*LONG[:20], 3, *LONG[21:]], b"", 16),
            (LONG[16:], b"", 0),  # the same tokens after others
            (LONG, b"another tenant", 0),
        ],
        start=2,
    ):
        response = verifier.verify(ask(start(id_, prompt, cache_salt=salt), released=[id_ - 1]))
        assert response.num_cached_tokens.get(id_, 0) == expected
        assert response.token_ids == reference.sample(zoo.model(), prompt, 1)
    assert verifier.verify(ask(released=[6])).num_free_tokens == 64


def test_like_prompts_in_a_burst_share_what_the_first_has_computed(verifier, zoo):
    verifier.verify(ask(start(1, LONG), max_rows=20))
    verifier.verify(ask(held(1, 37), start(2, LONG), max_rows=12))
    response = verifier.verify(ask(held(1, 37), held(2, 37), max_rows=5))
    assert (response.num_cached_tokens, response.num_free_tokens) == ({2: 4}, 0)
    assert response.token_ids == reference.sample(zoo.model(), LONG, 1) * 2


def test_rejected_drafts_in_a_block_are_never_cached(verifier, zoo):
    prompt = LONG[:14]
    wrong = [reference.sample(zoo.model(), prompt, 1)[0] ^ 1, 8, 9]
    verifier.verify(ask(start(1, prompt), drafts=[wrong]))
    response = verifier.verify(ask(start(2, prompt + wrong)))
    assert not response.num_cached_tokens
    assert response.token_ids == reference.sample(zoo.model(), prompt + wrong, 1)


@pytest.mark.parametrize("is_shared", [True, False])
def test_cutting_a_sequence_back_into_a_cached_block_spoils_it_for_nobody(verifier, zoo, is_shared):
    prompt, other = LONG[:20], [*LONG[:9], 3, 3]
    verifier.verify(ask(start(1, prompt)))
    if is_shared:
        verifier.verify(ask(start(2, prompt)))
    assert verifier.verify(ask(Entry(1, 9, [3, 3], None))).token_ids == reference.sample(zoo.model(), other, 1)
    response = verifier.verify(ask(start(3, prompt, sampling={"logprobs": 0}), released=[1]))
    assert response.logprobs[0].logprob == pytest.approx(reference.logits(zoo.model(), prompt)[-1].log_softmax(0).max())


def test_a_preempted_sequence_finds_its_surviving_blocks_again(verifier, zoo):
    verifier.verify(ask(start(1, [5] * 16), start(2, LONG)))
    assert verifier.verify(ask(held(1, 17))).preempted_ids == [2]
    response = verifier.verify(ask(held(2, 38), released=[1]))
    assert (response.num_cached_tokens, response.token_ids) == ({2: 32}, reference.sample(zoo.model(), LONG, 2)[1:])


def test_prompt_logprobs_are_transformers_across_chunks_and_a_preemption(verifier, zoo, monkeypatch):
    monkeypatch.setattr(prompt_scores, "_LOGITS_AT_ONCE", 200)
    verifier.verify(ask(start(9, LONG)))
    first = ask(start(1, [5] * 16), start(2, LONG, sampling={"prompt_logprobs": 2}), max_rows=33, released=[9])
    responses = [verifier.verify(first), verifier.verify(ask(held(1, 17)))]
    responses += [verifier.verify(ask(held(2, 37), released=[1], max_rows=20)) for _ in range(2)]
    assert responses[1].preempted_ids == [2]
    assert [list(response.prompt_logprobs) for response in responses] == [[], [], [], [2]]
    assert not any(response.num_cached_tokens for response in responses)

    scores = responses[-1].prompt_logprobs[2].logprobs
    expected = reference.logits(zoo.model(), LONG[:-1]).log_softmax(dim=1)
    top, top_ids = expected.topk(2)
    assert [score.logprob for score in scores] == pytest.approx(expected[range(36), LONG[1:]].tolist(), abs=1e-5)
    assert [score.top_token_ids for score in scores] == top_ids.tolist()
    torch.testing.assert_close(torch.tensor([score.top_logprobs[:] for score in scores]), top.float())
    assert verifier.verify(ask(held(2, 37))).prompt_logprobs[2].logprobs == scores  # a repeated call
    assert not verifier.verify(ask(held(2, 38))).prompt_logprobs


def test_a_prompt_of_one_token_has_no_logprobs_and_says_so(verifier):
    response = verifier.verify(ask(start(1, [5], sampling={"prompt_logprobs": 0})))
    assert 1 in response.prompt_logprobs and not response.prompt_logprobs[1].logprobs


@pytest.mark.parametrize("depth", [0, 2, 6])
def test_min_tokens_holds_stop_tokens_back_whatever_is_drafted(verifier, zoo, depth):
    expected = [*reference.sample(zoo.model(), PROMPT, 4, logit_bias={7: -100}), 7, 7]
    entry = start(1, sampling={"min_tokens": 4, "logit_bias": {7: 100}}, stop_token_ids=[7, 10**6])
    output = []
    while len(output) < 6:
        output += verifier.verify(ask(entry, drafts=[expected[len(output) :][:depth]])).token_ids
        entry = held(1, len(PROMPT) + len(output))
    assert output[:6] == expected
