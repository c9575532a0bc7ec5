import asyncio
import contextlib
import uuid

import pytest
from redis.asyncio import Redis

from draftline.errors import DraftlineError
from draftline.scheduler.queue.contract import QueueLimits
from draftline.scheduler.queue.redis import RedisQueue
from draftline.transport import check_port
from tests.services.scheduler.test_queue_contract import claim, step, submit
from tests.support import reference
from tests.support.stack import open_stack

pytestmark = pytest.mark.redis


def open_queue(url, revision=None):
    return contextlib.aclosing(RedisQueue(url, revision or uuid.uuid4().hex, QueueLimits()))


async def test_keys_name_the_format_and_the_revision_and_all_expire(redis_url):
    async with open_queue(redis_url, "r7") as queue, Redis.from_url(redis_url, decode_responses=True) as redis:
        await submit(queue, "ab")
        await queue.commit([step((await claim(queue, 1))[0], 2, [3])])
        keys = await redis.keys("*r7*")
        assert {key.split(":")[3] for key in keys} == {"waiting", "leases", "load", "request", "replies"}
        assert all(key.startswith("draftline:v1:{r7}:") for key in keys)
        assert min([await redis.pttl(key) for key in keys]) > 0
        assert await redis.zcard("draftline:v1:{r7}:load") == 2


async def test_tokens_go_to_the_gateway_that_asked_and_revisions_never_mix(redis_url):
    async with (
        open_queue(redis_url, "r8") as gateway,
        open_queue(redis_url, "r8") as lane,
        open_queue(redis_url, "r9") as other,
    ):
        await submit(gateway, "a")
        assert await claim(other) == []
        commit = step((await claim(lane))[0], 2, [3])
        await lane.commit([commit])
        assert (await gateway.read(1), await lane.read(0.001)) == (commit.updates, [])


async def test_r3_a_long_wait_on_an_idle_queue_is_no_error(redis_url):
    async with open_queue(redis_url) as queue:
        assert await asyncio.gather(queue.read(5), queue.claim(1, True, 5)) == [[], []]


async def test_r4_a_stream_goes_on_with_the_same_text_after_a_flush(zoo, redis_url):
    sampling = {"temperature": 1.0, "seed": 5, "frequency_penalty": 0.5}
    async with (
        open_queue(redis_url) as queue,
        Redis.from_url(redis_url) as redis,
        open_stack(zoo.model(), zoo.drafter(), policy="fixed:1", queue=queue) as stack,
    ):
        started, tokens = [], []
        stack.verifier.before = lambda _, request: hasattr(request, "batch") and started.extend(request.batch.starts)
        async for piece in stack.client.stream([0, 4], max_tokens=120, ignore_eos=True, **sampling):
            if not tokens:
                await redis.flushall()
                await redis.script_flush()
            tokens += piece.token_ids

    assert tokens == reference.sample(zoo.model(), [0, 4], 120, **sampling)
    assert len(started) == 2


async def test_r5_two_hundred_streams_are_all_served(zoo, redis_url):
    async with open_queue(redis_url) as queue, open_stack(zoo.model(), dtype="auto", queue=queue) as stack:
        calls = [stack.client.generate([0, 4], max_tokens=5, ignore_eos=True) for _ in range(200)]
        results = await asyncio.gather(*calls)
    assert {tuple(result.token_ids) for result in results} == {tuple(reference.sample(zoo.model(), [0, 4], 5))}


async def test_an_unreachable_redis_is_named_without_its_password():
    port = check_port("127.0.0.1", 0)
    async with open_queue(f"redis://:hunter2@127.0.0.1:{port}") as queue:
        with pytest.raises(DraftlineError, match=f"Redis at 127.0.0.1:{port}") as raised:
            await queue.check()
    assert (raised.value.code, "hunter2" in str(raised.value)) == ("UNAVAILABLE", False)
