"""What the commands do."""

from __future__ import annotations

import sys
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from loomgrad.extend import LoomError
from loomgrad_conformance.report import Outcome
from loomgrad_conformance.runner import run_suite, select
from loomgrad_conformance.scaffold import write_backend
from loomgrad_conformance.worker import Worker

_WITH_SOURCE = 3  # later failures show only their values
_SOURCE_LINES = 120
_LOG_SECONDS = 10


class _Log:
    """Progress as lines, where stdout is a file: for each new tier, and every few seconds."""

    def __init__(self, unit: str, total: int | None) -> None:
        self._unit, self._of_total = unit, f" of {total}" if total else ""
        self._counts: Counter[str] = Counter()
        self._start = self._printed = time.monotonic()
        self._tier = ""

    def count(self, outcome: Outcome) -> None:
        self._counts[outcome.status] += 1
        now, tier = time.monotonic(), outcome.id.partition("/")[0]
        if not sys.stdout.isatty() and (tier != self._tier or now > self._printed + _LOG_SECONDS):
            self._tier, self._printed = tier, now
            done = f"{self._counts.total()}{self._of_total} {self._unit}"
            line = f"{done}, {self._counts['failed']} failed, {now - self._start:.0f} s"
            with tqdm.external_write_mode():
                print(f"{line}: {outcome.id}", flush=True)


def _check_report_path(path: Path | None) -> None:
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise LoomError(f"cannot write the report to {path}: not a file in a folder")


@contextmanager
def _writing_report() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoomError(f"cannot write the report: {error}") from None


def conformance(arguments: Namespace) -> int:
    if arguments.list:
        with Worker(arguments.device, arguments.simulate) as worker:
            print(*select(worker.case_ids(arguments.quick), arguments.patterns), sep="\n")
        return 0
    _check_report_path(arguments.report)

    def watch(outcomes: Iterator[Outcome], count: int) -> Iterator[Outcome]:
        failures, log = 0, _Log("cases", count)
        for outcome in tqdm(outcomes, total=count, unit="case", disable=None, leave=False):
            if outcome.status == "failed":
                failures += 1
                lines = _SOURCE_LINES if failures <= _WITH_SOURCE else 0
                with tqdm.external_write_mode():
                    print(outcome.explain(None if arguments.verbose else lines), "\n", flush=True)
            log.count(outcome)
            yield outcome

    report = run_suite(
        arguments.device,
        simulate=arguments.simulate,
        quick=arguments.quick,
        patterns=arguments.patterns,
        jobs=arguments.jobs,
        known_failures=arguments.known_failures,
        timeout=arguments.timeout,
        watch=watch,
    )
    print(report.summary())
    if arguments.report:
        with _writing_report():
            if inputs := report.write(arguments.report):
                print(f"the failures' inputs are in {inputs}")
    return 0 if report.passed else 1


def fuzz(arguments: Namespace) -> int:
    counts: Counter[str] = Counter()
    with Worker(arguments.device, arguments.simulate) as worker:
        subject = worker.subject()
        if not subject.computes:
            raise LoomError(f"{subject.device} gives no values to check")
        start, seed, log = time.monotonic(), arguments.seed, _Log("programs", arguments.count)
        with tqdm(unit="program", total=arguments.count, disable=None, leave=False) as progress:
            while True:
                outcome = worker.run(f"programs/{seed}")
                counts[outcome.status] += 1
                if outcome.status == "failed":
                    with tqdm.external_write_mode():
                        print(outcome.explain(most_lines=0), "\n", flush=True)
                log.count(outcome)
                progress.update()
                minutes = (time.monotonic() - start) / 60
                if counts.total() == arguments.count or not minutes < arguments.minutes:
                    break
                seed += 1
    print(
        f"{subject}; seeds {arguments.seed} to {seed} in {minutes:.1f} minutes: {counts['passed']}"
        f" passed, {counts['failed']} failed, {counts['unsupported']} discarded"
    )
    return 1 if counts["failed"] else 0


def bench(arguments: Namespace) -> int:
    # Late, since the other commands leave the device and the compiler to their workers.
    from loomgrad_conformance.bench import run_bench
    from loomgrad_conformance.session import open_device

    _check_report_path(arguments.report)
    subject = open_device(arguments.device, arguments.simulate)
    with tqdm(bar_format="measuring {desc} [{elapsed}]", disable=None, leave=False) as progress:

        def watch(what: str) -> None:
            progress.set_description_str(what)
            if not sys.stdout.isatty():
                with tqdm.external_write_mode():
                    print(f"measuring {what}", flush=True)

        results = run_bench(subject, arguments.patterns, arguments.seconds, watch)
    print(results.summary())
    if arguments.report:
        with _writing_report():
            arguments.report.write_text(results.to_json(), encoding="utf-8")
    return 0 if results.passed else 1


def new_backend(arguments: Namespace) -> int:
    folder = write_backend(arguments.name, Path(), arguments.workgroups)
    print(f"wrote {folder}. Next:\n  pip install -e ./{folder}")
    print(f"  loomgrad conformance --device {arguments.name.upper()} --quick")
    return 0
