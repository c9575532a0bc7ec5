"""`--split`: starts each service as a `draftline run` of its own, and a private Redis unless one is given."""

import asyncio
import contextlib
import os
import secrets
import shutil
import sys
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from draftline.cli import wiring, workers
from draftline.cli.children import POLL_S, Children
from draftline.cli.flags import COMMANDS, FLAGS, option, variable
from draftline.cli.settings import Settings
from draftline.errors import DraftlineError
from draftline.gateway.tokenizer import Tokenizer
from draftline.transport import GrpcLink, check_port, join_address

_LOOPBACK = "127.0.0.1"
_SECRETS = ("redis", "api_key")  # kept off command lines, which other users can read


@contextlib.asynccontextmanager
async def split_server(settings: Settings) -> AsyncIterator[str]:
    redis_server = "" if settings.redis else _find_redis_server()
    await asyncio.to_thread(_check_inputs, settings)
    children = Children()
    try:
        async with wiring.in_background(children.watch()):
            if settings.redis:
                await wiring.check_redis(settings.redis)
            else:
                settings = replace(settings, redis=await _start_redis(children, redis_server))
            # One at a time: the workers time themselves as they start, and mustn't compete for the cores.
            inner = replace(settings, host=_LOOPBACK, grpc_port=0, port=None, draft=settings.drafts_in_use)
            inner = replace(
                inner,
                selector=await _start_service(children, "selector", inner),
                verifier=await _start_service(children, "verifier", inner),
                drafter=await _start_service(children, "drafter", inner) if inner.draft else None,
            )
            _, address = await asyncio.gather(
                _start_service(children, "scheduler", inner), _start_service(children, "gateway", settings)
            )
            children.is_serving = True
            yield address
    finally:
        await children.stop(settings.drain_timeout)


def _check_inputs(settings: Settings) -> None:
    """Mistakes that a late child would find only after the model has loaded."""
    wiring.hide_torch()
    wiring.build_selector(settings)
    target = workers.find_target(settings)
    workers.find_drafts(target, settings.drafts_in_use)
    Tokenizer(target)


def _find_redis_server() -> str:
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    if program := shutil.which("redis-server", path=path) or shutil.which("valkey-server", path=path):
        return program
    raise DraftlineError("--split needs Redis, and redis-server is not on PATH. Install it, or give --redis URL.")


async def _start_redis(children: Children, program: str) -> str:
    port, password = check_port(_LOOPBACK, 0), secrets.token_hex(16)
    # On standard input, where other users cannot read the password. The file name keeps it from loading a
    # dump.rdb that happens to lie here; nothing is saved.
    config = f'bind {_LOOPBACK}\nport {port}\nrequirepass {password}\nsave ""\ndbfilename draftline-{port}.rdb\n'
    children.start("redis-server", [program, "-"], dict(os.environ), config.encode())
    url = f"redis://:{password}@{_LOOPBACK}:{port}"
    for _ in range(100):
        with contextlib.suppress(DraftlineError):
            await wiring.check_redis(url)
            return url
        await asyncio.sleep(POLL_S)
    await wiring.check_redis(url)
    return url


async def _start_service(children: Children, service: str, settings: Settings) -> str:
    """Returns its address once it is ready."""
    settings = replace(settings, grpc_port=check_port(settings.host, settings.grpc_port))
    command = COMMANDS[f"run {service}"]
    if "port" in command.flags:
        settings = replace(settings, port=check_port(settings.host, settings.port or 0, "--port"))
    args = [sys.executable, "-P", "-m", "draftline", "run", service]
    for name in command.flags:
        value = getattr(settings, name)
        if not FLAGS[name].metavar:
            args += [option(name)] * value
        elif value is not None and name not in _SECRETS:
            args += [f"{option(name)}={each}" for each in (value if FLAGS[name].is_repeatable else [value])]
    if command.takes_model:
        args.append(settings.model)

    env = {key: value for key, value in os.environ.items() if key not in map(variable, FLAGS)}
    env |= {variable(name): getattr(settings, name) or "" for name in _SECRETS if name in command.flags}
    # OpenMP's idle threads spin for milliseconds by default, on the very cores that the next service needs.
    env.setdefault("GOMP_SPINCOUNT", "10000")
    children.start(service, args, env)

    address = join_address(settings.host, settings.grpc_port)
    while True:
        link = GrpcLink(address)  # a new one each time, since a channel that has failed backs off
        try:
            if await link.is_serving():
                return address
        finally:
            await link.close()
        await asyncio.sleep(POLL_S)
