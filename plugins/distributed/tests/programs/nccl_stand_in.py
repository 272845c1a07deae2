"""Runs checks with the CPU posing as a GPU, and with NCCL's functions written over MPI.

Work on the second stream is put off until the default stream waits for it, as a GPU might.
"""

import ctypes
import runpy
import sys
from collections import Counter

import numpy as np
from cuda.bindings import driver
from mpi4py import MPI
from nccl.bindings import nccl

from loomgrad_cpu.allocator import HostAllocator

mpi, contexts, calls = MPI.COMM_WORLD, [], Counter()
NAME = bytes(range(128))
SIDE = 7
group, side, events = None, [], {}


def at(address, count, dtype):
    kind = np.dtype(nccl.DataType(dtype).name.lower())
    return np.frombuffer((ctypes.c_char * (count * kind.itemsize)).from_address(address), kind)


def queued(function):
    def queue(*arguments):
        communicator, stream = arguments[-2:]
        assert (communicator, contexts) == ("communicator", ["primary"])
        calls[function.__name__] += 1
        if stream == SIDE:
            assert side.pop() == "waits for the kernels"
        else:
            assert (stream, any(side)) == (0, False)
        (side if stream else group).append(lambda: function(*arguments[:-2]))

    setattr(nccl, function.__name__, queue)


@queued
def all_reduce(source, target, count, dtype, op):
    assert op == nccl.RedOp.Sum
    mpi.Allreduce(at(source, count, dtype), at(target, count, dtype))


@queued
def reduce_scatter(source, target, count, dtype, op):
    assert op == nccl.RedOp.Sum
    mpi.Reduce_scatter_block(at(source, count * mpi.size, dtype), at(target, count, dtype))


@queued
def all_gather(source, target, count, dtype):
    mpi.Allgather(at(source, count, dtype), at(target, count * mpi.size, dtype))


@queued
def broadcast(source, target, count, dtype, root):
    at(target, count, dtype)[:] = mpi.bcast(at(source, count, dtype), root)


def group_start():
    global group
    group = []


def group_end():
    while group:
        group.pop(0)()


def create_event(flags):
    return 0, object()


def record(event, stream):
    events[event] = stream, len(side)
    return (0,)


def wait(stream, event, flags):
    recorded_on, length = events.pop(event)
    assert {stream, recorded_on} == {0, SIDE}
    if stream == SIDE:
        side.append("waits for the kernels")
    else:
        for work in filter(None, side[:length]):
            work()
        side[:length] = [None] * length
    return (0,)


def create_stream(flags, priority):
    assert (flags, priority) == (driver.CUstream_flags.CU_STREAM_NON_BLOCKING, -5)
    return 0, SIDE


def comm_init_rank(size, name, rank):
    assert (size, name, rank, contexts) == (mpi.size, NAME, mpi.rank, ["primary"])
    calls["comm_init_rank"] += 1
    return "communicator"


nccl.group_start, nccl.group_end, nccl.comm_init_rank = group_start, group_end, comm_init_rank
nccl.get_unique_id = lambda: nccl.UniqueId.from_buffer(bytearray(NAME))
driver.cuDeviceGet = lambda index: (0, index)
driver.cuDevicePrimaryCtxRetain = lambda device: (0, "primary")
driver.cuCtxPushCurrent, driver.cuCtxPopCurrent = contexts.append, contexts.pop
driver.cuEventCreate, driver.cuEventRecord, driver.cuStreamWaitEvent = create_event, record, wait
driver.cuEventDestroy, driver.cuCtxGetStreamPriorityRange = lambda _: (0,), lambda: (0, 0, -5)
driver.cuStreamCreateWithPriority = create_stream
HostAllocator.export = lambda self, handle: (2, 0, int(handle))

runpy.run_path(sys.argv.pop(1), run_name="__main__")
assert (len(calls), calls["comm_init_rank"], contexts, events) == (5, 1, [], {})
