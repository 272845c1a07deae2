"""A few vectors times a matrix whose rows run along the sum, as in decoding a token.

Nothing is packed: the lanes lie along the sum, and each element of the matrix is read, and decoded
if it is quantised, on its way to the multiplier.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product

from loomgrad.backend import (
    TRUE,
    Accumulator,
    Builder,
    Contraction,
    Draft,
    Ops,
    Point,
    Proposal,
    Ranges,
    Reduction,
    Size,
    Target,
    UOp,
    accesses_in,
    accumulate,
    as_index,
    can_split,
    ceil_div,
    extent,
    kernel_name,
    lanes,
    max_volume,
    stride_of,
    upper,
    volume,
)
from loomgrad_cpu.kernels.quantised import Term
from loomgrad_cpu.kernels.simd import (
    clamped,
    group_count,
    shared_loops,
    sum_each,
    vector_count,
    width_for,
    work_in,
)

_MOST_VECTORS = 16
_TILE = 4  # its most rows and columns
_LONG_SUM = 1 << 14  # which is better split among threads, if the results are few
_SHORT_RUN, _LONGEST_BLOCK = 64, 256


def dot_products(kernel: Reduction | Contraction, target: Target) -> Iterator[Proposal]:
    """One proposal, if the kernel has this form."""
    few: Ranges = ()
    if isinstance(kernel, Contraction):
        few, many = sorted((kernel.m, kernel.n), key=max_volume)
        kernel = Reduction(kernel.ranges, kernel.stores, kernel.ranges, kernel.k, (kernel.product,))
    else:
        many = kernel.rows
    terms, width = [each.src[0] for each in kernel.reductions], width_for(kernel, target)
    if not many or not can_split(kernel) or max_volume(few) > _MOST_VECTORS:
        return
    loads = accesses_in(terms)
    fits = (
        len(terms) <= _TILE
        and all((each.arg, each.src[0].op) == (Ops.ADD, Ops.MUL) for each in kernel.reductions)
        and min(max_volume(many[-1:]), max_volume(kernel.reduced[-1:])) >= width
        and max_volume(kernel.reduced) >= 4 * width
        and (max_volume(many) >= width * target.cores or max_volume(kernel.reduced) <= _LONG_SUM)
        and all(stride_of(each, kernel.reduced[-1:]) in (0, 1) for each in loads)
        and any(many[-1] not in each.ranges and kernel.reduced[-1] in each.ranges for each in loads)
    )
    if fits:
        yield Proposal("cpu dots", (_Dots(kernel, few, many[-1], target).build(),))


def _block(reduced: Ranges, width: int, most: int) -> Ranges:
    """Short ranges at the end, to be unrolled so that a quantised block's layout folds away."""
    last = extent(reduced[-1])
    if not isinstance(last, int) or last % width or last > _SHORT_RUN:
        return ()
    blocks = (reduced[cut:] for cut in range(1, len(reduced)))
    fitting = (each for each in blocks if isinstance(size := volume(each), int) and size <= most)
    return next(fitting, reduced[-1:])


