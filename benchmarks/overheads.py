"""Times what the host spends around the kernels, and prints a Markdown table.

Run `python -m benchmarks.overheads`.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator

from benchmarks.full_size import training_step
from benchmarks.rows import FLOATS
from loomgrad import Context, Device, Tensor, TinyJit
from loomgrad_models.language.gpt2 import GPT2, GPT2Config

_IMPORT = (
    "import numpy, time; start = time.perf_counter(); import loomgrad;"
    " print(time.perf_counter() - start)"
)
_CALLS = 1000


def _import_seconds() -> float:
    """With cached bytecode, as an installed package has. The first run writes it."""
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        command = [sys.executable, "-c", _IMPORT]
        runs = [subprocess.check_output(command, env=variables) for _ in range(8)]
    return statistics.median(map(float, runs[1:]))


def _microseconds(call: Callable[[], object]) -> str:
    seconds = statistics.median(timeit.repeat(call, number=_CALLS, repeat=9)) / _CALLS
    return f"{seconds * 1e6:.1f} µs"


def _step_seconds(layers: int) -> float:
    """The host's whole time for a step of a new depth, on a device that computes nothing."""
    with Context(DEVICE="NULL"):
        step = training_step(GPT2(GPT2Config(n_layer=layers)), 2, 256)
        start = time.process_time()
        step()
        return time.process_time() - start


def _lines(device: str) -> Iterator[tuple[str, str]]:
    yield "`import loomgrad` after `import numpy`", f"{_import_seconds():.3f} s"
    a = Tensor([1.0] * 16, device=device).realize()
    yield (
        "`(a + a).realize()` on a small tensor, seen before, with no JIT",
        _microseconds(lambda: (a + a).realize()),
    )
    double = TinyJit(lambda x: x + x)
    yield "a replay of one small kernel", _microseconds(lambda: double(a))
    _step_seconds(3)  # builds the kernels, which all depths share
    for layers in (12, 120):
        seconds = _step_seconds(layers)
        yield (
            f"tracing, differentiating and scheduling an AdamW step of GPT-2 with {layers} layers",
            f"{seconds:.2f} s, {seconds / layers * 1e3:.0f} ms a layer",
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overheads", description=__doc__)
    parser.add_argument("--device", type=str.upper, choices=FLOATS, default="CPU")
    device = parser.parse_args().device
    print(f"{Device[device].info.description}.\n\n| Work | Time |\n| --- | ---: |")
    for work, figure in _lines(device):
        print(f"| {work} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
