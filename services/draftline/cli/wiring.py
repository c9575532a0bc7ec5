"""The pieces that `serve` and `run` both put together."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from draftline.cli.settings import Settings
from draftline.costs.folder import TableFolder
from draftline.scheduler.queue.contract import QueueLimits
from draftline.scheduler.queue.redis import RedisQueue
from draftline.selector.service import SelectorService
from draftline.transport import Server


def hide_torch() -> None:
    """transformers imports torch wherever it finds it, which a process that only tokenizes has no use for."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # None is how a module is marked absent


@contextlib.asynccontextmanager
async def in_background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """If the work fails, so does the block."""
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(work)
        yield
        task.cancel()


@contextlib.asynccontextmanager
async def open_redis(url: str, revision: str) -> AsyncIterator[RedisQueue]:
    async with contextlib.aclosing(RedisQueue(url, revision, QueueLimits())) as queue:
        await queue.check()
        yield queue


async def check_redis(url: str) -> None:
    """For when the revision isn't known yet."""
    async with open_redis(url, "none"):
        pass


@contextlib.asynccontextmanager
async def listening(server: Server, settings: Settings) -> AsyncIterator[str]:
    address = await server.start(settings.host, settings.grpc_port)
    try:
        yield address
    finally:
        await server.stop(settings.drain_timeout)


def build_selector(settings: Settings) -> SelectorService:
    folder = TableFolder(settings.cost_tables) if settings.cost_tables else None
    return SelectorService(settings.policy, folder, settings.max_step_slowdown)
