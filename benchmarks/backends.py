"""Times the shared kernels through several backends on one GPU, and prints a Markdown table.

Run `python -m benchmarks.backends [--seed N]`. The first column's results check the others'.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.libraries.loomgrad import OPERATIONS
from benchmarks.measure import mismatch
from benchmarks.rows import ROWS
from loomgrad import Device, Tensor, TinyJit

_COLUMNS = ("CUDA", "float32"), ("CL", "float32"), ("WEBGPU", "float32"), ("WEBGPU", "float16")
_SIZES = {
    "matmul": (3072, 3072, 3072),
    "conv": (32, 128, 56, 56, 128),
    "attention": (2, 16, 2048, 64),
    "matvec": (16384, 16384),
    "colsum": (32768, 4096),
    "softmax": (16384, 4096),
    "gather": (1000, 64, 64),
}
_TURNS, _CALLS = 5, 20


def _milliseconds(call: Callable[[], Any], device: str) -> float:
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    Device[device].synchronize()
    return (time.perf_counter() - start) / _CALLS * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backends", description=__doc__)
    parser.add_argument("--seed", type=int, help="move every size by up to a quarter")
    seed, devices = parser.parse_args().seed, [device for device, _ in _COLUMNS]
    print(f"{Device[devices[0]].info.description}; median milliseconds.\n")
    print("| Row | Sizes |", *[f"{', '.join(each)} |" for each in _COLUMNS], "CL / WEBGPU |")
    print("| --- | --- |" + " ---: |" * (len(_COLUMNS) + 1))
    for name, sizes in _SIZES.items():
        row, calls = dataclasses.replace(ROWS[name], cuda=sizes), []
        arrays = row.inputs("CUDA", seed)
        for device, dtype in _COLUMNS:
            given = [x if x.dtype == np.int32 else x.astype(dtype) for x in arrays]
            operands = [Tensor(each, device).realize() for each in given]
            calls.append(functools.partial(TinyJit(OPERATIONS[row.operation]), *operands))
        expected, *others = ([call() for _ in range(3)][-1].numpy() for call in calls)
        for found, (device, dtype) in zip(others, _COLUMNS[1:], strict=True):
            if failure := mismatch(found, expected, 1e-4 if dtype == "float32" else 2e-3):
                raise SystemExit(f"{name} on {device} in {dtype}: {failure}")
        turns = [list(map(_milliseconds, calls, devices)) for _ in range(_TURNS)]
        times = [statistics.median(each) for each in zip(*turns, strict=True)]
        cells = row.title, "×".join(map(str, row.sizes("CUDA", seed))), *[f"{x:.3g}" for x in times]
        print("|", *[f"{each} |" for each in cells], f"{times[1] / times[2]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
