"""The axis that each sharded value is split on, and those that its sources must be split on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from loomgrad.uop.args import Shape
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import ELEMENTWISE, MOVEMENT, Ops
from loomgrad.uop.shapes import broadcast, capacity, product

Split: TypeAlias = int | None  # an axis, or None where each device has the whole value


class Placement(NamedTuple):
    """How a value is sharded. With `combine`, devices hold partial results to all-reduce."""

    axis: Split
    sources: tuple[Split, ...] = ()
    combine: Ops | None = None


def placement_of(node: UOp) -> Placement:
    """A node's placement. Where no rule keeps a split, all its sources are replicated."""
    op, src = node.op, node.src
    whole = Placement(None, (None,) * len(src))
    if type(node.device) is not tuple or op in (Ops.COPY, Ops.CUSTOM, Ops.CALL):
        return whole
    if op is Ops.PARAM:
        return Placement(node.arg.axis)
    if op is Ops.SPLIT:
        return Placement(node.arg, (node.arg,))
    if op in (Ops.NAMED, Ops.RESULT):
        call, number = (node, 0) if op is Ops.NAMED else (src[0], node.arg)
        if (own := placement_by_rule(call)) is None:
            return Placement(call.arg.operation.decomposed(call)[number].axis)
        return own if op is Ops.NAMED else Placement(own.axis, (own.axis,))
    if op in ELEMENTWISE:
        axis = _common_axis(src, len(node.shape))
        return Placement(axis, tuple(_in_operand(axis, node.shape, each.shape) for each in src))
    if op in (Ops.GATHER, Ops.SCATTER):
        return _of_picking(node) or whole
    if (axis := src[0].axis) is None:
        return whole
    if op in MOVEMENT:
        moved = moved_axis(node, axis, len(node.device))
        return whole if moved is None else Placement(moved, (axis,))
    if op is Ops.UPDATE:
        moved = axes_through(src[1], axis, len(node.device))[-1]
        return whole if moved is None else Placement(axis, (axis, None, moved))
    if op in (Ops.REDUCE_AXIS, Ops.SCAN) and axis in node.arg.axes:
        return whole if op is Ops.SCAN else Placement(None, (axis,), node.arg.op)
    return Placement(axis, (axis,))


def placement_by_rule(call: UOp) -> Placement | None:
    """The placement of a named operation that each device runs whole. Others are decomposed."""
    rule = call.arg.operation.sharding
    return None if rule is None else rule(*call.src, **call.arg.keywords)


def batched_placement(operands: Sequence[UOp], inner: int) -> Placement | None:
    """For an operation on the last `inner` axes of operands whose other axes broadcast."""
    rank = max(len(each.shape) for each in operands)
    if (axis := _common_axis(operands, rank)) is not None and axis >= rank - inner:
        return None
    return Placement(axis, tuple(_in_operand(axis, (1,) * rank, each.shape) for each in operands))


def _common_axis(operands: Sequence[UOp], rank: int) -> Split:
    """The split axis of the largest split operand, so that only the smaller ones are resharded."""
    split = [each for each in operands if each.axis is not None]
    if not split:
        return None
    largest = max(split, key=lambda each: capacity(each.shape))
    return (largest.axis or 0) + rank - len(largest.shape)


def _in_operand(axis: Split, result: Shape, operand: Shape) -> Split:
    at = -1 if axis is None else axis - len(result) + len(operand)
    return at if at >= 0 and operand[at] != 1 else None


def moved_axis(move: UOp, axis: int, devices: int) -> Split:
    """Where a movement op leaves a split axis; None if its elements would change devices."""
    before = move.src[0].shape
    if move.op is Ops.PERMUTE:
        return int(move.arg.index(axis))
    if move.op is Ops.EXPAND:
        return axis + len(move.shape) - len(before)
    if move.op is Ops.RESHAPE:
        for at, size in enumerate(move.shape):
            if size != 1 and product(move.shape[:at]) == product(before[:axis]):
                return at if isinstance(size, int) and size % devices == 0 else None
        return None
    if move.op is Ops.UNFOLD:
        return None if move.arg.axis == axis else axis
    untouched = (0, before[axis], 1) if move.op is Ops.SHRINK else (0, 0, 0)
    return axis if move.arg[axis] == untouched else None


def axes_through(region: UOp, axis: int, devices: int) -> list[Split]:
    """The split axis of each node of a chain of movement ops, from its start."""
    axes: list[Split] = [axis]
    for move in toposort([region])[1:]:
        axes.append(None if axes[-1] is None else moved_axis(move, axes[-1], devices))
    return axes


def counted_axis(index: UOp, size: object, rank: int) -> Split:
    """The axis, of `rank`, along which `index` only counts from 0 to `size`, if it does."""
    node = index
    while node.src and node.op in (Ops.RESHAPE, Ops.CAST, Ops.COPY, Ops.BUFFER, Ops.DETACH):
        if not node.dtype.is_int or node.dtype.max < capacity(node.shape):
            return None
        node = node.src[0]
    if node.op is not Ops.IOTA or node.shape != (size,) or size not in index.shape:
        return None
    return index.shape.index(node.shape[0]) + rank - len(index.shape)


def _of_picking(node: UOp) -> Placement | None:
    """A gather or scatter relates axes of its base to those of the values that are picked."""
    base, *others = node.src
    indices = others[node.op is Ops.SCATTER :]
    picks = broadcast(*[index.shape for index in indices])
    shift = len(picks) - len(indices)  # from a trailing axis of the base to that of the values
    counted = [counted_axis(*pair, len(picks)) for pair in zip(indices, base.shape, strict=False)]
    of_base = base.axis
    if of_base is not None:
        of_values = counted[of_base] if of_base < len(indices) else of_base + shift
    else:
        of_values = others[0].axis if node.op is Ops.SCATTER else None
        of_values = _common_axis(indices, len(picks)) if of_values is None else of_values
        if of_values is None:
            return None
        if of_values >= len(picks):
            of_base = of_values - shift
        elif of_values in counted:
            of_base = counted.index(of_values)
    along = of_values if of_values is not None and of_values < len(picks) else None
    of_indices = tuple(_in_operand(along, picks, index.shape) for index in indices)
    if node.op is Ops.GATHER:  # where another device has the element, this one reads zero bits
        return Placement(of_values, (of_base, *of_indices), Ops.MAX if of_values is None else None)
    if of_base is None and node.arg is not Ops.ADD:
        return None
    return Placement(
        of_base, (of_base, of_values, *of_indices), Ops.ADD if of_base is None else None
    )
