"""Runs the suite. The device is opened only in worker processes, never in the caller's."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path
from queue import LifoQueue
from typing import Any

from loomgrad.extend import LoomError
from loomgrad_conformance.known_failures import judge, read_known_failures
from loomgrad_conformance.report import Outcome, Report
from loomgrad_conformance.worker import Worker

_EXPLAINED = 5


def select(case_ids: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The ids of which a part matches one of the shell-style patterns; all if there is none."""
    chosen = set() if patterns else set(case_ids)
    for pattern in patterns:
        if not (found := [each for each in case_ids if fnmatchcase(each, f"*{pattern}*")]):
            raise LoomError(f"no case matches {pattern!r}: --list shows them all")
        chosen.update(found)
    return [each for each in case_ids if each in chosen]


def run_suite(
    device: str,
    *,
    simulate: bool = False,
    quick: bool = False,
    patterns: Sequence[str] = (),
    jobs: int = 1,
    known_failures: str | Path | None = None,
    timeout: float = 300,
    watch: Callable[[Iterator[Outcome], int], Iterable[Outcome]] = lambda outcomes, _: outcomes,
) -> Report:
    """`watch` is given the outcomes as they come, and their number, and passes them on."""
    start = time.perf_counter()
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(device, simulate, timeout)) for _ in range(jobs)]
        subject = workers[0].subject()
        known = read_known_failures(known_failures, set(workers[0].case_ids(quick=False)))
        case_ids = select(workers[0].case_ids(quick), patterns)
        idle: LifoQueue[Worker] = LifoQueue()
        for worker in reversed(workers):
            idle.put(worker)

        def run(case_id: str) -> Outcome:
            worker = idle.get()
            try:
                return judge(worker.run(case_id), known)
            finally:
                idle.put(worker)

        threads = ThreadPoolExecutor(jobs)
        stack.callback(threads.shutdown, cancel_futures=True)
        outcomes = list(watch(threads.map(run, case_ids), len(case_ids)))
    return Report(subject, quick, list(patterns), outcomes, round(time.perf_counter() - start, 1))


def assert_conforms(device: str, **options: Any) -> Report:
    """For a backend's own tests: takes the options of `run_suite`, and fails with the reasons."""
    report = run_suite(device, **options)
    if not report.passed:
        failures = report.having("failed")
        shown = [each.explain(most_lines=80) for each in failures[:_EXPLAINED]]
        named = [f"FAILED {each.id}" for each in failures[_EXPLAINED:]]
        raise AssertionError("\n".join([*shown, *named, report.summary()]))
    return report
