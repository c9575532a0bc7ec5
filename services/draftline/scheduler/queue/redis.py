"""The queue in Redis 7 or later, or Valkey. scripts.lua holds the keys and the atomic operations."""

import contextlib
import secrets
import struct
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from draftline.errors import DraftlineError, brief
from draftline.scheduler.queue.contract import MAX_LAPSES, Claim, Commit, QueueLimits
from draftline_proto.v1.queue_pb2 import QueuedRequest, Update, Updates

FORMAT_VERSION = 1

_SOCKET_TIMEOUT_S = 3.0
_MAX_BLOCK_S = 1.0  # less than the socket waits, or an idle queue would look like a dead one


class RedisQueue:
    """Gateways and lanes meet if they name the same model revision. Each instance has its own reply stream."""

    def __init__(self, url: str, revision: str, limits: QueueLimits) -> None:
        self.limits = limits
        self._prefix = f"draftline:v{FORMAT_VERSION}:{{{revision}}}:"
        self._replies = f"{self._prefix}replies:{secrets.token_hex(8)}"
        self._last_read: bytes | str = "0-0"
        options = {
            "socket_timeout": _SOCKET_TIMEOUT_S,
            "socket_connect_timeout": _SOCKET_TIMEOUT_S,
            "retry": Retry(NoBackoff(), 1),  # for a connection gone stale; longer outages are the callers' to handle
            "protocol": 2,
        }
        try:
            parts = urlsplit(url)
            self._place = parts.path if parts.scheme == "unix" else f"{parts.hostname}:{parts.port or 6379}"
            # Blocking reads have a pool of their own, so that they never starve the writes.
            self._writer, self._reader = (
                Redis.from_pool(BlockingConnectionPool.from_url(url, max_connections=8, **options)) for _ in range(2)
            )
        except ValueError:
            # The library's message could quote the password.
            raise DraftlineError("--redis is not a Redis URL. Write it as redis://[:PASSWORD@]HOST:PORT.") from None
        self._script = self._writer.register_script(files(__package__).joinpath("scripts.lua").read_bytes())

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (RedisError, OSError) as error:
            raise DraftlineError(
                f"Can't use Redis at {self._place}: {brief(error)}. Check that it runs, and --redis.",
                "UNAVAILABLE",
            ) from error

    async def _run(self, operation: str, *args: str | bytes | int) -> Any:
        times_ms = int(self.limits.lease_s * 1000), int(self.limits.expiry_s * 1000)
        with self._reaching():
            return await self._script([f"{self._prefix}waiting"], [operation, self._prefix, *times_ms, *args])

    async def _wait_for(self, stream: str, after: bytes | str, count: int, wait_s: float) -> list[Any]:
        block_ms = max(1, int(min(wait_s, _MAX_BLOCK_S) * 1000))
        with self._reaching():
            found: Any = await self._reader.xread({stream: after}, count=count, block=block_ms)
        return list(found[0][1]) if found else []

    async def check(self) -> None:
        """Fails unless the server is there and new enough for the scripts."""
        try:
            await self.keep_alive([])
        except TypeError:  # redis-py passes the URL's unknown options on to a constructor
            raise DraftlineError("--redis has an option that redis-py doesn't know. Remove it.") from None

    async def submit(self, request: QueuedRequest, is_accepted: bool = False) -> None:
        limit = 0 if is_accepted else self.limits.max_waiting
        record = request.SerializeToString()
        if not await self._run("submit", request.id, record, len(request.token_ids), self._replies, limit):
            raise self.limits.full()

    async def remove(self, request_ids: Sequence[str]) -> None:
        await self._run("remove", *request_ids)

    async def keep_alive(self, request_ids: Sequence[str]) -> list[bool]:
        return [bool(alive) for alive in await self._run("keep_alive", self._replies, self._last_read, *request_ids)]

    async def read(self, wait_s: float) -> list[Update]:
        updates: list[Update] = []
        for entry_id, fields in await self._wait_for(self._replies, self._last_read, 256, wait_s):
            self._last_read = entry_id
            updates += Updates.FromString(fields[b"updates"]).updates
        return updates

    async def claim(self, count: int, allow_suspect: bool, wait_s: float) -> list[Claim]:
        if claims := await self._take(count, allow_suspect):
            return claims
        await self._wait_for(f"{self._prefix}waiting", "0-0", 1, wait_s)
        return await self._take(count, allow_suspect)

    async def _take(self, count: int, allow_suspect: bool) -> list[Claim]:
        key = secrets.token_hex(8)
        claims = []
        for record, tokens, num_lapses in await self._run("claim", count, key, MAX_LAPSES - 1, int(allow_suspect)):
            request = QueuedRequest.FromString(record)
            request.token_ids.extend(struct.unpack(f"<{len(tokens) // 4}I", tokens))
            claims.append(Claim(request, key, num_lapses))
        return claims

    async def commit(self, commits: Sequence[Commit]) -> list[bool]:
        args: list[str | bytes | int] = []
        for commit in commits:
            tokens = commit.token_ids
            args += [
                commit.claim.request.id,
                commit.claim.key,
                commit.updates[0].offset if commit.updates else 0,
                struct.pack(f"<{len(tokens)}I", *tokens),
                int(commit.is_final),
                Updates(updates=commit.updates).SerializeToString(),
            ]
        return [bool(is_held) for is_held in await self._run("commit", *args)]

    async def abandon(self, claims: Sequence[Claim]) -> None:
        await self._run("abandon", *(part for claim in claims for part in (claim.request.id, claim.key)))

    async def aclose(self) -> None:
        await self._writer.aclose()
        await self._reader.aclose()
