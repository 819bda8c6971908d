"""Replaying functions as CUDA graphs, and reading their results without stalling the device."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from gensweep.core.errors import Unsupported


class GraphCache:
    """Runs each function once, captures it, and replays it from then on. A CPU always runs it.

    A function must read and write the same tensors on every call, with no synchronization. The
    graphs share their scratch memory, so a result is valid only until the next `run`.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.capture_count = 0
        self.clear()

    def clear(self) -> None:
        """Drop every graph."""
        self._graphs: dict[Hashable, tuple[Any, Any]] = {}
        self._pool = torch.cuda.graph_pool_handle() if self.stream else None

    def run(self, key: Hashable, function: Callable[[], Any]) -> Any:
        """The result of `function`, which `key` identifies together with its shapes."""
        if key in self._graphs:
            graph, output = self._graphs[key]
            if graph is None:
                return function()
            graph.replay()
            return output
        self.capture_count += 1
        if not self.stream:
            self._graphs[key] = None, None
            return function()
        # The first run compiles kernels and creates this stream's library workspaces.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            result = function()
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, self._pool, self.stream):
                self._graphs[key] = graph, function()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._graphs.pop(key, None)
            raise Unsupported(
                "the model's forward pass synchronizes with the host, so it cannot be captured "
                "as a CUDA graph; use decode: generate"
            ) from error
        return result


class HostQueue:
    """Copies one small tensor per step to the host, while the device works on the next step."""

    def __init__(self, like: torch.Tensor) -> None:
        self.is_asynchronous = like.is_cuda
        self.depth = 2 if self.is_asynchronous else 1
        self._buffers = torch.empty(
            (self.depth, len(like)), dtype=like.dtype, pin_memory=like.is_cuda
        )

    def stream(self, steps: Iterator[torch.Tensor]) -> Iterator[list[int]]:
        """The values of `steps`. On CUDA, one more step is enqueued before each is awaited."""
        pending: deque[tuple[torch.Tensor, Any]] = deque()
        for index, tensor in enumerate(steps):
            buffer = self._buffers[index % self.depth]
            buffer.copy_(tensor, non_blocking=self.is_asynchronous)
            event = torch.cuda.current_stream().record_event() if self.is_asynchronous else None
            pending.append((buffer, event))
            if len(pending) == self.depth:
                yield _read_buffer(*pending.popleft())
        while pending:
            yield _read_buffer(*pending.popleft())


def _read_buffer(buffer: torch.Tensor, event: Any) -> list[int]:
    if event:
        event.synchronize()
    return list(buffer.tolist())
