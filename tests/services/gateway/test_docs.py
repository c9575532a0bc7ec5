"""The manual's examples, grpcurl and `draftline status`, against one real server."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.services.gateway.support import find_url
from tests.support.programs import BIN, draftline, find_program, serving

EXAMPLES = re.findall(r"```(python|sh)\n(.*?)```", (Path(__file__).parents[3] / "docs/api.md").read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def server(zoo, tmp_path_factory):
    log = tmp_path_factory.mktemp("docs") / "log"
    with serving(log, zoo.model(), "--max-num-seqs=7") as (_, address):
        yield address, find_url(log.read_text())
    assert "Traceback" not in log.read_text()


def grpcurl(*args):
    return subprocess.run([find_program("grpcurl"), "-plaintext", *args], capture_output=True, text=True)


@pytest.mark.parametrize(("language", "code"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_example_runs(server, language, code):
    if language == "sh":
        find_program(code.split()[0])
    code = code.replace("127.0.0.1:50051", server[0]).replace("http://127.0.0.1:8000", server[1])
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", code]
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout


def test_grpcurl_finds_the_services_and_their_errors_through_reflection(server):
    address, method = server[0], "draftline.v1.Generation/Generate"
    assert {"draftline.v1.Generation", "grpc.health.v1.Health"} <= set(grpcurl(address, "list").stdout.split())
    assert "SERVING" in grpcurl(address, "grpc.health.v1.Health/Check").stdout.split('"')

    chat = {"messages": [{"role": "user", "content": "ab"}], "template_kwargs": {"add_generation_prompt": True}}
    request = {"chat": chat, "max_tokens": 3, "ignore_eos": True, "sampling": {"prompt_logprobs": 0}}
    reply = json.loads(grpcurl("-H", "x-request-id: mine", "-d", json.dumps(request), address, method).stdout)
    reply = {name.replace("_", "").lower(): value for name, value in reply.items()}  # versions differ in spelling
    assert (reply["requestid"], len(reply["tokenids"]), len(reply["promptlogprobs"])) == ("mine", 3, 7)
    assert "Code: NotFound" in grpcurl("-d", '{"prompt": "a", "model": "other"}', address, method).stderr


def test_status_shows_the_lane_and_its_cost_tables(zoo, server):
    summary, lanes, tables = draftline("status", "--server", server[0]).stdout.split("\n\n")
    head, row = (re.split(r"\s{2,}", line) for line in lanes.splitlines())
    shown = dict(zip(head, row, strict=True))
    assert summary.startswith(f"{zoo.model()}: ")
    assert (shown["STATE"], shown["HOST"], shown["RUNNING"][-2:]) == ("serving", socket.gethostname(), "/7")
    assert (shown["POLICY"], shown["DRAFTERS"]) == ("adaptive", "suffix")
    assert re.search(rf"^{shown['LANE']} +verifier .* warm-up", tables, re.MULTILINE)

    (lane,) = json.loads(draftline("status", "--server", server[0], "--json").stdout)["lanes"]
    assert (lane["max_num_seqs"], lane["state"]) == (7, "LANE_STATE_SERVING")


def test_a_taken_http_port_and_half_of_tls_get_one_line_before_the_model_loads(zoo, server):
    port = server[1].rpartition(":")[2]
    for flags, cause in [([f"--port={port}"], "another --port"), (["--port=0", "--tls-key=k"], "needs both")]:
        result = draftline("serve", zoo.model(), "--grpc-port=0", *flags)
        assert re.fullmatch(rf"draftline: error: .*{cause}.*\n", result.stderr), result.stderr
