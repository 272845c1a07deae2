"""Writes the compiler's events to a trace. Each record is flushed, so a crash loses none."""

from __future__ import annotations

import multiprocessing
import os
import shlex
import sys
import threading
import time
import traceback
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from loomgrad import GlobalCounters
from loomgrad.backend import Kernel, UOp
from loomgrad.extend import (
    VIZ_FILE,
    Began,
    Built,
    Compiled,
    Ended,
    Event,
    Exited,
    Launched,
    Lowered,
    Passed,
    Recorded,
    Rewritten,
    Run,
    Searched,
    SpecError,
    Started,
    listing,
    rule_counts,
)
from loomgrad_viz import records
from loomgrad_viz.files import TraceFile
from loomgrad_viz.numbering import Numbering, printable
from loomgrad_viz.records import Function, Pass, Phase, Step
from loomgrad_viz.schedules import KnownStep, Scheduling

_MOST_LAUNCHES = 500_000

_locks: dict[int, threading.RLock] = {}  # by process, since a fork may copy one that is held
_recorders: dict[tuple[str, int], _Recorder] = {}


def record(event: Event) -> None:
    with _locks.setdefault(os.getpid(), threading.RLock()):
        if (key := (VIZ_FILE.value, os.getpid())) not in _recorders:
            if isinstance(event, Started | Exited) and not _is_a_run(event):
                return
            _recorders[key] = _Recorder(VIZ_FILE.value)
        _recorders[key].record(event)


def _is_a_run(event: Started | Exited) -> bool:
    """A command or a data loader's worker that compiled nothing must not hide the last trace."""
    has_failed = isinstance(event, Exited) and event.error is not None
    is_program = has_failed or "loomgrad.tensor" in sys.modules
    # A spawned worker has no parent yet while it imports the main module, under this name.
    is_spawning = sys.modules["__mp_main__"].__name__ == "__mp_main__"
    is_worker = is_spawning or multiprocessing.parent_process() is not None
    return is_program and not _recorders and not is_worker


@dataclass
class _Open:
    """A phase that has not ended, with what is remembered until it does."""

    phase: Phase
    scheduling: Scheduling
    instructions: dict[int, tuple[object, str]] = field(default_factory=dict)


