"""Reads a trace, and checks it so that the rest of the viewer can trust its numbers."""

from __future__ import annotations

from collections.abc import Iterable, Sized
from pathlib import Path

import msgspec

from loomgrad.extend import FileFormatError, LoomError
from loomgrad_viz import records
from loomgrad_viz.records import FORMAT_VERSION, Header, Launch, Phase, Record, Tables

_LONGEST_HEADER = 1 << 22


class Trace:
    def __init__(self, program: str) -> None:
        self.program = program
        self.tables = Tables()
        self.phases: list[Phase] = []
        self.launches: list[Launch] = []
        self.assembly: dict[str, str] = {}
        self.rule_totals: dict[int, tuple[int, int, float]] = {}
        self.is_full = False
        self._builds: dict[tuple[int | None, str], int] = {}
        self.build_of: list[int | None] = []
        """For each launch, the position among `phases` of its kernel's build."""

    def add(self, record: Record) -> None:
        match record:
            case Launch():
                self.launches.append(record)
                self.build_of.append(self._builds.get(_built_as(record)))
            case Tables():
                self._add_tables(record)
            case Phase():
                self._check_phase(record)
                if record.kernel is not None:
                    self._builds[_built_as(record)] = len(self.phases)
                self.phases.append(record)
            case records.Assembly():
                self.assembly[record.source] = record.text
            case records.RuleTotals(totals):
                _check("rule", [rule for rule, *_ in totals], self.tables.rules)
                self.rule_totals |= {total[0]: total[1:] for total in totals}
            case records.Full():
                self.is_full = True

    def _add_tables(self, new: Tables) -> None:
        tables = self.tables
        tables.kinds += new.kinds
        tables.lines += new.lines
        tables.rules += new.rules
        _check("kind", [node.kind for node in new.nodes], tables.kinds)
        _check("line", [node.line for node in new.nodes], tables.lines)
        for node in new.nodes:  # sources come first, so there is no cycle
            _check("node", node.sources, tables.nodes)
            tables.nodes.append(node)

    def _check_phase(self, phase: Phase) -> None:
        tables = self.tables
        for each in phase.passes:
            _check("node", (each.graph, each.result), tables.nodes)
            _check("node", [max(s.place, s.before, s.after) for s in each.steps], tables.nodes)
            _check("rule", [step.rule for step in each.steps], tables.rules)
        for use in phase.uses:
            _check("node", [value.node for value in use.stores + use.reads], tables.nodes)
            _check("line", use.lines, tables.lines)


def _built_as(record: Launch | Phase) -> tuple[int | None, str]:
    """The devices of one backend share a build."""
    return record.kernel, record.device.partition(":")[0]


def _check(what: str, numbers: Iterable[int | None], table: Sized) -> None:
    for number in numbers:
        if number is not None and number >= len(table):
            raise msgspec.ValidationError(f"there is no {what} {number}")


def read_trace(path: Path) -> Trace:
    try:
        with path.open("rb") as file:
            trace = Trace(_read_header(path, file.readline(_LONGEST_HEADER)).program)
            decoder = msgspec.json.Decoder(Record)
            for number, line in enumerate(file, 2):
                try:
                    trace.add(decoder.decode(line))
                except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                    raise FileFormatError(f"{path} is damaged at line {number}: {error}") from None
    except OSError as error:
        raise LoomError(f"cannot read {path}: {error.strerror}") from None
    return trace


def _read_header(path: Path, line: bytes) -> Header:
    try:
        header = msgspec.json.decode(line, type=Header)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise FileFormatError(f"{path} is not a loomgrad trace") from None
    if header.version != FORMAT_VERSION:
        raise FileFormatError(
            f"{path} has trace format {header.version}, and this viewer reads {FORMAT_VERSION}"
        )
    return header
