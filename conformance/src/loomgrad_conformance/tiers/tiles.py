"""Kernels in the tile language, at sizes that fill no block. Each stands beside its meaning."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from loomgrad import Tensor, tile
from loomgrad_conformance.cases import FLOATS, Case, Expression, expression, plain
from loomgrad_conformance.compare import require
from loomgrad_conformance.inputs import Input, Random, feed, indices, weights, whole


@tile.kernel
def _linear(x: Any, weight: Any, bias: Any, blocks: Any = None, step: Any = None) -> Any:
    (m, k), n = x.shape, weight.shape[1]
    out = tile.output((m, n), x.dtype)
    for rows, columns in tile.grid(m, n, blocks=blocks):
        total = tile.zeros(rows, columns, dtype=max(x.dtype, FLOATS[0]))
        for depth in tile.range(k, block=step):
            total += x[rows, depth] @ weight[depth, columns]
        out[rows, columns] = total + bias[columns]
    return out


@tile.kernel
def _attention(q: Any, k: Any, v: Any, step: int | None = None) -> Any:
    heads, length, width = q.shape
    out = tile.output(q.shape, q.dtype)
    for head, rows in tile.grid(heads, length, blocks=(1, None)):
        queries, total = q[head, rows, :], tile.zeros(rows, width)
        row_max, row_sum = tile.full([rows], -math.inf), tile.zeros(rows)
        for keys in tile.range(rows.stop, block=step):
            scores = queries @ k[head, keys, :].T * width**-0.5
            scores = (keys[None, :] <= rows[:, None]).where(scores, -math.inf)
            new_max = row_max.maximum(scores.max(1))
            powers, rescale = (scores - new_max[:, None]).exp(), (row_max - new_max).exp()
            row_max, row_sum = new_max, row_sum * rescale + powers.sum(1)
            total = total * rescale[:, None] + powers.cast(v.dtype) @ v[head, keys, :]
        out[head, rows, :] = total / row_sum[:, None]
    return out


@tile.kernel
def _softmax(x: Any) -> Any:
    out = tile.output(x.shape, x.dtype)
    for rows in tile.grid(x.shape[0]):
        powers = (x[rows, :].cast(FLOATS[0]) - x[rows, :].max(1, keepdim=True)).exp()
        out[rows, :] = powers / powers.sum(1, keepdim=True)
    return out


@tile.kernel
def _columns(x: Any) -> Any:
    sums, least = (tile.output(x.shape[1:], x.dtype) for _ in range(2))
    for columns in tile.grid(x.shape[1]):
        total, low = tile.zeros(columns), tile.full([columns], x.dtype.max, x.dtype)
        for rows in tile.range(x.shape[0], block=24):
            total, low = total + x[rows, columns].sum(0), low.minimum(x[rows, columns].min(0))
        sums[columns], least[columns] = total, low
    return sums, least


@tile.kernel
def _cumsums(x: Any) -> Any:
    out = tile.output(x.shape, x.dtype)
    for each in tile.grid(x.shape[0], blocks=[1]):
        above = tile.zeros(x.shape[2])
        for rows in tile.range(x.shape[1], block=8):
            lines = x[each, rows, :].cumsum(1)
            out[each, rows, :] = above + lines.cumsum(0)
            above += lines.sum(0)
    return out


@tile.kernel
def _symmetric(x: Any) -> Any:
    out = tile.output(x.shape[:1] * 2, x.dtype)
    for _ in tile.grid(1):
        product = x[:, :] @ (x[:, :] * 2).T
        out[:, :] = product + product.T - product.max()
    return out


@tile.kernel
def _segment_sums(x: Any, picks: Any, ends: Any) -> Any:
    out = tile.output((ends.shape[0], x.shape[1]), x.dtype)
    for segment, columns in tile.grid(*out.shape, blocks=(1, None)):
        total = tile.zeros(columns)
        # Some drivers need a bound on a loop.
        start, stop = ends.load(segment - 1).maximum(0), ends[segment].minimum(picks.shape[0])
        for members in tile.range(start, stop, block=8):
            total += x[picks[members], columns].sum(0)
        out[segment, columns] = total
    return out


def _segment_sums_by_slices(x: Any, picks: Any, _: Any) -> Any:
    return x[picks][:20].sum(0), x[picks][20:].sum(0)


@tile.kernel
def _spaced(x: Any) -> Any:
    out = tile.output([2 * x.shape[0]], x.dtype)
    for block in tile.grid(x.shape[0]):
        out.store(block * 2, value=x[block] + x.load(block + 1), mask=block % 3 != 0)
    return out


def stores_that_leave_gaps(random: Random) -> None:
    x, expected = random.integers(9, size=1500, dtype=np.int32), np.zeros(3000, np.int32)
    expected[::2] = (x + np.append(x[1:], 0)) * (np.arange(1500) % 3 != 0)
    require(((_spaced(feed(x)) + 1).numpy() == expected + 1).all(), "gaps must hold zeros")


def bad_index(_: Random) -> None:
    picks, ends = Tensor([0, 1, 2]).contiguous() * 2, Tensor([1, 3])
    try:
        _segment_sums(Tensor.ones(4, 5).contiguous(), picks, ends).numpy()
    except IndexError as error:
        require("tiles.py:" in str(error), f"the error names no line: {error}")
    else:
        require(False, "an index out of range gave no error")


def cases() -> Iterator[Case]:
    def case(
        name: str, ours: Expression, meaning: Expression, *given: Input, **options: Any
    ) -> Any:
        def either(*values: Any) -> Any:
            return (ours if isinstance(values[0], Tensor) else meaning)(*values)

        options.setdefault("over", FLOATS[:3])
        return expression(f"fused/tile/{name}", either, *given, **options)

    def linear(x: Any, weight: Any, bias: Any) -> Any:
        return x @ weight + bias

    def causal(q: Any, k: Any, v: Any) -> Any:
        return q.scaled_dot_product_attention(k, v, is_causal=True)

    def sums(x: Any, picks: Any, ends: Any) -> Any:
        found = _segment_sums(x, picks, ends)
        return found[0], found[2]

    operands = (37, 70), weights(70, 43, terms=70), (43,)
    yield from case("linear", _linear, linear, *operands, over=FLOATS)
    yield from case(
        "linear-fused",
        lambda x, w, bias: _linear(x.T, w.T * 2, bias, (24, 40), 20).T.relu(),
        lambda x, w, bias: linear(x.T, w.T * 2, bias).T.relu(),
        *((70, 37), weights(43, 70, terms=70), (43,)),
    )
    large = (530, 264), weights(264, 392, terms=264), (392,)
    yield from case("linear-large", _linear, linear, *large, quick=False)
    yield from case("attention", lambda *x: _attention(*x, 16), causal, *[(2, 45, 24)] * 3)
    yield from case("attention-large", _attention, causal, *[(9, 300, 64)] * 3, quick=False)
    yield from case("softmax", _softmax, lambda x: x.softmax(), (11, 700))
    yield from case("columns", _columns, lambda x: (x.sum(0), x.min(0)), whole(50, 21))
    yield from case("cumsums", _cumsums, lambda x: x.cumsum(2).cumsum(1), whole(2, 13, 19))
    yield from case(
        "transposes",
        _symmetric,
        lambda x: x @ x.T * 4 - (x @ x.T).max() * 2,
        whole(19, 5, low=-2, high=3),
    )
    picks = indices(23, below=9), lambda *_: np.array([20, 20, 23], np.int32)
    yield from case("segments", sums, _segment_sums_by_slices, whole(9, 33), *picks)
    yield from plain("fused/tile", stores_that_leave_gaps, bad_index)
