"""Collectives by MPI, on copies in the host's memory. This serves every device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import numpy.typing as npt

from loomgrad.extend import DeviceMemory
from loomgrad_distributed.ranks import Ranks

if TYPE_CHECKING:
    from loomgrad_distributed.steps import Collective

_MESSAGE_BYTES = 256 << 20
_Bytes: TypeAlias = npt.NDArray[np.uint8]


def run(
    step: Collective, ranks: Ranks, result: DeviceMemory, operands: Sequence[DeviceMemory]
) -> None:
    received = _received(step, ranks, _copied_out(operands), result.nbytes)
    result.device.allocator.copy_in(result.handle, received.data)


def start(
    step: Collective, ranks: Ranks, result: DeviceMemory, operands: Sequence[DeviceMemory]
) -> Callable[[], None]:
    """Exchanges in another thread, since MPI moves data only while it is being called."""
    work = functools.partial(_received, step, ranks, _copied_out(operands), result.nbytes)
    received = ranks.in_background(work)
    return lambda: result.device.allocator.copy_in(result.handle, received.result().data)


def _copied_out(operands: Sequence[DeviceMemory]) -> _Bytes:
    sent, at = np.empty(sum(each.nbytes for each in operands), np.uint8), 0
    for each in operands:
        each.device.allocator.copy_out(sent[at : at + each.nbytes].data, each.handle)
        at += each.nbytes
    return sent


def _received(step: Collective, ranks: Ranks, sent: _Bytes, nbytes: int) -> _Bytes:
    ranks.agree(f"{step.action}, through the host")
    received = sent if step.kind == "broadcast" else np.empty(nbytes, np.uint8)
    if sent.size:
        _exchange(step, ranks, sent, received)
    return received


def _exchange(step: Collective, ranks: Ranks, sent: _Bytes, received: _Bytes) -> None:
    """In pieces, since Open MPI 5 takes counts and displacements as 32-bit integers."""
    mpi, dtype = ranks.communicator, step.dtype.numpy
    # A row for each rank where the array is gathered or scattered, and otherwise one.
    length = min(len(sent), len(received))
    sent, received = sent.reshape(-1, length), received.reshape(-1, length)
    width = max(_MESSAGE_BYTES // max(len(sent), len(received)) // 8, 1) * 8  # whole elements
    for start in range(0, length, width):
        place = received[:, start : start + width]
        source, target = map(np.ascontiguousarray, (sent[:, start : start + width], place))
        match step.kind:
            case "all_reduce":
                mpi.Allreduce(source.view(dtype), target.view(dtype))
            case "reduce_scatter":
                mpi.Reduce_scatter_block(source.view(dtype), target.view(dtype))
            case "all_gather":
                mpi.Allgather(source, target)
            case "broadcast":
                mpi.Bcast(target, step.root)
        if target is not place:
            place[:] = target
