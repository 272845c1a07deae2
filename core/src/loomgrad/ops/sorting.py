"""Sort and top-k: a bitonic network over integer keys that end in each element's position."""

from __future__ import annotations

from loomgrad.dtype import DType, accumulator_of, dtypes, signed_of, unsigned_of
from loomgrad.ops.batching import over_leading_axes
from loomgrad.ops.registry import ValueType, operation
from loomgrad.ops.stages import stage_number
from loomgrad.uop import tensors
from loomgrad.uop.args import Size, Slice
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import upper


def position_dtype(size: Size) -> DType:
    """The dtype of positions on an axis of this size."""
    return dtypes.int32 if upper(size) <= 1 << 31 else dtypes.int64


@operation("argsort", symbolic=True)
def argsort(x: UOp, *, descending: bool, count: int | None, has_int64: bool) -> UOp:
    """The positions of each row's first `count` elements in sorted order, or of all.

    Ties keep their order, and NaN is largest. `has_int64` says whether the device has that dtype.
    """
    key, length = _ordered_key(x, descending), x.shape[-1]
    kind = position_dtype(length)
    position = tensors.iota(length).cast(max(kind, key.dtype))
    if position.dtype is dtypes.int32 and has_int64:
        packed = (key.cast(dtypes.int64) << 32) | position.cast(dtypes.int64)
        is_few = count and count <= len(_partner_masks(upper(length))) // 2
        order = _smallest(packed, count) if count and is_few else _sorted([packed])[0]
    else:
        positions = tensors.expand(tensors.to_device(position, key.device), key.shape)
        order = _sorted([key, positions])[1]
    ((shape, _),) = _types(x, count=count)
    return tensors.shrink(order.cast(kind), [Slice(0, size) for size in shape])


@argsort.register_types
def _types(x: UOp, *, count: int | None, **_: bool) -> list[ValueType]:
    *rows, length = x.shape
    return [((*rows, length if count is None else count), position_dtype(length))]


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


def radix_key(x: UOp, descending: bool) -> tuple[UOp, int]:
    """The same as unsigned integers, and how many of their low bits can differ."""
    key = _ordered_key(x, False)
    kind, bits = unsigned_of(key.dtype), 8 * key.dtype.itemsize
    key = (key ^ key.dtype.min).bitcast(kind)
    if x.dtype.is_narrow_float:  # whose conversion left zeros at the end
        idle = dtypes.float32.mantissa_bits - x.dtype.mantissa_bits
        key, bits = key >> idle, bits - idle
    elif x.dtype.itemsize < 4:
        key, bits = (x.cast(dtypes.int32) - int(x.dtype.min)).bitcast(kind), 8 * x.dtype.itemsize
    return key ^ (1 << bits) - 1 if descending else key, bits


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


argsort.register_batching(over_leading_axes)
