"""What the benchmarks' command lines and processes share."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor


def names_among(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [] if text == "none" else text.split(",")
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {','.join(choices)}")
        return names

    return parse


def level_the_field(device: str) -> None:
    """Leaves every library to use all cores, with no search and no TF32."""
    for name in ["OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OPENBLAS_NUM_THREADS"]:
        os.environ.pop(name, None)
    for name in ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "LOOM_THREADS"]:
        os.environ.pop(name, None)
    os.environ.update(LOOM_DEVICE=device, LOOM_BEAM="0", LOOM_ALLOW_TF32="0")
    os.environ.update(JAX_PLATFORMS=device.lower(), XLA_PYTHON_CLIENT_PREALLOCATE="false")


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def hardware_of(device: str) -> str:
    from loomgrad import Device  # late, so that the peers' processes do not load it

    return Device[device].info.description


def peak_resident_bytes() -> int:
    import resource  # late, since Windows lacks it and the kernel rows do without it

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
