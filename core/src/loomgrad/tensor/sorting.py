"""Sorting, by a bitonic network over integer keys that end in each element's position."""

from __future__ import annotations

from typing import Any, Self

from loomgrad.device import Device
from loomgrad.dtype import accumulator_of, dtypes, signed_of
from loomgrad.tensor.arranging import Arranging
from loomgrad.tensor.reductions import as_positions, position_dtype
from loomgrad.tensor.stages import stage_number
from loomgrad.tensor.tracing import exceeds
from loomgrad.uop import tensors
from loomgrad.uop.node import UOp
from loomgrad.uop.op import Ops
from loomgrad.uop.shapes import upper


class Sorting(Arranging):
    def _leading_positions(self, dim: int, descending: bool, count: int | None = None) -> Self:
        """The positions of the first `count` elements in sorted order, or of all."""
        axis = self._axis(dim)
        if not self.ndim:
            return self._derive(UOp.const(dtypes.int32, 0))
        key = _ordered_key(self.detach().transpose(axis, -1)._node, descending)
        length = key.shape[-1]
        kind = position_dtype(length)
        position = tensors.iota(length).cast(max(kind, key.dtype))
        if position.dtype is dtypes.int32 and Device[self.device].target.supports(dtypes.int64):
            packed = (key.cast(dtypes.int64) << 32) | position.cast(dtypes.int64)
            few = isinstance(count, int) and count <= len(_partner_masks(upper(length))) // 2
            order = _smallest(packed, count) if few and count else _sorted([packed])[0]
        else:
            order = _sorted(
                [key, tensors.expand(tensors.to_device(position, key.device), key.shape)]
            )[1]
        found = as_positions(self._derive(order.cast(kind)), length)
        found = found if count is None else found._narrow(self.ndim - 1, 0, count)
        return found.transpose(axis, -1).clone()

    def argsort(self, dim: int = -1, descending: bool = False) -> Self:
        """The positions that `sort` takes its elements from.

        >>> Tensor([30, 10, 20]).argsort().tolist()
        [1, 2, 0]
        """
        return self._leading_positions(dim, descending)

    def sort(self, dim: int = -1, descending: bool = False) -> tuple[Self, Self]:
        """The sorted values, and their positions. Ties keep their order, and NaN is largest.

        >>> [each.tolist() for each in Tensor([30, 10, 20]).sort()]
        [[10, 20, 30], [1, 2, 0]]
        """
        positions = self.argsort(dim, descending)
        return self._gather(dim, positions), positions

    def topk(
        self, k: int, dim: int = -1, largest: bool = True, sorted_: bool = True
    ) -> tuple[Self, Self]:
        """The `k` largest or smallest values, always in order, and their positions.

        >>> [each.tolist() for each in Tensor([30, 10, 20]).topk(2)]
        [[30, 20], [0, 2]]
        """
        if exceeds(0, k) or exceeds(k, self.size(dim) if self.ndim else 1):
            raise ValueError(f"cannot take the top {k} on axis {dim} of {self.shape}")
        positions = self._leading_positions(dim, largest, k)
        return self._gather(dim, positions), positions

    def unique(
        self, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
    ) -> Any:
        """The distinct values, always in order and with at most one NaN.

        If asked, a tuple that also has each element's place among them, and how often each occurs.

        >>> [each.tolist() for each in Tensor([3, 1, 3]).unique(return_counts=True)]
        [[1, 3], [1, 2]]
        """
        values, order = self.flatten().sort()
        count, earlier = len(values), values.roll(1)
        differs = (values != earlier) & ~(values.isnan() & earlier.isnan())
        is_first = differs | self._derive(tensors.iota(count).eq(0))
        starts = is_first._true_positions()
        found = [values._rows(starts)]
        if return_inverse:
            places = is_first.cast(order.dtype).cumsum() - 1
            found.append(order._scatter(0, order, places, None).reshape(self.shape))
        if return_counts:
            found.append(starts.pad((0, 1), value=count)[1:] - starts)
        return tuple(found) if len(found) > 1 else found[0]

    def _count_up_to(self, values: Self) -> Self:
        """How many elements of each sorted row are at most each of that row's `values`."""
        length = self.shape[-1]
        count = values.zeros_like(dtype=dtypes.int32)
        for bit in reversed(range(upper(length).bit_length())):
            more = count + (1 << bit)
            count = ((more <= length) & (self._gather(-1, more - 1) <= values)).where(more, count)
        return count


def _ordered_key(x: UOp, descending: bool) -> UOp:
    """Signed integers of 32 or 64 bits that compare as the elements are to be ordered."""
    x = x.cast(accumulator_of(x.dtype))
    kind = signed_of(x.dtype)
    key = x.bitcast(kind)
    if x.dtype.is_float:
        key = x.ne(x).where(kind.max, (key < 0).where(-(key & kind.max), key))
    elif x.dtype.kind == "unsigned":
        key = key ^ kind.min
    return key ^ -1 if descending else key


def _partner_masks(length: int) -> list[int]:
    """In each stage, position i meets i ^ mask, and the lower position takes the smaller key.

    Each merge starts with a mirrored stage, so no run is ever descending and `length` needs no
    padding to a power of two.
    """
    return [
        mask
        for merge in range(max(length - 1, 0).bit_length())
        for mask in ((2 << merge) - 1, *(1 << bit for bit in reversed(range(merge))))
    ]


def _sorted(words: list[UOp]) -> list[UOp]:
    """Sorts rows of distinct keys, each made of one element of every word, the major one first."""
    shape = words[0].shape
    *rows, own = (tensors.positions(shape, axis) for axis in range(len(shape)))
    masks = _partner_masks(upper(shape[-1]))
    kind = dtypes.int32 if upper(shape[-1]) < 1 << 30 else dtypes.int64
    own, end = own.cast(kind), own.ufix(shape[-1]).cast(kind)
    for mask in masks:
        words = [tensors.contiguous(word) for word in words]
        partner = own ^ stage_number(mask, max(masks)).cast(kind)
        theirs = [tensors.gather(word, [*rows, partner]) for word in words]
        smaller = theirs[-1] < words[-1]
        for other, word in zip(theirs[-2::-1], words[-2::-1], strict=True):
            smaller = (other < word) | (other.eq(word) & smaller)
        swaps = (partner < end) & smaller.eq(own < partner)
        words = [swaps.where(other, word) for other, word in zip(theirs, words, strict=True)]
    return [tensors.contiguous(word) for word in words]


def _smallest(keys: UOp, count: int) -> UOp:
    """The `count` smallest of each row of distinct keys, found one by one."""
    keys, last = tensors.contiguous(keys), [len(keys.shape) - 1]
    least = tensors.contiguous(tensors.reduce(keys, Ops.MIN, last))
    found = tensors.expand(least, (*keys.shape[:-1], count))
    for rank in range(1, count):
        larger = (least < keys).where(keys, keys.dtype.max)
        least = tensors.contiguous(tensors.reduce(larger, Ops.MIN, last))
        done = tensors.iota(count) < stage_number(rank, count)
        found = tensors.contiguous(done.where(found, least))
    return found
