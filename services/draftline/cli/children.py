"""The processes of `--split`: started, watched, restarted and stopped."""

import asyncio
import contextlib
import logging
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field

from draftline.cli.main import ALREADY_REPORTED, FAILED
from draftline.errors import DraftlineError

log = logging.getLogger(__name__)

POLL_S = 0.1
_MAX_DEATHS, _DEATHS_WINDOW_S = 5, 300


@dataclass
class _Child:
    name: str
    command: list[str]
    env: dict[str, str]
    stdin: bytes
    deaths: list[float] = field(default_factory=list)

    def start(self) -> None:
        """Afresh and not forked, which gRPC doesn't survive. In a session of its own, so that Ctrl-C reaches
        only the parent, which then stops the children in order."""
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "draftline.cli.tether", str(os.getpid()), *self.command],
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self.process.stdin
        with self.process.stdin:
            self.process.stdin.write(self.stdin)
        log.info("Started the %s as process %d", self.name, self.process.pid)


class Children:
    def __init__(self) -> None:
        self.is_serving = False  # until then, a child that ends is a failure to start, and isn't restarted
        self._children: dict[str, _Child] = {}

    def start(self, name: str, command: list[str], env: dict[str, str], stdin: bytes = b"") -> None:
        child = _Child(name, command, env, stdin)
        child.start()
        self._children[name] = child

    async def watch(self) -> None:
        while True:
            for child in self._children.values():
                if child.process.poll() is not None:
                    self._restart(child)
            await asyncio.sleep(POLL_S)

    def _restart(self, child: _Child) -> None:
        code, now = child.process.returncode, time.monotonic()
        what = f"The {child.name} (process {child.process.pid}) ended with code {code}"
        if not self.is_serving:
            has_told = code == FAILED and child.name != "redis-server"
            advice = "Check that there is memory for it, and the log above."
            raise DraftlineError(
                f"{what} as the server started. {advice}", ALREADY_REPORTED if has_told else "UNAVAILABLE"
            )
        child.deaths = [when for when in child.deaths if now - when < _DEATHS_WINDOW_S] + [now]
        if len(child.deaths) >= _MAX_DEATHS:
            raise DraftlineError(
                f"{what}, {_MAX_DEATHS} times within {_DEATHS_WINDOW_S} s. See the log above.", "UNAVAILABLE"
            )
        log.warning("%s.", what)
        child.start()

    async def stop(self, drain_s: float) -> None:
        """The gateway first, so that it drains while the others still work."""
        processes = [child.process for child in self._children.values()]
        try:
            if (gateway := self._children.get("gateway")) and all(each.poll() is None for each in processes):
                gateway.process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(gateway.process.wait, drain_s + 5)
        finally:
            for process in reversed(processes):  # none of them holds anything worth saving
                process.kill()
            for process in processes:
                process.wait()
