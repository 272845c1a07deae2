"""A problem for each kind of kernel, at any size."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from loomgrad import Tensor
from loomgrad.backend import DType, Target, dtypes
from loomgrad_conformance.bench.timing import power_of_two_below
from loomgrad_conformance.inputs import Input, Random, indices, normal, whole
from loomgrad_conformance.reference.tape import Values

_ROW, _HEAD, _STEPS = 1024, 64, 200
_PERIOD = 1_000_003  # a prime, so that no two rows are alike


@dataclass(frozen=True)
class Problem:
    """`reference(at, *inputs)` gives the result at the positions `at` along `axis`.

    `work` is the least that it takes: bytes to "copy" or to "read", "FLOP", or a "launch" for
    each of its kernels.
    """

    inputs: tuple[Input, ...]
    function: Callable[..., Tensor]
    reference: Callable[..., Any]
    work: Mapping[str, int]
    axis: int = 0


Maker: TypeAlias = Callable[[int, DType], Problem]


class Workload(NamedTuple):
    """`make` takes the elements in the largest operand: a power of two, up to `most`."""

    kind: str
    make: Maker
    dtype: DType = dtypes.float32
    most: int = 1 << 26


def _repeated(make: Callable[[int], Any], *shape: int) -> Input:
    """Drawing every element would take longer than all the measurements."""

    def repeated(random: Random, dtype: DType) -> Values:
        return np.resize(make(min(math.prod(shape), _PERIOD))(random, dtype), shape)

    return repeated


_normal = functools.partial(_repeated, normal)
_whole = functools.partial(_repeated, whole)  # their sums are exact in any order


def _rows(size: int) -> tuple[int, int]:
    length = min(_ROW, size // 4)
    return size // length, length


def _square(size: int) -> tuple[int, int]:
    side = power_of_two_below(math.isqrt(size))
    return size // side, side


def _by_rows(function: Callable[[Any], Any], reference: Callable[[Any], Any]) -> Maker:
    def make(size: int, dtype: DType) -> Problem:
        work = {"copy": 2 * size * dtype.itemsize}
        inputs = (_normal(*_rows(size)),)
        return Problem(inputs, function, lambda at, x: reference(x[at].astype(float)), work)

    return make


def _softmax(x: Values) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _layer_norm(x: Values) -> Any:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def _transpose(size: int, dtype: DType) -> Problem:
    work = {"copy": 2 * size * dtype.itemsize}
    return Problem(
        (_normal(*_square(size)),), lambda x: x.T.contiguous(), lambda at, x: x.T[at], work
    )


def _row_sums(size: int, dtype: DType) -> Problem:
    work = {"read": size * dtype.itemsize}
    return Problem((_whole(*_square(size)),), lambda x: x.sum(1), lambda at, x: x[at].sum(1), work)


def _column_sums(size: int, dtype: DType) -> Problem:
    work = {"read": size * dtype.itemsize}
    return Problem(
        (_whole(*_square(size)),), lambda x: x.sum(0), lambda at, x: x.T[at].sum(1), work
    )


def _scan(size: int, dtype: DType) -> Problem:
    inputs, work = (_whole(4, size // 4),), {"copy": 2 * size * dtype.itemsize}
    return Problem(inputs, lambda x: x.cumsum(1), lambda at, x: x.cumsum(1)[:, at], work, axis=1)


def _gather(size: int, dtype: DType) -> Problem:
    def order(random: Random, _: DType) -> Values:
        return random.permutation(_rows(size)[0]).astype(np.int32)

    inputs, work = (_normal(*_rows(size)), order), {"copy": 2 * size * dtype.itemsize}
    return Problem(inputs, lambda x, rows: x[rows], lambda at, x, rows: x[rows[at]], work)


def _scatter(size: int, dtype: DType) -> Problem:
    """Adds rows to random rows, as an embedding's gradient does."""

    def function(x: Tensor, rows: Tensor, added: Tensor) -> Tensor:
        return x.scatter_reduce(0, rows.expand(added.shape), added, "sum")

    def reference(at: Values, x: Values, rows: Values, added: Values) -> Any:
        return x[at] + [added[rows[:, 0] == each].sum(0) for each in at]

    count, length = _rows(size)
    inputs = _whole(count, length), indices(count, 1, below=count), _whole(count, length)
    return Problem(inputs, function, reference, {"copy": 3 * size * dtype.itemsize})


