"""The gradient of each op. A rule gets the result's gradient `g`, and gives one for each source.

Gradients of elementwise ops may keep the result's shape: the caller sums broadcast axes away.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from loomgrad.dtype import accumulator_of, dtypes
from loomgrad.uop import tensors
from loomgrad.uop.args import Padding, Slice
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import product, tidy

Gradients: TypeAlias = Sequence[UOp | None]
GradientRule: TypeAlias = Callable[[UOp, UOp], Gradients]
# Combines operands as an op does, and gives for each operand the total that its elements went into.
_Totals: TypeAlias = Callable[[Ops, Sequence[UOp]], list[UOp]]

# Each gets g, the result y, and the sources.
ELEMENTWISE_RULES: dict[Ops, Callable[..., Gradients]] = {
    Ops.CAST: lambda g, y, x: (g.cast(x.dtype),),
    Ops.NEG: lambda g, y, x: (-g,),
    Ops.ABS: lambda g, y, x: ((x < 0).where(-g, x.eq(0).where(0, g)),),
    **dict.fromkeys((Ops.TRUNC, Ops.FLOOR, Ops.ROUND), lambda g, y, x: (tensors.full_like(g, 0),)),
    Ops.RECIP: lambda g, y, x: (-g * y * y,),
    Ops.SQRT: lambda g, y, x: (g / (y * 2),),
    Ops.EXP: lambda g, y, x: (g * y,),
    Ops.EXP2: lambda g, y, x: (g * y * math.log(2),),
    Ops.LOG: lambda g, y, x: (g / x,),
    Ops.LOG2: lambda g, y, x: (g / (x * math.log(2)),),
    Ops.SIN: lambda g, y, x: (g * x.alu(Ops.COS),),
    Ops.COS: lambda g, y, x: (-g * x.alu(Ops.SIN),),
    Ops.ATAN: lambda g, y, x: (g / (x * x + 1),),
    Ops.TANH: lambda g, y, x: (g * (1 - y * y),),
    Ops.SIGMOID: lambda g, y, x: (g * (y * (1 - y)),),
    Ops.ERF: lambda g, y, x: (g * (-x * x).alu(Ops.EXP) * (2 / math.sqrt(math.pi)),),
    Ops.ADD: lambda g, y, a, b: (g, g),
    Ops.SUB: lambda g, y, a, b: (g, -g),
    Ops.MUL: lambda g, y, a, b: (g * b, g * a),
    Ops.FDIV: lambda g, y, a, b: (g / b, -g * (y / b)),
    Ops.FMOD: lambda g, y, a, b: (g, -g * (a / b).alu(Ops.TRUNC)),
    Ops.POW: lambda g, y, a, b: (
        b.eq(0).where(0, g * b * a.alu(Ops.POW, b - 1)),
        (a.eq(0) & (b >= 0)).where(0, g * y * a.alu(Ops.LOG)),
    ),
    Ops.MAX: lambda g, y, a, b: (_share(g, a < b, a.eq(b)), _share(g, b < a, a.eq(b))),
    Ops.MIN: lambda g, y, a, b: (_share(g, b < a, a.eq(b)), _share(g, a < b, a.eq(b))),
    Ops.WHERE: lambda g, y, c, a, b: (None, c.where(g, 0), c.where(0, g)),
}


def _share(g: UOp, lost: UOp, tied: UOp) -> UOp:
    return lost.where(0, tied.where(g * 0.5, g))


def _of_permute(g: UOp, node: UOp) -> Gradients:
    return (tensors.permute(g, sorted(range(len(node.arg)), key=node.arg.__getitem__)),)


def _of_shrink(g: UOp, node: UOp) -> Gradients:
    if 0 in g.shape:
        return (None,)
    paddings = []
    for (start, size, step), whole in zip(node.arg, node.src[0].shape, strict=True):
        first, last = (start, start + (size - 1) * step)[:: 1 if step > 0 else -1]
        paddings.append(Padding(tidy(first), tidy(whole - 1 - last), abs(step) - 1))
    backwards = [axis for axis, part in enumerate(node.arg) if part.step < 0]
    return (tensors.pad(tensors.flip(g, backwards), paddings),)


def _of_pad(g: UOp, node: UOp) -> Gradients:
    pairs = zip(node.arg, node.src[0].shape, strict=True)
    return (tensors.shrink(g, [Slice(pad.before, size, pad.between + 1) for pad, size in pairs]),)


def _of_reduce(g: UOp, node: UOp) -> Gradients:
    (x,), (op, axes) = node.src, node.arg
    if op is Ops.ADD:
        return (tensors.expand(g, x.shape),)

    def totals(op: Ops, parts: Sequence[UOp]) -> list[UOp]:
        return [tensors.reduce(parts[0], op, axes)]

    return _of_factors([g], [x], totals) if op is Ops.MUL else _of_rivals([g], [x], [node], totals)


def _of_factors(gs: Sequence[UOp], xs: Sequence[UOp], totals: _Totals) -> Gradients:
    """Each factor gets the product of the others, which dividing gives only for nonzero ones.

    One zero among the others enters as itself, not as 0, so that second gradients hold there too.
    """
    counts = [x.eq(0).cast(dtypes.int32) for x in xs]
    zeros, nonzeros = [x.eq(0).where(x, 0) for x in xs], [x.eq(0).where(1, x) for x in xs]
    wholes = totals(Ops.ADD, counts), totals(Ops.ADD, zeros), totals(Ops.MUL, nonzeros)
    found = []
    for g, count, zero, nonzero, *whole in zip(gs, counts, zeros, nonzeros, *wholes, strict=True):
        others, rest = whole[0] - count, whole[2] / nonzero
        found.append(g * others.eq(0).where(rest, others.eq(1).where(rest * (whole[1] - zero), 0)))
    return found


def _of_rivals(
    gs: Sequence[UOp], xs: Sequence[UOp], results: Sequence[UOp], totals: _Totals
) -> Gradients:
    """The elements that are the maximum, or the minimum, share its gradient."""
    dtype, wide = xs[0].dtype, accumulator_of(xs[0].dtype)
    winners = [x.eq(result) | x.ne(x) for x, result in zip(xs, results, strict=True)]
    ties = totals(Ops.ADD, [winner.cast(wide) for winner in winners])
    return [
        winner.where((g.cast(wide) / count.maximum(1)).cast(dtype), 0)
        for g, winner, count in zip(gs, winners, ties, strict=True)
    ]


def _sum_onwards(x: UOp, axis: int) -> UOp:
    return tensors.flip(tensors.scan(tensors.flip(x, [axis]), Ops.ADD, axis), [axis])


def _of_running_product(g: UOp, node: UOp, axis: int) -> UOp:
    """As in `_of_factors`, a zero gets the products in which at most one other factor is zero."""
    x = node.src[0]
    is_zero = x.eq(0)
    count = tensors.scan(is_zero.cast(dtypes.int32), Ops.ADD, axis)
    zeros = tensors.scan(is_zero.where(x, 0), Ops.ADD, axis)
    terms = g * tensors.scan(is_zero.where(1, x), Ops.MUL, axis)
    paired = count.eq(2).where(terms, 0)
    at_zero = _sum_onwards(count.eq(1).where(terms, paired * zeros), axis)
    at_zero -= x * _sum_onwards(paired, axis)
    return is_zero.where(at_zero, _sum_onwards(g * node, axis) / is_zero.where(1, x))


def _of_scan(g: UOp, node: UOp) -> Gradients:
    (x,), (op, (axis,)) = node.src, node.arg
    if op is Ops.ADD:
        return (_sum_onwards(g, axis),)
    if op is Ops.MUL:
        return (_of_running_product(g, node, axis),)
    indices = [tensors.positions(x.shape, each) for each in range(len(x.shape))]
    leads = (x.eq(node) | x.ne(x)).where(indices[axis].cast(dtypes.int32), 0)
    indices[axis] = tensors.scan(leads, Ops.MAX, axis)
    return (_scatter_sum(x, g, indices),)


def _scatter_sum(like: UOp, g: UOp, indices: Sequence[UOp]) -> UOp:
    wide = accumulator_of(g.dtype)
    zeros = tensors.full(like.shape, 0, wide, g.device)
    return tensors.scatter(zeros, g.cast(wide), indices, Ops.ADD).cast(g.dtype)


def _of_scatter(g: UOp, node: UOp) -> Gradients:
    base, values, *indices = node.src
    picked = tensors.gather(g, indices)
    if node.arg is Ops.ADD:
        return g, picked

    def totals(op: Ops, parts: Sequence[UOp]) -> list[UOp]:
        total = tensors.scatter(parts[0], parts[1], indices, op)
        return [total, tensors.gather(total, indices)]

    if node.arg is Ops.MUL:
        return _of_factors((g, picked), (base, values), totals)
    if node.arg is not None:
        return _of_rivals(
            (g, picked), (base, values), (node, tensors.gather(node, indices)), totals
        )
    # Of values sent to one place, only the last has any effect.
    unset = tensors.full(base.shape[: len(indices)], -1, dtypes.int32, g.device)
    picks = tensors.gather(unset, indices).shape
    turn = tensors.reshape(tensors.iota(product(picks)), picks).cast(dtypes.int32)
    last = tensors.gather(tensors.scatter(unset, turn, indices), indices).eq(turn)
    last = tensors.reshape(last, picks + (1,) * (len(picked.shape) - len(picks)))
    return tensors.scatter(g, g.const_like(0), indices), last.where(picked, 0)


def _of_update(g: UOp, node: UOp) -> Gradients:
    region = node.src[1]
    return tensors.update(g, region, g.const_like(0)), None, tensors.view_of(g, region)


def _unchanged(g: UOp, node: UOp) -> Gradients:
    return (g,)


RULES: dict[Ops, GradientRule] = {
    Ops.BUFFER: _unchanged,
    Ops.CONTIGUOUS: _unchanged,
    Ops.SPLIT: _unchanged,
    Ops.CHECK: _unchanged,
    Ops.COPY: lambda g, node: (tensors.to_device(g, node.src[0].device),),
    Ops.RESHAPE: lambda g, node: (tensors.reshape(g, node.src[0].shape),),
    Ops.EXPAND: lambda g, node: (tensors.sum_to(g, node.src[0].shape),),
    Ops.PERMUTE: _of_permute,
    Ops.SHRINK: _of_shrink,
    Ops.PAD: _of_pad,
    Ops.UNFOLD: lambda g, node: (tensors.fold(g, node.arg, node.src[0].shape[node.arg.axis]),),
    Ops.REDUCE_AXIS: _of_reduce,
    Ops.SCAN: _of_scan,
    Ops.GATHER: lambda g, node: (_scatter_sum(node.src[0], g, node.src[1:]),),
    Ops.SCATTER: _of_scatter,
    Ops.UPDATE: _of_update,
    Ops.CUSTOM_GRADIENT: lambda g, node: (None, *node.arg(g, node)),
}
