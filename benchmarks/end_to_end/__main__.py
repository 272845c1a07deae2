"""Times whole models beside their peers, on the same weights, and prints a Markdown table.

Every cache starts cold. Peak memory is the device's, or on the CPU the growth of the process.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

from benchmarks.end_to_end.measure import Outcome, measure, prepare
from benchmarks.end_to_end.work import PEERS, Work
from benchmarks.measure import mismatch
from benchmarks.report import OURS
from benchmarks.rows import FLOATS
from benchmarks.running import hardware_of, level_the_field, names_among, new_process

_TOLERANCE = {"CPU": 1e-3, "CUDA": 5e-2}
_ALL_PEERS = list(dict.fromkeys(name for names in PEERS.values() for name in names))


def _lines(work: Work, peers: list[str]) -> Iterator[tuple[list[str], bool]]:
    """A line of the table for each library, and whether it ran and agrees with loomgrad."""
    ours: Outcome | None = None
    for library in [OURS, *(name for name in PEERS[work.row] if name in peers)]:
        try:
            if not any(work.folder.iterdir()):
                with new_process() as process:
                    process.submit(prepare, work).result()
            with new_process() as process:
                outcome = process.submit(measure, work, library).result()
        except Exception as error:
            traceback.print_exception(error.__cause__ or error)
            yield [work.title, library, *[""] * 5, f"failed: {type(error).__name__}"], False
            continue
        ours = outcome if library == OURS else ours
        fault = ours and mismatch(ours.values, outcome.values, _TOLERANCE[work.device])
        starts = [outcome.warm_up[0], sum(outcome.warm_up)] if outcome.warm_up else [0, 0]
        cells = [
            f"{outcome.seconds * 1e3:.4g}",
            f"{outcome.seconds / ours.seconds:.2f}" if ours else "",
        ]
        cells += [f"{each:.2f}" if each else "" for each in starts]
        check = fault or ("agrees" if ours and library != OURS else "")
        yield [work.title, library, *cells, f"{outcome.peak_bytes / 1e6:,.0f}", check], not fault


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.end_to_end", description=__doc__)
    parser.add_argument("--device", type=str.upper, choices=FLOATS, default="CPU")
    parser.add_argument("--rows", type=names_among(PEERS), help=",".join(PEERS))
    parser.add_argument(
        "--peers",
        type=names_among(_ALL_PEERS),
        default=_ALL_PEERS,
        help=f"{','.join(_ALL_PEERS)}, or none",
    )
    parser.add_argument("--small", action="store_true", help="shrink the work, to try this program")
    arguments = parser.parse_args()
    device, passed = arguments.device, True
    offered = [row for row in PEERS if row != "minilm" or device == "CPU"]
    if not set(rows := arguments.rows or offered) <= set(offered):
        parser.error("minilm is compared on the CPU only")

    level_the_field(device)
    with new_process() as process:  # a child would inherit this process's peak memory
        print(f"{process.submit(hardware_of, device).result()}; {FLOATS[device]}.\n")
    print(
        "| Row | Library | Median, ms | Time / ours | First call, s | First three, s | Peak MB"
        " | Check |\n| --- | --- | ---: | ---: | ---: | ---: | ---: | --- |"
    )
    for row in rows:
        with tempfile.TemporaryDirectory() as folder:
            work = Work(row, device, arguments.small, Path(folder))
            for cells, right in _lines(work, arguments.peers):
                print(f"| {' | '.join(cells)} |", flush=True)
                passed &= right
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
