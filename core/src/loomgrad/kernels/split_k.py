"""Split-K: a long reduction runs as parallel parts, and a second kernel combines their results."""

from __future__ import annotations

import dataclasses
import math

from loomgrad.codegen.accumulate import passes_of
from loomgrad.codegen.builder import scratch
from loomgrad.codegen.point import Point
from loomgrad.plugin.kernels import Contraction, Map, Ranges, Reduction, Scan
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import extent, load, ravel, store, volume
from loomgrad.uop.scalar import identity_of
from loomgrad.uop.shapes import ceil_div, size_hint, tidy

PART, _WITHIN, JOIN = 900, 901, 902  # numbers for the new ranges


def position_in(ranges: Ranges) -> UOp:
    """The row-major offset of the ranges' point, in scratch memory of their `volume`."""
    return ravel(ranges, tuple(map(extent, ranges)))


def can_split(kernel: Reduction) -> bool:
    """Whether no reduction needs the result of another, and each row has one result."""
    terms = toposort(reduction.src[0] for reduction in kernel.reductions)
    return not kernel.columns and all(node.op is not Ops.REDUCE for node in terms)


def split_reduction(kernel: Reduction, parts: int) -> tuple[Reduction, Reduction]:
    """The parts become the outermost row of the first kernel. There may be fewer than asked."""
    part, reduced, point = _split_range(kernel.reduced, parts)
    partials = [_over_part(each, point, reduced) for each in kernel.reductions]
    stores, combining = _through_scratch(kernel, kernel.reductions, partials, part)
    rows = (part, *kernel.rows)
    return Reduction(rows, stores, rows, reduced, tuple(partials)), combining


def split_passes(kernel: Reduction, parts: int) -> list[Reduction | Map] | None:
    """Splits reductions that need each other: two kernels for each pass, and one for the columns.

    None if a row's result replaces something that its columns have yet to read.
    """
    by_row, by_column = stores_by_role(kernel)
    if not {each.src[0] for each in by_row}.isdisjoint(toposort(by_column)):
        return None
    rows, passes = kernel.rows, passes_of(kernel.reductions)
    offset = position_in(rows)
    kernels: list[Reduction | Map] = []
    known: dict[UOp, UOp] = {}
    for reductions in passes:
        first = len(kernel.reductions) + len(known)
        saved = {
            each: scratch(each.dtype, volume(rows), number)
            for number, each in enumerate(reductions, first)
        }
        stores = [store(memory, offset, each) for each, memory in saved.items()]
        if reductions is passes[-1]:
            stores = by_row + stores * bool(by_column)
        placed = UOp.sink(*reductions, *stores).substitute(known).src
        count = len(reductions)
        one_pass = Reduction(rows, placed[count:], rows, kernel.reduced, placed[:count])
        kernels += split_reduction(one_pass, parts)
        known |= {each: load(memory, offset) for each, memory in saved.items()}
    if by_column:
        kernels.append(Map(kernel.ranges, UOp.sink(*by_column).substitute(known).src))
    return kernels


def stores_by_role(kernel: Reduction) -> tuple[list[UOp], list[UOp]]:
    """The stores that happen once for a row, and those that happen at each of its columns."""
    by_row = [each for each in kernel.stores if each.ranges.isdisjoint(kernel.columns)]
    return by_row, [each for each in kernel.stores if each not in by_row]


def split_contraction(kernel: Contraction, parts: int) -> tuple[Contraction, Reduction]:
    """The parts become the outermost batch range of the first kernel."""
    part, k, point = _split_range(kernel.k, parts)
    a, b = (point.inside.where(point(operand), 0).simplify() for operand in (kernel.a, kernel.b))
    dtype = kernel.product.dtype
    product = kernel.product.with_src(a.cast(dtype) * b.cast(dtype), *k)
    stores, combining = _through_scratch(kernel, (kernel.product,), [product], part)
    ranges, batch = (part, *kernel.ranges), (part, *kernel.batch)
    changes = {"ranges": ranges, "stores": stores, "batch": batch, "k": k, "a": a, "b": b}
    return dataclasses.replace(kernel, product=product, **changes), combining  # type: ignore[arg-type]


def totals_of_parts(kernel: Scan, length: int) -> tuple[UOp, Reduction]:
    """Scratch for the total of each `length` terms of a row, and the kernel that fills it."""
    prefix, along = kernel.prefix, kernel.prefix.src[1]
    part, within, point = _split(along, ceil_div(extent(along), length), length)
    rows = (*(axis for axis in kernel.ranges if axis is not along), part)
    total, memory = _over_part(prefix, point, (within,)), scratch(prefix.dtype, volume(rows))
    return memory, Reduction(
        rows, (store(memory, position_in(rows), total),), rows, (within,), (total,)
    )


def _over_part(whole: UOp, point: Point, reduced: Ranges) -> UOp:
    """The REDUCE of one part of the terms of a REDUCE or PREFIX."""
    terms = point.inside.where(point(whole.src[0]), identity_of(whole.arg, whole.dtype))
    return UOp(Ops.REDUCE, whole.dtype, (terms.simplify(), *reduced), whole.arg)


def _split_range(reduced: Ranges, parts: int) -> tuple[UOp, Ranges, Point]:
    """Splits the outermost range that is long enough, or else the longest.

    A symbolic range has a fixed number of parts, whose length follows its size.
    """
    axis = max(reduced, key=lambda axis: min(size_hint(extent(axis)), parts))
    size = extent(axis)
    usual = max(2, ceil_div(size_hint(size), parts))
    unit = 64 if usual > 64 else 1  # keeps vectors and tiles aligned
    usual += -usual % unit
    parts = ceil_div(size_hint(size), usual)
    unit = math.gcd(usual, 64 if unit > 1 else 8)
    length = usual if isinstance(size, int) else tidy(ceil_div(size, parts * unit) * unit)
    part, within, point = _split(axis, parts, length)
    return part, tuple(within if each is axis else each for each in reduced), point


def _split(axis: UOp, parts: Size, length: Size) -> tuple[UOp, UOp, Point]:
    part, within = UOp.range(parts, PART), UOp.range(length, _WITHIN)
    return part, within, Point().at([axis], part * length + within)


def _through_scratch(
    kernel: Reduction | Contraction, wholes: tuple[UOp, ...], partials: list[UOp], part: UOp
) -> tuple[tuple[UOp, ...], Reduction]:
    rows, join = kernel.ranges, UOp.range(extent(part), JOIN)
    stores, combined = [], {}
    for number, (whole, partial) in enumerate(zip(wholes, partials, strict=True)):
        memory = scratch(whole.dtype, volume((part, *rows)), number)
        stores.append(store(memory, position_in((part, *rows)), partial))
        combined[whole] = whole.with_src(load(memory, position_in((join, *rows))), join)
    final = UOp.sink(*kernel.stores).substitute(combined).src
    return tuple(stores), Reduction(rows, final, rows, (join,), tuple(combined.values()))
