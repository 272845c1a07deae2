"""GEMV: a few vectors times a matrix that is contiguous along k, as in decoding a token.

Nothing is packed. Vectors run along k, and each element of the matrix is loaded, and dequantised if
need be, just before it is multiplied.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product

from loomgrad.backend import (
    TC,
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
    dtypes,
    extent,
    kernel_name,
    lanes,
    load,
    max_volume,
    scratch,
    size_hint,
    stride_of,
    upper,
    volume,
    volume_hint,
)
from loomgrad.kernels.simd import (
    balanced_size,
    block_length,
    clamped,
    group_count,
    length_hint,
    parallel_for,
    prefetch,
    vector_count,
    vector_width,
    work_in,
)
from loomgrad_cpu.dot_instructions import instruction_for
from loomgrad_cpu.kernels.integer_dot import WIDTH, IntegerDot
from loomgrad_cpu.kernels.lane_tables import IrregularError
from loomgrad_cpu.kernels.microkernel import horizontal_sums
from loomgrad_cpu.kernels.quantised import DotTerm
from loomgrad_cpu.target import Processor

_MAX_VECTORS = 16
_TASK_VECTORS = 32  # if a symbolic number is far above its hint
_TILE = 4  # the most rows, and the most columns, of a register tile
_LONG_SUM = 1 << 14  # a longer k is better split among threads, if the results are few
_FEWEST_COLUMNS = 32
_BLOCKS_PER_STEP = 8, 6, 4, 2
_STEP, _PART = 914, 915  # range numbers
_SHORT_RUN, _MAX_UNROLL = 64, 256


def propose_gemv(kernel: Reduction | Contraction, target: Target) -> Iterator[Proposal]:
    """One proposal, if the kernel has this form."""
    m: Ranges = ()
    if isinstance(kernel, Contraction):
        m, n = sorted((kernel.m, kernel.n), key=volume_hint)
        if kernel.product.dtype.is_int and volume_hint(m) > 2 and instruction_for(kernel, target):
            return  # dot instructions repay the packing
        kernel = kernel.as_reduction()
    else:
        n = kernel.rows
    terms, width = [each.src[0] for each in kernel.reductions], vector_width(kernel, target)
    if not n or not can_split(kernel) or volume_hint(m) > _MAX_VECTORS:
        return
    loads = accesses_in(terms)
    fits = (
        len(terms) <= _TILE
        and all((each.arg, each.src[0].op) == (Ops.ADD, Ops.MUL) for each in kernel.reductions)
        and min(length_hint(extent(axis)) for axis in (n[-1], kernel.reduced[-1])) >= width
        and volume_hint(kernel.reduced) >= 4 * width
        and (volume_hint(n) >= width * target.cores or volume_hint(kernel.reduced) <= _LONG_SUM)
        and all(stride_of(each, kernel.reduced[-1:]) in (0, 1) for each in loads)
        and any(n[-1] not in each.ranges and kernel.reduced[-1] in each.ranges for each in loads)
    )
    if fits and not m and _suits_integers(kernel, n[-1], target):
        with suppress(IrregularError):
            yield Proposal("cpu integer gemv", _IntegerGemv(kernel, n[-1], target).functions())
    if fits:
        yield Proposal("cpu gemv", (_Gemv(kernel, m, n[-1], target, width, _TILE).build(),))


def _suits_integers(kernel: Reduction, axis: UOp, target: Target) -> bool:
    """Converting a vector costs as much as a few of its products."""
    is_float = all(each.dtype is dtypes.float32 for each in kernel.reductions)
    is_long = isinstance(volume(kernel.reduced), int) and volume_hint([axis]) >= _FEWEST_COLUMNS
    return bool(TC.value) and is_float and is_long and Processor.of(target).has("avx2")


def _unrolled_ranges(reduced: Ranges, width: int, most: int) -> Ranges:
    """The short last ranges of k, unrolled so that a quantised block's indexing folds away."""
    last = extent(reduced[-1])
    if not isinstance(last, int) or last % width or last > _SHORT_RUN:
        return ()
    blocks = (reduced[cut:] for cut in range(1, len(reduced)))
    fitting = (each for each in blocks if isinstance(size := volume(each), int) and size <= most)
    return next(fitting, reduced[-1:])


