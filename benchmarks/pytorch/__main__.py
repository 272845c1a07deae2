"""Times unchanged `transformers` models under `torch.compile`, and prints a Markdown table."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack
from pathlib import Path

from benchmarks.measure import mismatch
from benchmarks.pytorch.measure import BACKENDS, Start, start, take_turn
from benchmarks.pytorch.models import ROWS
from benchmarks.report import OURS
from benchmarks.rows import FLOATS
from benchmarks.running import hardware_of, level_the_field, names_among, new_process

_TOLERANCE = {"CPU": 2e-3, "CUDA": 5e-2}
Results = dict[str, tuple[float, Start]]


def _run(
    names: list[str], given: argparse.Namespace, folder: Path
) -> Iterator[tuple[str, Results]]:
    """Each row's median step and start under each backend. They take turns, against drift."""
    with ExitStack() as stack:
        runs = [(name, backend) for name in names for backend in (OURS, *given.peers)]
        processes, starts = {run: stack.enter_context(new_process()) for run in runs}, {}
        for run, process in processes.items():
            starts[run] = process.submit(start, *run, given.device, given.small, folder)
            wait([] if given.together else [starts[run]])
        wait(starts.values())
        for error in filter(None, (each.exception() for each in starts.values())):
            traceback.print_exception(error.__cause__ or error)
        for name in names:
            ready = [x for each, x in runs if each == name and not starts[name, x].exception()]
            turns: dict[str, list[float]] = {backend: [] for backend in ready}
            for backend in ready * given.rounds:
                turns[backend].append(processes[name, backend].submit(take_turn).result())
            yield name, {x: (statistics.median(turns[x]), starts[name, x].result()) for x in ready}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pytorch", description=__doc__)
    peers = [each for each in BACKENDS if each != OURS]
    parser.add_argument("--device", type=str.upper, choices=FLOATS, default="CPU")
    parser.add_argument("--rows", type=names_among(ROWS), default=[*ROWS], help=",".join(ROWS))
    parser.add_argument("--peers", type=names_among(peers), default=peers[:1], help=",".join(peers))
    parser.add_argument("--rounds", type=int, default=5, help="turns for each backend at each row")
    parser.add_argument(
        "--small", action="store_true", help="shrink the inputs, to try this program"
    )
    parser.add_argument(
        "--together",
        type=int,
        default=0,
        metavar="N",
        help="compile N rows at once, which is sooner but slows every first call",
    )
    return parser.parse_args()


def main() -> int:
    given = _arguments()
    level_the_field(given.device)
    with new_process() as process:
        print(f"{process.submit(hardware_of, given.device).result()}.\n")
    print("| Model | Work | Sizes | Backend | Median, ms | Time / ours | First call, s | Peak MB |")
    print("| --- | --- | --- | --- | ---: | ---: | ---: | ---: |")
    ratios: dict[str, list[float]] = {peer: [] for peer in given.peers}
    passed, count = True, max(given.together, 1)
    with tempfile.TemporaryDirectory() as folder:
        groups = (given.rows[at : at + count] for at in range(0, len(given.rows), count))
        for name, results in (row for each in groups for row in _run(each, given, Path(folder))):
            row, passed = ROWS[name], passed and len(results) > len(given.peers)
            sizes = "×".join(map(str, row.sizes[given.device]))
            title = f"{row.title} | {'training' if row.trains else 'inference'} | {sizes}"
            for backend, (seconds, begun) in results.items() if OURS in results else ():
                ours, own = results[OURS]
                wrong = mismatch(own.values, begun.values, _TOLERANCE[given.device])
                ratios.get(backend, []).append(seconds / ours)
                print(
                    f"| {title} | {backend} | {seconds * 1e3:.4g} | {seconds / ours:.2f}"
                    f" | {begun.seconds:.1f} | {begun.peak_bytes / 1e6:,.0f} |{wrong or ''}",
                    flush=True,
                )
                title, passed = "| |", passed and not wrong
    for peer, found in ratios.items():
        if found:
            print(
                f"\nOver {peer}: {statistics.geometric_mean(found):.2f}, at worst {min(found):.2f}"
            )
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
