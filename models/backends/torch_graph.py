"""Replays a function's kernels as a CUDA graph, with none of its Python."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import tree
from torch import Tensor


class Replayed:
    """`function` takes nests of tensors, and must launch the same kernels for the same shapes.

    Each call has the effects of one call of it. Only the graph of the latest shapes is kept.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function, self.captures = function, 0
        #: Why `function` is simply called, if it is.
        self.obstacle: str | None = None
        self._shapes: list[Any] = []
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *arguments: Any) -> Tensor:
        tensors = tree.flatten(arguments)
        if not tensors[0].is_cuda:
            self.obstacle = f"the device is {tensors[0].device.type}"
        if self.obstacle:
            return self.function(*arguments)
        with torch.cuda.device(tensors[0].device):
            shapes = [(tensor.shape, tensor.dtype) for tensor in tensors]
            if shapes != self._shapes:
                self._shapes, self._graph = shapes, None
                return self._rehearse(arguments)
            if self._graph is None:
                try:
                    self._graph = self._capture(arguments)
                except RuntimeError as error:  # A capture runs nothing, so nothing is half done.
                    self.obstacle = f"its capture failed with {str(error).splitlines()[0]!r}"
                    return self.function(*arguments)
            for kept, tensor in zip(self._inputs, tensors, strict=True):
                kept.copy_(tensor)
            self._graph.replay()
            return self._output.clone()

    def _rehearse(self, arguments: Any) -> Tensor:
        """Libraries set themselves up in a first call, which also shows if any step waits."""
        self._stream, usual = torch.cuda.Stream(), torch.cuda.current_stream()
        self._stream.wait_stream(usual)
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self._stream):
            warnings.filterwarnings("always", "called a synchronizing")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self.function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self._stream.synchronize()
        for wait in (own for own in caught if "called a synchronizing" in str(own.message)):
            self.obstacle = f"line {wait.lineno} of {wait.filename} waits for the GPU"
        return output

    def _capture(self, arguments: Any) -> torch.cuda.CUDAGraph:
        graph, kept = torch.cuda.CUDAGraph(), tree.map_structure(torch.clone, arguments)
        capturing = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        # A failed capture would not switch back from its stream.
        with torch.cuda.stream(torch.cuda.current_stream()), capturing:
            self._output = self.function(*kept)
        self._inputs, self.captures = tree.flatten(kept), self.captures + 1
        return graph
