"""Races policies, and optionally another server, with one client: output tokens per second, prefill included.

Each run starts a fresh server and warms it with a prompt that isn't measured. The contenders alternate, and
the figure is the median of the rounds. Linux only, because peak memory is read from /proc.
"""

import argparse
import contextlib
import json
import re
import shlex
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

from draftline import machine
from draftline.cli.prompts import read_prompts
from draftline.client import Client, DraftlineError
from draftline.transport import check_port

Messages = list[dict[str, str]]
Ask = Callable[[Messages, int], tuple[int, int]]  # gives the tokens and the steps

WARM_UP = [{"role": "user", "content": "Name three rivers."}]


@contextlib.contextmanager
def started(command: list[str], ask: Ask) -> Iterator[tuple[int, float]]:
    """Gives the server's process id, and the seconds until it first answered."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                with contextlib.suppress(DraftlineError, OSError):
                    ask(WARM_UP, 1)
                    break
                if process.poll() is not None or time.perf_counter() - start > 900:
                    sys.exit(f"The server didn't start. Try it alone: {shlex.join(command)}")
                time.sleep(0.25)
            yield process.pid, time.perf_counter() - start
        finally:
            process.terminate()


def draftline(args: argparse.Namespace, policy: str, port: int) -> tuple[list[str], Ask]:
    def ask(messages: Messages, max_tokens: int) -> tuple[int, int]:
        with Client(f"127.0.0.1:{port}") as client:
            completion = client.generate(messages=messages, max_tokens=max_tokens)
        return completion.num_output_tokens, completion.num_steps

    flags = [f"--policy={policy}", f"--grpc-port={port}", "--port=0", *(f"--draft={each}" for each in args.draft)]
    return [sys.executable, "-m", "draftline", "serve", args.model, *flags], ask


def peer(args: argparse.Namespace, port: int) -> tuple[list[str], Ask]:
    def ask(messages: Messages, max_tokens: int) -> tuple[int, int]:
        body = {"model": args.model, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
        url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as response:
            return json.load(response)["usage"]["completion_tokens"], 0

    return shlex.split(args.peer.replace("{port}", str(port))), ask


def measure(command: list[str], ask: Ask, prompts: list[Messages], max_tokens: int) -> dict[str, float]:
    with started(command, ask) as (pid, ready_s):
        ask(WARM_UP, 16)
        start = time.perf_counter()
        tokens, steps = map(sum, zip(*(ask(messages, max_tokens) for messages in prompts), strict=True))
        elapsed_s = time.perf_counter() - start
        peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
    return {
        "tokens/s": tokens / elapsed_s,
        "tokens/step": tokens / steps if steps else float("nan"),
        "ready s": ready_s,
        "peak GB": int(peak_kib) * 1024 / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", nargs="+", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--policies", nargs="+", default=["off", "adaptive"])
    parser.add_argument("--peer", help="a command that serves OpenAI's HTTP API on loopback, at {port}")
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--num-prompts", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    contents = [prompt.content for prompt in read_prompts(args.prompts)[: args.num_prompts]]
    prompts = [[{"role": "user", "content": each}] if isinstance(each, str) else each for each in contents]
    results: dict[str, list[dict[str, float]]] = {name: [] for name in args.policies + ["peer"] * bool(args.peer)}
    print(f"{machine.cpu_name()}, {machine.compute_threads()} threads")
    for _ in range(args.rounds):
        for name, runs in results.items():
            port = check_port("127.0.0.1", 0)
            command, ask = peer(args, port) if name == "peer" else draftline(args, name, port)
            runs.append(measure(command, ask, prompts, args.max_tokens))
            print(f"  {name:<10}" + "".join(f"{value:8.2f} {unit}" for unit, value in runs[-1].items()), flush=True)

    print("Medians:")
    baseline = statistics.median(run["tokens/s"] for run in results[args.policies[0]])
    for name, runs in results.items():
        medians = {unit: statistics.median(run[unit] for run in runs) for unit in runs[0]}
        columns = "".join(f"{value:8.2f} {unit}" for unit, value in medians.items())
        print(f"  {name:<10}{columns}{medians['tokens/s'] / baseline:8.2f} x {args.policies[0]}")


if __name__ == "__main__":
    main()
