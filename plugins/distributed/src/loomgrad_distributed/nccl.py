"""Collectives by NCCL, straight between the buffers of GPUs.

They are queued on CUDA's default stream, which keeps its order with the backend's own. So the
host waits neither for the kernels before a collective nor for the collective itself.
"""

from __future__ import annotations

import atexit
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from loomgrad.extend import DeviceMemory
from loomgrad_distributed.ranks import DistributedError, Ranks

if TYPE_CHECKING:
    from loomgrad_distributed.steps import Collective

_DLPACK_CUDA = 2
_DEFAULT_STREAM = 0


def reaches(memory: DeviceMemory) -> bool:
    return _place(memory)[0] == _DLPACK_CUDA


def _place(memory: DeviceMemory) -> tuple[int, int, int]:
    """The kind of device, its number, and the address."""
    return memory.device.allocator.export(memory.handle) or (0, 0, 0)


def run(
    step: Collective, ranks: Ranks, result: DeviceMemory, operands: Sequence[DeviceMemory]
) -> None:
    try:
        from cuda.bindings import driver
        from nccl.bindings import nccl
    except ImportError as error:
        raise DistributedError(
            "collectives on CUDA need NCCL: pip install './plugins/distributed[nccl]' in a clone"
            " of loomgrad (nccl-cu12 for CUDA 12), or have them go through the host with"
            " init(nccl=False)"
        ) from error
    _, gpu, target = _place(result)
    driver.cuCtxPushCurrent(_context(driver, gpu))
    try:
        route = _communicator(nccl, ranks, result.device), _DEFAULT_STREAM
        nccl.group_start()  # all the operands go as one message
        for each in operands:
            _queue(nccl, step, _place(each)[2], target, min(each.nbytes, result.nbytes), route)
            target += each.nbytes
        nccl.group_end()
    except nccl.NCCLError as error:
        raise DistributedError(
            f"NCCL failed as rank {ranks.rank} {step.action}: {error}. NCCL_DEBUG=WARN says more."
            " Ranks that share a GPU need init(nccl=False)"
        ) from error
    finally:
        driver.cuCtxPopCurrent()


def _queue(
    nccl: Any, step: Collective, source: int, target: int, nbytes: int, route: tuple[Any, int]
) -> None:
    """`nbytes` is one rank's share of an array that is gathered or scattered."""
    if step.kind == "broadcast":
        nccl.broadcast(source, target, nbytes, nccl.DataType.Uint8, step.root, *route)
    elif step.kind == "all_gather":
        nccl.all_gather(source, target, nbytes, nccl.DataType.Uint8, *route)
    else:
        reduce = nccl.all_reduce if step.kind == "all_reduce" else nccl.reduce_scatter
        count, dtype = nbytes // step.dtype.itemsize, nccl.DataType[step.dtype.name.capitalize()]
        reduce(source, target, count, dtype, nccl.RedOp.Sum, *route)


@functools.cache
def _context(driver: Any, gpu: int) -> Any:
    """The primary context, which the backend has opened."""
    return driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(gpu)[1])[1]


@functools.cache
def _communicator(nccl: Any, ranks: Ranks, device: Any) -> Any:
    atexit.register(device.synchronize)  # the others may need this rank's last collective to end
    name = ranks.on_first("starts NCCL", lambda: bytes(nccl.get_unique_id()))
    return nccl.comm_init_rank(ranks.size, bytearray(name), ranks.rank)
