"""The ceilings of memory: how fast a large buffer can be copied, and read."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from loomgrad import Device
from loomgrad.backend import Allocator, Builder, Ops, UOp, dtypes, lanes, reduce_lanes, scratch
from loomgrad.extend import OutOfMemoryError
from loomgrad_conformance.bench.probes import Probe, highest, threads_of, widths_of
from loomgrad_conformance.bench.results import Ceiling
from loomgrad_conformance.bench.timing import Timer, largest_buffer
from loomgrad_conformance.reference.tape import Values

_WORD = dtypes.int32
_FIRST_BYTES = 1 << 14
_FEWEST_GROUPS = 64


class _Pattern(NamedTuple):
    """A workgroup walks along several `streams` at once, and takes `turns` vectors from each."""

    groups: int
    streams: int
    turns: int
    threads: int
    width: int

    def offsets(self, b: Builder, turn: UOp) -> Iterator[UOp]:
        for stream in range(self.streams):
            row = (b.group * self.streams + stream) * self.turns + turn
            yield (row * self.threads + b.thread) * self.width + lanes(self.width)

    def __str__(self) -> str:
        return f"threads {self.threads}, lanes {self.width}, streams {self.streams} of {self.turns}"


def _patterns(size: int) -> list[_Pattern]:
    """Many threads keep enough loads in flight with short walks. One needs its prefetchers."""
    target, found = Device.default.target, []
    walks = (
        ((4, 1), (1, 1), (4, 16)) if target.has_workgroups else ((1, 4096), (4, 4096), (8, 4096))
    )
    for width, (streams, turns) in itertools.product(widths_of(target), walks):
        streams = min(streams, size // width)
        threads = min(threads_of(target), size // (width * streams))
        steps = size // (width * streams * threads)
        turns = max(min(turns, steps // _FEWEST_GROUPS), 1)
        found.append(_Pattern(steps // turns, streams, turns, threads, width))
    return list(dict.fromkeys(found))


def _copying(values: Values, pattern: _Pattern) -> Probe:
    output, source = (scratch(_WORD, values.size, number) for number in range(2))
    b = Builder("copying", pattern.groups, pattern.threads)
    with b.loop(pattern.turns) as turn:
        for at, value in [(at, b.read(source, at)) for at in pattern.offsets(b, turn)]:
            b.write(output, at, value)
    return Probe(str(pattern), 2 * values.nbytes, b, {source: values}, output, values)


def _reading(values: Values, pattern: _Pattern) -> Probe:
    groups, _, _, threads, width = pattern
    output, source = scratch(_WORD, groups * threads, 0), scratch(_WORD, values.size, 1)
    b = Builder("reading", groups, threads)
    total = b.register(_WORD, 0, width)
    with b.loop(pattern.turns) as turn:
        loaded = [b.read(source, at) for at in pattern.offsets(b, turn)]
        total.set(total.get() + functools.reduce(operator.add, loaded))
    b.write(output, b.group * threads + b.thread, reduce_lanes(total.get(), Ops.ADD, width))
    sums = np.einsum("gstl->gt", values.reshape(groups, -1, threads, width))
    return Probe(str(pattern), values.nbytes + sums.nbytes, b, {source: values}, output, sums)


def _words(nbytes: int) -> Values:
    """All different, since some devices compress what repeats."""
    return np.arange(nbytes // 4, dtype=np.int32) * np.int32(0x3C6EF35F)


def buffer_size(timer: Timer) -> int:
    """The bytes that the device copies in the time for a launch, up to the largest buffer."""

    def seconds_at(nbytes: int) -> float:
        values = _words(nbytes)
        return _copying(values, _patterns(values.size)[0]).seconds(timer.rough)

    return timer.grown(min(_FIRST_BYTES, largest_buffer()), largest_buffer(), seconds_at)


def bandwidths(nbytes: int, timer: Timer) -> tuple[int, list[Ceiling]]:
    """The buffers' size, which is less than `nbytes` if memory ran out, and the two ceilings."""
    try:
        return nbytes, _ceilings(_words(nbytes), timer)
    except MemoryError:
        if nbytes <= _FIRST_BYTES:
            raise OutOfMemoryError(f"there is no room for two buffers of {nbytes} bytes") from None
    return bandwidths(nbytes // 2, timer)


def _ceilings(values: Values, timer: Timer) -> list[Ceiling]:
    def rates(probes: list[Probe]) -> list[tuple[float, str]]:
        return [(each.amount / each.seconds(timer.best), each.description) for each in probes]

    patterns = _patterns(values.size)
    copies = [_copying(values, each) for each in patterns]
    copy = highest("copy", "bytes", [*rates(copies), *_by_allocator(copies[0], timer)])
    reads = rates([_reading(values, each) for each in patterns])
    return [copy, highest("read", "bytes", [*reads, (copy.rate / 2, "the reads of the copy")])]


def _by_allocator(probe: Probe, timer: Timer) -> Iterator[tuple[float, str]]:
    """A driver's own copy may have what no program can ask for, such as streaming stores."""
    allocator = Device.default.allocator
    if type(allocator).copy is not Allocator.copy:
        with probe.buffers() as handles:
            target, source = handles.values()
            copy = functools.partial(allocator.copy, target, source, probe.amount // 2)
            seconds = timer.best(copy, on_host=True)
        yield probe.amount / seconds, "Allocator.copy"
