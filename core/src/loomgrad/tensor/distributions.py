"""Distributions and weight initialisers, made from the random stream."""

from __future__ import annotations

import functools
import math
from typing import Any, Self

from loomgrad.dtype import DType, DTypeLike, dtypes, to_dtype, unsigned_of
from loomgrad.errors import MismatchError
from loomgrad.tensor.arguments import DeviceLike
from loomgrad.tensor.checks import require
from loomgrad.tensor.creation import as_shape
from loomgrad.tensor.host_data import check_fits
from loomgrad.tensor.random import Random
from loomgrad.uop.node import UOp
from loomgrad.uop.shapes import capacity

_MOST_FROM_A_FLOAT = 1 << 16  # values to choose among, so that each has 128 of a float's 2²³


class Distributions(Random):
    @classmethod
    def _draws(cls, *shape: Any, **kw: Any) -> Self:
        """`rand` for making choices, of which a narrow default float would allow too few."""
        return cls.rand(*shape, dtype=max(dtypes.default_float, dtypes.float32), **kw)

    @classmethod
    def uniform(
        cls,
        *shape: Any,
        low: float = 0.0,
        high: float = 1.0,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
        **kw: Any,
    ) -> Self:
        """Uniform from `low` to `high`. With an integer dtype it is `randint`.

        >>> Tensor.manual_seed(42)
        >>> round(Tensor.uniform(4, low=10, high=20)[0].item(), 3)
        13.645
        """
        kind = to_dtype(dtype or dtypes.default_float)
        if kind.is_int:
            value = cls._integers(shape, math.ceil(low), math.ceil(high), kind, **kw)
        else:
            draw = cls.rand if kind.is_narrow_float else cls._draws
            scaled = draw(*shape, **kw)._as_float() * (high - low)
            value = (scaled.cast(kind) + low).cast(kind)
        return value.requires_grad_(requires_grad)

    @classmethod
    def _integers(cls, shape: tuple[Any, ...], low: int, high: int, kind: DType, **kw: Any) -> Self:
        if low >= high:
            raise ValueError(f"there are no integers from {low} up to {high}")
        for end in (low, high - 1):
            check_fits(end, kind)
        span = high - low  # which may not fit a signed dtype
        if span <= _MOST_FROM_A_FLOAT:
            return (cls._draws(*shape, **kw) * span).cast(unsigned_of(kind)).cast(kind) + low
        word = dtypes.uint32 if span <= 1 << 32 else dtypes.uint64
        below, draws = functools.partial(_below, span), 1 if span > word.max else 2
        return cls._from_bits(below, draws, word, as_shape(shape), kind, **kw) + low

    @classmethod
    def randint(
        cls, *shape: Any, low: int = 0, high: int = 10, dtype: DTypeLike = dtypes.int32, **kw: Any
    ) -> Self:
        """Integers from `low` up to `high`, which is left out.

        >>> Tensor.manual_seed(42)
        >>> Tensor.randint(5).tolist()
        [9, 5, 2, 7, 9]
        """
        kind = to_dtype(dtype)
        if not (kind.is_int and hasattr(low, "__index__") and hasattr(high, "__index__")):
            raise TypeError(f"randint needs integers, not {kind.name} from {low!r} to {high!r}")
        return cls.uniform(*shape, low=int(low), high=int(high), dtype=kind, **kw)

    @classmethod
    def randperm(
        cls, n: int, device: DeviceLike = None, dtype: DTypeLike = dtypes.int32, **kw: Any
    ) -> Self:
        """The integers below `n`, shuffled.

        >>> Tensor.manual_seed(42)
        >>> Tensor.randperm(4).tolist()
        [0, 1, 3, 2]
        """
        check_fits(max(n - 1, 0), to_dtype(dtype))
        order = cls._draws(n, device=device, **kw).argsort()
        if n > _MOST_FROM_A_FLOAT:  # equal draws are common, and a sort leaves those in order
            order = order._gather(0, cls._draws(n, device=device, **kw).argsort())
        return order.cast(dtype)

    @classmethod
    def randn(
        cls,
        *shape: Any,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
        **kw: Any,
    ) -> Self:
        """Standard normal.

        >>> Tensor.manual_seed(42)
        >>> [round(each, 3) for each in Tensor.randn(3).tolist()]
        [1.677, -1.835, 0.343]
        """
        draws = cls.rand((2, *as_shape(shape)), dtype=dtypes.float32, **kw)
        value = (draws[0] * (2 * math.pi)).cos() * ((1 - draws[1]).log() * -2).sqrt()
        return value.cast(dtype or dtypes.default_float).requires_grad_(requires_grad)

    def randn_like(
        self, dtype: DTypeLike | None = None, requires_grad: bool | None = None, **kw: Any
    ) -> Self:
        """`randn`, with this tensor's shape, dtype and device.

        >>> Tensor.zeros(2, 3).randn_like().shape
        (2, 3)
        """
        options = self._like({"dtype": dtype, **kw})
        return self._split_alike(self.randn(self.shape, requires_grad=requires_grad, **options))

    @classmethod
    def normal(
        cls,
        *shape: Any,
        mean: float = 0.0,
        std: float = 1.0,
        requires_grad: bool | None = None,
        **kw: Any,
    ) -> Self:
        """Normal, with this mean and standard deviation.

        >>> Tensor.manual_seed(42)
        >>> round(Tensor.normal(3, mean=10, std=2)[0].item(), 3)
        13.354
        """
        kind = kw.pop("dtype", None) or dtypes.default_float
        value = cls.randn(*shape, dtype=max(to_dtype(kind), dtypes.float32), **kw) * std + mean
        return value.cast(kind).requires_grad_(requires_grad)

    @classmethod
    def _within(cls, shape: tuple[Any, ...], squared_bound: float, **kw: Any) -> Self:
        bound = math.sqrt(squared_bound)
        return cls.uniform(*shape, low=-bound, high=bound, **kw)

    @classmethod
    def scaled_uniform(cls, *shape: Any, **kw: Any) -> Self:
        """Uniform within 1 / sqrt(the number of elements).

        >>> Tensor.scaled_uniform(10, 10).abs().max().item() < 0.1001
        True
        """
        return cls._within(shape, 1 / max(capacity(as_shape(shape)), 1), **kw)

    @classmethod
    def glorot_uniform(cls, *shape: Any, **kw: Any) -> Self:
        """Uniform within sqrt(6 / (fan out + fan in)), for weights of shape (out, in, ...).

        >>> Tensor.glorot_uniform(4, 20).abs().max().item() <= 0.5
        True
        """
        return cls._within(shape, 6 / (capacity(as_shape(shape)[:1]) + _fan_in(shape)), **kw)

    @classmethod
    def kaiming_uniform(cls, *shape: Any, a: float = 0.01, **kw: Any) -> Self:
        """Uniform within sqrt(6 / ((1 + a²) fan in)), where `a` is the slope of a leaky ReLU.

        >>> Tensor.kaiming_uniform(4, 24).abs().max().item() <= 0.5
        True
        """
        return cls._within(shape, 6 / ((1 + a * a) * _fan_in(shape)), **kw)

    @classmethod
    def kaiming_normal(cls, *shape: Any, a: float = 0.01, **kw: Any) -> Self:
        """Normal, with the variance of `kaiming_uniform`.

        >>> round(Tensor.kaiming_normal(1000, 8).std().item(), 1)
        0.5
        """
        return cls.normal(*shape, std=math.sqrt(2 / ((1 + a * a) * _fan_in(shape))), **kw)

    def multinomial(self, num_samples: int = 1, replacement: bool = False) -> Self:
        """Positions drawn in proportion to these weights: a vector, or each row of a matrix.

        Weights that are negative, not finite or all zero are a `ValueError`.

        >>> Tensor([0.0, 3.0, 0.0]).multinomial(2, replacement=True).tolist()
        [1, 1]
        """
        if self.ndim not in (1, 2) or self.shape[-1] == 0 or num_samples < 1:
            raise MismatchError(f"cannot draw {num_samples} samples from shape {self.shape}")
        if num_samples > 1 and not replacement:
            raise MismatchError(f"drawing {num_samples} samples needs replacement=True")
        weights = self.detach()._as_float()
        # A blocked sum may not be monotonic, and a weight of 0 must never own an interval.
        sums = (weights >= 0).where(weights, math.inf).cumsum(-1)
        ends = weights.ne(0).where(sums, 0).cummax(-1).contiguous()
        is_valid = (ends[..., -1] > 0) & (ends[..., -1] < math.inf)
        draws = self._draws(num_samples, *self.shape[:-1], device=self.device).transpose(0, -1)
        drawn = ends._count_up_to(draws * ends[..., -1:]).clamp(0, self.shape[-1] - 1)
        problem = "cannot draw from weights that are negative, NaN, infinite or all zero"
        return require(drawn, is_valid, problem)


def _below(span: int, major: UOp, minor: UOp | None = None) -> UOp:
    """floor(span * f), where two words are the bits of the fraction f. Its bias is under 2⁻³².

    A span of all of a word's values needs no second word.
    """
    if minor is None:
        return major
    middle = major * span
    carry = middle + _high_product(minor, span) < middle
    return _high_product(major, span) + carry.cast(major.dtype)


def _high_product(x: UOp, factor: int) -> UOp:
    """The upper word of `x * factor`, by half words, since a device may have no wider integer."""
    half = 4 * x.dtype.itemsize
    mask = (1 << half) - 1
    x0, x1, y0, y1 = x & mask, x >> half, factor & mask, factor >> half
    first = x1 * y0 + (x0 * y0 >> half)
    second = x0 * y1 + (first & mask)
    return x1 * y1 + (first >> half) + (second >> half)


def _fan_in(shape: tuple[Any, ...]) -> int:
    return max(capacity(as_shape(shape)[1:]), 1)
