"""Writes the compiler's events to a trace. Each record is flushed, so a crash loses none."""

from __future__ import annotations

import functools
import os
import shlex
import sys
import threading
import time
from dataclasses import dataclass, field

from loomgrad import GlobalCounters
from loomgrad.backend import Kernel, Ops, UOp, toposort
from loomgrad.extend import (
    VIZ_FILE,
    Began,
    Built,
    Compiled,
    Copy,
    Ended,
    Event,
    Fused,
    FusionRefused,
    Invoke,
    Launched,
    Lowered,
    Passed,
    Rewritten,
    Scheduled,
    Searched,
    SpecError,
    listing,
    rule_counts,
)
from loomgrad_viz import records
from loomgrad_viz.files import create_trace
from loomgrad_viz.numbering import Numbering, printable
from loomgrad_viz.records import Function, Pass, Phase, Step, Use, Value

_MOST_LAUNCHES = 500_000

_locks: dict[int, threading.RLock] = {}  # by process, since a fork may copy one that is held


def record(event: Event) -> None:
    with _locks.setdefault(os.getpid(), threading.RLock()):
        _recorder(VIZ_FILE.value, os.getpid()).record(event)


@functools.cache
def _recorder(name: str, _process: int) -> _Recorder:
    return _Recorder(name)


@dataclass
class _Open:
    """A phase that has not ended, with what is remembered until it does."""

    phase: Phase
    reasons: dict[UOp, str] = field(default_factory=dict)
    instructions: dict[int, tuple[object, str]] = field(default_factory=dict)


class _Recorder:
    def __init__(self, name: str) -> None:
        self._file, self._start = create_trace(name), time.perf_counter()
        self._numbers = Numbering()
        self._open: dict[int, list[_Open]] = {}  # by thread
        self._kernels: dict[Kernel, int] = {}
        self._tries: dict[int, int] = {}
        self._launches = 0
        program = printable(shlex.join(sys.argv))
        self._write(records.Header("loomgrad trace", records.FORMAT_VERSION, program))
        print(f"recording a trace: loomgrad viz {shlex.quote(self._file.name)}", file=sys.stderr)

    def record(self, event: Event) -> None:
        now = time.perf_counter() - self._start
        stack = self._open.setdefault(threading.get_ident(), [])
        match event:
            case Launched():
                self._launched(event, now)
            case Began(name, kernel):
                stack.append(_Open(Phase(name, now, kernel=self._kernel(kernel))))
                if kernel is not None:
                    self._note(stack[-1], Passed("scheduled kernel", UOp.sink(*kernel.stores)))
            case Ended(_, error) if stack:
                self._end(stack.pop().phase, now, error)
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
                event.name,
                self._kernel(event.kernel),
                event.flops,
                event.nbytes,
                event.earlier,
                GlobalCounters.mem_used,
            )
            self._write(launch)

    def _note(self, current: _Open, event: Event) -> None:
        phase = current.phase
        match event:
            case Passed(name, graph):
                phase.passes.append(Pass(name, self._numbers.node(graph)))
            case Rewritten():
                phase.passes.append(self._pass(event))
            case FusionRefused(node, reason):
                current.reasons[node] = reason
            case Fused():
                phase.uses.append(self._use(event, current.reasons))
            case Scheduled(_, schedule):
                for position, step in enumerate(schedule.steps):
                    if isinstance(step, Copy | Invoke):
                        what = "copy" if isinstance(step, Copy) else step.name
                        phase.uses.insert(position, Use(what))
            case Lowered(program):
                text = "\n".join(listing(program.instructions))
                current.instructions[id(program.signature)] = program.signature, text
            case Searched(candidates, seconds):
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

    def _use(self, event: Fused, reasons: dict[UOp, str]) -> Use:
        def values(nodes: list[UOp]) -> list[Value]:
            usual = {Ops.PARAM: "it is an input"}
            return [
                Value(
                    self._numbers.node(node),
                    reasons.get(node) or usual.get(node.op, "it is a result, or needs a buffer"),
                )
                for node in nodes
            ]

        fused = toposort(event.stored, lambda node: node not in event.reads)
        reads = dict.fromkeys(each for node in fused for each in node.src if each in event.reads)
        lines = [line for line in dict.fromkeys(map(self._numbers.line, fused)) if line is not None]
        stores = values(list(event.stored))
        return Use("kernel", self._kernel(event.kernel), stores, values(list(reads)), lines)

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
        self._file.flush()


def _message(error: BaseException | None) -> str | None:
    return None if error is None else printable(f"{type(error).__name__}: {error}")
