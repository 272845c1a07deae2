"""Moves lines between a kernel's arrays and its workspace, and shares them out among groups."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

from loomgrad.codegen.builder import Builder, lanes, shuffle, transpose
from loomgrad.codegen.claims import Array, NamedKernel
from loomgrad.codegen.point import Point
from loomgrad.kernels.fft.plans import Plan
from loomgrad.kernels.fft.workspaces import VectorWorkspace, Workspace
from loomgrad.kernels.workgroups import default_threads
from loomgrad.ops.fourier import Complex, factors, root
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import Target
from loomgrad.uop.args import Size
from loomgrad.uop.graph import TRUE, UOp, as_index
from loomgrad.uop.indexing import ranges_in
from loomgrad.uop.shapes import ceil_div, next_power_of_two, product, size_hint, upper

_GRAIN_SIZE = 1 << 16  # operations on vectors, below which waking a thread does not pay
_LONG = 1 << 11  # points, from which a few lines are better split, so as to fill the lanes
_CACHES = 5  # a workspace this far past the core's own cache still beats further kernels
_GROUP_POINTS = 1 << 11  # what a workgroup takes of short lines
_COALESCED_LINES = 8


class _Lines:
    """An array as lines along `axis`. A point is two floats, unless it is only a real part."""

    def __init__(self, array: Array, axis: int, is_complex: bool, is_packed: bool) -> None:
        self.array, self.is_complex, at = array, is_complex, array.at
        self.per_point = 2 if is_complex or is_packed else 1
        self.floats = upper(array.shape[axis]) * (1 + is_complex)
        end = len(at) - is_complex
        self.outer, self.inner = product(array.shape[:axis]), product(array.shape[axis + 1 : end])
        self._outer, self._own, self._inner, self._part = (
            ranges_in(each)
            for each in (at[:axis], at[axis : axis + 1], at[axis + 1 : end], at[end:])
        )

    def along(self, line: UOp, offset: UOp, gate: UOp) -> Point:
        """The floats at `offset` of one line."""
        point = Point().at((*self._outer, *self._inner), line, gate)
        return point.at((*self._own, *self._part), offset, gate)

    def across(self, outer: UOp, position: UOp, offset: UOp) -> tuple[Point, UOp]:
        """The floats at one position of neighbouring lines, and whether they are in range."""
        gate = (offset < as_index(self.inner * (1 + self.is_complex))).simplify()
        point = Point().at(self._outer, outer, TRUE).at(self._own, position, TRUE)
        return point.at((*self._inner, *self._part), offset, gate), gate


class _Transform:
    """The kernel of `fft`, or of `fft_stage`, whose result has its lines as rows."""

    def __init__(self, kernel: NamedKernel) -> None:
        (x,), y = kernel.operands, cast(Array, kernel.results[0])
        self.kernel, self.is_stage, given = kernel, kernel.name == "fft_stage", kernel.attributes
        axis, kind = given.get("axis", len(x.shape) - 3), given["kind"]
        self.plan = plan = Plan(given.get("n", x.shape[axis]), kind, x.dtype)
        self.source = _Lines(x, axis, kind != "real forward", plan.is_packed)
        self.result = _Lines(y, axis + self.is_stage, kind != "real inverse", plan.is_packed)
        self.count, self.name = self.source.outer * self.source.inner, f"fft_{plan.n}"

    def put(self, space: Workspace, start: UOp, floats: list[UOp]) -> None:
        """Takes the floats of the points from `start` on."""
        step, zero = self.source.per_point, floats[0].const_like(0)
        for at in range(0, len(floats), step):
            z = Complex(floats[at], floats[at + 1] if step == 2 else zero)
            self.plan.put(space, start + at // step, z)

    def get(self, space: Workspace, start: UOp, count: int, column: UOp) -> list[UOp]:
        """`count` floats of the points from `start` on. `column` is the line's, for a stage."""
        plan, step, floats = self.plan, self.result.per_point, []
        for at in range(count // step):
            z = plan.get(space, start + at, self.kernel.attributes.get("scale", 1))
            if self.is_stage:  # as two factors, each of which serves several points
                n = plan.n * upper(self.source.inner)
                z *= root(column * start, n, plan.sign, plan.dtype)
                z = z * root(column * at, n, plan.sign, plan.dtype) if at else z
            floats += [z.real, z.imag][:step]
        return floats

    def load(self, point: Point) -> UOp:
        return point(self.source.array.node)

    def store(self, b: Builder, point: Point, gate: UOp, value: UOp) -> None:
        b.store_all(self.kernel.store_at(0, point, gate, value))


def fft_proposals(kernel: NamedKernel, target: Target) -> Iterator[Proposal]:
    t = _Transform(kernel)
    plan, itemsize = t.plan, t.plan.dtype.itemsize
    width = target.vector_bytes // itemsize
    if not target.has_workgroups and width > 1:
        room = min(target.local_bytes, _CACHES * target.cache_bytes) // itemsize
        is_few = 2 * size_hint(t.count) <= width and plan.n > _LONG and not t.is_stage
        is_better_split = is_few and factors(plan.points)[0] >= width
        if VectorWorkspace.floats(width, plan.slots) <= room and not is_better_split:
            yield Proposal("fft in lanes", (plan.table_function(1), _in_lanes(t, width)))
    elif most := target.local_bytes // itemsize // Workspace.floats(1, plan.slots):
        wanted = max(_GROUP_POINTS // plan.size, 1 if t.source.inner == 1 else _COALESCED_LINES)
        lines = min(most, wanted, ceil_div(size_hint(t.count), target.cores))
        butterflies = lines * plan.size // max(plan.radices, default=1)
        threads = min(default_threads(target), max(next_power_of_two(butterflies), 32))
        yield Proposal("fft", (plan.table_function(threads), _in_workgroups(t, lines, threads)))


def _in_workgroups(t: _Transform, lines: int, threads: int) -> Draft:
    b = Builder(t.name, ceil_div(t.count, lines), threads)
    space = Workspace(b, t.plan.dtype, lines, t.plan.slots)

    def visit(side: _Lines) -> Iterator[tuple[UOp, UOp, UOp, list[Point]]]:
        with space.each(side.floats // side.per_point, across=side.inner != 1) as (at,):
            line, step = b.group * lines + space.line, side.per_point
            gate = (line < as_index(t.count)).simplify()
            yield at, line, gate, [side.along(line, at * step + part, gate) for part in range(step)]

    for at, _, _, points in visit(t.source):
        t.put(space, at, [*map(t.load, points)])
    t.plan.run(space)
    for at, line, gate, points in visit(t.result):
        floats = t.get(space, at, len(points), line.floormod(t.source.inner))
        for point, value in zip(points, floats, strict=True):
            t.store(b, point, gate, value)
    return b.finish()


def _in_lanes(t: _Transform, width: int) -> Draft:
    """Neighbouring columns are lanes as they lie. Rows are transposed in registers."""
    source, result = t.source, t.result
    has_columns = t.is_stage or 2 * size_hint(source.inner) > width
    outer, inner = (source.outer, source.inner) if has_columns else (1, t.count)
    per_outer = ceil_div(inner, width)
    batches: Size = outer * per_outer
    per_group = min(ceil_div(_GRAIN_SIZE, max(t.plan.work, 1)), max(size_hint(batches), 1))
    b = Builder(t.name, ceil_div(batches, per_group))
    space = VectorWorkspace(b, t.plan.dtype, width, t.plan.slots)
    with b.loop(per_group) as turn, b.when((batch := b.group * per_group + turn) < batches):
        above, first = batch.floordiv(per_outer), batch.floormod(per_outer) * width
        rows = [
            (above * inner + first + at, (first + at < inner).simplify()) for at in range(width)
        ]
        if has_columns:
            _load_columns(t, space, above, first)
        else:
            _load_rows(t, space, [row.minimum(t.count - 1) for row, _ in rows])
        t.plan.run(space)
        if has_columns and not t.is_stage:
            _store_columns(t, space, above, first)
        else:
            for start, count in _tiles(b, result.floats, width):
                floats = t.get(space, start.floordiv(result.per_point), count, first + lanes(width))
                lines = transpose(floats + floats[:1] * (width - count), width)
                for (row, gate), line in zip(rows, lines, strict=True):
                    part = line if count == width else shuffle(line, line, range(count), width)
                    t.store(b, result.along(row, start + lanes(count), gate), gate, part)
    return b.finish()


def _tiles(b: Builder, floats: int, width: int) -> Iterator[tuple[UOp, int]]:
    """Yields a start and a count: in a loop over whole vectors, and for each narrower one left."""
    if whole := floats // width:
        with b.loop(whole) as step:
            yield step * width, width
    while width := width // 2:
        if floats & width:
            yield as_index(floats & -2 * width), width


def _load_rows(t: _Transform, space: Workspace, rows: list[UOp]) -> None:
    width = space.lines
    for start, count in _tiles(space.b, t.source.floats, width):
        lines = [t.load(t.source.along(row, start + lanes(count), TRUE)) for row in rows]
        if 1 < count < width:
            lines = [shuffle(x, x, [at % count for at in range(width)], count) for x in lines]
        t.put(space, start.floordiv(t.source.per_point), transpose(lines, width)[:count])


def _columns(side: _Lines, above: UOp, first: UOp, at: UOp, width: int) -> list[tuple[Point, UOp]]:
    """The vectors that hold a point of each lane: two interleaved ones, if it is complex."""
    if side.is_complex:
        return [side.across(above, at, first * 2 + half + lanes(width)) for half in (0, width)]
    step = side.per_point
    return [side.across(above, at * step + part, first + lanes(width)) for part in range(step)]


def _load_columns(t: _Transform, space: Workspace, above: UOp, first: UOp) -> None:
    side, width = t.source, space.lines
    with space.each(side.floats // side.per_point) as (at,):
        floats = [t.load(point) for point, _ in _columns(side, above, first, at, width)]
        if side.is_complex:
            low, high = floats
            floats = [shuffle(low, high, range(part, 2 * width, 2), width) for part in (0, 1)]
        t.put(space, at, floats)


def _store_columns(t: _Transform, space: Workspace, above: UOp, first: UOp) -> None:
    side, width = t.result, space.lines
    with space.each(side.floats // side.per_point) as (at,):
        floats = t.get(space, at, side.per_point, first)
        if side.is_complex:
            picks = [lane // 2 + lane % 2 * width for lane in range(2 * width)]
            floats = [
                shuffle(floats[0], floats[1], picks[x : x + width], width) for x in (0, width)
            ]
        for (point, gate), value in zip(
            _columns(side, above, first, at, width), floats, strict=True
        ):
            t.store(space.b, point, gate, value)
