"""Matrix products and convolutions. Each is a sum of a product, which the compiler recognises."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from loomgrad.dtype import DTypeLike, accumulator_of, least_upper_dtype, to_dtype
from loomgrad.errors import MismatchError
from loomgrad.tensor.distributions import Distributions
from loomgrad.uop import tensors
from loomgrad.uop.args import Padding, Window
from loomgrad.uop.op import Ops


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
        amounts = [padding] * rank if isinstance(padding, int) else list(padding)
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


def per_axis(value: int | Sequence[int], rank: int) -> tuple[int, ...]:
    values = (value,) * rank if isinstance(value, int) else tuple(value)
    if len(values) != rank or any(each < 1 for each in values):
        raise MismatchError(f"expected {rank} positive numbers, not {value}")
    return values


class Products(Distributions):
    def _sum_of_products(
        self,
        other: Self,
        axes: Sequence[int],
        dtype: DTypeLike | None = None,
        bias: Self | None = None,
    ) -> Self:
        """Broadcasts, multiplies, sums `axes` away and adds `bias`, rounding once."""
        common = least_upper_dtype(self.dtype, other.dtype)
        result = common if dtype is None else to_dtype(dtype)
        wide = accumulator_of(least_upper_dtype(common, result))
        terms = self._node.cast(common).cast(wide) * other._node.cast(common).cast(wide)
        summed = [axis % len(terms.shape) for axis in axes]
        kept = tuple(size for axis, size in enumerate(terms.shape) if axis not in summed)
        total = tensors.reduce(terms, Ops.ADD, summed)
        if bias is None:
            return self._derive(tensors.reshape(total.cast(result), kept), other)
        biased = self._derive(tensors.reshape(total, kept), other) + bias
        return biased.cast(least_upper_dtype(result, bias.dtype) if dtype is None else result)

    def dot(self, w: Self, dtype: DTypeLike | None = None) -> Self:
        """The matrix product, with NumPy's rules for vectors and batches."""
        return self._dot(w, dtype)

    def _dot(self, w: Self, dtype: DTypeLike | None, bias: Self | None = None) -> Self:
        if not self.ndim or not w.ndim or self.shape[-1] != w.shape[-min(w.ndim, 2)]:
            raise RuntimeError(f"cannot multiply matrices of shapes {self.shape} and {w.shape}")
        if w.ndim == 1:
            return self._sum_of_products(w, [-1], dtype, bias)
        columns = w.transpose(-1, -2)
        if self.ndim == 1:
            return self._sum_of_products(columns, [-1], dtype, bias)
        return self.unsqueeze(-2)._sum_of_products(columns.unsqueeze(-3), [-1], dtype, bias)

    def matmul(self, x: Self, reverse: bool = False, dtype: DTypeLike | None = None) -> Self:
        """`dot`, or with `reverse` that of `x` and this tensor."""
        return x.dot(self, dtype) if reverse else self.dot(x, dtype)

    def __matmul__(self, x: Self) -> Self:
        return self.dot(x)

    def __rmatmul__(self, x: Self) -> Self:
        return x.dot(self)

    def __imatmul__(self, x: Self) -> Self:
        return self.assign(self.dot(x))

    def _windows(self, sliding: Sliding, fill: float = 0) -> Self:
        """Windows over the trailing axes: the shape ends with their positions, then their sizes."""
        first = self.ndim - len(sliding.size)
        x = self._pad_constant(((0, 0),) * first + sliding.padding, fill)
        if any(size < span for size, span in zip(x.shape[first:], sliding.spans, strict=True)):
            raise MismatchError(
                f"windows that span {sliding.spans} do not fit the padded shape {x.shape}"
            )
        for axis, window in enumerate(zip(*sliding[:3], strict=True), first):
            x = x._view(tensors.unfold, Window(axis, *window))
        return x

    def _patches(self, sliding: Sliding, groups: int) -> Self:
        """The windows, as (batch, groups, 1, channels of a group, *positions, *sizes)."""
        return self._windows(sliding).unflatten(1, (groups, 1, self.shape[1] // groups))

    def _convolve(
        self, weight: Self, sliding: Sliding, groups: int, dtype: DTypeLike | None = None
    ) -> Self:
        rank, (outputs, inputs) = len(sliding.size), weight.shape[:2]
        filters = weight.reshape(groups, outputs // groups, inputs, *(1,) * rank, *sliding.size)
        summed = [3, *range(-rank, 0)]
        value = (
            self._patches(sliding, groups)._sum_of_products(filters, summed, dtype).flatten(1, 2)
        )
        return value._with_gradient(
            _convolution_gradient, self, weight, sliding=sliding, groups=groups
        )

    def _convolve_backwards(
        self, weight: Self, sliding: Sliding, groups: int, sizes: Sequence[int]
    ) -> Self:
        """The adjoint of `_convolve` for an input of these spatial sizes, itself a convolution."""
        rank = len(sizes)
        gaps = [Padding(0, 0, step - 1) for step in (1, 1, *sliding.stride)]
        spread = self._derive(tensors.pad(self._node, gaps))
        ends = zip(sliding.padding, sliding.spans, sizes, spread.shape[2:], strict=True)
        padding = tuple(
            (span - 1 - before, size + before - have) for (before, _), span, size, have in ends
        )
        swapped = (
            weight.unflatten(0, (groups, weight.shape[0] // groups)).transpose(1, 2).flatten(0, 1)
        )
        mirrored = swapped.flip(list(range(2, 2 + rank)))
        return spread._convolve(
            mirrored, sliding._replace(stride=(1,) * rank, padding=padding), groups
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
        """Cross-correlates (batch, channels, ...) with (outputs, channels / groups, ...), at any rank."""
        if (
            self.ndim != weight.ndim
            or self.ndim < 3
            or self.shape[1] != weight.shape[1] * groups
            or weight.shape[0] % groups
        ):
            raise MismatchError(
                f"cannot convolve {self.shape} with weights {weight.shape} in {groups} group(s)"
            )
        result = self._convolve(
            weight, Sliding.of(weight.shape[2:], stride, dilation, padding), groups, dtype
        )
        return result if bias is None else result + bias.reshape(-1, *(1,) * (self.ndim - 2))


def _convolution_gradient(
    g: Products, _: Products, x: Products, weight: Products, sliding: Sliding, groups: int
) -> tuple[Products, Products]:
    rank = len(sliding.size)
    per_patch = g.reshape(g.shape[0], groups, g.shape[1] // groups, 1, *g.shape[2:], *(1,) * rank)
    of_weight = x._patches(sliding, groups)._sum_of_products(per_patch, [0, *range(4, 4 + rank)])
    return g._convolve_backwards(weight, sliding, groups, x.shape[2:]), of_weight.flatten(0, 1)
