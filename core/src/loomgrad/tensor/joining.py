"""Joining, and the padding and picking that other topics build on."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Self

from loomgrad.dtype import Scalar, dtypes, least_upper_dtype
from loomgrad.errors import MismatchError
from loomgrad.tensor.arguments import as_tuple
from loomgrad.tensor.host_data import check_fits
from loomgrad.tensor.movement import Movement
from loomgrad.uop import tensors
from loomgrad.uop.args import Padding, Size, Slice
from loomgrad.uop.node import UOp
from loomgrad.uop.shapes import tidy, with_size

_FUSED_PIECES = 4  # a cat of more writes each piece into a buffer, rather than selecting


class Joining(Movement):
    def _take(self, axis: int, positions: UOp) -> Self:
        """The slices along `axis` that 1-D `positions` name; zeros where one is out of range."""
        shape = with_size(self.shape, axis, positions.shape[0])[: axis + 1]
        before = [tensors.positions(shape, each) for each in range(axis)]
        return self._derive(tensors.gather(self._node, [*before, positions]))

    def _pad_constant(self, pairs: Sequence[tuple[Size, Size]], value: Scalar = 0) -> Self:
        """Adds `(before, after)` elements on each axis. Negative amounts crop."""
        paddings = [
            Padding(_at_least_zero(before), _at_least_zero(after)) for before, after in pairs
        ]
        padded = tensors.pad(self._node, paddings)
        if value != 0 or math.copysign(1, value) < 0:
            check_fits(value, self.dtype)
            inside = tensors.pad(tensors.full(self.shape, True, dtypes.bool, None), paddings)
            padded = inside.where(padded, value)
        slices = [
            Slice(tidy(added.before - before), tidy(before + size + after))
            for added, (before, after), size in zip(paddings, pairs, self.shape, strict=True)
        ]
        return self._derive(tensors.shrink(padded, slices))

    def cat(self, *args: Self, dim: int = 0) -> Self:
        """This tensor and the others, joined along an axis.

        >>> Tensor([1, 2]).cat(Tensor([3])).tolist()
        [1, 2, 3]
        """
        if isinstance(self, list | tuple):
            raise TypeError("cat takes separate tensors, not a list: use Tensor.cat(*tensors)")
        axis, pieces = self._axis(dim), (self, *args)
        for piece in pieces:
            if (
                not piece.ndim
                or with_size(piece.shape, axis, 0) != with_size(self.shape, axis, 0)
                or piece.ndim != self.ndim
            ):
                raise MismatchError(
                    f"cannot join shapes {self.shape} and {piece.shape} along axis {dim}"
                )
        dtype = least_upper_dtype(*{piece.dtype for piece in pieces})
        nodes = [piece._node.cast(dtype) for piece in pieces]
        shape = with_size(self.shape, axis, tidy(sum(piece.shape[axis] for piece in pieces)))
        join = _join_by_selecting if len(nodes) <= _FUSED_PIECES else _join_by_writing
        return self._derive(join(nodes, axis, shape), *args)

    def stack(self, *args: Self, dim: int = 0) -> Self:
        """This tensor and the others, joined along a new axis. `Tensor.stack` also takes a list.

        >>> Tensor([1, 2]).stack(Tensor([3, 4])).tolist()
        [[1, 2], [3, 4]]
        """
        pieces = as_tuple(self, args)
        if not pieces:
            raise MismatchError("there are no tensors to stack")
        first, *others = (piece.unsqueeze(dim) for piece in pieces)
        joined: Self = first.cat(*others, dim=dim)
        return joined


def _at_least_zero(amount: Size) -> Size:
    return max(amount, 0) if isinstance(amount, int) else amount


def _join_by_selecting(nodes: list[UOp], axis: int, shape: tuple[Size, ...]) -> UOp:
    start: Size = 0
    placed = []
    for node in nodes:
        paddings = [Padding(0, 0)] * len(shape)
        paddings[axis] = Padding(start, tidy(shape[axis] - start - node.shape[axis]))
        placed.append((tensors.positions(shape, axis) < start, tensors.pad(node, paddings)))
        start = tidy(start + node.shape[axis])
    return functools.reduce(
        lambda earlier, piece: piece[0].where(earlier, piece[1]), placed[1:], placed[0][1]
    )


def _join_by_writing(nodes: list[UOp], axis: int, shape: tuple[Size, ...]) -> UOp:
    whole = tensors.empty(shape, nodes[0].dtype)
    result = tensors.to_device(whole, nodes[0].device)
    start: Size = 0
    for node in nodes:
        slices = [Slice(start if each == axis else 0, size) for each, size in enumerate(node.shape)]
        result = tensors.update(result, tensors.shrink(whole, slices), node)
        start = tidy(start + node.shape[axis])
    return result
