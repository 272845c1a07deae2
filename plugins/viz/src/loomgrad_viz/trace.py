"""Reads a trace, and checks it so that the rest of the viewer can trust its numbers."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sized
from pathlib import Path

import msgspec

from loomgrad.extend import FileFormatError, LoomError
from loomgrad_viz import records
from loomgrad_viz.records import FORMAT_VERSION, Header, Launch, Phase, Record, Tables, Use

_LONGEST_HEADER = 1 << 22


class Trace:
    def __init__(self, header: Header) -> None:
        self.program, self.started = header.program, header.started
        self.identity = hashlib.sha256(records.encode(header))
        """Of the records that have been read, so that a page can tell one trace from another."""
        self.tables = Tables()
        self.phases: list[Phase] = []
        self.launches: list[Launch] = []
        self.assembly: dict[str, str] = {}
        self.rule_totals: dict[int, tuple[int, int, float]] = {}
        self.uses: list[tuple[int, int]] = []
        """The position of each use's phase, and its own in that."""
        self.places: list[records.Place] = []
        self.replays: list[str] = []
        self.recordings: list[records.Recording] = []
        self.crash: records.Crash | None = None
        self.is_full = self.is_cut = False
        self._namesakes: dict[str, dict[object, int]] = defaultdict(dict)
        self._builds: dict[tuple[int | None, str], int] = {}
        self.build_of: list[int | None] = []
        """For each launch, the position among `phases` of its kernel's build."""

    def add(self, record: Record) -> None:
        match record:
            case Launch():
                _check("place", [record.place], self.places)
                _check("replay", [record.replay], self.replays)
                self.launches.append(record)
                self.build_of.append(build := self._builds.get(_built_as(record)))
                owner = (record.kernel,) if build is None else build
                record.name = self._distinct(record.name, owner)
            case Tables():
                self._add_tables(record)
            case Phase():
                self._check_phase(record)
                if record.kernel is not None:
                    self._builds[_built_as(record)] = len(self.phases)
                for function in record.functions:
                    function.name = self._distinct(function.name, len(self.phases))
                self.uses += [(len(self.phases), at) for at in range(len(record.uses))]
                self.phases.append(record)
            case records.Place(use, lines):
                _check("use", [use], self.uses)
                _check("node", [node for node, _ in lines], self.tables.nodes)
                _check("line", [line for _, line in lines], self.tables.lines)
                self.places.append(record)
            case records.Replay(name):
                self.replays.append(name)
            case records.Recording():
                _check("line", [record.line], self.tables.lines)
                self.recordings.append(record)
            case records.Crash():
                self.crash = record
            case records.Assembly():
                self.assembly[record.source] = record.text
            case records.RuleTotals(totals):
                _check("rule", [rule for rule, *_ in totals], self.tables.rules)
                self.rule_totals |= {total[0]: total[1:] for total in totals}
            case records.Full():
                self.is_full = True

    def use(self, number: int) -> Use:
        phase, position = self.uses[number]
        return self.phases[phase].uses[position]

    def _distinct(self, name: str, owner: object) -> str:
        """A name has only a class and sizes, so later kernels that share it get numbers."""
        number = self._namesakes[name].setdefault(owner, len(self._namesakes[name]) + 1)
        return name if number == 1 else f"{name} #{number}"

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
        copies = [value for each in phase.partitions for value in each.copies]
        _check("node", [value.node for value in phase.refusals + copies], tables.nodes)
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
    """A last line that was not written to its end is left out."""
    try:
        with path.open("rb") as file:
            trace = Trace(_read_header(path, file.readline(_LONGEST_HEADER)))
            decoder = msgspec.json.Decoder(Record)
            for number, line in enumerate(file, 2):
                try:
                    trace.add(decoder.decode(line))
                    trace.identity.update(line)
                except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                    if line.endswith(b"\n"):
                        message = f"{path} is damaged at line {number}: {error}"
                        raise FileFormatError(message) from None
                    trace.is_cut = True
                    break
    except OSError as error:
        raise LoomError(f"cannot read {path}: {error.strerror}") from None
    return trace


def _read_header(path: Path, line: bytes) -> Header:
    if not line:
        raise FileFormatError(f"{path} is empty: was the disk full when it was recorded?")
    try:
        header = msgspec.json.decode(line, type=Header)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise FileFormatError(f"{path} is not a loomgrad trace") from None
    if not 1 <= header.version <= FORMAT_VERSION:
        raise FileFormatError(
            f"{path} has trace format {header.version}, but the newest known is {FORMAT_VERSION}"
        )
    return header
