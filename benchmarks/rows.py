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
    kept: int = 0
    """How many of the last sizes no seed moves."""
    is_random: bool = False
    """Whether only the outputs' mean magnitudes can be checked."""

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
        return (*sizes[: len(sizes) - self.kept], *standard[len(sizes) - self.kept :])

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


def _bins(draw: Draw, count: int, bins: int) -> list[Array]:
    return [np.zeros(bins, np.int32), draw.integers(count, bins), np.ones(count, np.int32)]


def _graph(draw: Draw, nodes: int, width: int, edges: int) -> list[Array]:
    return [draw(nodes, width), draw.integers(edges, nodes), draw.integers(edges, nodes)]


def _upsampling(draw: Draw, batch: int, channels: int, height: int, width: int) -> list[Array]:
    return [draw(batch, channels, height, width), draw(batch, channels, 2 * height, 2 * width)]


def _grouped(draw: Draw, batch: int, groups: int, length: int, width: int) -> list[Array]:
    return [draw(batch, groups * share, length, width) for share in (4, 1, 1)]


def _decoding(draw: Draw, batch: int, heads: int, length: int, width: int) -> list[Array]:
    return [draw(batch, heads, size, width) for size in (1, length, length)]


def _deconv(draw: Draw, batch: int, inputs: int, height: int, width: int, out: int) -> list[Array]:
    return [draw(batch, inputs, height, width), draw(inputs, out, 4, 4, fan_in=4 * inputs)]


def _experts(draw: Draw, tokens: int, k: int, n: int, experts: int) -> list[Array]:
    return [draw(tokens, k), draw(experts, k, n, fan_in=k), draw.integers(tokens, experts)]


def _twenty(draw: Draw, *shape: int) -> list[Array]:
    return [draw(*shape) for _ in range(20)]


def _single_product(draw: Draw, *sizes: int) -> list[Array]:
    return [each.astype(np.float32) for each in _product(draw, *sizes)]


_WIDE = (4096, 1024), (32768, 4096)
_TINY = (32, 64, 128, 10)

# fmt: off
TUNED = {row.name: row for row in [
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
FURTHER = {row.name: row for row in [
    Row("histogram", "int32 histogram", "histogram", (2_000_000, 300), (16_000_000, 300), _bins),
    Row("segments", "sum of gathered rows by segment", "segment_sum", (20_000, 64, 200_000),
        (200_000, 128, 2_000_000), _graph),
    Row("argsort", "`argsort()`", "argsort", (2_000_000,), (8_000_000,), _one),
    Row("sort", "`sort(-1)`", "sort", (256, 4000), (4096, 4000), _one),
    Row("topk", "`topk(50)`", "top_50", (32, 50257), (256, 128256), _one),
    Row("argmax", "`argmax(-1)`", "argmax", (32, 50257), (256, 128256), _one),
    Row("upsample", "gradient of bilinear upsampling", "upsampling_gradient", (4, 32, 64, 64),
        (32, 128, 64, 64), _upsampling),
    Row("dropout", "attention with dropout, gradients", "dropout_attention", (2, 12, 512, 64),
        (16, 12, 1024, 64), _attention, (2, 2, 2), kept=1, is_random=True),
    Row("gqa", "causal attention, grouped, heads of 256", "grouped_attention", (1, 2, 1024, 256),
        (4, 4, 4096, 256), _grouped, (2,), kept=1),
    Row("decode", "attention of one query", "one_query", (32, 8, 1024, 64), (32, 32, 4096, 128),
        _decoding, kept=1),
    Row("randn", "`randn_like()`", "normal", *_WIDE, _one, is_random=True),
    Row("deconv", "4×4 transposed convolution", "transposed_conv", (8, 128, 32, 32, 64),
        (64, 256, 32, 32, 128), _deconv),
    Row("experts", "`x @ w[expert]`", "experts", (512, 512, 512, 8), (2048, 1024, 1024, 8),
        _experts),
    Row("cat", "`cat` of twenty", "cat", (2048, 96), (32768, 256), _twenty),
    Row("single", "`a @ b` in float32", "matmul", (1200,) * 3, (3072,) * 3, _single_product),
]}
# fmt: on
ROWS = TUNED | FURTHER
