"""Loads functions and launches them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from cuda.bindings import driver as cu

from loomgrad.backend import Call, Graph, Runtime, Scalar, Signature
from loomgrad_cuda.driver import Context, check, fork_guard
from loomgrad_cuda.function import Function
from loomgrad_cuda.graph import CUDAGraph


class CUDARuntime(Runtime):
    def __init__(self, context: Context) -> None:
        self.context = context

    def load(self, binary: bytes, signature: Signature) -> Function:
        return Function(self.context, binary, signature)

    def launch(self, function: Function, buffers: Sequence[int], scalars: Sequence[Scalar]) -> None:
        fork_guard.check()
        function.arguments.packed.raw = function.packer.pack(buffers, scalars)
        if scalars:
            function.config.gridDimX = function.packer.groups
        check(function.launch())

    def synchronize(self) -> None:
        self.context.synchronize()

    def time(self, work: Callable[[], object]) -> float:
        with self.context:
            start, end = (check(cu.cuEventCreate(0)) for _ in range(2))
            try:
                check(cu.cuEventRecord(start, self.context.stream))
                work()
                check(cu.cuEventRecord(end, self.context.stream))
                check(cu.cuEventSynchronize(end))
                return float(check(cu.cuEventElapsedTime(start, end))) / 1000
            finally:
                cu.cuEventDestroy(start)
                cu.cuEventDestroy(end)

    @contextmanager
    def on_stream(self, stream: int) -> Iterator[None]:
        """`stream` is a raw CUstream of this GPU, or 0 for its default stream."""
        context = self.context
        context.wait_stream(context.stream, context, stream)
        try:
            yield
        finally:
            context.wait_stream(stream, context, context.stream)

    def graph(self, calls: Sequence[Call]) -> Graph:
        return CUDAGraph(self.context, calls)
