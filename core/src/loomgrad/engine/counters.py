"""Running totals of the work done."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from loomgrad.dtype import dtypes
from loomgrad.uop.op import ALU, Ops
from loomgrad.uop.ranges import max_volume

if TYPE_CHECKING:
    from loomgrad.records.kernels import Kernel


@dataclass(slots=True)
class DeviceCounters:
    """One device's memory, and the bytes that it has exchanged with other devices."""

    mem_used: int = 0
    mem_peak: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0


class GlobalCounters:
    """Symbolic sizes count at their upper bounds. Time needs `VIZ=1`, or `DEBUG=2` and above."""

    kernel_count: ClassVar[int] = 0
    global_ops: ClassVar[int] = 0
    global_mem: ClassVar[int] = 0
    time_sum_s: ClassVar[float] = 0.0
    mem_used: ClassVar[int] = 0
    mem_peak: ClassVar[int] = 0
    devices: ClassVar[dict[str, DeviceCounters]] = {}

    @classmethod
    def reset(cls) -> None:
        """Zeroes the totals, and restarts `mem_peak` from `mem_used`."""
        cls.mem_peak = cls.mem_used
        for each in cls.devices.values():
            each.mem_peak, each.bytes_sent, each.bytes_received = each.mem_used, 0, 0
        cls.kernel_count, cls.global_ops, cls.global_mem, cls.time_sum_s = 0, 0, 0, 0.0


def work_of(kernel: Kernel) -> tuple[int, int]:
    """The arithmetic that a kernel does, and the least bytes that it must move."""
    flops = 0
    touched: dict[tuple[object, Ops], int] = {}
    for node in kernel.nodes:
        if node.op in (Ops.REDUCE, Ops.PREFIX):
            flops += max_volume(node.ranges.union(node.src[1:]))
        elif node.op in (Ops.AVERAGE, Ops.WEIGHTED):
            flops += 2 * max_volume(node.ranges.union(node.src[2:]))
        elif node.op in ALU and dtypes.index not in (node.dtype, node.src[0].dtype):
            flops += max_volume(node.ranges)
        elif node.op in (Ops.LOAD, Ops.STORE):
            memory = node.src[0]
            so_far = (
                touched.get((memory, node.op), 0) + max_volume(node.ranges) * memory.dtype.itemsize
            )
            touched[memory, node.op] = min(so_far, memory.arg.size * memory.dtype.itemsize)
    return flops, sum(touched.values())
