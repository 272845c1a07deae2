"""Classifies a kernel by its stores, and sorts and merges its ranges."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable

from loomgrad.codegen.attention import flash_attention
from loomgrad.codegen.claims import named_kernel
from loomgrad.dtype import dtypes
from loomgrad.plugin.kernels import (
    Contraction,
    Kernel,
    Map,
    Ranges,
    Reduction,
    Scan,
    Scatter,
    as_stored,
)
from loomgrad.uop.args import NamedReduction
from loomgrad.uop.graph import ZERO, UOp, as_index, toposort
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.polynomials import Polynomial, symbolic_stride
from loomgrad.uop.ranges import extent, split_digits, volume
from loomgrad.uop.shapes import size_hint, tidy

_LOOPS = (Ops.REDUCE, Ops.PREFIX)


def classify(kernel: Kernel) -> Kernel:
    if type(kernel) in (Kernel, Scatter) and kernel.variables:
        kernel = _canonical(kernel)
    if type(kernel) is not Kernel:
        return kernel
    loops = [node for node in kernel.nodes if node.op in _LOOPS]
    if loops and loops[0].op is Ops.PREFIX:
        return Scan(kernel.ranges, kernel.stores, loops[0])
    named = [node for node in loops if isinstance(node.arg, NamedReduction)]
    if named and named[0].arg.claim:
        return named_kernel(kernel.ranges, kernel.stores, named)
    reduced = loops[0].src[1:] if loops and not named else ()
    body = _Body(UOp.sink(*kernel.stores), kernel.ranges, reduced)
    body.split_digits(_divided_by_operands(kernel, loops) if named else {*kernel.ranges, *reduced})
    body.sort_by_store()
    if named:
        return flash_attention(body.ranges, body.sink.src)
    rough = body.record()
    body.merge(lambda axis: _role(rough, axis))
    return body.record()


def _divided_by_operands(kernel: Kernel, loops: list[UOp]) -> Collection[UOp]:
    """Of attention's ranges. The queries stay whole if only a mask takes them apart."""
    products = [each for each in loops if each.arg is Ops.ADD]
    values = [x for each in loops if each not in products for x in each.src[0].src[1:2]]
    nodes = toposort([*products, *values, *[each.src[1] for each in kernel.stores]])
    return UOp.sink(*[x for x in nodes if x.op in (Ops.FLOORDIV, Ops.FLOORMOD)]).ranges


def _canonical(kernel: Kernel) -> Kernel:
    """The scheduler renames variables, which changes the canonical order of terms and factors."""
    names = [name for name in ("ranges", "stores", "ordered") if hasattr(kernel, name)]
    fields = {name: UOp.sink(*getattr(kernel, name)).simplify().src for name in names}
    return dataclasses.replace(kernel, **fields)


def _role(kernel: Kernel, axis: UOp) -> Hashable:
    if isinstance(kernel, Contraction):
        return axis in kernel.batch, axis in kernel.m, axis in kernel.n
    if isinstance(kernel, Reduction):
        return axis in kernel.rows, axis in kernel.reduced, axis in kernel.ranges
    return None


class _Body:
    """A kernel's stores and ranges, while the ranges are being changed."""

    def __init__(self, sink: UOp, ranges: Ranges, reduced: Ranges) -> None:
        self.sink, self.ranges, self.reduced = sink, ranges, reduced

    def _replace_ranges(self, sink: UOp, parts: dict[UOp, tuple[UOp, ...]]) -> None:
        self.ranges = tuple(part for axis in self.ranges for part in parts.get(axis, (axis,)))
        self.reduced = tuple(part for axis in self.reduced for part in parts.get(axis, (axis,)))
        rebuilt: dict[UOp, UOp] = {}
        for node in sink.toposort():
            src = [rebuilt[source] for source in node.src]
            rebuilt[node] = node.with_src(
                *([src[0], *self.reduced] if node.op is Ops.REDUCE and self.reduced else src)
            )
        self.sink = rebuilt[sink].simplify()

    def split_digits(self, chosen: Collection[UOp]) -> None:
        ranges = [axis for axis in dict.fromkeys(self.ranges + self.reduced) if axis in chosen]
        sink, parts = split_digits(self.sink, ranges)
        if sink is not self.sink:
            self._replace_ranges(sink, parts)

    def sort_by_store(self) -> None:
        """Sorts ranges so that the main result is contiguous along the innermost."""
        strides = {axis: symbolic_stride(self.sink.src[0].src[1], axis) for axis in self.ranges}
        steps = {axis: abs(size_hint(each)) for axis, each in strides.items() if each is not None}
        if len(steps) == len(strides) and all(steps.values()):
            self.ranges = tuple(sorted(self.ranges, key=lambda axis: -steps[axis]))

    def merge(self, role: Callable[[UOp], Hashable]) -> None:
        """Coalesces ranges of the same role that every index uses as one flat range."""
        roles = {axis: role(axis) for axis in self.ranges + self.reduced}
        while pair := self._mergeable(roles):
            outer, inner = pair
            joined = UOp.range(volume(pair), inner.arg.number)
            roles[joined] = roles[inner]
            sink = self.sink.substitute({outer: ZERO, inner: joined})
            self._replace_ranges(sink, {outer: (), inner: (joined,)})

    def _mergeable(self, roles: dict[UOp, Hashable]) -> tuple[UOp, UOp] | None:
        axes = list(dict.fromkeys(self.ranges + self.reduced))
        if len(axes) < 2:
            return None
        forms = list(map(Polynomial.of, _whole_indices(self.sink.simplify())))
        steps = {axis: [each.coefficient(axis).size() for each in forms] for axis in axes}
        axes = [axis for axis in axes if not any(as_index(each).ranges for each in steps[axis])]
        for inner in reversed(axes):
            spans = [tidy(each * extent(inner)) for each in steps[inner]]
            for outer in reversed(axes):
                if outer is not inner and roles[outer] == roles[inner] and steps[outer] == spans:
                    return outer, inner
        return None

    def record(self) -> Kernel:
        stores = self.sink.src
        reductions = tuple(node for node in self.sink.toposort() if node.op is Ops.REDUCE)
        if not reductions:
            return Map(self.ranges, stores)
        varying = UOp.sink(*reductions).ranges
        rows = tuple(axis for axis in self.ranges if axis in varying)
        total, terms = reductions[0], reductions[0].src[0]
        if (
            len(reductions) == 1
            and rows == self.ranges
            and (total.arg, terms.op) == (Ops.ADD, Ops.MUL)
        ):
            a, b = map(as_stored, terms.src)
            if rows and rows[-1] in a.ranges and rows[-1] not in b.ranges:
                a, b = b, a
            m = tuple(axis for axis in rows if axis not in b.ranges)
            n = tuple(axis for axis in rows if axis not in a.ranges)
            if m and n:
                batch = tuple(axis for axis in rows if axis not in m + n)
                return Contraction(rows, stores, batch, m, n, self.reduced, a, b, total)
        return Reduction(self.ranges, stores, rows, self.reduced, reductions)


def _whole_indices(sink: UOp) -> set[UOp]:
    """The index expressions that are not just terms of a larger sum."""
    found: set[UOp] = set()
    for node in sink.toposort():
        is_term = node.op in (Ops.ADD, Ops.MUL) and node.dtype is dtypes.index
        if not is_term and node.op is not Ops.REDUCE:
            found.update(source for source in node.src if source.dtype is dtypes.index)
    return found
