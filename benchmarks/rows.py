"""The work that is timed: each row's sizes, operands and float64 reference."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from benchmarks import references

Array = NDArray[Any]
Sizes = tuple[int, ...]

FLOATS = {"CPU": np.dtype(np.float32), "CUDA": np.dtype(ml_dtypes.bfloat16)}

# Large operands repeat this many random values, since drawing all would take longer than the
# timings do. It is prime, so that no two rows of an operand are alike.
_PERIOD = 1_000_003


class Draw:
    """Makes random operands, which are the same in every process."""

    def __init__(self, device: str) -> None:
        self._generator, self._dtype = np.random.default_rng(0), FLOATS[device]

    def __call__(self, *shape: int, fan_in: int = 1) -> Array:
        values = self._generator.standard_normal(min(math.prod(shape), _PERIOD), np.float32)
        return np.resize((values / math.sqrt(fan_in)).astype(self._dtype), shape)

    def integers(self, count: int, high: int) -> Array:
        return self._generator.integers(high, size=count, dtype=np.int32)


@dataclass(frozen=True)
class Row:
    """One line of the table.

    `operation` names the function that each library's module and `references` have for it.
    The outputs are checked on a sample of their indices along `sampled_axes`, one axis an output.
    """

    name: str
    title: str
    operation: str
    cpu: Sizes
    cuda: Sizes
    operands: Callable[..., list[Array]]
    sampled_axes: tuple[int, ...] = (0,)

    def sizes(self, device: str, seed: int | None) -> Sizes:
        """The standard sizes, or with a seed, each moved by up to a quarter."""
        standard = self.cpu if device == "CPU" else self.cuda
        if seed is None:
            return standard
        generator = random.Random(f"{self.name} {seed}")
        sizes = []
        for size in standard:
            # Models that run on tensor cores keep their sizes multiples of 8.
            granule = 8 if device == "CUDA" and size % 8 == 0 else 1
            sizes.append(granule * max(1, round(size * generator.uniform(0.75, 1.25) / granule)))
        if self.operation == "attention":
            sizes[-1] = generator.choice([64, 80, 96, 128])  # the head widths that models have
        return tuple(sizes)

    def inputs(self, device: str, seed: int | None) -> list[Array]:
        return self.operands(Draw(device), *self.sizes(device, seed))

    def expected(self, device: str, seed: int | None) -> list[Array]:
        """The sample of each output, in float64 or exactly."""
        outputs: list[Array] = getattr(references, self.operation)(*self.inputs(device, seed))
        return outputs


def _product(draw: Draw, m: int, k: int, n: int) -> list[Array]:
    return [draw(m, k), draw(k, n, fan_in=k)]


def _linear(draw: Draw, m: int, k: int, n: int) -> list[Array]:
    return [draw(m, k), draw(n, k, fan_in=k), draw(n)]


def _matvec(draw: Draw, k: int, n: int) -> list[Array]:
    return [draw(1, k), draw(n, k, fan_in=k)]


def _conv(draw: Draw, batch: int, inputs: int, height: int, width: int, out: int) -> list[Array]:
    return [draw(batch, inputs, height, width), draw(out, inputs, 3, 3, fan_in=9 * inputs)]


def _attention(draw: Draw, *shape: int) -> list[Array]:
    return [draw(*shape) for _ in "qkv"]


def _one(draw: Draw, *shape: int) -> list[Array]:
    return [draw(*shape)]


def _two(draw: Draw, *shape: int) -> list[Array]:
    return [draw(*shape), draw(*shape)]


def _layernorm(draw: Draw, rows: int, width: int) -> list[Array]:
    return [draw(rows, width), draw(rows, width), draw(width)]


def _gather(draw: Draw, rows: int, width: int, count: int) -> list[Array]:
    return [draw(rows, width), draw.integers(count, rows)]


def _counts(draw: Draw, count: int) -> list[Array]:
    return [draw.integers(count, 100)]


def _mlp(draw: Draw, batch: int, width: int, hidden: int, out: int) -> list[Array]:
    return [draw(batch, width), draw(width, hidden, fan_in=width), draw(hidden, out, fan_in=hidden)]


_WIDE = (4096, 1024), (32768, 4096)
_TINY = (32, 64, 128, 10)

# fmt: off
ROWS = {row.name: row for row in [
    Row("matmul", "`a @ b`", "matmul", (1024,) * 3, (4096,) * 3, _product),
    Row("ragged", "`a @ b`, ragged", "matmul", (1000, 777, 1111), (4000, 3080, 4440), _product),
    Row("linear", "`(x @ w.T + b).gelu()`", "linear", (512, 768, 3072), (8192, 2048, 8192),
        _linear),
    Row("matvec", "`x @ w.T`, one row", "matvec", (4096, 4096), (16384, 16384), _matvec, (1,)),
    Row("conv", "3×3 convolution, relu", "conv", (8, 64, 56, 56, 64), (128, 128, 56, 56, 128),
        _conv),
    Row("attention", "causal attention", "attention", (1, 12, 1024, 64), (4, 32, 4096, 128),
        _attention, (2,)),
    Row("softmax", "`softmax(-1)`", "softmax", *_WIDE, _one),
    Row("layernorm", "`(x + y).layernorm() * g`", "layernorm", *_WIDE, _layernorm),
    Row("pointwise", "`x.silu() * y + x.tanh()`", "pointwise", *_WIDE, _two),
    Row("colsum", "`sum(0)`", "column_sum", *_WIDE, _one),
    Row("gather", "rows of a table", "gather", (50000, 256, 512), (50000, 256, 8192), _gather),
    Row("cumsum", "int32 `cumsum`", "cumsum", (1 << 20,), (1 << 24,), _counts),
    Row("grad", "an MLP's weight gradients", "gradients", (512, 768, 3072, 768),
        (8192, 2048, 8192, 2048), _mlp, (1, 0)),
    Row("tiny", "the same, tiny", "gradients", _TINY, _TINY, _mlp, (1, 0)),
]}
# fmt: on
