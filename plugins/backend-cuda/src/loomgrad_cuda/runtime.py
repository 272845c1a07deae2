"""Loads functions and launches them, one at a time or as a CUDA graph."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cuda.bindings import driver as cu

from loomgrad.backend import Call, Graph, Runtime, Scalar, Signature, entry_name, scalar_packer
from loomgrad_cuda.driver import Context, check
from loomgrad_cuda.hopper.operands import TensorMap


class Function:
    def __init__(self, context: Context, binary: bytes, signature: Signature) -> None:
        self.signature = signature

        def unload(module: Any) -> None:
            cu.cuStreamSynchronize(context.stream)
            cu.cuModuleUnload(module)

        with context:
            module = check(cu.cuModuleLoadData(binary))
            context.release_with(self, unload, module)
            self.handle = check(cu.cuModuleGetFunction(module, entry_name(signature.name).encode()))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(self.handle, limit, signature.local_bytes))
        self.arguments = arguments = Arguments(signature)
        sizes = signature.groups, 1, 1, signature.threads, 1, 1, signature.local_bytes
        self.launch = functools.partial(
            cu.cuLaunchKernel, self.handle, *sizes, context.stream, arguments.address, 0
        )


class Arguments:
    """What the driver reads at a launch: pointers to the buffers, scalars and tensor maps."""

    def __init__(self, signature: Signature) -> None:
        self._pack_scalars = scalar_packer(signature)
        layout = struct.Struct(f"<{len(signature.buffers)}Q{8 * len(signature.variables)}s")
        self._pack, count = layout.pack_into, layout.size // 8
        self._maps = [
            (view, signature.buffers.index(view.buffer)) for view in signature.extra or ()
        ]
        self._encoded: list[Any] = []
        self.words = (ctypes.c_uint64 * count)()
        each_word = [ctypes.addressof(self.words) + 8 * i for i in range(count)]
        self._pointers = (ctypes.c_void_p * (count + len(self._maps)))(*each_word)
        self.address = ctypes.addressof(self._pointers)

    def set(self, buffers: Sequence[int], scalars: Sequence[Scalar]) -> None:
        self._pack(self.words, 0, *buffers, self._pack_scalars(scalars) if scalars else b"")
        if self._maps:
            self._encoded = [_encode(view, buffers[number]) for view, number in self._maps]
            self._pointers[len(self.words) :] = [each.getPtr() for each in self._encoded]


@functools.lru_cache(maxsize=4096)
def _encode(description: TensorMap, address: int) -> Any:
    rank = len(description.sizes)
    return check(
        cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,  # they are only copied
            rank,
            address + description.start,
            [cu.cuuint64_t(size) for size in description.sizes],
            [cu.cuuint64_t(stride) for stride in description.strides],
            [cu.cuuint32_t(size) for size in description.box],
            [cu.cuuint32_t(1)] * rank,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # zeros
        )
    )


class _Node:
    """One call of a graph."""

    def __init__(self, call: Call) -> None:
        signature = call.function.signature
        self.call, self.arguments = call, Arguments(signature)
        self.handle: Any = None
        self.parameters = parameters = cu.CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.sharedMemBytes = call.function.handle, signature.local_bytes
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = signature.groups, 1, 1
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = signature.threads, 1, 1
        parameters.kernelParams = self.arguments.address

    def update(self, buffers: Mapping[int, int], scalars: Mapping[int, Scalar]) -> bool:
        """Whether the arguments have changed."""
        before = bytes(self.arguments.words)
        self.arguments.set(
            [buffers[slot] for slot in self.call.buffers],
            [scalars[slot] for slot in self.call.scalars],
        )
        return bytes(self.arguments.words) != before


class CUDAGraph(Graph):
    """A chain of kernel nodes, which is built at the first replay, when addresses are known."""

    def __init__(self, context: Context, calls: Sequence[Call]) -> None:
        self._context, self._nodes = context, [_Node(call) for call in calls]
        self._buffers: dict[int, int] = {}
        self._scalars: dict[int, Scalar] = {}
        self._users: dict[int, list[_Node]] = defaultdict(list)
        for node in self._nodes:
            for slot in node.call.buffers:
                self._users[slot].append(node)
        self._with_scalars = [node for node in self._nodes if node.call.scalars]
        self._executable: Any = None

    def replay(self, buffers: Mapping[int, int], scalars: Mapping[int, Scalar]) -> None:
        self._buffers.update(buffers)
        self._scalars.update(scalars)
        with self._context:
            if self._executable is None:
                self._instantiate()
            elif buffers or scalars:
                stale = {node for slot in buffers for node in self._users[slot]}
                for node in stale.union(self._with_scalars):
                    if node.update(self._buffers, self._scalars):
                        patch = cu.cuGraphExecKernelNodeSetParams
                        check(patch(self._executable, node.handle, node.parameters))
            check(cu.cuGraphLaunch(self._executable, self._context.stream))

    def _instantiate(self) -> None:
        graph = check(cu.cuGraphCreate(0))
        self._context.release_with(self, cu.cuGraphDestroy, graph)
        previous: list[Any] = []
        for node in self._nodes:
            node.update(self._buffers, self._scalars)
            added = cu.cuGraphAddKernelNode(graph, previous or None, len(previous), node.parameters)
            node.handle = check(added)
            previous = [node.handle]
        self._executable = check(cu.cuGraphInstantiate(graph, 0))
        self._context.release_with(self, cu.cuGraphExecDestroy, self._executable)


class CUDARuntime(Runtime):
    def __init__(self, context: Context) -> None:
        self.context = context

    def load(self, binary: bytes, signature: Signature) -> Function:
        return Function(self.context, binary, signature)

    def launch(self, function: Function, buffers: Sequence[int], scalars: Sequence[Scalar]) -> None:
        with self.context:
            function.arguments.set(buffers, scalars)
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

    def graph(self, calls: Sequence[Call]) -> Graph:
        return CUDAGraph(self.context, calls)
