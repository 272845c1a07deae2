"""Joins the job that a launcher started, and takes this rank's share of its machine."""

from __future__ import annotations

import atexit
import faulthandler
import os
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from loomgrad import Device
from loomgrad_distributed.cores import share_cores
from loomgrad_distributed.ranks import DistributedError, Ranks, Rehearsal

_LAUNCHED = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_START_SECONDS = 300


class World(NamedTuple):
    """This process's number among all of the job's, and among those on its machine."""

    rank: int
    size: int
    local_rank: int
    local_size: int


@dataclass
class Job:
    ranks: Ranks
    uses_nccl: bool
    exchanges: int = 0


_job: Job | None = None


def job() -> Job:
    if _job is None:
        raise DistributedError("call loomgrad_distributed.init() first")
    return _job


def init(timeout: float = 1800.0, nccl: bool = True) -> World:
    """Joins the other ranks. Call it once, before any tensor is made.

    The default device becomes the one of this rank's local number, and an uncaught exception ends
    the whole job. `timeout` is how many seconds a rank waits for the others at a collective.
    Without `nccl`, CUDA buffers too go through the host, and so ranks can share a GPU.
    """
    global _job
    if _job is not None:
        raise DistributedError("init() has been called already")
    if not timeout > 0:
        raise ValueError(f"the timeout must be positive, not {timeout}")
    everyone, machine = _wait_for_every_rank_to_start(min(timeout, _START_SECONDS))
    for name in _LAUNCHED:
        if everyone.size == 1 and os.environ.get(name, "1") != "1":
            raise DistributedError(
                f"{name} is {os.environ[name]}, but MPI sees one process: start the job with the"
                " mpiexec of the MPI that mpi4py uses, or with srun's matching --mpi option"
            )
    _job = Job(Ranks(everyone, timeout), nccl)
    _end_together(_job.ranks)
    share_cores(machine)
    devices = Device.default_peers()  # Slurm may show each rank one GPU of its own
    Device.DEFAULT = devices[machine.rank % len(devices)]
    return World(everyone.rank, everyone.size, machine.rank, machine.size)


def rehearse(ranks: int) -> World:
    """In place of `init`: plays rank 0 of `ranks` on the NULL device, to size a step."""
    global _job
    if _job is not None:
        raise DistributedError("init() has been called already")
    if ranks < 1:
        raise ValueError(f"a job needs at least one rank, not {ranks}")
    _job, Device.DEFAULT = Job(Rehearsal(ranks), False), "NULL"
    return World(0, ranks, 0, ranks)


def _wait_for_every_rank_to_start(timeout: float) -> tuple[Any, Any]:
    """The communicators of all ranks, apart from any that the program uses, and of this machine."""
    # A launcher may not notice a rank that failed before MPI started, and no Python thread can
    # run during this wait. The traceback that ends it names this function.
    faulthandler.dump_traceback_later(timeout, exit=True, file=2)
    try:
        from mpi4py import MPI

        return MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _end_together(ranks: Ranks) -> None:
    show = sys.excepthook

    def show_and_abort(*exception: Any) -> None:
        try:
            print(f"rank {ranks.rank} of {ranks.size} failed:", file=sys.stderr)
            show(*exception)
        finally:
            ranks.abort()

    if ranks.size > 1:
        sys.excepthook = show_and_abort
        atexit.register(ranks.finish)
