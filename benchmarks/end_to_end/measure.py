"""Runs one row in one library. Each pair needs a process of its own."""

from __future__ import annotations

import importlib
import os
import statistics
import time
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from benchmarks.end_to_end import llama_cpp, onnx_runtime
from benchmarks.end_to_end.work import QUANTISED, Work
from benchmarks.report import OURS
from benchmarks.rows import Array
from benchmarks.running import peak_resident_bytes

_WARM_UP = 3
_FEWEST_STEPS, _SECONDS = 3, 2
_BURST = 8  # on a GPU, tokens come this many at a time
_MODULES = {OURS: "ours", "onnxruntime": "onnx_runtime", "llama.cpp": "llama_cpp"}
_CACHES = ["LOOM_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"]


@dataclass(frozen=True)
class Outcome:
    """`seconds` is the median of a step or a token."""

    seconds: float
    first_call_seconds: float | None = None
    first_three_seconds: float | None = None
    peak_bytes: int | None = None


def _module(library: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{_MODULES.get(library, 'peers')}")


def prepare(work: Work) -> None:
    """Writes the weights that all libraries load."""
    if work.row in QUANTISED:
        llama_cpp.save_gguf(work)
    elif work.row == "minilm":
        onnx_runtime.save_model(work)
    else:
        _module("transformers").save_weights(work)


def start(work: Work, library: str) -> None:
    """Does what is not timed, and so may overlap with other processes."""
    for name in _CACHES:
        os.environ[name] = str(work.folder / library / name)  # so that every cache is cold
    _module(library).start()


def measure(work: Work, library: str) -> tuple[Outcome, Array | None]:
    """Also gives numbers that the libraries must agree on: the first three losses, or an output."""
    module, idle = _module(library), peak_resident_bytes()
    if module is llama_cpp:  # which rounds its activations too, so its numbers differ
        return Outcome(llama_cpp.seconds_a_token(work)), None
    first_call = first_three = None
    if work.decodes:
        values, moments = module.decoding(work)
        times = (np.diff(moments[_WARM_UP::_BURST]) / _BURST).tolist()
    else:
        step = module.onnx(work) if work.row == "minilm" else module.training(work, library)
        values, times = [], []
        while len(times) < _WARM_UP + _FEWEST_STEPS or sum(times[_WARM_UP:]) < _SECONDS:
            begun = time.perf_counter()
            value = step()
            times.append(time.perf_counter() - begun)
            values += [value] * (len(values) < _WARM_UP)
        first_call, first_three, times = times[0], sum(times[:_WARM_UP]), times[_WARM_UP:]
    peak = peak_resident_bytes() - idle if work.device == "CPU" else module.peak_device_bytes()
    outcome = Outcome(statistics.median(times), first_call, first_three, peak)
    return outcome, np.asarray(values, np.float64)
