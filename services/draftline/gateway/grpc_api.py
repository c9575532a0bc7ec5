"""The public gRPC service, as a thin layer over the gateway."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import grpc

from draftline.errors import DraftlineError
from draftline.gateway.generation import Gateway
from draftline.transport import FROM_GATEWAY
from draftline_proto.v1 import generation_pb2_grpc
from draftline_proto.v1.generation_pb2 import GenerateRequest, GenerateResponse, GetModelRequest, Model


async def _abort(context: Any, error: DraftlineError) -> None:
    await context.abort(grpc.StatusCode[error.code], str(error), ((FROM_GATEWAY, "1"),))


class GenerationService(generation_pb2_grpc.GenerationServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def add_to(self, server: grpc.aio.Server) -> None:
        generation_pb2_grpc.add_GenerationServicer_to_server(self, server)

    async def Generate(self, request: GenerateRequest, context: Any) -> GenerateResponse:
        try:
            return await self._gateway.generate(request)
        except DraftlineError as error:
            await _abort(context, error)
            raise

    async def GenerateStream(self, request: GenerateRequest, context: Any) -> AsyncIterator[GenerateResponse]:
        try:
            async with aclosing(self._gateway.stream(request)) as responses:
                async for response in responses:
                    yield response
        except DraftlineError as error:
            await _abort(context, error)

    async def GetModel(self, request: GetModelRequest, context: Any) -> Model:
        return self._gateway.model
