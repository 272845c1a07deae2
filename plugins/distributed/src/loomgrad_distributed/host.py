"""Collectives by MPI, on copies in the host's memory. This serves every device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from loomgrad.extend import DeviceMemory
from loomgrad_distributed.ranks import Ranks

if TYPE_CHECKING:
    from loomgrad_distributed.steps import Collective


def run(
    step: Collective, ranks: Ranks, result: DeviceMemory, operands: Sequence[DeviceMemory]
) -> None:
    allocator, mpi, dtype = result.device.allocator, ranks.communicator, step.dtype.numpy
    sent, start = np.empty(sum(each.nbytes for each in operands), np.uint8), 0
    for each in operands:
        allocator.copy_out(sent[start : start + each.nbytes].data, each.handle)
        start += each.nbytes
    received = sent if step.kind == "broadcast" else np.empty(result.nbytes, np.uint8)
    match step.kind:
        case "all_reduce":
            mpi.Allreduce(sent.view(dtype), received.view(dtype))
        case "reduce_scatter":
            mpi.Reduce_scatter_block(sent.view(dtype), received.view(dtype))
        case "all_gather":
            mpi.Allgather(sent, received)
        case "broadcast":
            mpi.Bcast(received, step.root)
    allocator.copy_in(result.handle, received.data)
