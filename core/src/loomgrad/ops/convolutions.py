"""Convolutions of any rank. They and both their gradients are a `dot`: an implicit GEMM."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from loomgrad.dtype import DType
from loomgrad.errors import MismatchError
from loomgrad.ops.batching import Batch, by_decomposition
from loomgrad.ops.products import dot
from loomgrad.ops.registry import ValueType, operation
from loomgrad.pickling import pickled_as
from loomgrad.uop import tensors
from loomgrad.uop.args import Window
from loomgrad.uop.graph import UOp
from loomgrad.uop.shapes import ceil_div, tidy


@pickled_as("sliding")
class Sliding(NamedTuple):
    """How windows move over the trailing axes. `padding` has (before, after) for each."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @staticmethod
    def of(size: Sequence[int], stride: Any, dilation: Any, padding: Any) -> Sliding:
        """`padding` is an int, a number for each axis, or a flat list that starts at the last."""
        rank = len(size)
        amounts = list(padding) if isinstance(padding, Sequence) else [padding] * rank
        amounts = list(map(operator.index, amounts))
        if len(amounts) not in (rank, 2 * rank):
            raise ValueError(f"padding {padding} must have {rank} or {2 * rank} numbers")
        ends = (amounts, amounts) if len(amounts) == rank else (amounts[-2::-2], amounts[::-2])
        steps = [per_axis(each, rank) for each in (stride, dilation)]
        return Sliding(tuple(size), steps[0], steps[1], tuple(zip(*ends, strict=True)))

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple(
            (size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True)
        )

    def input_sizes(self, counts: Sequence[int]) -> tuple[int, ...]:
        """The least size of each axis that gives this many windows."""
        parts = zip(counts, self.stride, self.spans, self.padding, strict=True)
        return tuple((count - 1) * step + span - sum(ends) for count, step, span, ends in parts)


def per_axis(value: int | Sequence[int], rank: int, least: int = 1) -> tuple[int, ...]:
    values = tuple(map(operator.index, value if isinstance(value, Sequence) else [value] * rank))
    if len(values) != rank or any(each < least for each in values):
        raise MismatchError(f"expected {rank} numbers of at least {least}, not {value}")
    return values


def windows(x: UOp, sliding: Sliding) -> UOp:
    """Windows over the trailing axes: the shape ends with their positions, then their sizes."""
    first = len(x.shape) - len(sliding.size)
    x = tensors.pad_or_crop(x, ((0, 0),) * first + sliding.padding)
    for axis, window in enumerate(zip(*sliding[:3], strict=True), first):
        x = tensors.unfold(x, Window(axis, *window))
    return x


