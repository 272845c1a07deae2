"""Pooling and resizing over the trailing axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from loomgrad.dtype import dtypes
from loomgrad.errors import MismatchError
from loomgrad.ops.convolutions import Sliding, per_axis
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.composites import composite
from loomgrad.uop import tensors
from loomgrad.uop.args import Window

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


class Pooling(TensorBase):
    def _pool_sliding(
        self: Tensor, kernel_size: Any, stride: Any, dilation: Any, padding: Any
    ) -> Sliding:
        size = per_axis(kernel_size, len(kernel_size) if isinstance(kernel_size, Sequence) else 2)
        if len(size) > self.ndim:
            raise MismatchError(f"cannot pool shape {self.shape} with windows of {size}")
        return Sliding.of(size, size if stride is None else stride, dilation, padding)

    def _rounded_up(self: Tensor, sliding: Sliding) -> Sliding:
        """More padding, for a last window that starts before the padding but does not fit."""
        sizes, padding = self.shape[-len(sliding.size) :], []
        for size, span, step, (before, after) in zip(
            sizes, sliding.spans, sliding.stride, sliding.padding, strict=True
        ):
            missing = -(before + size + after - span) % step
            starts_inside = size + after + missing - span < size
            padding.append((before, after + missing * starts_inside))
        return sliding._replace(padding=tuple(padding))

    def avg_pool2d(
        self: Tensor,
        kernel_size: Any = (2, 2),
        stride: Any = None,
        dilation: Any = 1,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> Tensor:
        """The mean of each window, over as many trailing axes as `kernel_size` has.

        >>> Tensor.arange(8).reshape(2, 4).avg_pool2d().tolist()
        [[2.5, 4.5]]
        """
        asked = self._pool_sliding(kernel_size, stride, dilation, padding)
        sliding = self._rounded_up(asked) if ceil_mode else asked
        rank = len(sliding.size)
        within = tuple(range(-rank, 0))
        total = self._as_float()._windows(sliding).sum(within)
        if sliding == asked and (count_include_pad or not any(map(any, asked.padding))):
            return (total / math.prod(sliding.size))._rounded_like(self)
        counted = self.ones(self.shape[-rank:], **total._like({"requires_grad": False}))
        if count_include_pad:
            counted = counted._pad_constant(asked.padding, 1)
            ends = zip(asked.padding, sliding.padding, strict=True)
            sliding = sliding._replace(padding=tuple((0, b[1] - a[1]) for a, b in ends))
        return (total / counted._windows(sliding).sum(within))._rounded_like(self)

    @overload
    def max_pool2d(
        self: Tensor,
        kernel_size: Any = ...,
        stride: Any = ...,
        dilation: Any = ...,
        padding: Any = ...,
        ceil_mode: bool = ...,
        return_indices: Literal[False] = ...,
    ) -> Tensor: ...
    @overload
    def max_pool2d(
        self: Tensor,
        kernel_size: Any = ...,
        stride: Any = ...,
        dilation: Any = ...,
        padding: Any = ...,
        ceil_mode: bool = ...,
        *,
        return_indices: Literal[True],
    ) -> tuple[Tensor, Tensor]: ...
    def max_pool2d(
        self: Tensor,
        kernel_size: Any = (2, 2),
        stride: Any = None,
        dilation: Any = 1,
        padding: Any = 0,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The maximum of each window, and if asked its first position in the flattened axes.

        >>> Tensor.arange(8).reshape(2, 4).max_pool2d().tolist()
        [[5, 7]]
        """
        sliding = self._pool_sliding(kernel_size, stride, dilation, padding)
        sliding = self._rounded_up(sliding) if ceil_mode else sliding
        rank = len(sliding.size)
        within = tuple(range(-rank, 0))
        # Some narrow floats have no infinity to pad with.
        x = self._as_float() if self.dtype in dtypes.fp8s else self
        best = _window_maxima(x, sliding)
        if not return_indices:
            return best.cast(self.dtype)
        windows, sizes, none = (
            x._windows(sliding, x.dtype.min),
            self.shape[-rank:],
            dtypes.int32.max,
        )
        places = self.arange(math.prod(sizes), dtype=dtypes.int32, device=self.device)
        wins = (windows == best.reshape(best.shape + (1,) * rank)) | windows.isnan()
        first = wins.where(places.reshape(sizes)._windows(sliding, none), none).min(within)
        return best.cast(self.dtype), first

    def max_unpool2d(
        self: Tensor,
        indices: Tensor,
        kernel_size: Any = (2, 2),
        stride: Any = None,
        dilation: Any = 1,
        padding: Any = 0,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        """Puts each value back where `max_pool2d` found it, among zeros.

        >>> values, indices = Tensor([[1, 4], [3, 2]]).max_pool2d(return_indices=True)
        >>> values.max_unpool2d(indices).tolist()
        [[0, 4], [0, 0]]
        """
        if indices.shape != self.shape:
            raise MismatchError(f"indices {indices.shape} do not match values {self.shape}")
        sliding = self._pool_sliding(kernel_size, stride, dilation, padding)
        rank = len(sliding.size)
        sizes = sliding.input_sizes(self.shape[-rank:]) if output_size is None else output_size
        rows, sizes = self.shape[:-rank], tuple(sizes)[-rank:]
        zeros = self.zeros(*rows, math.prod(sizes), **self._like({"requires_grad": False}))
        filled = zeros.scatter(-1, indices.flatten(-rank), self.flatten(-rank))
        return filled.reshape(*rows, *sizes)


@composite
def _window_maxima(x: Tensor, sliding: Sliding) -> Tensor:
    best = x._windows(sliding, x.dtype.min).max(tuple(range(-len(sliding.size), 0)))
    return best._with_gradient(_max_pool_gradient, x, sliding=sliding)


def _max_pool_gradient(g: Tensor, best: Tensor, x: Tensor, sliding: Sliding) -> tuple[Tensor]:
    """Each element collects its share from the windows that it wins, so no window is stored."""
    rank, first = len(sliding.size), x.ndim - len(sliding.size)
    windows = x._windows(sliding, x.dtype.min)
    wins = (windows == best.reshape(best.shape + (1,) * rank)) | windows.isnan()
    counter = dtypes.uint8 if math.prod(sliding.size) <= dtypes.uint8.max else dtypes.int32
    ties = wins.sum(tuple(range(-rank, 0)), dtype=counter).contiguous()
    share = (g._as_float() / ties.maximum(1)).cast(g.dtype)
    shape = list(x.shape[:first])  # then each size, and the windows that overlap on that axis
    picks = []
    for size, *parts, (before, _) in zip(x.shape[first:], *sliding, strict=True):
        which, within = tensors.covering(Window(0, *parts), tensors.iota(size) + before)
        picks.append((within < parts[0]).where(which, -1))
        shape += picks[-1].shape
    indices = [tensors.positions(tuple(shape), axis) for axis in range(first)]
    for number, pick in enumerate(picks):
        indices.append(tensors.reshape(pick, pick.shape + (1, 1) * (rank - 1 - number)))
    best, share = (each._derive(tensors.gather(each._node, indices)) for each in (best, share))
    own = x.reshape(*x.shape[:first], *[each for size in x.shape[first:] for each in (size, 1)])
    won = ((own == best) | own.isnan()).where(share, 0)
    return (won.sum(tuple(range(first + 1, len(shape), 2))),)
