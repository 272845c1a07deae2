"""Runs one row in one library. Each pair needs a process of its own."""

from __future__ import annotations

import functools
import importlib
import math
import os
import statistics
import time
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.end_to_end import onnx_runtime
from benchmarks.end_to_end.work import ONNX, Work
from benchmarks.measure import SPIN_SECONDS
from benchmarks.report import OURS
from benchmarks.rows import Array
from benchmarks.running import peak_resident_bytes

_WARM_UP = 3
_TURN_SECONDS = 0.5
_BURST = 8  # on a GPU, tokens come this many at a time
_MODULES = {OURS: "ours", "onnxruntime": "onnx_runtime"}
CACHES = ["LOOM_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"]


@dataclass(frozen=True)
class Outcome:
    """`seconds` is the median of a step or a token."""

    seconds: float = math.nan
    first_call_seconds: float | None = None
    first_three_seconds: float | None = None
    peak_bytes: int | None = None


def _module(library: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{_MODULES.get(library, 'peers')}")


def prepare(work: Work) -> None:
    """Writes the weights that all libraries load."""
    if work.row in ONNX:
        onnx_runtime.save_model(work)
    else:
        _module("transformers").save_weights(work)


def start(work: Work, library: str) -> None:
    """Does what is not timed, and so may overlap with other processes."""
    for name in CACHES:
        os.environ[name] = str(work.folder / library / name)  # so that every cache is cold
    _module(library).start()


@functools.cache  # for the later turns
def _prepared(work: Work, library: str) -> Any:
    module = _module(library)
    if work.decodes:
        return module.decoding(work)
    if work.row == "prompt":
        return module.prompting(work)
    return module.onnx(work) if work.row in ONNX else module.training(work, library)


def warm_up(work: Work, library: str) -> tuple[Outcome, Array]:
    """Also gives numbers that the libraries must agree on: the first three losses, or an output."""
    module, idle = _module(library), peak_resident_bytes()
    step, values, times = _prepared(work, library), [], []
    for _ in range(1 if work.decodes else _WARM_UP):
        begun = time.perf_counter()
        value = step()
        times.append(time.perf_counter() - begun)
        values.append(value[0] if work.decodes else value)
    take_turn(work, library)  # in which memory may still grow
    peak = peak_resident_bytes() - idle if work.device == "CPU" else module.peak_device_bytes()
    starts = (None, None) if work.decodes else (times[0], sum(times))
    return Outcome(math.nan, *starts, peak), np.asarray(values, np.float64)


def take_turn(work: Work, library: str) -> float:
    """The median seconds of a step or a token."""
    time.sleep(SPIN_SECONDS)
    step, times = _prepared(work, library), list[float]()
    if work.decodes:
        return float(np.median(np.diff(step()[1][_WARM_UP::_BURST]))) / _BURST
    while sum(times) < (0 if work.small else _TURN_SECONDS) or not times:
        begun = time.perf_counter()
        step()
        times.append(time.perf_counter() - begun)
    return statistics.median(times)
