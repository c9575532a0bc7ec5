"""A split server loses each of its processes in the middle of a stream."""

import contextlib
import os
import re
import signal

import pytest

from draftline.client import Client, DraftlineError
from tests.support.programs import find_program, serving, wait_until

pytestmark = pytest.mark.redis

REQUEST = {"prompt": "ab", "max_tokens": 800, "ignore_eos": True, "temperature": 1.0, "seed": 3, "presence_penalty": 1}


class Server:
    def __init__(self, client, log_path):
        self.client, self._log_path = client, log_path
        self.undisturbed = client.generate(**REQUEST).token_ids

    def log(self):
        return self._log_path.read_text()

    def pid(self, name):
        return int(re.findall(rf"Started the {name} as process (\d+)", self.log())[-1])


@pytest.fixture(scope="module")
def server(zoo, tmp_path_factory):
    find_program("redis-server")
    model, log_path = zoo.model("mistral", max_position_embeddings=2048), tmp_path_factory.mktemp("faults") / "log"
    flags = ["--split", "--policy=fixed:2"]
    with serving(log_path, model, *flags) as (_, address), Client(address) as client:
        yield Server(client, log_path)
    assert "Traceback" not in log_path.read_text()


@pytest.mark.parametrize("name", ["drafter", "selector", "verifier", "scheduler", "redis-server"])
def test_a_stream_survives_a_killed_child_with_the_same_text(server, name):
    pid, stream = server.pid(name), server.client.stream(**REQUEST)
    tokens = next(stream).token_ids
    os.kill(pid, signal.SIGKILL)
    assert tokens + [token for piece in stream for token in piece.token_ids] == server.undisturbed

    wait_until(lambda: server.pid(name) != pid)
    wait_until(lambda: server.client.generate(**REQUEST | {"max_tokens": 100}).num_kept)  # drafts are back too


@pytest.mark.parametrize("name", ["drafter", "selector"])
def test_a_stream_goes_on_while_the_drafter_or_selector_is_frozen(server, name):
    stream = server.client.stream(**REQUEST)
    tokens = next(stream).token_ids
    os.kill(server.pid(name), signal.SIGSTOP)
    try:
        assert tokens + [token for piece in stream for token in piece.token_ids] == server.undisturbed
    finally:
        os.kill(server.pid(name), signal.SIGCONT)
    wait_until(lambda: server.client.generate(**REQUEST | {"max_tokens": 100}).num_kept)


def test_a_killed_gateway_breaks_its_streams_and_its_successor_serves(server):
    stream = server.client.stream(**REQUEST)
    next(stream)
    os.kill(server.pid("gateway"), signal.SIGKILL)
    with pytest.raises(DraftlineError) as raised:
        list(stream)
    assert raised.value.code == "UNAVAILABLE"

    def answer():
        with contextlib.suppress(DraftlineError):
            return server.client.generate(**REQUEST).token_ids

    assert wait_until(answer) == server.undisturbed
