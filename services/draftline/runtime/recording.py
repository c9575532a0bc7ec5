"""Records the kernels that a function launches, so that they can run again without Python."""

import gc
from collections.abc import Callable
from typing import Protocol

import torch

Replay = Callable[[], None]


class Recorder(Protocol):
    def record(self, run: Callable[[], None]) -> Replay:
        """`run` reads and writes only tensors that stay in place, and never waits for the device."""


class CudaRecorder:
    """Its graphs share one pool of memory, so they must run in turn, and the largest should come first."""

    def __init__(self) -> None:
        gc.collect()  # freeing an older graph in the middle of a capture would spoil it
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def record(self, run: Callable[[], None]) -> Replay:
        # A first run compiles the kernels and gives this stream its cuBLAS workspace. A capture allows neither.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()
        graph = torch.cuda.CUDAGraph()
        # The outer context puts the usual stream back even if the capture ends in an error.
        with (
            torch.cuda.stream(self._stream),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            run()
        return graph.replay
