"""Views, and padding and joining."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from loomgrad.dtype import Scalar, check_fits, least_upper_dtype
from loomgrad.errors import MismatchError
from loomgrad.tensor.arguments import as_size, as_tuple
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.tracing import exceeds
from loomgrad.uop import tensors
from loomgrad.uop.args import Shape, Size, Slice, Window
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.linear import Linear
from loomgrad.uop.shapes import broadcast, left_pad, product, tidy, with_size
from loomgrad.uop.simplify import bound_value

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


class Movement(TensorBase):
    def _static_size(self: Tensor, axis: int, action: str) -> int:
        if not isinstance(size := self.shape[axis], int):
            raise MismatchError(f"cannot {action} the symbolic axis {axis} of {self.shape}")
        return size

    def reshape(self: Tensor, shape: Any, *args: Any) -> Tensor:
        """A view with another shape. One size may be -1, and None keeps a size.

        >>> Tensor.arange(4).reshape(-1, 2).tolist()
        [[0, 1], [2, 3]]
        """
        return self._view(tensors.reshape, _reshaped(self.shape, as_tuple(shape, args)))

    view = reshape

    def expand(self: Tensor, shape: Any, *args: Any) -> Tensor:
        """A view that repeats axes of size 1, and adds leading ones. -1 or None keeps a size.

        >>> Tensor([1, 2]).expand(2, -1).tolist()
        [[1, 2], [1, 2]]
        """
        given = as_tuple(shape, args)
        pairs = zip(given, left_pad(self.shape, len(given)), strict=False)
        sizes = tuple(own if size is None or size == -1 else as_size(size) for size, own in pairs)
        negative = any(exceeds(0, size) for size in sizes)
        if negative or len(given) < self.ndim or broadcast(sizes, self.shape) != sizes:
            raise ValueError(f"cannot expand {self.shape} to {given}")
        return self._view(tensors.expand, sizes)

    def permute(self: Tensor, order: Any, *args: int) -> Tensor:
        """A view whose axis i is this tensor's axis `order[i]`.

        >>> Tensor.empty(2, 3, 5).permute(2, 0, 1).shape
        (5, 2, 3)
        """
        axes = [self._axis(axis) for axis in as_tuple(order, args)]
        if sorted(axes) != list(range(self.ndim)):
            raise RuntimeError(f"{axes} is not an order of the axes of shape {self.shape}")
        return self._view(tensors.permute, axes)

    def transpose(self: Tensor, dim0: int = 1, dim1: int = 0) -> Tensor:
        """A view with two axes swapped.

        >>> Tensor.empty(2, 3, 5).transpose(0, -1).shape
        (5, 3, 2)
        """
        swap = {self._axis(dim0): self._axis(dim1), self._axis(dim1): self._axis(dim0)}
        return self.permute([swap.get(axis, axis) for axis in range(self.ndim)])

    @property
    def T(self: Tensor) -> Tensor:  # noqa: N802
        """A view with the first two axes swapped.

        >>> Tensor([[1, 2]]).T.tolist()
        [[1], [2]]
        """
        return self.transpose()

    def flip(self: Tensor, axis: Any, *args: int) -> Tensor:
        """A view with axes reversed.

        >>> Tensor([1, 2, 3]).flip(0).tolist()
        [3, 2, 1]
        """
        return self._view(tensors.flip, self._axes(as_tuple(axis, args)))

    def shrink(self: Tensor, arg: Sequence[tuple[Any, Any] | None]) -> Tensor:
        """A view of `(start, end)` on each axis; None keeps all of one.

        >>> Tensor([[1, 2, 3]]).shrink((None, (1, 3))).tolist()
        [[2, 3]]
        """
        if len(arg) != self.ndim:
            raise ValueError(f"shrink needs a pair for each axis of {self.shape}, not {len(arg)}")
        slices = []
        for pair, size in zip(arg, self.shape, strict=True):
            start, end = (0, size) if pair is None else map(as_size, pair)
            check_inside(start, end, size)
            slices.append(Slice(start, tidy(end - start)))
        return self._view(tensors.shrink, slices)

    def shrink_to(self: Tensor, shape: Any, *args: Any) -> Tensor:
        """A view of the start of each axis, of this shape; None keeps a size.

        >>> Tensor([[1, 2, 3]]).shrink_to(None, 2).tolist()
        [[1, 2]]
        """
        return self.shrink([None if size is None else (0, size) for size in as_tuple(shape, args)])

    def diagonal(self: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
        """A view whose last axis is a diagonal of two axes. A positive `offset` is above.

        >>> Tensor([[1, 2], [3, 4]]).diagonal().tolist()
        [1, 4]
        """
        pair = self._axes((dim1, dim2))
        rows, columns = (self._static_size(axis, "take a diagonal of") for axis in pair)
        count = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
        start = max(offset, -offset * columns) if count else 0
        flat = self.permute(
            *(axis for axis in range(self.ndim) if axis not in pair), *pair
        ).flatten(-2)
        whole = [Slice(0, size) for size in flat.shape[:-1]]
        return flat._view(tensors.shrink, [*whole, Slice(start, count, columns + 1)])

    def meshgrid(self: Tensor, *args: Tensor, indexing: str = "ij") -> tuple[Tensor, ...]:
        """Views of vectors, each along its own axis of one grid. "xy" swaps the first two axes.

        >>> [grid.tolist() for grid in Tensor([1, 2]).meshgrid(Tensor([5]))]
        [[[1], [2]], [[5], [5]]]
        """
        vectors = (self, *args)
        if indexing not in ("ij", "xy") or any(each.ndim > 1 for each in vectors):
            shapes = [each.shape for each in vectors]
            raise RuntimeError(
                f"meshgrid takes vectors, and 'ij' or 'xy', not {shapes}, {indexing!r}"
            )
        shape = [each.numel() for each in vectors]
        grids = [
            each.reshape(with_size((1,) * len(shape), axis, shape[axis])).expand(shape)
            for axis, each in enumerate(vectors)
        ]
        return tuple(grid.T if indexing == "xy" and args else grid for grid in grids)

    def _narrow(self: Tensor, axis: int, start: Size, size: Size) -> Tensor:
        return self.shrink(
            [(start, start + size) if each == axis else None for each in range(self.ndim)]
        )

    def unfold(self: Tensor, dim: int, size: int, step: int) -> Tensor:
        """A view of sliding windows on one axis. A new last axis runs within each window.

        >>> Tensor.arange(5).unfold(0, 3, 2).tolist()
        [[0, 1, 2], [2, 3, 4]]
        """
        axis = self._axis(dim)
        if not self.ndim or step <= 0 or size < 0 or exceeds(size, self.shape[axis]):
            raise RuntimeError(
                f"no windows of size {size} and step {step} fit axis {dim} of {self.shape}"
            )
        return self._view(tensors.unfold, Window(axis, size, step))

    def flatten(self: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """A view with a run of axes merged into one.

        >>> Tensor.empty(2, 3, 5).flatten(1).shape
        (2, 15)
        """
        start, end = self._axis(start_dim), self._axis(end_dim) + 1
        if start >= end:
            raise RuntimeError(f"cannot flatten from axis {start_dim} back to {end_dim}")
        return self.reshape(*self.shape[:start], product(self.shape[start:end]), *self.shape[end:])

    def unflatten(self: Tensor, dim: int, sizes: Sequence[Any]) -> Tensor:
        """A view with one axis split into several.

        >>> Tensor.empty(2, 15).unflatten(1, (3, -1)).shape
        (2, 3, 5)
        """
        axis = self._axis(dim)
        parts = _reshaped(self.shape[axis : axis + 1], tuple(sizes))
        return self.reshape((*self.shape[:axis], *parts, *self.shape[axis + 1 :]))

    def squeeze(self: Tensor, dim: int | None = None) -> Tensor:
        """A view without axis `dim` if its size is 1, or without all such axes.

        >>> Tensor.empty(1, 3, 1).squeeze().shape
        (3,)
        """
        axes = self._axes(dim)
        return self.reshape(
            [size for axis, size in enumerate(self.shape) if size != 1 or axis not in axes]
        )

    def unsqueeze(self: Tensor, dim: int) -> Tensor:
        """A view with a new axis of size 1.

        >>> Tensor.empty(3).unsqueeze(-1).shape
        (3, 1)
        """
        axis = self._axis(dim, extra=1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def split(self: Tensor, sizes: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        """Views of consecutive pieces: of the given sizes, or all of one size but the last.

        >>> [piece.tolist() for piece in Tensor([1, 2, 3]).split(2)]
        [[1, 2], [3]]
        """
        axis = self._axis(dim)
        whole = self.shape[axis]
        if not isinstance(sizes, Sequence):
            before_last = int(max(whole - 1, 0) // max(sizes, 1))
            sizes = [sizes] * before_last + [whole - sizes * before_last if sizes > 0 else sizes]
        if sum(sizes) != whole:
            raise MismatchError(
                f"pieces of {list(sizes)} do not add up to axis {dim} of {self.shape}"
            )
        pieces, start = [], 0
        for size in sizes:
            pieces.append(self._narrow(axis, start, size))
            start += size
        return tuple(pieces)

    def chunk(self: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
        """Views of at most `chunks` pieces of equal size, the last aside.

        >>> [piece.tolist() for piece in Tensor([1, 2, 3]).chunk(2)]
        [[1, 2], [3]]
        """
        if chunks <= 0:
            raise MismatchError(f"cannot cut a tensor into {chunks} chunks")
        whole = self.shape[self._axis(dim)]
        return list(self.split(-(-whole // chunks) if whole else [0] * chunks, dim))

    def _take(self: Tensor, axis: int, positions: UOp) -> Tensor:
        """The slices along `axis` that 1-D `positions` name; zeros where one is out of range."""
        return self._derive(tensors.take(self._node, axis, positions))

    def _pad_constant(
        self: Tensor, pairs: Sequence[tuple[Size, Size]], value: Scalar = 0
    ) -> Tensor:
        """Adds `(before, after)` elements on each axis. Negative amounts crop."""
        if value != 0:
            check_fits(value, self.dtype)
        return self._derive(tensors.pad_or_crop(self._node, pairs, value))

    def cat(self: Tensor, *args: Tensor, dim: int = 0) -> Tensor:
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
        if dtype.is_complex:
            first, *others = (self._complex_operand(each, dtype)._as_stored() for each in pieces)
            return first.cat(*others, dim=axis)._into_complex()
        nodes = [piece._node.cast(dtype) for piece in pieces]
        return self._derive(tensors.concatenate(nodes, axis), *args)

    def stack(self: Tensor, *args: Tensor, dim: int = 0) -> Tensor:
        """This tensor and the others, joined along a new axis. `Tensor.stack` also takes a list.

        >>> Tensor([1, 2]).stack(Tensor([3, 4])).tolist()
        [[1, 2], [3, 4]]
        """
        pieces = as_tuple(self, args)
        if not pieces:
            raise MismatchError("there are no tensors to stack")
        first, *others = (piece.unsqueeze(dim) for piece in pieces)
        joined: Tensor = first.cat(*others, dim=dim)
        return joined


def check_inside(start: Size, end: Size, size: Size) -> None:
    """Symbolic bounds are checked with the values that they are bound to."""
    if exceeds(0, start) or exceeds(start, end) or exceeds(end, size):
        first, last, whole = map(bound_value, (start, end, size))
        raise IndexError(f"{first}:{last} is not within an axis of size {whole}")


def _reshaped(shape: Shape, given: tuple[Any, ...]) -> Shape:
    """`given`, with -1 and None worked out, once it is known to hold the elements of `shape`."""
    if any(size is None for size in given[len(shape) :]):
        raise ValueError(f"cannot reshape {shape} to {given}: None has no size to keep")
    sizes = [shape[axis] if size is None else as_size(size) for axis, size in enumerate(given)]
    count = product(shape)
    if sizes.count(-1) > 1:
        raise RuntimeError(f"only one size can be -1 in {given}")
    if -1 in sizes and (known := product(size for size in sizes if size != -1)) != 0:
        sizes[sizes.index(-1)] = _exact_quotient(count, known)
    if any(exceeds(0, size) for size in sizes) or product(sizes) != count:
        raise ValueError(f"cannot reshape {shape} to {given}")
    return tuple(sizes)


def _exact_quotient(total: Size, part: Size) -> Size:
    """total / part for products of sizes. The caller checks the result."""
    if isinstance(total, int) and isinstance(part, int):
        return total // part
    top, bottom = (Linear.of(as_index(each)) for each in (total, part))
    unit = bottom.common_factor()
    return tidy(top.node().floordiv(unit).simplify().floordiv(bottom.split(unit)[0].node()))
