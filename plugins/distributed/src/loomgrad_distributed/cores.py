"""Divides a machine's cores among its ranks."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path
from typing import Any

from loomgrad.backend import THREADS


def share_cores(machine: Any) -> None:
    """Ranks that the launcher has bound to the same cores, or to none, divide them."""
    if hasattr(os, "sched_getaffinity"):
        _undo_default_binding(machine.size)
        cores = os.sched_getaffinity(0)
    else:
        cores = set(range(os.cpu_count() or 1))
    sharers = sum(not cores.isdisjoint(theirs) for theirs in machine.allgather(cores))
    share = min(len(cores) / sharers, _quota() / machine.size)
    THREADS.value = THREADS.value or max(int(share), 1)


def _undo_default_binding(ranks: int) -> None:
    """Unasked, Open MPI binds each rank of a small job to one core, and leaves the rest idle."""
    cores = os.sched_getaffinity(0)
    if "OMPI_COMM_WORLD_SIZE" in os.environ and not 0 < THREADS.value <= len(cores):
        with contextlib.suppress(OSError):  # a sandbox may hide the topology or the launcher
            allowed = os.sched_getaffinity(_launcher())
            if _is_one_core(cores) and len(allowed) > ranks * len(cores):
                os.sched_setaffinity(0, allowed)


def _launcher() -> int:
    """The parent of this process group's leader, which may be a wrapper script."""
    status = Path(f"/proc/{os.getpgrp()}/stat").read_bytes()
    return int(status.rpartition(b")")[2].split()[1])


def _is_one_core(processors: set[int]) -> bool:
    """A core may have several hardware threads."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len(processors) == 1 or (
        len({Path(siblings.format(each)).read_text() for each in processors}) == 1
    )


def _quota() -> float:
    try:
        from loomgrad_cpu.quota import cpu_quota
    except ImportError:  # then no threads compute
        return math.inf
    return cpu_quota()
