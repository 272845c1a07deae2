"""Convolutions of any rank. They and both their gradients are sums of products."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from loomgrad.dtype import DTypeLike, accumulator_of, dtypes, least_upper_dtype
from loomgrad.errors import MismatchError
from loomgrad.tensor.products import Products
from loomgrad.tensor.tracing import exceeds
from loomgrad.uop import tensors
from loomgrad.uop.args import Window

T = TypeVar("T", bound="Convolution")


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


class Convolution(Products):
    def _windows(self, sliding: Sliding, fill: float = 0) -> Self:
        """Windows over the trailing axes: the shape ends with their positions, then their sizes."""
        first = self.ndim - len(sliding.size)
        x = self._pad_constant(((0, 0),) * first + sliding.padding)
        if any(
            exceeds(span, size) for size, span in zip(x.shape[first:], sliding.spans, strict=True)
        ):
            raise MismatchError(
                f"windows that span {sliding.spans} do not fit the padded shape {x.shape}"
            )
        for axis, window in enumerate(zip(*sliding[:3], strict=True), first):
            x = x._view(tensors.unfold, Window(axis, *window))
        if fill == 0 or not any(map(any, sliding.padding)):
            return x
        # Filled after the windows are cut, so that what overlapping ones share is this tensor.
        inside = self._of(tensors.full(self.shape[first:], True, dtypes.bool, self.device))
        return x._derive(inside._windows(sliding)._node.where(x._node, fill))

    def _patches(self, sliding: Sliding, groups: int) -> Self:
        """The windows, as (batch, groups, 1, channels of a group, *positions, *sizes)."""
        return self._windows(sliding).unflatten(1, (groups, 1, self.shape[1] // groups))

    def _convolve(
        self,
        weight: Self,
        bias: Self | None,
        sliding: Sliding,
        groups: int,
        dtype: DTypeLike | None = None,
    ) -> Self:
        rank, (outputs, inputs) = len(sliding.size), weight.shape[:2]
        filters = weight.reshape(groups, outputs // groups, inputs, *(1,) * rank, *sliding.size)
        offsets = None if bias is None else bias.reshape(groups, outputs // groups, *(1,) * rank)
        patches = self._patches(sliding, groups)
        value = patches._sum_of_products(filters, [3, *range(-rank, 0)], dtype, offsets).flatten(
            1, 2
        )
        return value._with_rule(_convolution_gradient, self, weight, bias, sliding, groups)

    def _with_rule(
        self,
        rule: Callable[..., tuple[Self, Self]],
        x: Self,
        weight: Self,
        bias: Self | None,
        sliding: Sliding,
        groups: int,
    ) -> Self:
        """This convolution, with gradients for `x` and `weight` that are contractions too."""
        offsets = [] if bias is None else [bias.reshape(self.shape[1], *(1,) * len(sliding.size))]
        return self._with_gradient(
            lambda g, _, x, w, *b: (*rule(g, x, w, sliding, groups), *[g] * len(b)),
            x,
            weight,
            *offsets,
        )

    def _convolve_backwards(
        self, weight: Self, bias: Self | None, sliding: Sliding, groups: int, sizes: Sequence[int]
    ) -> Self:
        """The adjoint of `_convolve` for an input of these spatial sizes."""
        rank = len(sizes)
        swapped = weight.unflatten(0, (groups, weight.shape[0] // groups)).transpose(1, 2)
        if max(sliding.stride) > 1:
            value = self._spread_over_windows(swapped, bias, sliding, sizes)
        else:  # itself a convolution
            ends = zip(sliding.padding, sliding.spans, sizes, self.shape[2:], strict=True)
            padding = tuple(
                (span - 1 - before, size + before - have) for (before, _), span, size, have in ends
            )
            mirrored = swapped.flatten(0, 1).flip(list(range(2, 2 + rank)))
            value = self._convolve(mirrored, bias, sliding._replace(padding=padding), groups)
        return value._with_rule(_transposed_gradient, self, weight, bias, sliding, groups)

    def _spread_over_windows(
        self, filters: Self, bias: Self | None, sliding: Sliding, sizes: Sequence[int]
    ) -> Self:
        """Multiplies out each window and adds up the overlaps, so that no zeros are multiplied.

        `filters` is (groups, outputs of a group, inputs of a group, *taps).
        """
        rank, (groups, outputs, inputs) = len(sizes), filters.shape[:3]
        given = [each.dtype for each in (self, filters, bias) if each is not None]
        dtype, ones = least_upper_dtype(*given), (1,) * rank
        x = self.reshape(self.shape[0], groups, 1, inputs, *ones, *self.shape[2:])
        taps = x._sum_of_products(
            filters.reshape(*filters.shape, *ones), [3], accumulator_of(dtype)
        )
        order = 0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank)
        node = taps.flatten(1, 2).permute(order)._node
        for axis in reversed(range(rank)):
            window = Window(2 + axis, *(each[axis] for each in sliding[:3]))
            node = tensors.fold(node, window, sizes[axis] + sum(sliding.padding[axis]))
        crops = [(-before, -after) for before, after in ((0, 0), (0, 0), *sliding.padding)]
        value = taps._derive(node)._pad_constant(crops)
        return (value if bias is None else value + bias.reshape(groups * outputs, *ones)).cast(
            dtype
        )

    def _check_filters(
        self, weight: Self, bias: Self | None, groups: int, transposed: bool
    ) -> None:
        fits = self.ndim == weight.ndim >= 3 and groups > 0 and weight.shape[0] % groups == 0
        if fits:
            outputs, inputs = (weight.shape[0], weight.shape[1] * groups)[
                :: -1 if transposed else 1
            ]
            fits = self.shape[1] == inputs and (bias is None or bias.numel() == outputs)
        if not fits:
            added = "" if bias is None else f" and bias {bias.shape}"
            raise MismatchError(
                f"cannot convolve {self.shape} with weights {weight.shape}{added}"
                f" in {groups} group(s)"
            )

    def conv2d(
        self,
        weight: Self,
        bias: Self | None = None,
        groups: int = 1,
        stride: Any = 1,
        dilation: Any = 1,
        padding: Any = 0,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """Cross-correlates (batch, channels, ...) with (outputs, channels / groups, ...) weights.

        There may be any number of spatial axes. `padding` is an int, a number for each of them, or
        a flat list of (before, after) that starts at the last.

        >>> Tensor([[[1, 2, 3]]]).conv2d(Tensor([[[1, 10]]])).tolist()
        [[[21, 32]]]
        """
        self._check_filters(weight, bias, groups, transposed=False)
        sliding = Sliding.of(weight.shape[2:], stride, dilation, padding)
        return self._convolve(weight, bias, sliding, groups, dtype)

    image_conv2d = conv2d

    def conv_transpose2d(
        self,
        weight: Self,
        bias: Self | None = None,
        groups: int = 1,
        stride: Any = 1,
        dilation: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
    ) -> Self:
        """The adjoint of `conv2d`, for (channels, outputs / groups, ...) weights.

        >>> Tensor([[[1, 2]]]).conv_transpose2d(Tensor([[[1, 10]]]), stride=2).tolist()
        [[[1, 10, 2, 20]]]
        """
        self._check_filters(weight, bias, groups, transposed=True)
        sliding = Sliding.of(weight.shape[2:], stride, dilation, padding)
        extra = per_axis(output_padding, self.ndim - 2, least=0)
        sizes = list(map(operator.add, sliding.input_sizes(self.shape[2:]), extra))
        if any(exceeds(1, size) for size in sizes):
            raise MismatchError(f"padding {padding} leaves nothing of the result for {self.shape}")
        # The output padding takes the place of padding that would have been cut off.
        ends = tuple((a, b - more) for (a, b), more in zip(sliding.padding, extra, strict=True))
        return self._convolve_backwards(weight, bias, sliding._replace(padding=ends), groups, sizes)


def _filter_gradient(g: T, x: T, sliding: Sliding, groups: int) -> T:
    rank = len(sliding.size)
    per_patch = g.reshape(g.shape[0], groups, g.shape[1] // groups, 1, *g.shape[2:], *(1,) * rank)
    summed = [0, *range(4, 4 + rank)]
    return x._patches(sliding, groups)._sum_of_products(per_patch, summed).flatten(0, 1)


def _convolution_gradient(g: T, x: T, weight: T, sliding: Sliding, groups: int) -> tuple[T, T]:
    of_input = g._convolve_backwards(weight, None, sliding, groups, x.shape[2:])
    return of_input, _filter_gradient(g, x, sliding, groups)


def _transposed_gradient(g: T, x: T, weight: T, sliding: Sliding, groups: int) -> tuple[T, T]:
    return g._convolve(weight, None, sliding, groups), _filter_gradient(x, g, sliding, groups)
