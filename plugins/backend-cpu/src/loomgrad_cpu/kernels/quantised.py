"""Fused dequantisation for GEMV, where a weight is a small integer code times a block's scale."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from loomgrad.backend import (
    Accumulator,
    Ops,
    Point,
    Ranges,
    Target,
    UOp,
    dtypes,
    max_volume,
    multiply_add,
    shuffle,
)

_MAX_CODE = 255  # small, so that an unscaled sum overflows little sooner than a scaled one
_CHEAP_DEQUANTISATION = 7  # operations on each element, with its loads and the product


def _codes_and_scale(weight: UOp, block: Ranges) -> tuple[UOp, UOp] | None:
    if weight.op is Ops.MUL and weight.dtype is dtypes.float32 and block:
        for codes, scale in weight.src, weight.src[::-1]:
            if codes.op is Ops.CAST and block[-1] not in scale.ranges:
                (integers,) = codes.src
                if integers.dtype.is_int and max(-integers.vmin, integers.vmax) <= _MAX_CODE:
                    return codes, scale
    return None


def affine_parts(weight: UOp, block: Ranges) -> tuple[UOp, UOp, UOp | None] | None:
    """Its codes, its scale and any offset, if it is `codes * scale + offset`."""
    if weight.op not in (Ops.ADD, Ops.SUB):
        return (*parts, None) if (parts := _codes_and_scale(weight, block)) else None
    offset = weight.src[1] if weight.op is Ops.ADD else -weight.src[1]
    return (*parts, offset) if (parts := _codes_and_scale(weight.src[0], block)) else None


def _with_offset_fused(weight: UOp, block: Ranges) -> UOp:
    codes, scale, offset = affine_parts(weight, block) or (weight, weight, None)
    return weight if offset is None else multiply_add(codes, scale, offset)


class DotTerm:
    """A product, summed over `block` in vectors of `width`, whose weights serve `rows` sums.

    For one row, each `run` of elements that share a scale is summed first and scaled once.
    """

    def __init__(self, product: UOp, block: Ranges, width: int, rows: int, target: Target) -> None:
        self.factors = [_with_offset_fused(factor, block) for factor in product.src]
        self.width, self.run = width, width
        self.scale: UOp | None = None
        nodes = [node for node in product.toposort() if block and node.dtype is not dtypes.index]
        shared = [node for node in nodes if block[-1] not in node.ranges]
        self.has_costly_dequantisation = len(nodes) - len(shared) > _CHEAP_DEQUANTISATION
        casts = (node for node in shared if node.op is Ops.CAST)
        native = target.native_dtypes & {dtypes.float16}
        self.halves = [node for node in casts if node.src[0].dtype in native]
        for other, weight in product.src, product.src[::-1]:
            if rows == 1 and (parts := _codes_and_scale(weight, block)):
                self.factors, self.scale = [other, parts[0]], parts[1]
                invariant = takewhile(lambda axis: axis not in parts[1].ranges, reversed(block))
                self.run = max_volume(invariant)
                break

    def add_to(self, total: Accumulator, points: Sequence[Point], gate: UOp) -> None:
        """Accumulates one run, whose vectors are at `points`."""
        points = [self._broadcast_half_scales(each) for each in points]
        (a, b), *others = (each.all(self.factors) for each in points)
        part = a * b
        for a, b in others:
            part = multiply_add(a, b, total.builder.emit(part))
        total.take(part if self.scale is None else part * points[0](self.scale), gate)

    def _broadcast_half_scales(self, point: Point) -> Point:
        """Broadcasts a float16 scale as it is loaded, which saves a shuffle after widening it."""
        for cast in self.halves:
            half = point(cast.src[0])
            point = point.knowing(
                cast, shuffle(half, half, [0] * self.width, self.width).cast(cast.dtype)
            )
        return point
