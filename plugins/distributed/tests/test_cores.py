"""A rank's share of the cores, on a mocked machine with 8 cores of two hardware threads each."""

import math
import os
from types import SimpleNamespace

import pytest

from loomgrad import Context
from loomgrad.backend import THREADS
from loomgrad_distributed import cores

ALL = set(range(16))


@pytest.mark.parametrize(
    ("launcher", "bound", "ranks", "asked", "quota", "expected"),
    [
        ("OMPI_COMM_WORLD_SIZE", {0, 8}, 2, 0, math.inf, (ALL, 8)),
        ("OMPI_COMM_WORLD_SIZE", {0}, 2, 0, math.inf, (ALL, 8)),
        ("OMPI_COMM_WORLD_SIZE", {0, 8}, 2, 6, math.inf, (ALL, 6)),
        ("OMPI_COMM_WORLD_SIZE", {0, 8}, 2, 2, math.inf, ({0, 8}, 2)),
        ("OMPI_COMM_WORLD_SIZE", {0, 8}, 8, 0, math.inf, ({0, 8}, 2)),
        ("OMPI_COMM_WORLD_SIZE", {0, 1}, 2, 0, math.inf, ({0, 1}, 2)),
        ("SLURM_STEP_NUM_TASKS", {0}, 2, 0, math.inf, ({0}, 1)),
        ("PMI_SIZE", ALL, 2, 0, 6.5, (ALL, 3)),
    ],
)
def test_cores_and_threads(monkeypatch, launcher, bound, ranks, asked, quota, expected):
    def path(name):
        return SimpleNamespace(read_text=lambda: int(name.split("/")[5][3:]) % 8)

    def allgather(ours):
        return [ours] + [ours if ours == ALL else set()] * (ranks - 1)

    affinity = {0: bound, 1: ALL}
    monkeypatch.setattr(os, "environ", {launcher: str(ranks)})
    monkeypatch.setattr(os, "sched_getaffinity", affinity.__getitem__, raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", affinity.__setitem__, raising=False)
    monkeypatch.setattr(cores, "_launcher", lambda: 1)
    monkeypatch.setattr(cores, "Path", path)
    monkeypatch.setattr("loomgrad_cpu.quota.cpu_quota", lambda: quota)
    with Context(THREADS=asked):
        cores.share_cores(SimpleNamespace(size=ranks, allgather=allgather))
        assert (affinity[0], THREADS.value) == expected
