"""Times loomgrad beside its peers, each in a process of its own, and prints a Markdown table."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks import report
from benchmarks.measure import Plan, Result, measure
from benchmarks.rows import FLOATS, FURTHER, ROWS, TUNED, Array
from benchmarks.running import hardware_of, level_the_field, names_among, new_process

_PEERS = [name for name in report.TITLES if name != report.OURS]


def _run(
    libraries: list[str], plan: Plan, expected: dict[str, list[Array]]
) -> Iterator[tuple[str, str, Result]]:
    """The libraries take turns at each row, so that a machine's drift falls on all alike."""
    with ExitStack() as stack:
        processes = {library: stack.enter_context(new_process()) for library in libraries}
        for row, wanted in expected.items():
            turns: dict[str, list[Result]] = {library: [] for library in libraries}
            for library in libraries * plan.rounds:
                if any(each.failure for each in turns[library]):
                    continue
                outcome = processes[library].submit(measure, library, row, plan, wanted)
                if error := outcome.exception():
                    traceback.print_exception(error.__cause__ or error)
                    failure = f"{type(error).__name__}: {error}".splitlines()[0]
                    turns[library].append(Result(failure=failure))
                    processes[library] = stack.enter_context(new_process())
                elif result := outcome.result():
                    turns[library].append(result)
            for library, results in turns.items():
                if results:
                    by_time = sorted(results, key=lambda each: each.milliseconds or 0)
                    yield (
                        library,
                        row,
                        results[-1] if results[-1].failure else by_time[len(results) // 2],
                    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", type=str.upper, choices=FLOATS, default="CPU")
    parser.add_argument("--rows", type=names_among(ROWS), default=[*TUNED], help=",".join(ROWS))
    about = "the further kinds of work: sorts, scatters and so on"
    parser.add_argument("--further", dest="rows", action="store_const", const=FURTHER, help=about)
    parser.add_argument(
        "--peers",
        type=names_among(_PEERS),
        default=_PEERS[:-1],
        help=f"{','.join(_PEERS)}, or none",
    )
    parser.add_argument("--seed", type=int, help="move every size by up to a quarter")
    parser.add_argument("--seconds", type=float, default=0.1, help="the length of a turn")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each library at each row")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    if not arguments.rows or arguments.rounds < 1:
        parser.error("there is nothing to run")

    plan = Plan(arguments.device, arguments.seed, arguments.seconds, arguments.rounds)
    level_the_field(plan.device)
    hardware = hardware_of(plan.device)
    expected = {name: ROWS[name].expected(plan.device, plan.seed) for name in arguments.rows}
    peers = [name for name in arguments.peers if name != "numpy" or plan.device == "CPU"]
    results: report.Results = {name: {} for name in expected}
    for library, row, result in _run([report.OURS, *peers], plan, expected):
        results[row][library] = result
        print(library, row, result.failure or f"{result.milliseconds:.4g} ms", file=sys.stderr)

    print(report.table(results, plan, hardware))
    if arguments.json:
        sizes = {name: ROWS[name].sizes(plan.device, plan.seed) for name in results}
        summary = {"version": 1, "kind": "kernels", "device": plan.device, "hardware": hardware}
        summary |= {"plan": plan, "sizes": sizes, "results": results}
        summary |= {"score": report.score(results)}
        arguments.json.write_text(json.dumps(summary, indent=1, default=dataclasses.asdict))
    return int(any(row[report.OURS].failure for row in results.values()))


if __name__ == "__main__":
    sys.exit(main())
