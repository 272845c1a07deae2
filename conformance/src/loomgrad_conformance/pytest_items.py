"""The suite's cases as pytest items: unsupported ones are skipped, and known failures xfail."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any

import pytest

from loomgrad.extend import LoomError
from loomgrad_conformance.known_failures import judge, read_known_failures
from loomgrad_conformance.report import Subject
from loomgrad_conformance.worker import Worker

_SUBJECT = pytest.StashKey[Subject]()


class Suite(pytest.Collector):
    def collect(self) -> Iterator[pytest.Item]:
        options = self.config.option
        self.worker = Worker(options.conformance, options.conformance_simulate)
        self.config.add_cleanup(self.worker.close)
        try:
            self.config.stash[_SUBJECT] = self.worker.subject()
            every_id = self.worker.case_ids(quick=False)
            self.known = read_known_failures(options.conformance_known_failures, every_id)
        except LoomError as error:
            raise self.CollectError(str(error)) from None
        for case_id in self.worker.case_ids(options.conformance_quick):
            yield CaseItem.from_parent(self, name=case_id, suite=self)


class CaseItem(pytest.Item):
    def __init__(self, *, suite: Suite, **options: Any) -> None:
        super().__init__(**options)
        self.suite = suite

    def runtest(self) -> None:
        outcome = judge(self.suite.worker.run(self.name), self.suite.known)
        if outcome.status == "unsupported":
            pytest.skip(f"unsupported: {outcome.detail}")
        if outcome.status == "known failure":
            pytest.xfail(self.suite.known[self.name])
        if outcome.status == "failed":
            pytest.fail(outcome.explain(), pytrace=False)

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.name


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    if isinstance(collector, pytest.Session):
        name = f"conformance[{collector.config.option.conformance}]"
        report.result.append(Suite.from_parent(collector, name=name, nodeid=name))
    return report


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    if _SUBJECT in config.stash:
        terminalreporter.write_line(f"conformance of {config.stash[_SUBJECT]}")
