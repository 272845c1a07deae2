"""Loads functions and launches them, one at a time or as a HIP graph."""

# mypy: allow-untyped-calls

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rocm.bindings import hip

from loomgrad.backend import Call, Graph, Runtime, Scalar, Signature, entry_name, scalar_packer
from loomgrad_amd.driver import Context, check


class Function:
    """`parameters` is where HIP finds a pointer to each argument, all of which it copies."""

    def __init__(self, context: Context, binary: bytes, signature: Signature) -> None:
        self.signature, self._binary = signature, binary  # HIP may read it after loading
        with context.current():
            module = check(hip.hipModuleLoadData(binary))
            context.release_with(self, hip.hipModuleUnload, module)
            self.handle = check(hip.hipModuleGetFunction(module, entry_name(signature.name)))
        self._pack_buffers = struct.Struct(f"<{len(signature.buffers)}Q").pack
        self._pack_scalars = scalar_packer(signature)
        count = len(signature.buffers) + len(signature.variables)
        self._words = ctypes.create_string_buffer(8 * count)
        first = ctypes.addressof(self._words)
        self._pointers = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        self.parameters = ctypes.addressof(self._pointers)

    def set_arguments(self, buffers: Sequence[int], scalars: Sequence[Scalar]) -> bytes:
        words = self._words.raw = self._pack_buffers(*buffers) + self._pack_scalars(scalars)
        return words


class _Node:
    """One call of a graph."""

    def __init__(self, call: Call) -> None:
        function, signature = call.function, call.function.signature
        self.call, self.words = call, b""
        self.handle: Any = None
        self.launch = launch = hip.hipKernelNodeParams()
        launch.func, launch.kernelParams = function.handle, function.parameters
        launch.sharedMemBytes = signature.local_bytes
        for size, x in ((launch.gridDim, signature.groups), (launch.blockDim, signature.threads)):
            size.x, size.y, size.z = x, 1, 1

    def prepare(self, buffers: Mapping[int, int], scalars: Mapping[int, Scalar]) -> bytes:
        """Makes `launch` good until the function is next used, and returns its arguments."""
        words: bytes = self.call.function.set_arguments(
            [buffers[slot] for slot in self.call.buffers],
            [scalars[slot] for slot in self.call.scalars],
        )
        return words


class HIPGraph(Graph):
    """A chain of kernel nodes, which is built at the first replay, when addresses are known."""

    def __init__(self, context: Context, calls: Sequence[Call]) -> None:
        self._context, self._nodes = context, [_Node(call) for call in calls]
        self._buffers: dict[int, int] = {}
        self._scalars: dict[int, Scalar] = {}
        self._executable: Any = None

    def replay(self, buffers: Mapping[int, int], scalars: Mapping[int, Scalar]) -> None:
        self._buffers.update(buffers)
        self._scalars.update(scalars)
        with self._context.current():
            if self._executable is None:
                self._instantiate()
            elif buffers or scalars:
                for node in self._nodes:
                    if node.call.scalars or not buffers.keys().isdisjoint(node.call.buffers):
                        self._patch(node)
            check(hip.hipGraphLaunch(self._executable, self._context.stream))

    def _patch(self, node: _Node) -> None:
        if (words := node.prepare(self._buffers, self._scalars)) != node.words:
            # A patch may rewrite the memory from which an earlier replay reads its arguments.
            self._context.synchronize()
            check(hip.hipGraphExecKernelNodeSetParams(self._executable, node.handle, node.launch))
            node.words = words

    def _instantiate(self) -> None:
        graph = check(hip.hipGraphCreate(0))
        self._context.release_with(self, hip.hipGraphDestroy, graph)
        previous, count = None, 0
        for node in self._nodes:
            node.words = node.prepare(self._buffers, self._scalars)
            node.handle = check(hip.hipGraphAddKernelNode(graph, previous, count, node.launch))
            previous, count = node.handle.createRef(), 1
        self._executable = check(hip.hipGraphInstantiateWithFlags(graph, 0))
        self._context.release_with(self, hip.hipGraphExecDestroy, self._executable)


class HIPRuntime(Runtime):
    def __init__(self, context: Context) -> None:
        self.context = context

    def load(self, binary: bytes, signature: Signature) -> Function:
        return Function(self.context, binary, signature)

    def launch(self, function: Function, buffers: Sequence[int], scalars: Sequence[Scalar]) -> None:
        signature, stream = function.signature, self.context.stream
        sizes = signature.groups, 1, 1, signature.threads, 1, 1, signature.local_bytes
        function.set_arguments(buffers, scalars)
        with self.context.current():
            check(
                hip.hipModuleLaunchKernel(
                    function.handle, *sizes, stream, function.parameters, None
                )
            )

    def synchronize(self) -> None:
        self.context.synchronize()

    def time(self, work: Callable[[], object]) -> float:
        with self.context.current():
            start, end = (check(hip.hipEventCreate()) for _ in range(2))
            try:
                check(hip.hipEventRecord(start, self.context.stream))
                work()
                check(hip.hipEventRecord(end, self.context.stream))
                check(hip.hipEventSynchronize(end))
                return float(check(hip.hipEventElapsedTime(start, end))) / 1000
            finally:
                hip.hipEventDestroy(start)
                hip.hipEventDestroy(end)

    def graph(self, calls: Sequence[Call]) -> Graph:
        return HIPGraph(self.context, calls)
