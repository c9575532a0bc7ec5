"""kubectl and helm, for one namespace of the cluster that KUBECONFIG names."""

import contextlib
import json
import re
import subprocess
import tempfile
import time
from pathlib import Path


def run(*command, stdin=None):
    text = None if stdin is None else json.dumps(stdin)
    result = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}"
    return result.stdout


def wait_for(what, condition, timeout_s=900):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up after {timeout_s} s of waiting for {what}."
        time.sleep(1)
    return result


class Namespace:
    def __init__(self, name):
        self.name = name

    def kubectl(self, *args, stdin=None):
        return run("kubectl", "--namespace", self.name, *args, stdin=stdin)

    def helm(self, *args, stdin=None):
        return run("helm", "--namespace", self.name, *args, stdin=stdin)

    def get(self, *args):
        found = json.loads(self.kubectl("get", *args, "--output=json"))
        return found.get("items", found)

    def pods(self, component):
        return self.get("pods", f"--selector=app.kubernetes.io/component={component}")

    @contextlib.contextmanager
    def forwarded(self, target, port):
        """Gives a loopback address that leads to one pod."""
        command = ["kubectl", "--namespace", self.name, "port-forward", "--address=127.0.0.1", target, f":{port}"]
        with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                pattern = r"Forwarding from (\S+) "
                yield wait_for("a port-forward", lambda: re.findall(pattern, Path(log.name).read_text()), 60)[0]
            finally:
                process.terminate()
