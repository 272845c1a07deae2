"""Independent tensors whose elements are those of another, padded, repeated or masked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from loomgrad.dtype import Scalar, dtypes
from loomgrad.errors import MismatchError
from loomgrad.tensor.arguments import as_size, as_tuple
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.methods.arithmetic import Operand
from loomgrad.tensor.tracing import exceeds
from loomgrad.uop import tensors
from loomgrad.uop.args import Size, SymbolicNumber
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.shapes import left_pad, tidy, with_size

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


def _reflected(at: UOp, size: UOp) -> UOp:
    at = (at < 0).where(-at, at)
    return (at < size).where(at, (size - 1) * 2 - at)


# Where each mode reads for a position that may lie outside an axis of some size.
_PAD_SOURCES: dict[str, Callable[[UOp, UOp], UOp]] = {
    "reflect": _reflected,
    "replicate": lambda at, size: at.maximum(0).minimum(size - 1),
    "circular": lambda at, size: (at < 0).where(at + size, (at < size).where(at, at - size)),
}


class Arranging(TensorBase):
    def pad(
        self: Tensor, padding: Sequence[Any], mode: str = "constant", value: Scalar = 0.0
    ) -> Tensor:
        """Adds elements around axes: "constant", "reflect", "replicate" or "circular" ones.

        `padding` is a flat list that starts at the last axis, or `(before, after)` or None for
        every axis. Negative ints crop.

        >>> Tensor([1, 2, 3]).pad((2, 1), mode="reflect").tolist()
        [3, 2, 1, 2, 3, 2]
        """
        if mode != "constant" and mode not in _PAD_SOURCES:
            raise NotImplementedError(
                f"pad's mode is constant, {', '.join(_PAD_SOURCES)}: {mode!r}"
            )
        pairs = padding_pairs(padding, self.shape)
        if mode == "constant":
            held = self.dtype.is_float or value % 1 == 0
            return (self if held else self.cast(dtypes.default_float))._pad_constant(pairs, value)
        result = self.clone()
        for axis, ((before, after), size) in enumerate(zip(pairs, self.shape, strict=True)):
            if before == 0 and after == 0:
                continue
            if mode == "circular":  # what is cropped does not come round again
                start, end = (
                    max(-each, 0) if isinstance(each, int) else 0 for each in (before, after)
                )
                before, after, size = before + start, after + end, tidy(size - start - end)
                result = result._narrow(axis, start, size)
            for added in (before, after):
                # Replicating needs just one element, however many it adds.
                limit = {"reflect": size - 1, "circular": size}.get(mode, size * added)
                if (isinstance(added, UOp) or added > 0) and exceeds(added, limit):
                    raise ValueError(f"cannot {mode}-pad axis {axis} of {self.shape} by {added}")
            at = tensors.iota(tidy(before + size + after)) - before
            result = result._take(axis, _PAD_SOURCES[mode](at, as_index(size)))
        return result

    def pad_to(self: Tensor, shape: Any, *args: Any, value: Scalar = 0) -> Tensor:
        """Pads the end of each axis up to `shape`; None keeps a size.

        >>> Tensor([1, 2]).pad_to(4, value=9).tolist()
        [1, 2, 9, 9]
        """
        given = as_tuple(shape, args)
        added = [
            0 if size is None else tidy(as_size(size) - own)
            for size, own in zip(given, self.shape, strict=False)
        ]
        if len(given) != self.ndim or any(exceeds(0, each) for each in added):
            raise ValueError(f"cannot pad {self.shape} to {given}")
        return self._pad_constant([(0, each) for each in added], value)

    def repeat(self: Tensor, repeats: Any, *args: int) -> Tensor:
        """The whole tensor, tiled some number of times on each axis.

        >>> Tensor([1, 2]).repeat(2, 2).tolist()
        [[1, 2, 1, 2], [1, 2, 1, 2]]
        """
        given = as_tuple(repeats, args)
        result = self.reshape(left_pad(self.shape, len(given)))
        for axis, count in enumerate(left_pad(given, result.ndim)):
            result = result._repeated(axis, count, each_element=False)
        return result.clone()

    def repeat_interleave(self: Tensor, repeats: int, dim: int | None = None) -> Tensor:
        """Each element `repeats` times in a row, along `dim` or in the flattened tensor.

        >>> Tensor([1, 2]).repeat_interleave(2).tolist()
        [1, 1, 2, 2]
        """
        x = self.flatten() if dim is None or not self.ndim else self
        return x._repeated(x._axis(dim or 0), repeats, each_element=True).clone()

    def _repeated(self: Tensor, axis: int, count: Any, each_element: bool) -> Tensor:
        if exceeds(0, count := as_size(count)):
            raise ValueError(f"cannot repeat a tensor {count} times")
        opened = self.unsqueeze(axis + each_element)
        copies = opened.expand(with_size(opened.shape, axis + each_element, count))
        return copies.flatten(axis, axis + 1)

    def roll(
        self: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None
    ) -> Tensor:
        """The elements moved along axes, or in the flattened tensor, wrapping around.

        >>> Tensor([1, 2, 3, 4]).roll(1).tolist()
        [4, 1, 2, 3]
        """
        if dims is None:
            return self.flatten().roll(shifts, 0).reshape(self.shape).clone()
        if len(as_tuple(shifts)) != len(as_tuple(dims)):
            raise RuntimeError(f"roll needs a shift for each axis, not {shifts} for {dims}")
        result = self.clone()
        for shift, dim in zip(as_tuple(shifts), as_tuple(dims), strict=True):
            axis = self._axis(dim)
            if not self.ndim or (size := self.shape[axis]) == 0:
                continue
            if type(size) is not int or isinstance(shift, UOp | SymbolicNumber):
                result = result._take(axis, (tensors.iota(size) - as_size(shift)).floormod(size))
            else:
                head, tail = result.split([size - shift % size, shift % size], axis)
                result = tail.cat(head, dim=axis)
        return result

    def _above_diagonal(self: Tensor) -> UOp:
        """Each element's column, less its row."""
        if self.ndim < 2:
            raise MismatchError(f"a triangle needs at least two axes, not shape {self.shape}")
        return tensors.positions(self.shape[-2:], 1) - tensors.positions(self.shape[-2:], 0)

    def triu(self: Tensor, diagonal: Size = 0) -> Tensor:
        """Zeros below a diagonal of the last two axes.

        >>> Tensor([[1, 2], [3, 4]]).triu().tolist()
        [[1, 2], [0, 4]]
        """
        return self._derive((self._above_diagonal() >= as_size(diagonal)).where(self._node, 0))

    def tril(self: Tensor, diagonal: Size = 0) -> Tensor:
        """Zeros above a diagonal of the last two axes.

        >>> Tensor([[1, 2], [3, 4]]).tril().tolist()
        [[1, 0], [3, 4]]
        """
        return self._derive((self._above_diagonal() <= as_size(diagonal)).where(self._node, 0))

    def diag(self: Tensor) -> Tensor:
        """The matrix that has this vector on its diagonal, or a copy of a matrix's diagonal.

        >>> Tensor([1, 2]).diag().tolist()
        [[1, 0], [0, 2]]
        """
        if self.ndim not in (1, 2):
            raise ValueError(f"diag needs a vector or a matrix, not shape {self.shape}")
        if self.ndim == 2:
            return self.diagonal().clone()
        return self.expand(self.shape * 2).triu().tril()

    def masked_fill(self: Tensor, mask: Tensor, value: Operand) -> Tensor:
        """`value` where `mask` is true, and this tensor elsewhere.

        >>> Tensor([1, 2]).masked_fill(Tensor([True, False]), 9).tolist()
        [9, 2]
        """
        return mask.where(value, self)


def padding_pairs(padding: Sequence[Any], shape: tuple[Size, ...]) -> list[tuple[Size, Size]]:
    given = list(padding)
    if not any(each is None or isinstance(each, tuple | list) for each in given):
        if len(given) % 2:
            raise ValueError(f"a flat padding needs two numbers for each axis, not {padding}")
        flat = list(zip(given[-2::-2], given[::-2], strict=True))
        given = [None] * (len(shape) - len(flat)) + flat
    if len(given) != len(shape):
        raise ValueError(f"padding {padding} does not fit the axes of {shape}")
    pairs = [(as_size(a), as_size(b)) for a, b in (pair or (0, 0) for pair in given)]
    if any(isinstance(each, UOp) and exceeds(0, each) for pair in pairs for each in pair):
        raise ValueError(f"padding {padding} cannot crop by a variable: use a slice")
    if any(exceeds(0, a + b + size) for (a, b), size in zip(pairs, shape, strict=True)):
        raise ValueError(f"padding {padding} crops more than there is of {shape}")
    return pairs