class _Dots:
    """A tile's columns lie far apart along `axis`, since memory is fastest in several long runs.

    Each column moves through a strip of results as wide as a vector, which are finished together.
    """

    def __init__(self, kernel: Reduction, few: Ranges, axis: UOp, target: Target) -> None:
        self.kernel, self.few, self.axis = kernel, few, axis
        self.width = width = width_for(kernel, target)
        self.outer = [each for each in kernel.rows if each not in (*few, axis)]
        self.rows = math.ceil(max_volume(few) / math.ceil(max_volume(few) / _TILE))
        strips, batch = vector_count([axis], width), max_volume(self.outer)
        self.unrolled = _block(kernel.reduced, width, _LONGEST_BLOCK // self.rows)
        products = [each.src[0] for each in kernel.reductions]
        self.terms = [Term(each, self.unrolled, width, self.rows, target) for each in products]
        fitting = min((target.vector_registers - 1) // (self.rows + 1), _TILE)
        fitting = min(fitting, 2 * _LONGEST_BLOCK // max_volume(self.unrolled)) // len(products)
        if self.rows > 1 and any(term.has_long_decoding for term in self.terms):
            fitting = 1  # which needs the registers that more columns would take
        self.columns = max(1, min(fitting, upper(strips), batch * upper(strips) // target.cores))
        self.apart = ceil_div(strips, self.columns)
        if isinstance(self.apart, int) and self.apart >= 32:
            self.apart |= 1  # runs that are a power of two apart compete for one bank of memory
        work = work_in(kernel, kernel.rows + kernel.reduced)
        self.b = Builder(kernel_name(kernel), group_count(batch * upper(self.apart), work, target))
        size = (max_volume(few) + self.rows) * self.columns * width * width
        self.sums = [self.b.local(each.dtype, size) for each in kernel.reductions]

    def build(self) -> Draft:
        b, kernel, width = self.b, self.kernel, self.width
        with shared_loops(b, self.outer, self.apart) as (point, strip):
            with b.loop(width) as lane, b.loop(ceil_div(volume(self.few), self.rows)) as down:
                self._tile(point, down * self.rows, strip, lane)
            with b.loop(volume(self.few)) as row, b.loop(self.columns) as column:
                here = point.at(self.few, row, TRUE)
                here = here.at([self.axis], (strip + column * self.apart) * width + lanes(width))
                for reduction, sums in zip(kernel.reductions, self.sums, strict=True):
                    lines = [b.read(sums, self._place(row, column, at)) for at in range(width)]
                    here = here.knowing(reduction, sum_each(lines))
                b.store_all(here.all(kernel.stores))
        return b.finish()

    def _place(self, row: UOp, column: Size, lane: Size) -> UOp:
        return ((row * self.columns + column) * self.width + lane) * self.width + lanes(self.width)

    def _tile(self, point: Point, top: UOp, strip: UOp, lane: UOp) -> None:
        b, width = self.b, self.width
        cells = [(top + row, at) for row in range(self.rows) for at in range(self.columns)]
        points = []
        for row, column in cells:
            position = (strip + self.apart * column) * width + lane
            points.append(clamped(clamped(point, self.few, row), [self.axis], position))
        totals = [b.accumulator(each, width) for _ in cells for each in self.kernel.reductions]
        self._sum(points, totals)
        places = [(sums, self._place(*cell, lane)) for cell in cells for sums in self.sums]
        for (sums, place), total in zip(places, totals, strict=True):
            b.write(sums, place, total.get())

    def _sum(self, points: list[Point], totals: list[Accumulator]) -> None:
        b, width, reduced = self.b, self.width, self.kernel.reduced
        cut = len(reduced) - max(len(self.unrolled), 1)
        size = as_index(volume(reduced[cut:]))
        stride = max(max_volume(self.unrolled), width)
        run = min(term.run for term in self.terms)

        def take(line: UOp, gate: UOp, start: UOp, into: Sequence[Accumulator]) -> None:
            lines = [each.at(reduced[:cut], line, TRUE) for each in points]
            for first in range(0, stride, run):
                positions = [start + first + at + lanes(width) for at in range(0, run, width)]
                runs = [[each.at(reduced[cut:], at, gate) for at in positions] for each in lines]
                for (places, term), total in zip(product(runs, self.terms), into, strict=True):
                    term.add_to(total, places, gate)

        def take_line(line: UOp, into: Sequence[Accumulator]) -> None:
            whole, rest = size.floordiv(stride).simplify(), size.floormod(stride).simplify()
            count = whole.arg if whole.op is Ops.CONST else whole
            accumulate(b, into, count, lambda step, sums: take(line, TRUE, step * stride, sums))
            if rest.vmax > 0:
                take(line, lanes(width) < rest, whole * stride, into)

        weight = upper(vector_count(reduced[cut:], width))
        accumulate(b, totals, volume(reduced[:cut]), take_line, weight)
