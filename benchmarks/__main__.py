"""Times loomgrad beside its peers, each in a process of its own, and prints a Markdown table."""

from __future__ import annotations

import argparse
import dataclasses
import json
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import report
from benchmarks.measure import Plan, Result, measure
from benchmarks.rows import FLOATS, ROWS, Array

_PEERS = [name for name in report.TITLES if name != report.OURS]


def _names(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [] if text == "none" else text.split(",")
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {','.join(choices)}")
        return names

    return parse


def _level_the_field(device: str) -> None:
    """Leaves every library to use all cores, with no search and no TF32."""
    for name in ["OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OPENBLAS_NUM_THREADS"]:
        os.environ.pop(name, None)
    for name in ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "LOOM_THREADS"]:
        os.environ.pop(name, None)
    os.environ.update(LOOM_DEVICE=device, LOOM_BEAM="0", LOOM_ALLOW_TF32="0")
    os.environ.update(JAX_PLATFORMS=device.lower(), XLA_PYTHON_CLIENT_PREALLOCATE="false")


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _run(
    library: str, plan: Plan, expected: dict[str, list[Array]]
) -> Iterator[tuple[str, Result]]:
    """Runs the rows in one process, and after a failure goes on in a new one."""
    waiting = list(expected)
    while waiting:
        with _process() as process:
            while waiting:
                row = waiting.pop(0)
                outcome = process.submit(measure, library, row, plan, expected[row])
                if error := outcome.exception():
                    traceback.print_exception(error.__cause__ or error)
                    yield row, Result(failure=f"{type(error).__name__}: {error}".splitlines()[0])
                    break
                if result := outcome.result():
                    yield row, result


def _hardware(device: str) -> str:
    from loomgrad import Device  # late, so that the peers' processes do not load it

    return Device[device].info.description


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", type=str.upper, choices=FLOATS, default="CPU")
    parser.add_argument("--rows", type=_names(ROWS), default=[*ROWS], help=",".join(ROWS))
    parser.add_argument(
        "--peers", type=_names(_PEERS), default=_PEERS, help=f"{','.join(_PEERS)}, or none"
    )
    parser.add_argument("--seed", type=int, help="move every size by up to a quarter")
    parser.add_argument("--seconds", type=float, default=0.3, help="time spent timing each cell")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    if not arguments.rows:
        parser.error("there are no rows to run")

    plan = Plan(arguments.device, arguments.seed, arguments.seconds)
    _level_the_field(plan.device)
    hardware = _hardware(plan.device)
    expected = {name: ROWS[name].expected(plan.device, plan.seed) for name in arguments.rows}
    peers = [name for name in arguments.peers if name != "numpy" or plan.device == "CPU"]
    results: report.Results = {name: {} for name in expected}
    for library in [report.OURS, *peers]:
        for row, result in _run(library, plan, expected):
            results[row][library] = result
            print(library, row, result.failure or f"{result.milliseconds:.4g} ms", file=sys.stderr)

    print(report.table(results, plan, hardware))
    if arguments.json:
        sizes = {name: ROWS[name].sizes(plan.device, plan.seed) for name in results}
        summary = {"version": 1, "hardware": hardware, "plan": plan, "sizes": sizes}
        summary |= {"results": results, "score": report.score(results)}
        arguments.json.write_text(json.dumps(summary, indent=1, default=dataclasses.asdict))
    return int(any(row[report.OURS].failure for row in results.values()))


if __name__ == "__main__":
    sys.exit(main())
