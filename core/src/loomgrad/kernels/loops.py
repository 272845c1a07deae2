"""Plain scalar loops: right for any kernel on any target, and the oracle for other templates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from loomgrad.codegen.accumulate import accumulate
from loomgrad.codegen.builder import Accumulator, Builder, kernel_name
from loomgrad.codegen.point import Point
from loomgrad.plugin.kernels import (
    Attention,
    FlashAttention,
    Kernel,
    Ranges,
    Reduction,
    Scan,
    Scatter,
)
from loomgrad.plugin.programs import Draft
from loomgrad.plugin.target import Target
from loomgrad.uop.args import Size
from loomgrad.uop.graph import TRUE, UOp, toposort
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import max_volume, volume, volume_hint
from loomgrad.uop.shapes import ceil_div, size_hint

_THREADS = 128
_WORK_FOR_A_GROUP = 1 << 14


def plain_loops(kernel: Kernel, target: Target) -> Draft:
    name = kernel_name(kernel)
    if isinstance(kernel, FlashAttention):
        kernel = _as_nested_sums(kernel)
    reductions = [node for node in kernel.nodes if node.op is Ops.REDUCE]
    serial: Ranges = ()
    if isinstance(kernel, Reduction):
        serial = kernel.columns
    elif isinstance(kernel, Scan):
        serial = kernel.prefix.src[1:]
    elif isinstance(kernel, Scatter):
        serial = kernel.ordered
    parallel = tuple(axis for axis in kernel.ranges if axis not in serial)
    work = volume_hint({*parallel, *serial, *(reductions[0].src[1:] if reductions else ())})
    b = builder_for(name, volume(parallel), work, target)
    with each_point(b, parallel) as point:
        point = _with_reductions(b, kernel.stores, point)
        running = b.accumulator(kernel.prefix) if isinstance(kernel, Scan) else None
        with b.loop(volume(serial)) as position:
            point = point.at(serial, position, TRUE)
            if running and isinstance(kernel, Scan):
                running.take(point(kernel.prefix.src[0]))
                point = point.knowing(kernel.prefix, running.get())
            store_at(b, kernel, point)
    return b.finish()


def store_at(b: Builder, kernel: Kernel, point: Point) -> None:
    stores = point.all(kernel.stores)
    if isinstance(kernel, Scatter) and kernel.combine is not None:
        memory, offset, gate, value = stores[0].src
        b.write(memory, offset, b.read(memory, offset, gate).alu(kernel.combine, value), gate)
    else:
        b.store_all(stores)


def builder_for(name: str, points: Size, work: int, target: Target) -> Builder:
    if target.has_workgroups:
        threads = min(_THREADS, target.max_threads, size_hint(points))
        return Builder(name, ceil_div(points, threads), threads)
    groups = min(size_hint(points), 4 * target.cores, work // _WORK_FOR_A_GROUP)
    return Builder(name, max(1, groups))


@contextmanager
def each_point(b: Builder, ranges: Ranges) -> Iterator[Point]:
    threads = b.groups * b.threads
    share = 1 if max_volume(ranges) <= threads else ceil_div(volume(ranges), threads)
    with b.loop(share) as step:
        position = (b.group * b.threads + b.thread) * share + step
        with b.when(position < volume(ranges)):
            yield Point().at(ranges, position, TRUE)


def _as_nested_sums(kernel: FlashAttention) -> Kernel:
    def along_keys(terms: UOp, op: Ops = Ops.ADD) -> UOp:
        return UOp(Ops.REDUCE, terms.dtype, (terms, kernel.keys), op)

    weight, written_out = kernel.score, {}
    if isinstance(kernel, Attention):
        row_max = written_out[kernel.row_max] = along_keys(kernel.score, Ops.MAX)
        powers = (kernel.score - row_max).alu(Ops.EXP)
        written_out[kernel.row_sum] = along_keys(powers)
        weight = kernel.kept.where(powers, 0) / written_out[kernel.row_sum]
    written_out[kernel.result] = along_keys(weight * kernel.value.cast(weight.dtype))
    return Kernel(kernel.ranges, UOp.sink(*kernel.stores).substitute(written_out).src)


def _with_reductions(b: Builder, roots: Sequence[UOp], point: Point) -> Point:
    """`point`, with the value of each reduction under `roots` that needs no further range."""
    known = point.known
    for node in toposort(roots, lambda node: node not in known):
        if node.op is Ops.REDUCE and node.ranges <= point.known.keys():
            point = point.knowing(node, _reduce(b, node, point))
    return point


def _reduce(b: Builder, reduction: UOp, point: Point) -> UOp:
    ranges, total = reduction.src[1:], b.accumulator(reduction)

    def take(step: UOp, accumulators: Sequence[Accumulator]) -> None:
        here = _with_reductions(b, reduction.src[:1], point.at(ranges, step, TRUE))
        accumulators[0].take(here(reduction.src[0]))

    accumulate(b, [total], volume(ranges), take)
    return total.get()
