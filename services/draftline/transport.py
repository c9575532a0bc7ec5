"""gRPC: the options that both ends share, listening, and the link to a service in another process."""

import asyncio
import errno
import socket
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from draftline.errors import DraftlineError
from draftline.rpc import Method, Request, Response

MAX_MESSAGE_BYTES = 64 << 20
FROM_GATEWAY = "draftline-error"  # trailing metadata that tells the gateway's errors from gRPC's own
RETRY_PUSHBACK = "grpc-retry-pushback-ms"  # trailing metadata that gRPC's own retry policies honour too

_SIZES = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]
_CHANNEL_OPTIONS = [
    *_SIZES,
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, the time allowed for connecting
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_SERVER_OPTIONS = [
    *_SIZES,
    (
        "grpc.http2.min_ping_interval_without_data_ms",
        5000,
    ),  # below the clients' keepalive, or they are cut off
    # By default gRPC cancels calls at random once 1,000 wait for Python. The queue's own limit says why it refuses.
    ("grpc.server.max_pending_requests", 1 << 16),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
    ("grpc.so_reuseport", 0),  # or a second server would share a taken port in silence
]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def channel_options(address: str) -> list[tuple[str, int]]:
    is_loopback = address.startswith(("127.", "localhost:", "[::1]"))
    return [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not is_loopback))]


def bind(host: str, port: int, flag: str) -> socket.socket:
    """A listening socket. `flag` is where the port came from."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise DraftlineError(
                f"Port {port} is in use on {host}. Stop what listens there, or choose another {flag}."
            ) from error
        raise DraftlineError(
            f"Can't listen on {join_address(host, port)!r}: {error}. Check --host and {flag}."
        ) from error


def check_port(host: str, port: int, flag: str = "--grpc-port") -> int:
    """Returns a port that was free just now: the given one, or any for 0. gRPC wouldn't say why it can't bind."""
    with bind(host, port, flag) as probe:
        return int(probe.getsockname()[1])


class Server:
    """A gRPC server with the standard health service, which reports NOT_SERVING until told otherwise."""

    def __init__(self, service_names: Sequence[str] = ()) -> None:
        """A health check may name one of these, and gets the same answer as for the whole server."""
        self._service_names = ["", *service_names]
        self.grpc = grpc.aio.server(options=_SERVER_OPTIONS)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)

    def add_worker(self, handler: object, methods: Sequence[Method[Any, Any]], executor: Executor) -> None:
        """Its calls run in turn on the executor's one thread, while health checks are still answered."""

        def bind(method: Method[Any, Any]) -> "grpc.RpcMethodHandler[Any, Any]":
            async def serve(request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
                try:
                    return await asyncio.wrap_future(executor.submit(method.invoke, handler, request))
                except DraftlineError as error:
                    await context.abort(grpc.StatusCode[error.code], str(error))

            return grpc.unary_unary_rpc_method_handler(
                serve, method.request.FromString, method.response.SerializeToString
            )

        handlers = {method.name: bind(method) for method in methods}
        self.grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(methods[0].service, handlers)])

    async def start(self, host: str, port: int, tls: grpc.ServerCredentials | None = None) -> str:
        """Returns the address, with the real port if 0 was asked for."""
        check_port(host, port)
        address = join_address(host, port)
        try:
            port = self.grpc.add_secure_port(address, tls) if tls else self.grpc.add_insecure_port(address)
        except RuntimeError as error:
            raise DraftlineError(f"Can't listen on {host} port {port}. Choose another --grpc-port.") from error
        await self.set_serving(False)
        await self.grpc.start()
        return join_address(host, port)

    async def set_serving(self, is_serving: bool) -> None:
        status = health_pb2.HealthCheckResponse
        for name in self._service_names:
            await self._health.set(name, status.SERVING if is_serving else status.NOT_SERVING)

    async def stop(self, grace_s: float) -> None:
        await self._health.enter_graceful_shutdown()
        await self.grpc.stop(grace_s)


class GrpcLink:
    def __init__(self, address: str) -> None:
        self._channel = grpc.aio.insecure_channel(address, channel_options(address))
        self._address = address
        self._stubs: dict[Method[Any, Any], Any] = {}

    async def call(self, method: Method[Request, Response], request: Request, timeout_s: float) -> Response:
        if method not in self._stubs:
            self._stubs[method] = self._channel.unary_unary(
                f"/{method.service}/{method.name}",
                method.request.SerializeToString,
                method.response.FromString,
            )
        try:
            response: Response = await self._stubs[method](request, timeout=timeout_s)
        except grpc.RpcError as error:
            message = f"{method.service}/{method.name} at {self._address} failed: {error.details()}"
            raise DraftlineError(message, error.code().name) from error
        return response

    async def is_serving(self) -> bool:
        check = Method("grpc.health.v1.Health", "Check", health_pb2.HealthCheckRequest, health_pb2.HealthCheckResponse)
        try:
            response = await self.call(check, health_pb2.HealthCheckRequest(), timeout_s=5)
        except DraftlineError:
            return False
        return bool(response.status == health_pb2.HealthCheckResponse.SERVING)

    async def close(self) -> None:
        await self._channel.close()
