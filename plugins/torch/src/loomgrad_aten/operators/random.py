"""Random draws. They follow PyTorch's seeds and distributions, but are not its numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from loomgrad import Tensor, dtypes
from loomgrad_aten.dtypes import widened, working
from loomgrad_aten.operators.pointwise import operand
from loomgrad_aten.table import Out, aten, lowers


def _shape_of(like: Tensor | Sequence[int]) -> tuple[int, ...]:
    return like.shape if isinstance(like, Tensor) else tuple(like)


def _fractions(shape: Sequence[int], device: str) -> Tensor:
    return Tensor.rand(tuple(shape), dtype=dtypes.float32, device=device, contiguous=False)


@lowers(aten.rand, aten.rand_like)
def _rand(out: Out, like: Tensor | Sequence[int]) -> Tensor:
    return Tensor.rand(_shape_of(like), dtype=out.dtype, device=out.device)


@lowers(aten.uniform)
def _uniform(out: Out, x: Tensor, low: float, high: float) -> Tensor:
    """A value that rounds up to `high` becomes `low`, as in PyTorch."""
    drawn = (_rand(out._replace(dtype=working(out.dtype)), x) * (high - low) + low).cast(out.dtype)
    return (drawn < high).where(drawn, low)


@lowers(aten.randn, aten.randn_like)
def _randn(out: Out, like: Tensor | Sequence[int]) -> Tensor:
    return Tensor.randn(_shape_of(like), dtype=working(out.dtype), device=out.device)


@lowers(aten.normal_functional)
def _normal_like(out: Out, x: Tensor | Sequence[int], mean: Any, std: Any) -> Tensor:
    mean, std = (operand(each, working(out.dtype), out.device) for each in (mean, std))
    found: Tensor = _randn(out, x) * std + mean
    return found


@lowers(aten.normal)
def _normal(out: Out, mean: Any, std: Any, shape: Sequence[int] | None = None) -> Tensor:
    return _normal_like(out, mean + std if shape is None else shape, mean, std)


@lowers(aten.randint.default, aten.randint.low, aten.randint.generator, aten.randint.low_generator)
def _randint(out: Out, *args: Any) -> Tensor:
    (low, high), like = (0, *args[:-1])[-2:], args[-1]
    kind = out.dtype if out.dtype.is_int else dtypes.int64
    return Tensor.randint(_shape_of(like), low=low, high=high, dtype=kind, device=out.device)


@lowers(aten.randint_like.default, aten.randint_like.low_dtype)
def _randint_like(out: Out, x: Tensor, *ends: int) -> Tensor:
    return _randint(out, *ends, x)


@lowers(aten.random)
def _random(out: Out, x: Tensor, *ends: int | None) -> Tensor:
    low, high = (0, *ends)[-2:] if ends else (0, None)
    most = 2 ** (out.dtype.mantissa_bits + 1) if out.dtype.is_float else int(out.dtype.max)
    return _randint(out, low, most + 1 if high is None else high, x)


@lowers(aten.randperm)
def _randperm(out: Out, count: int) -> Tensor:
    return Tensor.randperm(count, out.device)


@lowers(aten.bernoulli)
def _bernoulli(out: Out, x: Tensor, p: Tensor | float | None = None) -> Tensor:
    return (_fractions(x.shape, out.device) < (x if p is None else p)).contiguous()


@lowers(aten.native_dropout)
def _dropout(out: Out, x: Tensor, p: float, is_training: bool | None) -> tuple[Tensor, Tensor]:
    if is_training is False:
        return x, x.ones_like(dtype=dtypes.bool)
    kept = _bernoulli(out, x, 1 - p)
    return widened(x) * kept * (1 / (1 - p) if p < 1 else 0), kept


@lowers(aten.multinomial)
def _multinomial(out: Out, weights: Tensor, count: int, replacement: bool) -> Tensor:
    """Where the positive weights run out, PyTorch goes on to draw the others."""
    if count > 1 and not replacement:
        weights = widened(weights)
        weights = weights.eq(0).where(weights.max(-1, keepdim=True) * 2.0**-100, weights)
    return weights.multinomial(count, replacement)
