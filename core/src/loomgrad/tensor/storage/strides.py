"""Where a view's elements lie in its storage, and the views that offsets and strides describe."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from loomgrad.tensor.storage.host_data import view_on_host
from loomgrad.uop import tensors
from loomgrad.uop.args import Shape, Slice, Window
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.indexing import (
    Index,
    distinct_points,
    fresh_index,
    source_index,
)
from loomgrad.uop.linear import Linear
from loomgrad.uop.opcodes import MOVEMENT, Ops
from loomgrad.uop.ranges import ravel
from loomgrad.uop.shapes import capacity, product, upper


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _index_in_storage(region: UOp) -> tuple[Index, Index, Shape]:
    """A range for each axis of a view, the index in its storage that they make, and that shape."""
    index = axes = fresh_index(region.shape, 0)
    whole = region
    for move in reversed(toposort([region], lambda node: node.op in MOVEMENT)):
        index, whole = source_index(move, index)[0], move.src[0]
    return axes, index, whole.shape


def overlaps(region: UOp) -> bool:
    """Whether two of a view's elements are one element of its storage."""
    repeating = (move.op in (Ops.EXPAND, Ops.UNFOLD) for move in toposort([region]))
    if 0 in region.shape or not any(repeating):
        return False
    _, index, shape = _index_in_storage(region)
    if (count := distinct_points(index)) is not None:
        return count != product(region.shape)
    if not all(isinstance(size, int) for size in shape):
        return True
    # The algebra cannot tell, so count.
    reached = view_on_host(np.arange(capacity(shape)).reshape(tuple(map(upper, shape))), region)
    return reached.size > capacity(shape) or np.unique(reached).size < reached.size


def strides_of(region: UOp) -> tuple[int, tuple[int, ...]] | None:
    """Where a view of fixed shape starts in its storage, and its strides, if it has any."""
    axes, index, shape = _index_in_storage(region)
    form = Linear.of(ravel(index, tuple(map(upper, shape))))
    if not set(axes).issuperset(form.terms):
        return None
    return form.constant, tuple(form.terms.get(axis, 0) for axis in axes)


def span_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """How far before its first element a layout starts, and how many elements it spans."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return -sum(min(reach, 0) for reach in reaches), 1 + sum(map(abs, reaches))


def strided(flat: UOp, shape: tuple[int, ...], strides: Sequence[int]) -> UOp:
    """The view with these strides of `flat`, which is exactly their span."""
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    order = sorted(moving, key=lambda axis: -abs(strides[axis]))
    sizes = tuple(shape[axis] for axis in order)
    if tuple(abs(strides[axis]) for axis in order) != row_major(sizes):
        for axis in order:
            flat = tensors.unfold(flat, Window(0, shape[axis], 1, abs(strides[axis])))
        flat = tensors.shrink(flat, [Slice(0, size) for size in (1, *sizes)])
    view = tensors.permute(tensors.reshape(flat, sizes), [order.index(axis) for axis in moving])
    view = tensors.reshape(view, tuple(n if at in moving else 1 for at, n in enumerate(shape)))
    view = tensors.flip(view, [axis for axis in moving if strides[axis] < 0])
    return tensors.expand(view, shape)