def _matrix_vector(size: int, dtype: DType) -> Problem:
    rows, columns = _square(size)
    inputs, work = (_whole(rows, columns), _whole(columns)), {"read": size * dtype.itemsize}
    return Problem(inputs, lambda a, x: a @ x, lambda at, a, x: a[at] @ x, work)


def _product(size: int, dtype: DType) -> Problem:
    m, k = _square(size)
    work = {"FLOP": 2 * m * k * k, "copy": (2 * m + k) * k * dtype.itemsize}
    inputs = _whole(m, k), _whole(k, k)
    return Problem(inputs, lambda a, b: a @ b, lambda at, a, b: a[at].astype(float) @ b, work)


def _convolution(size: int, dtype: DType) -> Problem:
    """3×3 with a stride of 2, where Winograd's method cannot save any multiplications."""

    def reference(at: Values, x: Values, filters: Values) -> Any:
        padded = np.pad(x[at].astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]
        return np.einsum("bcyxij,ocij->boyx", windows, filters, optimize=True)

    channels = min(128, power_of_two_below(math.isqrt(size // 16)))
    side = min(32, power_of_two_below(math.isqrt(size // channels)))
    image = size // (channels * side * side), channels, side, side
    inputs = _whole(*image), _whole(channels, channels, 3, 3)
    work = {"FLOP": 2 * 9 * channels * size // 4, "read": size * dtype.itemsize}
    return Problem(inputs, lambda x, w: x.conv2d(w, stride=2, padding=1), reference, work)


def _attention(size: int, dtype: DType) -> Problem:
    def reference(at: Values, q: Values, k: Values, v: Values) -> Any:
        return _softmax(q[:, :, at].astype(float) @ k.swapaxes(2, 3) / math.sqrt(_HEAD)) @ v

    tokens = min(size // _HEAD, _ROW)
    inputs = (_normal(1, size // (tokens * _HEAD), tokens, _HEAD),) * 3
    work = {"FLOP": 4 * tokens * size, "copy": 4 * size * dtype.itemsize}
    return Problem(inputs, Tensor.scaled_dot_product_attention, reference, work, axis=2)


def _small_kernels(size: int, dtype: DType) -> Problem:
    """Each step needs all of the last one's result, so few can share a kernel."""

    def steps(x: Any) -> Any:
        for _ in range(_STEPS):
            x = (x.max(0)[:, None] + x + 1) & 1023
        return x

    return Problem((_whole(4, 4),), steps, lambda at, x: steps(x)[at], {"launch": 1})


def workloads(target: Target) -> Iterator[Workload]:
    """Convolution and attention are in float16 where a matrix unit takes it."""
    half = dtypes.float16
    fastest = half if any(unit.operand is half for unit in target.matrix_units) else dtypes.float32
    yield Workload("pointwise", _by_rows(lambda x: x * 2 + 1, lambda x: x * 2 + 1))
    yield Workload("transpose", _transpose)
    yield Workload("row reduction", _row_sums)
    yield Workload("column reduction", _column_sums)
    yield Workload("softmax", _by_rows(Tensor.softmax, _softmax))
    yield Workload("layer norm", _by_rows(Tensor.layernorm, _layer_norm))
    yield Workload("scan", _scan)
    yield Workload("gather", _gather)
    yield Workload("scatter", _scatter)
    yield Workload("sort", _by_rows(lambda x: x.sort()[0], np.sort))
    yield Workload("matrix-vector", _matrix_vector)
    yield Workload("product", _product, most=1 << 24)
    if half in target.native_dtypes:
        yield Workload("float16 product", _product, half, most=1 << 24)
    yield Workload("convolution", _convolution, fastest, most=1 << 24)
    yield Workload("attention", _attention, fastest, most=1 << 23)
    yield Workload("replay", _small_kernels, dtypes.int32, most=1)
