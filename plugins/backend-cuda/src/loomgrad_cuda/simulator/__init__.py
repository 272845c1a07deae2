"""A small sm_80 or sm_90a on the host, which runs the same kernel text as the GPU."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from loomgrad.backend import DeviceError
from loomgrad_conformance.simulator import Dialect, Simulator
from loomgrad_cuda.simulator.hopper import HopperSimulator
from loomgrad_cuda.target import target_for

_MODELS = {"sm_80": ((8, 0), 163 << 10, Simulator), "sm_90a": ((9, 0), 227 << 10, HopperSimulator)}


def simulator() -> Simulator:
    if (arch := os.environ.get("LOOM_CUDA_SIMULATE") or "sm_80") not in _MODELS:
        raise DeviceError(f"LOOM_CUDA_SIMULATE={arch} is not valid: expected sm_80 or sm_90a")
    (capability, shared_bytes, kind), here = _MODELS[arch], Path(__file__).parent
    include = here.with_name("include")
    headers = here / "ptx.cuh", here / "hopper.cuh", include / "kernel.cuh", include / "tiles.cuh"
    target = target_for(capability, multiprocessors=4, shared_bytes=shared_bytes)
    # Each buffer keeps an allocation of its own, and so its guard pages.
    target = replace(target, divisible_memory=False)
    return kind(target, Dialect(headers, kernel_pattern=r"^(loom_\w*)\("))
