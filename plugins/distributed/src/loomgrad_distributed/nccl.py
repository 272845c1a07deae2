"""Collectives by NCCL, straight between the buffers of GPUs.

They are queued on CUDA's default stream, which keeps its order with the backend's own. So the
host waits neither for the kernels before a collective nor for the collective itself. One that
overlaps with kernels has a second stream, which events tie to the default one.
"""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
    with _on_gpu_of(result):
        _launch(step, ranks, result, operands, _DEFAULT_STREAM)


def start(
    step: Collective, ranks: Ranks, result: DeviceMemory, operands: Sequence[DeviceMemory]
) -> Callable[[], None]:
    """Queues it on a stream of its own. Kernels wait for it only after the function is called."""
    with _on_gpu_of(result) as driver:
        stream = _side_stream(driver, _place(result)[1])
        _wait_for(driver, stream, _mark(driver, _DEFAULT_STREAM))
        _launch(step, ranks, result, operands, stream)
        done = _mark(driver, stream)

    def finish() -> None:
        with _on_gpu_of(result):
            _wait_for(driver, _DEFAULT_STREAM, done)

    return finish


@contextmanager
def _on_gpu_of(memory: DeviceMemory) -> Iterator[Any]:
    try:
        from cuda.bindings import driver
        from nccl.bindings import nccl  # noqa: F401
    except ImportError as error:
        raise DistributedError(
            "collectives on CUDA need NCCL: pip install './plugins/distributed[nccl]' in a clone"
            " of loomgrad (nccl-cu12 for CUDA 12), or have them go through the host with"
            " init(nccl=False)"
        ) from error
    driver.cuCtxPushCurrent(_context(driver, _place(memory)[1]))
    try:
        yield driver
    finally:
        driver.cuCtxPopCurrent()


def _launch(
    step: Collective,
    ranks: Ranks,
    result: DeviceMemory,
    operands: Sequence[DeviceMemory],
    stream: int,
) -> None:
    from nccl.bindings import nccl

    ranks.agree(f"{step.action}, by NCCL")
    target = _place(result)[2]
    try:
        route = _communicator(nccl, ranks, result.device), stream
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


def _checked(outcome: tuple[Any, ...]) -> Any:
    if outcome[0]:
        raise DistributedError(f"the CUDA driver reports {outcome[0].name} in a collective")
    return outcome[-1]


def _mark(driver: Any, stream: int) -> Any:
    """An event after all that is queued on `stream`."""
    event = _checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    _checked(driver.cuEventRecord(event, stream))
    return event


def _wait_for(driver: Any, stream: int, event: Any) -> None:
    _checked(driver.cuStreamWaitEvent(stream, event, 0))
    _checked(driver.cuEventDestroy(event))  # the driver keeps it for as long as it must


@functools.cache
def _side_stream(driver: Any, gpu: int) -> int:
    """It keeps no order with the default stream, and goes first, since other ranks wait for it."""
    flags, highest = driver.CUstream_flags, _checked(driver.cuCtxGetStreamPriorityRange())
    return int(_checked(driver.cuStreamCreateWithPriority(flags.CU_STREAM_NON_BLOCKING, highest)))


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