class _Gemv:
    """A tile's columns are far apart along `axis`, since several long streams read memory fastest.

    Each column moves through a vector-wide strip of results, which share a horizontal sum and the
    epilogue.
    """

    def __init__(
        self, kernel: Reduction, m: Ranges, axis: UOp, target: Target, width: int, streams: int
    ) -> None:
        self.kernel, self.m, self.axis, self.width = kernel, m, axis, width
        self.outer = [each for each in kernel.rows if each not in (*m, axis)]
        self.rows = balanced_size(volume_hint(m), _TILE)
        self.height = min(max_volume(m), _TASK_VECTORS // self.rows * self.rows)
        strips, batch = vector_count([axis], width), volume(self.outer)
        self.unrolled = _unrolled_ranges(kernel.reduced, width, _MAX_UNROLL // self.rows)
        products = [each.src[0] for each in kernel.reductions]
        self.terms = [DotTerm(each, self.unrolled, width, self.rows, target) for each in products]
        fitting = min((target.vector_registers - 1) // (self.rows + 1), streams)
        fitting = min(fitting, 2 * _MAX_UNROLL // max_volume(self.unrolled)) // len(products)
        if self.rows > 1 and any(term.has_costly_dequantisation for term in self.terms):
            fitting = 1  # dequantising needs the other columns' registers
        typical = size_hint(strips)
        self.columns = max(1, min(fitting, typical, size_hint(batch) * typical // target.cores))
        self.spacing = ceil_div(strips, self.columns)
        if isinstance(self.spacing, int) and self.spacing >= 32:
            self.spacing |= 1  # a power of two would cause bank conflicts
        work = work_in(kernel, kernel.rows + kernel.reduced)
        groups = group_count(batch * self.spacing, work, target)
        self.b = Builder(kernel_name(kernel), groups)
        size = (self.height + self.rows) * self.columns * width * width
        self.sums = [self.b.local(each.dtype, size) for each in kernel.reductions]

    def build(self) -> Draft:
        b, kernel, width = self.b, self.kernel, self.width
        passes = 1 if self.height == max_volume(self.m) else ceil_div(volume(self.m), self.height)
        with parallel_for(b, self.outer, self.spacing) as (point, strip), b.loop(passes) as number:
            first = number * self.height
            rows = block_length(self.height, volume(self.m), first)
            with b.loop(width) as lane, b.loop(ceil_div(rows, self.rows)) as down:
                self._microkernel(point, first, down * self.rows, strip, lane)
            with b.loop(rows) as row, b.loop(self.columns) as column:
                here = point.at(self.m, first + row, TRUE)
                here = here.at([self.axis], (strip + column * self.spacing) * width + lanes(width))
                for reduction, sums in zip(kernel.reductions, self.sums, strict=True):
                    lines = [b.read(sums, self._offset(row, column, at)) for at in range(width)]
                    here = here.knowing(reduction, horizontal_sums(lines))
                b.store_all(here.all(kernel.stores))
        return b.finish()

    def _offset(self, row: UOp, column: Size, lane: Size) -> UOp:
        return ((row * self.columns + column) * self.width + lane) * self.width + lanes(self.width)

    def _microkernel(self, point: Point, first: UOp, top: UOp, strip: UOp, lane: UOp) -> None:
        b, width = self.b, self.width
        cells = [(top + row, at) for row in range(self.rows) for at in range(self.columns)]
        points = []
        for row, column in cells:
            position = (strip + self.spacing * column) * width + lane
            points.append(clamped(clamped(point, self.m, first + row), [self.axis], position))
        totals = [b.accumulator(each, width) for _ in cells for each in self.kernel.reductions]
        self._sum(points, totals)
        offsets = [(sums, self._offset(*cell, lane)) for cell in cells for sums in self.sums]
        for (sums, offset), total in zip(offsets, totals, strict=True):
            b.write(sums, offset, total.get())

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
                for (vectors, term), total in zip(product(runs, self.terms), into, strict=True):
                    term.add_to(total, vectors, gate)

        def take_line(line: UOp, into: Sequence[Accumulator]) -> None:
            whole, rest = size.floordiv(stride).simplify(), size.floormod(stride).simplify()
            count = whole.arg if whole.op is Ops.CONST else whole
            accumulate(b, into, count, lambda step, sums: take(line, TRUE, step * stride, sums))
            if rest.vmax > 0:
                take(line, lanes(width) < rest, whole * stride, into)

        weight = upper(vector_count(reduced[cut:], width))
        accumulate(b, totals, volume(reduced[:cut]), take_line, weight)


class _IntegerGemv(_Gemv):
    """One vector, which a first function converts to fixed point, times quantised weights."""

    def __init__(self, kernel: Reduction, axis: UOp, target: Target) -> None:
        block = kernel.reduced
        if max_volume(block) > _MAX_UNROLL:
            block = _unrolled_ranges(block, WIDTH, _MAX_UNROLL)
        lines = kernel.reduced[: len(kernel.reduced) - len(block)]
        products = tuple(each.src[0] for each in kernel.reductions)
        if lines and max_volume(block) <= 32:  # a register takes two such blocks
            count = max_volume(lines[-1:])
            size = next((each for each in _BLOCKS_PER_STEP if count % each == 0), 0)
            if size:
                step, part = UOp.range(count // size, _STEP), UOp.range(size, _PART)
                whole = UOp.sink(*products).substitute({lines[-1]: step * size + part})
                products, lines, block = whole.simplify().src, (*lines[:-1], step), (part, *block)
        self.dots = [IntegerDot(each, kernel.rows, axis, lines, block) for each in products]
        # With one stream, each of the vector's loads is an operand, and takes no register.
        super().__init__(kernel, (), axis, target, WIDTH, streams=1)
        vectors = dict.fromkeys(dot.activations for dot in self.dots)
        self.memories = {each: each.memories(number) for number, each in enumerate(vectors)}
        self.lines, self.is_unfit = lines, scratch(dtypes.int32, 1)

    def functions(self) -> tuple[Draft, Draft]:
        b = Builder(kernel_name(self.kernel, "fixed_point"))
        is_unfit = b.register(dtypes.int32, 0)
        for vector, memories in self.memories.items():
            vector.convert(b, memories, is_unfit)
        b.write(self.is_unfit, 0, is_unfit.get())
        return b.finish(), self.build()

    def _sum(self, points: list[Point], totals: list[Accumulator]) -> None:
        def take(line: UOp, into: Sequence[Accumulator]) -> None:
            for total, (point, dot) in zip(into, product(points, self.dots), strict=True):
                here = point.at(self.lines, line, TRUE)
                dot.add_to(total, here, self.memories[dot.activations])
                for ahead in dot.ahead:
                    prefetch(b, here(ahead))

        b, is_unfit = self.b, load(self.is_unfit, 0).ne(0)
        with b.when(is_unfit.logical_not()):
            accumulate(b, totals, volume(self.lines), take, self.dots[0].steps)
        with b.when(is_unfit):
            super()._sum(points, totals)
