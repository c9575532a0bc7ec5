"""`draftline run SERVICE`: one service, as a pod runs it. Each reports SERVING to health checks once it is ready."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from draftline import rpc
from draftline.cli import wiring, workers
from draftline.cli.gateway import open_gateway
from draftline.cli.settings import Settings
from draftline.errors import DraftlineError
from draftline.gateway.tokenizer import Tokenizer
from draftline.scheduler.lane import Lane
from draftline.transport import GrpcLink, Server, check_port
from draftline_proto.v1.worker_pb2 import InfoRequest

log = logging.getLogger(__name__)


async def run(settings: Settings, service: str) -> None:
    check_port(settings.host, settings.grpc_port)
    async with _SERVICES[service](settings) as address:
        log.info("The %s is ready on %s", service, address)
        await asyncio.Event().wait()


@contextlib.asynccontextmanager
async def _worker(
    settings: Settings, build: Callable[[], object], methods: Sequence[rpc.Method[Any, Any]]
) -> AsyncIterator[str]:
    compute, server = ThreadPoolExecutor(1, "compute"), Server()
    server.add_worker(await asyncio.wrap_future(compute.submit(build)), methods, compute)
    async with wiring.listening(server, settings) as address:
        await server.set_serving(True)
        yield address


def _verifier(settings: Settings) -> contextlib.AbstractAsyncContextManager[str]:
    def build() -> object:
        return workers.build_verifier(workers.find_target(settings), settings)

    return _worker(settings, build, [rpc.VERIFIER_INFO, rpc.VERIFY])


def _drafter(settings: Settings) -> contextlib.AbstractAsyncContextManager[str]:
    def build() -> object:
        target = workers.find_target(settings)
        return workers.build_drafter(target, workers.find_drafts(target, settings.drafts_in_use), settings)

    return _worker(settings, build, [rpc.DRAFTER_INFO, rpc.PROPOSE])


def _selector(settings: Settings) -> contextlib.AbstractAsyncContextManager[str]:
    return _worker(settings, lambda: wiring.build_selector(settings), [rpc.CONFIGURE, rpc.SELECT])


@contextlib.asynccontextmanager
async def _gateway(settings: Settings) -> AsyncIterator[str]:
    wiring.hide_torch()
    target = await asyncio.to_thread(workers.find_target, settings)
    async with (
        wiring.open_redis(settings.redis or "", target.revision) as queue,
        open_gateway(target, Tokenizer(target), queue, settings) as address,
    ):
        yield address


@contextlib.asynccontextmanager
async def _scheduler(settings: Settings) -> AsyncIterator[str]:
    verifier, selector = GrpcLink(settings.verifier), GrpcLink(settings.selector)
    drafter = GrpcLink(settings.drafter) if settings.drafter else None
    url, server = settings.redis or "", Server()
    await wiring.check_redis(url)  # a wrong URL shouldn't have to wait for the model to load
    async with (
        wiring.listening(server, settings) as address,
        wiring.open_redis(url, await _served_revision(verifier, settings.verifier)) as queue,
    ):
        lane = Lane(queue, verifier, selector, drafter, settings.max_num_seqs)
        async with wiring.in_background(lane.run()), wiring.in_background(_report_health(lane, server)):
            await lane.is_ready.wait()
            yield address


async def _report_health(lane: Lane, server: Server) -> None:
    while True:
        await server.set_serving(lane.is_ready.is_set())
        await asyncio.sleep(0.1)


async def _served_revision(verifier: GrpcLink, address: str) -> str:
    """It names the queue to serve."""
    has_waited = False
    while True:
        try:
            return (await verifier.call(rpc.VERIFIER_INFO, InfoRequest(), timeout_s=5)).identity.revision
        except DraftlineError as error:
            if error.code == "UNIMPLEMENTED":
                raise DraftlineError(f"The service at {address} is not a verifier. Check --verifier.") from error
            if not has_waited:
                log.info("Waiting for the verifier at %s", address)
            has_waited = True
            await asyncio.sleep(0.25)


_SERVICES: dict[str, Callable[[Settings], contextlib.AbstractAsyncContextManager[str]]] = {
    "gateway": _gateway,
    "scheduler": _scheduler,
    "drafter": _drafter,
    "selector": _selector,
    "verifier": _verifier,
}