class _Recorder:
    def __init__(self, name: str) -> None:
        self._file, self._start = TraceFile(name), time.perf_counter()
        self._numbers = Numbering()
        self._open: dict[int, list[_Open]] = {}  # by thread
        self._kernels: dict[Kernel, int] = {}
        self._tries: dict[int, int] = {}
        self._steps: dict[int, tuple[int, KnownStep]] = {}  # by `id`, with their uses' numbers
        self._places: dict[tuple[object, ...], int] = {}
        self._replays: WeakKeyDictionary[Run, int] = WeakKeyDictionary()
        self._launches = self._use_count = self._replay_count = 0
        program = printable(shlex.join(sys.argv))
        self._write(records.Header("loomgrad trace", records.FORMAT_VERSION, program, time.time()))

    def record(self, event: Event) -> None:
        if not self._file.is_open:
            return
        now = time.perf_counter() - self._start
        stack = self._open.setdefault(threading.get_ident(), [])
        match event:
            case Launched():
                self._launched(event, now)
            case Began(name, kernel):
                if name == "schedule":
                    self._numbers.forget_nodes()
                phase = Phase(name, now, kernel=self._kernel(kernel))
                stack.append(_Open(phase, Scheduling(phase, self._numbers, self._kernel)))
                if kernel is not None:
                    self._note(stack[-1], Passed("scheduled kernel", UOp.sink(*kernel.stores)))
            case Ended(_, error) if stack:
                self._end((ended := stack.pop()).phase, now, error)
                for known in ended.scheduling.steps:
                    self._steps[id(known.step)] = self._use_count, known
                    self._use_count += 1
            case Recorded(function, reason, line, obstacle):
                reason, obstacle = (text and printable(text) for text in (reason, obstacle))
                number = self._numbers.line(line)
                self._write(records.Recording(now, printable(function), reason, number, obstacle))
            case Exited(BaseException() as error):
                text = printable("".join(traceback.format_exception(error)))
                self._write(records.Crash(str(_message(error)), text))
            case Compiled(source=source, assembly=str(text)):
                self._write(records.Assembly(records.digest(source.text), text))
            case _ if stack:
                self._note(stack[-1], event)
            case Rewritten():
                self._end(Phase("rewrite", now, passes=[self._pass(event)]), now, event.error)

    def _launched(self, event: Launched, now: float) -> None:
        self._launches += 1
        if self._launches == _MOST_LAUNCHES + 1:
            self._write(records.Full())
        elif self._launches <= _MOST_LAUNCHES:
            launch = records.Launch(
                max(now - event.seconds, 0.0),
                event.seconds,
                event.device,
                printable(event.name),
                self._kernel(event.kernel),
                event.flops,
                event.nbytes,
                event.earlier,
                GlobalCounters.mem_used,
                self._place(event),
                self._replay(event.run),
            )
            self._write(launch)

    def _place(self, event: Launched) -> int | None:
        """None for a step that was scheduled before the trace began."""
        if event.run is None or id(event.step) not in self._steps:
            return None
        use, known = self._steps[id(event.step)]
        place = known.place(use, event.run, self._numbers)
        if (key := (use, *place.lines)) not in self._places:
            self._places[key] = len(self._places)
            self._write(place)
        return self._places[key]

    def _replay(self, run: Run | None) -> int | None:
        if run is None or run.replayed is None:
            return None
        if run not in self._replays:
            self._replays[run] = self._replay_count
            self._replay_count += 1
            self._write(records.Replay(printable(run.replayed)))
        return self._replays[run]

    def _note(self, current: _Open, event: Event) -> None:
        phase = current.phase
        current.scheduling.note(event)
        match event:
            case Passed(name, graph):
                phase.passes.append(Pass(name, self._numbers.node(graph)))
            case Rewritten():
                phase.passes.append(self._pass(event))
            case Lowered(program):
                text = "\n".join(listing(program.instructions))
                current.instructions[id(program.signature)] = program.signature, text
            case Searched(candidates, seconds, winner):
                phase.winner = len(phase.candidates) + winner
                phase.candidates += zip([c.template for c in candidates], seconds, strict=True)
            case Built(device, kernel, template, sources):
                phase.device, phase.template = device, template
                phase.kernel_class = type(kernel).__name__
                for source in sources:
                    head = source.signature
                    _, listed = current.instructions.get(id(head), (None, None))
                    phase.functions.append(
                        Function(head.name, head.groups, head.threads, source.text, listed)
                    )

    def _pass(self, log: Rewritten) -> Pass:
        node, fired = self._numbers.node, list(log.steps)
        if log.error is not None and log.last_try is not None:
            fired.append(log.last_try)
        steps = [
            Step(self._numbers.rule(rule.function), *map(node, nodes)) for rule, *nodes in fired
        ]
        result = None if log.result is None else node(log.result)
        return Pass(log.name, node(log.graph), steps, result, _message(log.error))

    def _kernel(self, kernel: Kernel | None) -> int | None:
        return None if kernel is None else self._kernels.setdefault(kernel, len(self._kernels))

    def _end(self, phase: Phase, now: float, error: BaseException | None) -> None:
        phase.seconds, phase.error = now - phase.start, _message(error)
        if isinstance(error, SpecError) and isinstance(error.node, UOp):
            phase.passes.append(Pass("refused", self._numbers.node(error.node), error=phase.error))
        self._write(phase)
        totals = [
            (number, count.tried, count.fired, count.seconds)
            for rule, count in list(rule_counts.items())
            if self._tries.get(number := self._numbers.rule(rule)) != count.tried
        ]
        if totals:
            self._tries |= {number: tried for number, tried, *_ in totals}
            self._write(records.RuleTotals(totals))

    def _write(self, record: records.Header | records.Record) -> None:
        rows = self._numbers.take_new_rows()
        self._file.write(b"".join(records.encode(each) + b"\n" for each in (rows, record) if each))


def _message(error: BaseException | None) -> str | None:
    return None if error is None else printable(f"{type(error).__name__}: {error}")
