"""Each operation in float64 NumPy, on a sample of its output so that large rows stay cheap."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Array = NDArray[Any]


def sample(size: int) -> slice:
    """About sixteen indices that end with the last, at an odd step so as to meet every lane."""
    step = size // 16 | 1
    return slice((size - 1) % step, None, step)


def _wide(x: Array) -> Array:
    return x.astype(np.float64)


def _rows(x: Array) -> Array:
    return _wide(x[sample(len(x))])


def _gelu(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * x * (1 + 0.044715 * x * x))))


def _softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def matmul(a: Array, b: Array) -> list[Array]:
    return [_rows(a) @ _wide(b)]


def linear(x: Array, w: Array, b: Array) -> list[Array]:
    return [_gelu(_rows(x) @ _wide(w).T + _wide(b))]


def matvec(x: Array, w: Array) -> list[Array]:
    return [_wide(x) @ _rows(w).T]


def conv(x: Array, w: Array) -> list[Array]:
    padded = np.pad(_rows(x), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = sliding_window_view(padded, (3, 3), axis=(2, 3))
    return [np.einsum("nchwij,ocij->nohw", windows, _wide(w), optimize=True).clip(0)]


def attention(q: Array, k: Array, v: Array) -> list[Array]:
    positions = np.arange(q.shape[2])
    chosen = sample(len(positions))
    scores = _wide(q[:, :, chosen]) @ _wide(k).swapaxes(2, 3) / np.sqrt(q.shape[3])
    return [_softmax(np.where(positions <= positions[chosen, None], scores, -np.inf)) @ _wide(v)]


def softmax(x: Array) -> list[Array]:
    return [_softmax(_rows(x))]


def layernorm(x: Array, y: Array, g: Array) -> list[Array]:
    total = _rows(x) + _rows(y)
    centred = total - total.mean(-1, keepdims=True)
    return [centred / np.sqrt(total.var(-1, keepdims=True) + 1e-5) * _wide(g)]


def pointwise(x: Array, y: Array) -> list[Array]:
    x = _rows(x)
    return [x / (1 + np.exp(-x)) * _rows(y) + np.tanh(x)]


def column_sum(x: Array) -> list[Array]:
    return [_rows(x.T).sum(1)]


def gather(table: Array, indices: Array) -> list[Array]:
    return [_wide(table[indices[sample(len(indices))]])]


def cumsum(x: Array) -> list[Array]:
    return [x.cumsum(dtype=np.int64)[sample(len(x))]]


def gradients(x: Array, a: Array, b: Array) -> list[Array]:
    x, a, b = _wide(x), _wide(a), _wide(b)
    chosen, step = sample(len(b)), 1e-5
    before = x @ a
    hidden = _gelu(before)
    output = hidden @ b
    of_output = 2 * output / output.size
    slope = (_gelu(before[:, chosen] + step) - _gelu(before[:, chosen] - step)) / (2 * step)
    return [x.T @ (of_output @ b[chosen].T * slope), hidden[:, chosen].T @ of_output]


def histogram(zeros: Array, bins: Array, _: Array) -> list[Array]:
    return [np.bincount(bins, minlength=len(zeros))[sample(len(zeros))]]


def segment_sum(x: Array, sources: Array, targets: Array) -> list[Array]:
    chosen = np.arange(len(x))[sample(len(x))]
    return [np.stack([_wide(x[sources[targets == node]]).sum(0) for node in chosen])]


def argsort(x: Array) -> list[Array]:
    return [_wide(x).argsort(kind="stable")[sample(len(x))]]


def sort(x: Array) -> list[Array]:
    return [np.sort(_rows(x))]


def top_50(x: Array) -> list[Array]:
    return [np.sort(_rows(x))[:, :-51:-1]]


def argmax(x: Array) -> list[Array]:
    return [_rows(x).argmax(-1)]


def upsampling_gradient(x: Array, g: Array) -> list[Array]:
    def weights(size: int) -> Array:
        sources = (np.arange(2 * size) / 2 - 0.25).clip(0, size - 1)
        return np.asarray((1 - np.abs(sources[:, None] - np.arange(size))).clip(0))

    return [weights(x.shape[2]).T @ _rows(g) @ weights(x.shape[3])]


def dropout_attention(q: Array, k: Array, v: Array) -> list[Array]:
    """The gradients of the sum of the result's squares."""
    found, scale, random = [], q.shape[3] ** -0.5, np.random.default_rng(0)
    for queries, keys, values in zip(*map(_wide, (q, k, v)), strict=True):
        weights = _softmax(queries @ keys.mT * scale)
        kept = (random.random(weights.shape) >= 0.1) / 0.9
        g = 2 * (weights * kept) @ values
        of_weights = g @ values.mT * kept
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdims=True)) * scale
        found.append([of_scores @ keys, of_scores.mT @ queries, (weights * kept).mT @ g])
    return [each[:, :, sample(q.shape[2])] for each in np.stack(found, 1)]


def grouped_attention(q: Array, k: Array, v: Array) -> list[Array]:
    return attention(q, k.repeat(4, 1), v.repeat(4, 1))


def one_query(q: Array, k: Array, v: Array) -> list[Array]:
    return [_softmax(_rows(q) @ _rows(k).swapaxes(2, 3) / np.sqrt(q.shape[3])) @ _rows(v)]


def normal(x: Array) -> list[Array]:
    return [np.random.default_rng(0).standard_normal(_rows(x).shape)]


def transposed_conv(x: Array, w: Array) -> list[Array]:
    x, (height, width) = _rows(x), x.shape[2:]
    padded = np.zeros((len(x), w.shape[1], 2 * height + 2, 2 * width + 2))
    for i, j in np.ndindex(4, 4):
        taps = np.einsum("nchw,co->nohw", x, _wide(w[:, :, i, j]), optimize=True)
        padded[:, :, i : i + 2 * height : 2, j : j + 2 * width : 2] += taps
    return [padded[:, :, 1:-1, 1:-1]]


def experts(x: Array, w: Array, chosen: Array) -> list[Array]:
    return [_rows(x)[:, None] @ _wide(w[chosen[sample(len(x))]])]


def cat(*parts: Array) -> list[Array]:
    return [np.concatenate([*map(_rows, parts)], 1)]
