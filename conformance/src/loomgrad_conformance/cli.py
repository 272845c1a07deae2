"""What the commands do."""

from __future__ import annotations

import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from loomgrad.extend import LoomError
from loomgrad_conformance.report import Outcome
from loomgrad_conformance.runner import run_suite, select
from loomgrad_conformance.scaffold import write_backend
from loomgrad_conformance.worker import Worker

_WITH_SOURCE = 3  # later failures show only their values
_SOURCE_LINES = 120


def conformance(arguments: Namespace) -> int:
    if arguments.list:
        with Worker(arguments.device, arguments.simulate) as worker:
            print(*select(worker.case_ids(arguments.quick), arguments.patterns), sep="\n")
        return 0
    if arguments.report and (arguments.report.is_dir() or not arguments.report.parent.is_dir()):
        raise LoomError(f"cannot write the report to {arguments.report}: not a file in a folder")

    def watch(outcomes: Iterator[Outcome], count: int) -> Iterator[Outcome]:
        failures = 0
        for outcome in tqdm(outcomes, total=count, unit="case", disable=None, leave=False):
            if outcome.status == "failed":
                failures += 1
                lines = _SOURCE_LINES if failures <= _WITH_SOURCE else 0
                with tqdm.external_write_mode():
                    print(outcome.explain(None if arguments.verbose else lines), "\n", flush=True)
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
        try:
            arguments.report.write_text(report.to_json(), encoding="utf-8")
        except OSError as error:
            raise LoomError(f"cannot write the report: {error}") from None
    return 0 if report.passed else 1


def fuzz(arguments: Namespace) -> int:
    counts: Counter[str] = Counter()
    with Worker(arguments.device, arguments.simulate) as worker:
        subject = worker.subject()
        if not subject.computes:
            raise LoomError(f"{subject.device} gives no values to check")
        start, seed = time.monotonic(), arguments.seed
        with tqdm(unit="program", total=arguments.count, disable=None, leave=False) as progress:
            while True:
                outcome = worker.run(f"programs/{seed}")
                counts[outcome.status] += 1
                if outcome.status == "failed":
                    progress.write(outcome.explain(most_lines=0) + "\n")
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


def new_backend(arguments: Namespace) -> int:
    folder = write_backend(arguments.name, Path())
    print(f"wrote {folder}. Next:\n  pip install -e ./{folder}")
    print(f"  loomgrad conformance --device {arguments.name.upper()} --quick")
    return 0
