"""Replays calls as CUDA graphs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence, Set
from typing import Any

from cuda.bindings import driver as cu

from loomgrad.backend import Call, Scalar, TrackedGraph
from loomgrad_cuda.driver import Context, check
from loomgrad_cuda.function import Arguments, sized

_FIRST_SEGMENT = 16


class _Node:
    def __init__(self, call: Call) -> None:
        signature, self._packer = call.function.signature, call.function.packer
        self.arguments = Arguments(self._packer)
        self.handle: Any = None
        self.parameters = sized(cu.CUDA_KERNEL_NODE_PARAMS(), signature)
        self.parameters.func = call.function.handle
        self.parameters.kernelParams = self.arguments.address

    def update(self, buffers: Sequence[int], scalars: Sequence[Scalar]) -> bool:
        """Whether the arguments have changed."""
        if (packed := self._packer.pack(buffers, scalars)) == self.arguments.packed.raw:
            return False
        self.arguments.packed.raw, self.parameters.gridDimX = packed, self._packer.groups
        return True


class CUDAGraph(TrackedGraph):
    """CUDA graphs of growing length, so that the GPU runs one while the host patches the next.

    These segments are built at the first replay, when addresses are known.
    """

    def __init__(self, context: Context, calls: Sequence[Call]) -> None:
        super().__init__(calls)
        self._context, self._nodes = context, [*map(_Node, calls)]
        self._segments: list[tuple[frozenset[int], Any]] = []

    def launch(self, stale: Set[int]) -> None:
        patch = cu.cuGraphExecKernelNodeSetParams
        with self._context:
            if not self._segments:
                self._segments = [*map(self._instantiate, _segment_ranges(len(self._nodes)))]
            for numbers, executable in self._segments:
                for number in numbers & stale:
                    if (node := self._nodes[number]).update(*self.arguments(number)):
                        check(patch(executable, node.handle, node.parameters))
                check(cu.cuGraphLaunch(executable, self._context.stream))

    def _instantiate(self, numbers: range) -> tuple[frozenset[int], Any]:
        graph, edge = check(cu.cuGraphCreate(0)), cu.CUgraphEdgeData()
        self._context.release_with(self, cu.cuGraphDestroy, graph)
        if self._context.has_dependent_launch:
            edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
        nodes = [self._nodes[number] for number in numbers]
        for number, node in zip(numbers, nodes, strict=True):
            node.update(*self.arguments(number))
            node.handle = check(cu.cuGraphAddKernelNode(graph, None, 0, node.parameters))
        # In CUDA 12, the call that takes an edge's data has a name of its own.
        add_edges = getattr(cu, "cuGraphAddDependencies_v2", cu.cuGraphAddDependencies)
        for earlier, later in itertools.pairwise(nodes):
            check(add_edges(graph, [earlier.handle], [later.handle], [edge], 1))
        executable = check(cu.cuGraphInstantiate(graph, 0))
        self._context.release_with(self, cu.cuGraphExecDestroy, executable)
        return frozenset(numbers), executable


def _segment_ranges(count: int) -> Iterator[range]:
    start = 0
    while start < count:
        end = min(count, 2 * start + _FIRST_SEGMENT)
        yield range(start, end)
        start = end
