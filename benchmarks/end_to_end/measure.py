"""Runs one row in one library. Each call needs a process of its own."""

from __future__ import annotations

import importlib
import os
import statistics
import time
from dataclasses import dataclass

import numpy as np

from benchmarks.end_to_end.work import Work
from benchmarks.report import OURS
from benchmarks.rows import Array
from benchmarks.running import peak_resident_bytes

_WARM_UP = 3
_BURST = 8  # on a GPU, tokens come this many at a time


@dataclass(frozen=True)
class Outcome:
    """`values` are the first three losses, or an output."""

    values: Array
    seconds: float
    warm_up: list[float]
    peak_bytes: int


def prepare(work: Work) -> None:
    importlib.import_module("benchmarks.end_to_end.peers").save_weights(work)


def measure(work: Work, library: str) -> Outcome:
    for name in [
        "LOOM_CACHE_DIR",
        "TORCHINDUCTOR_CACHE_DIR",
        "TRITON_CACHE_DIR",
        "CUDA_CACHE_PATH",
    ]:
        os.environ[name] = str(work.folder / library / name)  # so that every cache is cold
    module = importlib.import_module(f"{__package__}.{'ours' if library == OURS else 'peers'}")
    module.start()
    idle = peak_resident_bytes()
    if work.row == "decode":
        values, moments = module.decoding(work)
        times, warm_up = (np.diff(moments[_WARM_UP::_BURST]) / _BURST).tolist(), []
    else:
        step = module.onnx(work) if work.row == "minilm" else module.training(work, library)
        values, times = [], []
        while len(times) < _WARM_UP + 5 or sum(times[_WARM_UP:]) < 0.5:
            start = time.perf_counter()
            value = step()
            times.append(time.perf_counter() - start)
            values += [value] * (len(values) < _WARM_UP)
        warm_up, times = times[:_WARM_UP], times[_WARM_UP:]
    peak = peak_resident_bytes() - idle if work.device == "CPU" else module.peak_device_bytes()
    return Outcome(np.asarray(values, np.float64), statistics.median(times), warm_up, peak)
