"""A small sm_80 on the host, which runs the same kernel text as the GPU."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from loomgrad_conformance.simulator import Dialect, Simulator
from loomgrad_cuda.target import target_for


def simulator() -> Simulator:
    here = Path(__file__).parent
    headers = here / "ptx.cuh", here.with_name("include") / "kernel.cuh"
    dialect = Dialect(headers, kernel_pattern=r"^(loom_\w*)\(")
    target = target_for((8, 0), multiprocessors=4, shared_bytes=163 << 10)
    # Each buffer keeps an allocation of its own, and so its guard pages.
    return Simulator(replace(target, divisible_memory=False), dialect)