def _patches(x: UOp, sliding: Sliding, groups: int) -> UOp:
    """The windows, as (batch, groups, 1, channels of a group, *positions, *sizes)."""
    batch, channels, *rest = (found := windows(x, sliding)).shape
    return tensors.reshape(found, (batch, groups, 1, tidy(channels // groups), *rest))


@operation("convolution", symbolic=True)
def convolution(x: UOp, weight: UOp, *, sliding: Sliding, groups: int, dtype: DType) -> UOp:
    """Cross-correlates (batch, channels, ...) with (outputs, channels / groups, ...) in `dtype`."""
    rank, (outputs, inputs) = len(sliding.size), weight.shape[:2]
    shape = groups, tidy(outputs // groups), inputs, *(1,) * rank, *sliding.size
    patches, filters = _patches(x, sliding, groups), tensors.reshape(weight, shape)
    total = dot(patches, filters, [3, *range(-rank, 0)], dtype)
    return tensors.reshape(total, (x.shape[0], outputs, *total.shape[4 : 4 + rank]))


@convolution.register_types
def _types(x: UOp, weight: UOp, *, sliding: Sliding, groups: int, dtype: DType) -> list[ValueType]:
    parts = zip(x.shape[2:], sliding.padding, sliding.spans, sliding.stride, strict=True)
    counts = [ceil_div(size + sum(ends) - span + 1, step) for size, ends, span, step in parts]
    return [((x.shape[0], weight.shape[0], *counts), dtype)]


@convolution.register_vjp
def _vjp(g: UOp, _: UOp, x: UOp, weight: UOp, **options: Any) -> list[UOp]:
    g, like = tensors.as_stored(g), tensors.empty(x.shape, x.dtype)
    of_input = transposed_convolution(g, weight, like, **options)
    return [of_input.cast(x.dtype), _weight_gradient(g, x, weight, **options)]


def _weight_gradient(
    g: UOp, x: UOp, weight: UOp, *, sliding: Sliding, groups: int, dtype: DType
) -> UOp:
    rank, (batch, outputs, *counts) = len(sliding.size), g.shape
    shape = batch, groups, tidy(outputs // groups), 1, *counts, *(1,) * rank
    summed = [0, *range(4, 4 + rank)]
    total = dot(_patches(x, sliding, groups), tensors.reshape(g, shape), summed, dtype)
    return tensors.reshape(total.cast(weight.dtype), weight.shape)


@operation("transposed_convolution", symbolic=True)
def transposed_convolution(
    x: UOp, weight: UOp, like: UOp, *, sliding: Sliding, groups: int, dtype: DType
) -> UOp:
    """The adjoint of `convolution` for an input of the shape of `like`, which is not read."""
    rank, (inputs, outputs, *taps) = len(sliding.size), weight.shape
    grouped = tensors.reshape(weight, (groups, inputs := tidy(inputs // groups), outputs, *taps))
    swapped = tensors.permute(grouped, (0, 2, 1, *range(3, 3 + rank)))
    if max(sliding.stride) > 1:
        is_even = not any(size % step for size, step in zip(taps, sliding.stride, strict=True))
        if is_even and max(sliding.dilation) == 1 and sliding.size != sliding.stride:
            return _by_phases(x, swapped, like, sliding, dtype)
        return _overlap_add(x, swapped, like, sliding, dtype)
    filters = tensors.reshape(swapped, (like.shape[1], inputs, *taps))
    ends = zip(sliding.padding, sliding.spans, like.shape[2:], x.shape[2:], strict=True)
    padding: Any = tuple(
        (span - 1 - before, tidy(size + before - have)) for (before, _), span, size, have in ends
    )
    mirrored, padded = tensors.flip(filters, range(2, 2 + rank)), sliding._replace(padding=padding)
    result: UOp = convolution(x, mirrored, sliding=padded, groups=groups, dtype=dtype)
    return result


def _by_phases(x: UOp, filters: UOp, like: UOp, sliding: Sliding, dtype: DType) -> UOp:
    """Sub-pixel convolution: each position within a stride is a channel, with its own few taps."""
    (batch, channels, *sizes), (groups, outputs, inputs) = like.shape, filters.shape[:3]
    rank, steps = len(sizes), sliding.stride
    taps = tuple(size // step for size, step in zip(sliding.size, steps, strict=True))
    digits = [each for pair in zip(taps, steps, strict=True) for each in pair]
    split = tensors.reshape(filters, (groups, outputs, inputs, *digits))
    order = 0, *range(4, 3 + 2 * rank, 2), 1, 2, *range(3, 3 + 2 * rank, 2)
    shape = tidy(channels * math.prod(steps)), inputs, *taps
    phases = tensors.flip(tensors.reshape(tensors.permute(split, order), shape), range(2, 2 + rank))
    full = Sliding(taps, (1,) * rank, (1,) * rank, tuple((each - 1,) * 2 for each in taps))
    found = convolution(x, phases, sliding=full, groups=groups, dtype=dtype)
    found = tensors.reshape(found, (batch, groups, *steps, outputs, *(counts := found.shape[2:])))
    pairs = [2 + at + first for at in range(rank) for first in (rank + 1, 0)]
    woven = tensors.permute(found, (0, 1, 2 + rank, *pairs))
    spans = [tidy(count * step) for count, step in zip(counts, steps, strict=True)]
    ends = zip(sliding.padding, sizes, spans, strict=True)
    crops = [(-before, tidy(size + before - span)) for (before, _), size, span in ends]
    whole = tensors.reshape(woven, (batch, channels, *spans))
    return tensors.pad_or_crop(whole, [(0, 0), (0, 0), *crops])


def _overlap_add(x: UOp, filters: UOp, like: UOp, sliding: Sliding, dtype: DType) -> UOp:
    """col2im: multiplies out each window and adds up the overlaps, so no zeros are multiplied.

    `filters` is (groups, outputs of a group, inputs of a group, *taps).
    """
    (batch, channels, *sizes), (groups, _, inputs) = like.shape, filters.shape[:3]
    rank, ones, counts = len(sizes), (1,) * len(sizes), x.shape[2:]
    grouped = tensors.reshape(x, (batch, groups, 1, inputs, *ones, *counts))
    taps = dot(grouped, tensors.reshape(filters, (*filters.shape, *ones)), [3], dtype)
    taps = tensors.reshape(taps, (batch, channels, *sliding.size, *counts))
    total = tensors.permute(taps, (0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank)))
    for axis in reversed(range(rank)):
        window = Window(2 + axis, *(each[axis] for each in sliding[:3]))
        total = tensors.fold(total, window, tidy(sizes[axis] + sum(sliding.padding[axis])))
    crops = [(-before, -after) for before, after in ((0, 0), (0, 0), *sliding.padding)]
    return tensors.pad_or_crop(total, crops)


@transposed_convolution.register_types
def _transposed_types(_x: UOp, _weight: UOp, like: UOp, **options: Any) -> list[ValueType]:
    return [(like.shape, options["dtype"])]


@transposed_convolution.register_vjp
def _transposed_vjp(
    g: UOp, _: UOp, x: UOp, weight: UOp, _like: UOp, **options: Any
) -> list[UOp | None]:
    g = tensors.as_stored(g)
    of_input = convolution(g, weight, **options)
    return [of_input.cast(x.dtype), _weight_gradient(x, g, weight, **options), None]


def _batched(batch: Batch, node: UOp) -> Any:
    """With one weight for all, the examples are only a larger batch."""
    x, weight, *likes = node.src
    if weight in batch:
        return by_decomposition(batch, node)
    count = tidy(batch.size * x.shape[0])
    likes = [tensors.empty((count, *each.shape[1:]), each.dtype) for each in likes]
    joined = tensors.reshape(batch.of(x), (count, *x.shape[1:]))
    found = node.arg.operation(joined, weight, *likes, **node.arg.keywords)
    return tensors.reshape(found, (batch.size, *node.shape))


for _each in (convolution, transposed_convolution):
    _each.register_batching(_batched)
    _each.register_fixed_sizes(lambda x, weight, *_: weight.shape)
