import pytest

from draftline.gateway.acceptance import AcceptanceModel
from draftline.scheduler.admission import MAX_EXTRA_WAIT_S, Patience
from draftline_proto.v1.queue_pb2 import QueuedRequest
from tests.support.stack import eventually, open_stack


def request(tokens=range(40), **fields):
    return QueuedRequest(token_ids=tokens, num_prompt_tokens=len(tokens), **fields)


def test_repetition_raises_the_first_guess_and_temperature_lowers_it():
    requests = [request([1, 2, 3] * 20), request(), request(sampling={"temperature": 1}), request(drafter="off")]
    guesses = list(map(AcceptanceModel().predict, requests))
    assert guesses == sorted(set(guesses), reverse=True)


def test_predictions_follow_what_each_tenant_and_each_opening_got():
    model, easy, hard = AcceptanceModel(), request(), request(range(1, 41))
    model.learn(easy, 900, 100)
    model.learn(hard, 100, 900)
    assert (model.predict(easy), model.predict(hard)) == pytest.approx((0.9, 0.1), abs=0.02)
    model.learn(request(cache_salt=b"tenant"), 800, 200)
    assert model.predict(request(range(2, 42), cache_salt=b"tenant")) == pytest.approx(0.8, abs=0.02)


def test_patience_and_the_longest_stay_together_stay_under_the_bound():
    patience = Patience()
    assert patience.seconds == 0
    for stay_s in (1, 10, 2):
        patience.count_stay(stay_s)
    assert 10 < patience.seconds < MAX_EXTRA_WAIT_S - 10
    patience.count_stay(60)
    assert patience.seconds == 0


@pytest.mark.parametrize(("admission", "order"), [("fcfs", [1, 2]), ("acceptance", [2, 1])])
async def test_a_lane_admits_in_the_order_that_it_is_told(zoo, admission, order):
    async with open_stack(zoo.model(), "suffix", max_num_seqs=1, admission=admission) as stack:
        await stack.client.generate([0, 4], max_tokens=1)
        await eventually(stack.holds_nothing)
        seeds = []
        stack.verifier.before = lambda _, asked: (
            hasattr(asked, "batch") and seeds.extend(start.sampling.seed for start in asked.batch.starts)
        )
        for seed, acceptance in [(1, 0.1), (2, 0.9)]:
            fields = {"sampling": {"seed": seed}, "predicted_acceptance": acceptance, "max_length": 3}
            await stack.queue.submit(request([0, 4], id=str(seed), **fields))
        await eventually(lambda: len(seeds) == 2)
    assert seeds == order
