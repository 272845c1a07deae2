"""Times whole models beside their peers, on the same weights, and prints a Markdown table.

Every cache starts cold. Peak memory is the device's, or on the CPU the growth of the process.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import statistics
import sys
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.end_to_end.measure import Outcome, prepare, start, take_turn, warm_up
from benchmarks.end_to_end.work import ONNX, PEERS, Work
from benchmarks.measure import mismatch
from benchmarks.report import OURS
from benchmarks.rows import FLOATS
from benchmarks.running import hardware_of, level_the_field, names_among, new_process

_TOLERANCE = {"CPU": 1e-3, "CUDA": 5e-2}
# An activation that rounds the other way moves all later ones. On the published int8 MiniLM, ONNX
# Runtime's own levels of optimisation differ by 0.03.
_ROW_TOLERANCE = {"minilm_int8": 0.1}
_ALL_PEERS = list(dict.fromkeys(name for names in PEERS.values() for name in names))
_AGREES = "agrees"


def _run(
    works: list[Work], peers: list[str], rounds: int
) -> Iterator[tuple[Work, str, Outcome | None, str]]:
    """Each row's outcome in each library, and the check on it. Only the start-ups overlap."""
    runs = [(w, name) for w in works for name in [OURS, *PEERS[w.row]] if name in [OURS, *peers]]
    with ExitStack() as stack:
        processes = {run: stack.enter_context(new_process()) for run in runs}
        started = {run: process.submit(start, *run) for run, process in processes.items()}
        with new_process() as process:
            prepared = {work: process.submit(prepare, work) for work in works}
        wait(started.values())
        for work in works:
            ready = {}
            for library in (name for each, name in runs if each is work):
                try:
                    prepared[work].result()
                    started[work, library].result()
                    ready[library] = (
                        processes[work, library].submit(warm_up, work, library).result()
                    )
                except Exception as error:
                    traceback.print_exception(error.__cause__ or error)
                    yield work, library, None, f"failed: {type(error).__name__}"
            # They take turns, so that a machine's drift falls on all alike.
            turns: dict[str, list[float]] = {library: [] for library in ready}
            for library in [*ready] * rounds:
                turns[library].append(
                    processes[work, library].submit(take_turn, work, library).result()
                )
            for library, (outcome, values) in ready.items():
                processes[work, library].shutdown()
                check = ""
                if library != OURS and OURS in ready:
                    tolerance = _ROW_TOLERANCE.get(work.row, _TOLERANCE[work.device])
                    check = mismatch(ready[OURS][1], values, tolerance) or _AGREES
                seconds = statistics.median(turns[library])
                yield work, library, dataclasses.replace(outcome, seconds=seconds), check


def _cells(outcome: Outcome | None, ours: Outcome | None) -> list[str]:
    if outcome is None:
        return [""] * 5
    starts = outcome.first_call_seconds, outcome.first_three_seconds
    return [
        f"{outcome.seconds * 1e3:.4g}",
        f"{outcome.seconds / ours.seconds:.2f}" if ours else "",
        *(f"{each:.2f}" if each else "" for each in starts),
        f"{outcome.peak_bytes / 1e6:,.0f}" if outcome.peak_bytes else "",
    ]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.end_to_end", description=__doc__)
    parser.add_argument("--device", type=str.upper, choices=FLOATS, default="CPU")
    parser.add_argument("--rows", type=names_among(PEERS), help=",".join(PEERS))
    parser.add_argument(
        "--peers",
        type=names_among(_ALL_PEERS),
        default=_ALL_PEERS,
        help=f"{','.join(_ALL_PEERS)}, or none",
    )
    parser.add_argument("--rounds", type=int, default=5, help="turns for each library at each row")
    parser.add_argument("--small", action="store_true", help="shrink the work, to try this program")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("there is nothing to run")
    offered = [row for row in PEERS if row not in ONNX or arguments.device == "CPU"]
    arguments.rows = list(dict.fromkeys(arguments.rows or offered))
    if not set(arguments.rows) <= set(offered):
        parser.error(f"{', '.join(ONNX)} are compared on the CPU only")
    return arguments


def main() -> int:
    arguments = _arguments()
    level_the_field(device := arguments.device)
    with new_process() as process:  # a child would inherit this process's peak memory
        hardware = process.submit(hardware_of, device).result()
    print(
        f"{hardware}; {FLOATS[device]}.\n\n"
        "| Row | Library | Median, ms | Time / ours | First call, s | First three, s | Peak MB"
        " | Check |\n| --- | --- | ---: | ---: | ---: | ---: | ---: | --- |"
    )
    results: dict[str, dict[str, Outcome]] = {row: {} for row in arguments.rows}
    summary: dict[str, Any] = {"version": 1, "kind": "models", "device": device}
    summary |= {"hardware": hardware, "small": arguments.small, "results": results}
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        works = [Work(row, device, arguments.small, Path(folder, row)) for row in results]
        for work in works:
            work.folder.mkdir()
        for work, library, outcome, check in _run(works, arguments.peers, arguments.rounds):
            if outcome is not None and check in ("", _AGREES):
                results[work.row][library] = outcome
            else:
                passed = False
            cells = [work.title, library, *_cells(outcome, results[work.row].get(OURS)), check]
            print(f"| {' | '.join(cells)} |", flush=True)
            if arguments.json:  # after each line, so that a run that is cut short leaves them
                arguments.json.write_text(json.dumps(summary, indent=1, default=dataclasses.asdict))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
