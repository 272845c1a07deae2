"""Times the manual's tile kernels beside our own, and prints a Markdown table.

Run `python -m benchmarks.tiles [--device CUDA]`. `LOOM_CUDA_ARCH=sm_80` leaves wgmma out.
"""

from __future__ import annotations

import argparse
import functools
import runpy
import statistics
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.libraries.loomgrad import OPERATIONS
from benchmarks.measure import mismatch
from benchmarks.rows import FLOATS, ROWS
from loomgrad import Device, Tensor, TinyJit

_TURNS, _CALLS = 15, 5
_KERNELS = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "tile_kernels.py"))
_PAIRS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "linear": (
        lambda x, w, b: (x @ w.T + b).relu(),
        lambda x, w, b: _KERNELS["linear_relu"](x, w.T, b),
    ),
    "attention": (
        lambda *given: OPERATIONS["attention"](*given).flatten(0, 1),
        lambda *given: _KERNELS["causal_attention"](*[each.flatten(0, 1) for each in given]),
    ),
}


def _turn(function: Callable[..., Any], operands: list[Tensor], device: str) -> None:
    for _ in range(_CALLS):
        function(*operands)
    Device[device].synchronize()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tiles", description=__doc__)
    parser.add_argument("--device", type=str.upper, choices=FLOATS, default="CPU")
    parser.add_argument("--seed", type=int, help="move every size by up to a quarter")
    given = parser.parse_args()
    print(f"{Device[given.device].info.description}; median milliseconds.\n")
    print("| Kernel | Sizes | Our own | In tiles | Ratio |\n| --- | --- | ---: | ---: | ---: |")
    for name, pair in _PAIRS.items():
        arrays = ROWS[name].inputs(given.device, given.seed)
        operands, functions = [Tensor(x, given.device) for x in arrays], [*map(TinyJit, pair)]
        own, tiled = (each(*operands).numpy().astype(np.float64) for each in functions)
        if failure := mismatch(tiled, own, 1e-4 if given.device == "CPU" else 2e-2):
            raise SystemExit(f"{name}: {failure}")
        calls = [functools.partial(_turn, each, operands, given.device) for each in functions]
        turns = [[timeit.timeit(each, number=1) for each in calls] for _ in range(_TURNS + 1)]
        ours, tiles = (statistics.median(x) / _CALLS * 1e3 for x in zip(*turns[1:], strict=True))
        sizes = "×".join(map(str, ROWS[name].sizes(given.device, given.seed)))
        print(f"| {name} | {sizes} | {ours:.4g} | {tiles:.4g} | {ours / tiles:.2f} |")


if __name__ == "__main__":
    main()
