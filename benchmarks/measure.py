"""Checks and times one row in one library. This runs in that library's own process."""

from __future__ import annotations

import faulthandler
import functools
import importlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.references import sample
from benchmarks.rows import ROWS, Array

# The greatest error allowed, as a share of the greatest expected value.
_TOLERANCE = {"CPU": 1e-4, "CUDA": 2e-2}
_BATCH_SECONDS = 0.004
SPIN_SECONDS = 0.15  # for which the last library's threads may still be spinning
_HUNG_SECONDS = 120


@dataclass(frozen=True)
class Plan:
    """What is the same for every row and library of a run."""

    device: str
    seed: int | None
    seconds: float
    rounds: int


@dataclass(frozen=True)
class Result:
    milliseconds: float | None = None
    failure: str | None = None
    version: str | None = None


@functools.lru_cache(maxsize=1)  # for the row's later turns
def _prepared(library: Any, row_name: str, plan: Plan) -> tuple[Callable[..., Any], list[Any]]:
    row = ROWS[row_name]
    operands = [library.upload(array, plan.device) for array in row.inputs(plan.device, plan.seed)]
    return library.prepare(library.OPERATIONS[row.operation]), operands


def measure(library_name: str, row_name: str, plan: Plan, expected: list[Array]) -> Result | None:
    """None if the library takes no part in the row."""
    faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
    library, row = importlib.import_module(f"benchmarks.libraries.{library_name}"), ROWS[row_name]
    if row.operation not in library.OPERATIONS:
        return None
    function, operands = _prepared(library, row_name, plan)
    result: Any = None

    def run(calls: int) -> float:
        nonlocal result
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*operands)
        library.wait(result, plan.device)
        return (time.perf_counter() - start) / calls

    seconds = _median(run, plan.seconds)
    faulthandler.cancel_dump_traceback_later()
    outputs = result if isinstance(result, tuple | list) else [result]
    for output, axis, wanted in zip(
        outputs[: len(expected)], row.sampled_axes, expected, strict=True
    ):
        part = library.download(output[(slice(None),) * axis + (sample(output.shape[axis]),)])
        compared = (part, wanted, _TOLERANCE[plan.device])
        if row.is_random:
            sizes = (np.abs(each.astype(np.float64)).mean(keepdims=True) for each in (part, wanted))
            compared = (next(sizes), next(sizes), 0.04)
        if failure := mismatch(*compared):
            return Result(failure=failure, version=library.version())
    return Result(milliseconds=seconds * 1e3, version=library.version())


def mismatch(found: Array, wanted: Array, tolerance: float) -> str | None:
    if found.shape != wanted.shape:
        return f"wrong shape: {found.shape} for {wanted.shape}"
    error = np.abs(found.astype(np.float64) - wanted).max() / np.abs(wanted).max()
    allowed = tolerance if wanted.dtype.kind == "f" else 0
    return None if error <= allowed else f"wrong result: off by {error:.2g} of the greatest value"


def _median(run: Callable[[int], float], seconds: float) -> float:
    """The median time of a call, over batches that are long enough to hide their final wait."""
    time.sleep(SPIN_SECONDS)
    run(3)  # compiles and records
    calls = 1
    while calls * run(calls) < _BATCH_SECONDS:
        calls *= 2
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        times.append(run(calls))
    return statistics.median(times)
