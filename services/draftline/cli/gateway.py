"""Puts a gateway together, for `serve` and for `run gateway`."""

import contextlib
from collections.abc import AsyncIterator

from draftline.checkpoint import Checkpoint
from draftline.cli.settings import Settings
from draftline.cli.wiring import in_background, listening
from draftline.gateway.generation import Gateway
from draftline.gateway.grpc_api import GenerationService
from draftline.gateway.queue import GatewayQueue
from draftline.gateway.relay import Relay
from draftline.gateway.tokenizer import Tokenizer
from draftline.transport import Server


@contextlib.asynccontextmanager
async def open_gateway(
    target: Checkpoint, tokenizer: Tokenizer, queue: GatewayQueue, settings: Settings
) -> AsyncIterator[str]:
    """Gives its address."""
    relay, server = Relay(queue), Server()
    name, max_model_len = (
        settings.served_model_name or target.name,
        target.context_limit(settings.max_model_len),
    )
    GenerationService(Gateway(name, tokenizer, max_model_len, relay)).add_to(server.grpc)
    async with in_background(relay.run()), listening(server, settings) as address:
        await server.set_serving(True)
        yield address
