"""Times factorisations and FFTs in float32 beside PyTorch's, and prints a Markdown table.

Run `python -m benchmarks.numerics [--device CUDA] [--seed N]`. Ours run under `TinyJit`. A failure
is raised when a result is read, so on a GPU only PyTorch waits for the device in each call.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import loomgrad
from benchmarks.measure import SPIN_SECONDS, mismatch
from benchmarks.rows import FLOATS, Array
from benchmarks.running import names_among
from loomgrad import Device, Tensor, TinyJit

_SIZES = 96, 256, 512, 1024
_TURNS, _SECONDS = 3, 0.1


class Row(NamedTuple):
    module: str
    operands: Callable[[Array], Sequence[Array]]
    """From a random square matrix."""
    sides: Callable[..., tuple[Array, Array]]
    """Two arrays that must agree, from the operands and then the results."""


def _positive(x: Array) -> list[Array]:
    return [x @ x.T / len(x) + np.eye(len(x))]


def _regular(x: Array) -> list[Array]:
    return [np.linalg.qr(x)[0] @ _positive(x)[0], x[0]]


_ROWS = {
    "cholesky": Row("linalg", _positive, lambda a, factor: (factor @ factor.T, a)),
    "solve": Row("linalg", _regular, lambda a, b, x: (a @ x, b)),
    "qr": Row("linalg", lambda x: [x], lambda a, q, r: (q @ r, a)),
    "eigh": Row("linalg", _positive, lambda a, values, v: (v * values @ v.T, a)),
    "svd": Row("linalg", lambda x: [x], lambda a, u, values, vt: (u * values @ vt, a)),
    "rfft": Row("fft", lambda x: [x], lambda a, y: (np.fft.irfft(y, len(a)), a)),
}


def _seconds(call: Callable[[], Any], wait: Callable[[], Any]) -> float:
    time.sleep(SPIN_SECONDS)
    times: list[float] = []
    while sum(times) < _SECONDS:
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _check(name: str, arrays: Sequence[Array], found: Any) -> None:
    results = found if isinstance(found, tuple) else [found]
    results = [(x.cpu() if isinstance(x, torch.Tensor) else x).numpy() for x in results]
    wide = [each.astype(np.result_type(each, np.float64)) for each in (*arrays, *results)]
    if failure := mismatch(*_ROWS[name].sides(*wide), 1e-3):
        raise SystemExit(f"{name}: {failure}")


def _measured(name: str, matrix: Array, device: str) -> list[float]:
    """Seconds for our first call, for a later one, and for PyTorch's."""
    row = _ROWS[name]
    arrays = [each.astype(np.float32) for each in row.operands(matrix)]
    ours, theirs = (getattr(getattr(each, row.module), name) for each in (loomgrad, torch))
    calls = [
        functools.partial(TinyJit(ours), *[Tensor(each, device).realize() for each in arrays]),
        functools.partial(theirs, *[torch.from_numpy(each).to(device.lower()) for each in arrays]),
    ]
    waits = Device[device].synchronize, getattr(torch, device.lower()).synchronize
    start = time.perf_counter()
    calls[0]()
    first = time.perf_counter() - start
    for call in calls:
        _check(name, arrays, [call() for _ in range(2)][-1])
    turns = [list(map(_seconds, calls, waits)) for _ in range(_TURNS)]
    return [first, *map(statistics.median, zip(*turns, strict=True))]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.numerics", description=__doc__)
    parser.add_argument("--device", type=str.upper, choices=FLOATS, default="CPU")
    parser.add_argument("--seed", type=int, help="move every size by up to a quarter")
    parser.add_argument("--rows", type=names_among(_ROWS), default=list(_ROWS))
    given = parser.parse_args()
    random = np.random.default_rng(given.seed or 0)
    torch.set_num_threads(Device["CPU"].target.cores)
    print(f"{Device[given.device].info.description}; PyTorch {torch.__version__}; medians.\n")
    print("| Function | Size | First call, s | loomgrad, ms | PyTorch, ms | Ratio |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name in given.rows:
        for usual in _SIZES:
            size = usual if given.seed is None else round(usual * random.uniform(0.75, 1.25))
            first, ours, theirs = _measured(
                name, random.standard_normal((size, size)), given.device
            )
            times = f"{first:.1f} | {ours * 1e3:.3g} | {theirs * 1e3:.3g} | {theirs / ours:.2f}"
            print(f"| {name} | {size} | {times} |", flush=True)


if __name__ == "__main__":
    main()
