"""The cost model of SIMD kernels: which axis to vectorise, how widely, and in how many tasks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from loomgrad.codegen.strides import accesses_in, stride_of
from loomgrad.dtype import dtypes
from loomgrad.kernels.simd.sizes import divide, largest, padding_factor, smallest
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.target import Target
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import TRANSCENDENTAL, Ops
from loomgrad.uop.ranges import extent, volume
from loomgrad.uop.shapes import tidy

_GRAIN_SIZE = 1 << 16  # operations in a group, below which waking a thread does not pay
_EXTRA_GRAIN_SIZE = 1 << 19  # the same for a core's further groups, which cost locality
_GROUPS_PER_CORE = 4  # more than one, so that a slow core can take fewer
GATHER_CYCLES = 48


def vector_width(kernel: Kernel, target: Target) -> int:
    """Lanes in a register, for the widest values in the kernel."""
    widest = max(node.dtype.itemsize for node in kernel.nodes if node.dtype is not dtypes.index)
    return target.vector_bytes // max(widest, 4)


def access_cycles(roots: Iterable[UOp], along: Sequence[UOp]) -> int:
    """Estimates the cycles for the loads and stores of `roots`, vectorised `along` some ranges."""
    total = 0
    for access in accesses_in(roots):
        stride = stride_of(access, along)
        near = stride is not None and abs(stride) <= 4
        cycles = (1 if stride in (0, 1) else 3 * abs(stride or 0)) if near else GATHER_CYCLES
        total += cycles * (2 if access.op is Ops.STORE else 1)
    return total


def cycles_per_element(roots: Sequence[UOp], axis: UOp, width: int) -> float:
    """Estimates the cycles per element if `axis` is vectorised, with arithmetic and idle lanes."""
    size, each = extent(axis), access_cycles(roots, [axis]) + 4 * len(roots) + 4
    return each * padding_factor(size, width) / width


def short_width(axis: UOp, width: int) -> int:
    """An axis that is shorter than a register is one vector of its own length, with no mask."""
    return min(size, width) if isinstance(size := extent(axis), int) else width


def is_heavy(roots: Sequence[UOp]) -> bool:
    nodes = toposort(
        roots, lambda node: node.op is not Ops.REDUCE and node.dtype is not dtypes.index
    )
    return len(nodes) > 16 or any(node.op in TRANSCENDENTAL for node in nodes)


def group_count(items: Size, work: Size, target: Target) -> Size:
    """How many groups share `items`. At symbolic sizes, each launch has its own number."""
    if (cores := target.cores) == 1:
        return 1
    first = smallest(cores, divide(work, _GRAIN_SIZE))
    rounds = smallest(_GROUPS_PER_CORE, divide(work, _EXTRA_GRAIN_SIZE * cores))
    return largest(1, smallest(items, largest(first, rounds * cores)))


def work_in(kernel: Kernel, ranges: Iterable[UOp]) -> Size:
    operations = sum(node.dtype is not dtypes.index and bool(node.src) for node in kernel.nodes)
    return tidy(volume(dict.fromkeys(ranges)) * operations)
