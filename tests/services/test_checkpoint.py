"""Downloads with the real client, from a hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from draftline.checkpoint import Checkpoint
from draftline.errors import DraftlineError

COMMIT, INDEX = "c" * 40, "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "mtp.safetensors"]


def files_of(shards):
    index = json.dumps({"weight_map": {f"tensor{number}": name for number, name in enumerate(shards)}})
    return {"config.json": b"{}", INDEX: index.encode()} | {name: name.encode() for name in shards}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        files, path = self.server.files, unquote(urlsplit(self.path).path)
        name = path.rsplit("/", 1)[1]
        if "/tree/" in path:
            listed = [{"type": "file", "path": key, "size": len(data), "oid": key} for key, data in files.items()]
            body = json.dumps(listed).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": "org/model", "sha": COMMIT}).encode()
        elif name in self.server.failing and self.command == "GET":
            return self.send_error(400)  # not retried
        else:
            body = files[name]
            self.server.sent += [name] * (self.command == "GET")
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_GET(self):
        self.do_HEAD()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.failing, server.sent = {}, set(), []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def download(hub, tmp_path):
    """In a process of its own, because the client reads its environment once."""

    def download(**more):
        env = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "no_proxy": "*"}
        code = "from draftline.checkpoint import Checkpoint\n"
        code += "print(*(path.name for path in Checkpoint.find('org/model').weight_files()))"
        return subprocess.run([sys.executable, "-c", code], env=env | more, capture_output=True, text=True, timeout=120)

    return download


@pytest.mark.parametrize("shards", [SHARDS, ["model.safetensors", "mtp[0].safetensors"]])
def test_every_file_that_the_index_names_is_downloaded_and_no_other(hub, download, shards):
    hub.files = files_of(shards) | {"consolidated.safetensors": b"a copy in another format"}
    assert download().stdout.split() == shards
    assert sorted(hub.sent) == sorted(files_of(shards))


def test_an_interrupted_download_resumes_and_then_needs_no_hub(hub, download):
    hub.files, hub.failing = files_of(SHARDS), {SHARDS[-1]}
    assert "can't be downloaded" in download().stderr
    assert SHARDS[0] in hub.sent
    hub.failing = set()
    assert download().stdout.split() == SHARDS
    assert sorted(hub.sent) == sorted(hub.files)  # each once
    assert download(HF_HUB_OFFLINE="1").stdout.split() == SHARDS


@pytest.fixture
def folder(tmp_path):
    for name, content in files_of(SHARDS).items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


def test_a_shard_of_any_name_counts_towards_the_revision_and_must_be_there(folder):
    before = Checkpoint.find(str(folder)).revision
    (folder / "mtp.safetensors").write_text("retrained")
    assert Checkpoint.find(str(folder)).revision != before
    (folder / "mtp.safetensors").unlink()
    with pytest.raises(DraftlineError, match=r"lacks mtp\.safetensors"):
        Checkpoint.find(str(folder)).weight_files()


def test_merged_weights_win_over_an_index_that_was_left_behind(folder):
    (folder / "model.safetensors").touch()
    assert Checkpoint.find(str(folder)).weight_files() == [folder / "model.safetensors"]
