"""Running totals of the work done."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from loomgrad.dtype import dtypes
from loomgrad.uop.args import AVERAGE, WEIGHTED_SUM, Size
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.opcodes import ALU, Ops
from loomgrad.uop.ranges import split_digits, volume
from loomgrad.uop.shapes import tidy, upper

if TYPE_CHECKING:
    from loomgrad.plugin.kernels import Kernel

_ATTENTION = (AVERAGE, WEIGHTED_SUM)

freed: deque[tuple[Any, Any]] = deque()
"""The allocation request and the handle of each buffer that has died."""


def count_freed() -> None:
    """Returns freed buffers to their pools. In a finalizer, this could swallow a Ctrl-C."""
    while freed:
        try:
            request, handle = freed.popleft()
        except IndexError:  # another thread came first
            return
        request.pool.idle[request.size].append(handle)
        request.pool.counters.allocated -= request.nbytes
        GlobalCounters.allocated -= request.nbytes


@dataclass(slots=True)
class _Memory:
    allocated: int = 0
    """`mem_used`, and the buffers in `freed`."""
    mem_peak: int = 0

    @property
    def mem_used(self) -> int:
        count_freed()
        return self.allocated


@dataclass(slots=True)
class DeviceCounters(_Memory):
    """One device's memory, and the bytes that it has exchanged with other devices."""

    bytes_sent: int = 0
    bytes_received: int = 0


@dataclass(slots=True)
class Counters(_Memory):
    """Time needs `VIZ=1`, or `DEBUG=2` and above."""

    kernel_count: int = 0
    global_ops: int = 0
    global_mem: int = 0
    time_sum_s: float = 0.0
    devices: dict[str, DeviceCounters] = field(default_factory=dict)

    def reset(self) -> None:
        """Zeroes the totals, and restarts `mem_peak` from `mem_used`."""
        self.mem_peak = self.mem_used
        for each in self.devices.values():
            each.mem_peak, each.bytes_sent, each.bytes_received = each.mem_used, 0, 0
        self.kernel_count, self.global_ops, self.global_mem, self.time_sum_s = 0, 0, 0, 0.0


GlobalCounters = Counters()  # not a class, whose attributes take ten times as long to set


def work_of(kernel: Kernel) -> tuple[Size, Size]:
    """The arithmetic that a kernel does, and the least bytes that it must move."""
    operations: Counter[frozenset[UOp]] = Counter()
    accesses: dict[tuple[UOp, Ops], list[Size]] = defaultdict(list)
    claimed: Size = 0
    for node in _counted_nodes(kernel):
        if (call := getattr(node.arg, "claim", None)) and call.operation.flops:
            indices = (each.src[1:] for each in node.src[0].src[:-1])
            claimed = call.ask(
                call.operation.flops, *[[volume(x.ranges) for x in at] for at in indices]
            )
        elif node.op in (Ops.REDUCE, Ops.PREFIX):
            each = 1 if isinstance(node.arg, Ops) else 2 * (node.arg in _ATTENTION)
            operations[node.ranges.union(node.src[1:])] += each
        elif node.op in ALU and dtypes.index not in (node.dtype, node.src[0].dtype):
            operations[node.ranges] += 1
        elif node.op in (Ops.LOAD, Ops.STORE):
            accesses[node.src[0], node.op].append(volume(node.ranges))
    flops = sum(count * volume(ranges) for ranges, count in operations.items())
    nbytes = sum(
        _touched(counts, memory.arg.size) * memory.dtype.itemsize
        for (memory, _), counts in accesses.items()
    )
    return tidy(flops + claimed), tidy(nbytes)


def _counted_nodes(kernel: Kernel) -> list[UOp]:
    """Where attention's heads are joined, their range is split, so that a score counts once."""
    if any(node.op is Ops.REDUCE and node.arg in _ATTENTION for node in kernel.nodes):
        return split_digits(UOp.sink(*kernel.stores), kernel.ranges)[0].toposort()
    return kernel.nodes


def _touched(counts: list[Size], size: int) -> Size:
    """Accesses overlap, so together they count for no more than the whole buffer."""
    total = tidy(sum(counts))
    if isinstance(total, int):
        return min(total, size)
    return total if upper(total) <= size else as_index(max(counts, key=upper)).minimum(size)
