"""Times bfloat16 and int8 products on the CPU, and prints a Markdown table.

Run `python -m benchmarks.narrow`. PyTorch has `torch._int_mm` for int8, and as many threads.
"""

from __future__ import annotations

import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch

from benchmarks.measure import mismatch
from loomgrad import Context, Device, Tensor, TinyJit

_SIZES = (1024, 1024, 1024), (1000, 777, 1111)
_TURNS, _SECONDS = 3, 0.15


def _calls(dtype: str, m: int, k: int, n: int) -> list[Callable[[], Any]]:
    """Ours with TC=0, ours, and PyTorch's. Each has been checked against float64."""
    exact, random = dtype == "int8", np.random.default_rng(0)
    kind = np.int8 if exact else ml_dtypes.bfloat16
    arrays = [(random.standard_normal(shape) * 20).astype(kind) for shape in ((m, k), (k, n))]
    wide = [torch.from_numpy(each.astype(np.float64)) for each in arrays]
    ours = [Tensor(each, "CPU").realize() for each in arrays]
    theirs = [each.to(getattr(torch, dtype)) for each in wide]
    product = TinyJit(lambda a, b: a.dot(b, "int32" if exact else None))
    calls = [
        Context(TC=0)(lambda: product(*ours)),
        lambda: product(*ours),
        lambda: (torch._int_mm if exact else torch.matmul)(*theirs),
    ]
    wanted = (wide[0] @ wide[1]).numpy().astype(np.int64 if exact else np.float64)
    for call in calls:
        if failure := mismatch(call().double().numpy(), wanted, 2**-8):
            raise SystemExit(f"{dtype}: {failure}")
    return calls


def _seconds(call: Callable[[], Any]) -> float:
    """One call may be the whole turn: without dot instructions, PyTorch takes seconds."""
    time.sleep(_SECONDS)  # the other library's threads stop spinning
    times: list[float] = []
    while sum(times) < _SECONDS:
        times.append(timeit.timeit(call, number=1))
    return statistics.median(times)


def main() -> None:
    torch.set_num_threads(Device["CPU"].target.cores)
    print(f"{Device['CPU'].info.description}; PyTorch {torch.__version__}; median milliseconds.\n")
    print("| Operands | Sizes | `TC=0` | loomgrad | PyTorch |\n| --- | --- | ---: | ---: | ---: |")
    for dtype in ("bfloat16", "int8"):
        for sizes in _SIZES:
            calls = _calls(dtype, *sizes)
            turns = [list(map(_seconds, calls)) for _ in range(_TURNS)]
            cells = [f"{statistics.median(each) * 1e3:.3g}" for each in zip(*turns, strict=True)]
            print("|", " | ".join([dtype, "×".join(map(str, sizes)), *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
