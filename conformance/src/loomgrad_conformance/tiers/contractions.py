"""Fused kernels that sum products: matmul, matrix-vector, convolution, experts and upsampling."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from loomgrad.backend import dtypes
from loomgrad_conformance.cases import FLOATS, Case, Expression, expression
from loomgrad_conformance.inputs import Input, indices, spiked, uniform, weights
from loomgrad_conformance.reference import Array

_THREE = FLOATS[:3]


def cases() -> Iterator[Case]:
    yield from _matmuls()
    yield from _fusions()
    yield from _vectors()
    yield from _convolutions()
    yield from _sparse_products()


def _case(name: str, function: Expression, *inputs: Input, **options: Any) -> Iterator[Case]:
    return expression(f"fused/{name}", function, *inputs, **options)


def _matmul(layout: str, m: int, n: int, k: int, **options: Any) -> Iterator[Case]:
    """In `layout`, a "t" says that the operand is stored transposed."""
    left, right = (letter == "t" for letter in layout)

    def product(a: Any, b: Any) -> Any:
        return (a.T if left else a) @ (b.T if right else b)

    inputs = (k, m) if left else (m, k), (n, k) if right else (k, n)
    quick = m * n * k < 600_000
    return _case(f"matmul/{layout}-{m}x{n}x{k}", product, *inputs, quick=quick, **options)


def _matmuls() -> Iterator[Case]:
    for layout in ("nn", "nt", "tn", "tt"):
        yield from _matmul(layout, 37, 53, 29)
        yield from _matmul(layout, 72, 40, 88, over=_THREE)
        yield from _matmul(layout, 256, 256, 256, over=_THREE)
        yield from _matmul(layout, 264, 328, 136, over=FLOATS[:2])
        yield from _matmul(layout, 19, 23, 1103, over=FLOATS[:2])
    yield from _matmul("nn", 512, 256, 320, over=_THREE)
    yield from _matmul("nt", 256, 512, 1152, over=FLOATS[1:3])
    yield from _matmul("nn", 257, 131, 67)
    yield from _matmul("nt", 131, 257, 1109, over=FLOATS[:2])
    yield from _matmul("tn", 16, 24, 9001, over=FLOATS[:2])
    yield from _matmul("nn", 64, 64, 64)
    for m, n, k in (
        (2, 131, 67),
        (131, 2, 67),
        (5, 256, 128),
        (256, 8, 128),
        (3, 3, 3),
        (67, 45, 2),
    ):
        yield from _matmul("nn", m, n, k, over=(*FLOATS[:2], dtypes.int32))
        yield from _matmul("nt", m, n, k, over=FLOATS[:3:2])
    yield from _matmul("nn", 19, 35, 67, over=(dtypes.int8, dtypes.uint8, dtypes.int64))


def _fusions() -> Iterator[Case]:
    def case(name: str, function: Expression, *inputs: Input, **options: Any) -> Iterator[Case]:
        return _case(f"matmul/{name}", function, *inputs, **{"over": _THREE, **options})

    yield from case("batched", lambda a, b: a @ b, (3, 19, 35), (3, 35, 21), gradients=True)
    yield from case("batched-aligned", lambda a, b: a @ b, (2, 128, 64), (2, 64, 256), quick=False)
    yield from case("batched-tiny", lambda a, b: a @ b, (67, 3, 4), (67, 4, 2))
    yield from case("shared-weight", lambda a, b: a @ b, (3, 13, 40), (40, 24), gradients=True)
    yield from case("broadcast", lambda a, b: a @ b, (2, 1, 9, 17), (3, 17, 19), gradients=True)
    heads = (2, 19, 3, 16), (2, 23, 3, 16)
    yield from case("heads", lambda a, b: a.transpose(1, 2) @ b.permute(0, 2, 3, 1), *heads)
    yield from case("two-axes", lambda a, b: a.einsum("ikl,lkj->ij", a, b), (19, 5, 7), (7, 5, 21))
    yield from case("gram", lambda a: a @ a.T, (45, 37), gradients=True)
    for name, (m, n, k) in {"ragged": (37, 53, 45), "aligned": (256, 256, 128)}.items():
        x, w, quick = (m, k), weights(n, k, terms=k), name == "ragged"
        fusions: dict[str, tuple[Expression, list[Input]]] = {
            "bias-gelu": (lambda x, w, b: (x @ w.T + b).gelu(), [(n,)]),
            "residual": (lambda x, w, r: (x @ w.T).relu() + r, [(m, n)]),
            "in-place": (lambda x, w, r: r.assign(r + x @ w.T), [(m, n)]),
            "two-outputs": (lambda x, w: (x @ w.T, (x @ w.T).relu()), []),
            "stored-transposed": (lambda x, w, s: ((x @ w.T) * s).T.contiguous(), [(m, 1)]),
            "prologue": (lambda x, w, s: (x.relu() * s) @ (w * 2).T, [(k,)]),
        }
        for fusion, (function, more) in fusions.items():
            yield from case(f"{fusion}-{name}", function, x, w, *more, quick=quick)
    layer = (37, 45), weights(45, 53, terms=45), (53,)
    yield from case(
        "layer", lambda x, w, b: (x @ w + b).relu(), *layer, over=FLOATS[::3], gradients=True
    )
    # Zeros that fill a ragged tile must be put in after the prologue, which makes ones of them.
    yield from case("prologue-of-zero", lambda a, b: (a + 1) @ b.cos(), (19, 13), (13, 21))
    yield from case("sliced", lambda a, b: a[1:, 3:67] @ b[::2, 1:], (34, 72), (128, 41))
    yield from case("flipped", lambda a, b: a.flip(1) @ b.flip(1), (19, 32), (32, 48))
    yield from case("padded", lambda a, b: a.pad(((1, 2), (3, 0))) @ b, (19, 29), (32, 24))
    yield from case("gathered", lambda a, i, b: a[i] @ b, (30, 32), indices(21, below=30), (32, 24))
    yield from case(
        "widened", lambda a, b: a.cast("float32") @ b.cast("float32"), (40, 48), (48, 24)
    )
    yield from case(
        "infinity", lambda a, b: a @ b, spiked(19, 29, value=math.inf, count=2), (29, 21)
    )
    yield from case("chained", lambda a, b, c: (a @ b) @ c, (19, 24), (24, 35), (35, 16))


def _vectors() -> Iterator[Case]:
    for rows, columns in ((67, 131), (256, 512), (3, 4099), (1031, 5), (1153, 96)):
        name, matrix = f"{rows}x{columns}", (rows, columns)
        options: dict[str, Any] = {"quick": rows * columns < 50000}
        options |= {} if rows == 67 else {"over": _THREE}
        yield from _case(f"matvec/right-{name}", lambda a, v: a @ v, matrix, (columns,), **options)
        yield from _case(f"matvec/left-{name}", lambda a, v: v @ a, matrix, (rows,), **options)
    layer = (1, 96), weights(131, 96, terms=96), (131,)
    yield from _case("matvec/layer", lambda x, w, b: (x @ w.T + b).gelu(), *layer, over=_THREE)
    yield from _case("matvec/normed", lambda x, w, b: x.layernorm() @ w.T + b, *layer, over=_THREE)
    yield from _case("matvec/batched", lambda a, b: a @ b, (5, 1, 37), (5, 37, 48), over=_THREE)
    yield from _case("matvec/dot", lambda a: a @ a, (5003,))


# The input's shape, the weight's, and the options.
_CONVOLUTIONS: dict[str, tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = {
    "3x3": ((2, 5, 11, 13), (7, 5, 3, 3), {}),
    "padded": ((2, 8, 9, 19), (19, 8, 3, 3), {"padding": 1}),
    "aligned": ((2, 32, 16, 16), (64, 32, 3, 3), {"padding": 1}),
    "1x1": ((3, 24, 7, 9), (17, 24, 1, 1), {}),
    "1x1-strided": ((2, 16, 8, 10), (8, 16, 1, 1), {"stride": 2}),
    "one-channel": ((4, 1, 14, 28), (8, 1, 5, 5), {}),
    "stem": ((1, 3, 23, 37), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "strided": ((2, 5, 12, 17), (9, 5, 3, 3), {"stride": (2, 3), "padding": (1, 0)}),
    "patches": ((2, 3, 16, 16), (24, 3, 4, 4), {"stride": 4}),
    "dilated": ((2, 3, 13, 15), (5, 3, 3, 2), {"dilation": (2, 3), "padding": 2}),
    "grouped": ((2, 12, 9, 11), (18, 4, 3, 3), {"groups": 3, "padding": 1}),
    "depthwise": ((2, 7, 10, 21), (7, 1, 3, 3), {"groups": 7, "padding": 1}),
    "everything": (
        (1, 4, 15, 14),
        (6, 2, 2, 3),
        {"groups": 2, "stride": 2, "dilation": 2, "padding": 3},
    ),
    "1d": ((3, 9, 67), (11, 9, 5), {"padding": 2, "stride": 2}),
    "3d": ((1, 3, 6, 7, 9), (5, 3, 2, 3, 3), {"padding": 1}),
}


def _convolutions() -> Iterator[Case]:
    for name, (x, w, options) in _CONVOLUTIONS.items():

        def convolve(x: Any, w: Any, options: dict[str, Any] = options) -> Any:
            return x.conv2d(w, **options)

        over = FLOATS if name == "padded" else _THREE if name == "aligned" else FLOATS[:2]
        quick = name != "aligned"
        yield from _case(f"conv/{name}", convolve, x, w, over=over, gradients=True, quick=quick)
    infinite = (
        spiked(2, 32, 15, 15, value=math.inf, count=3),
        uniform(64, 32, 3, 3, low=0.1, high=1),
    )
    yield from _case(
        "conv/infinity", lambda x, w: x.conv2d(w, padding=1), *infinite, over=FLOATS[:1]
    )
    block = (2, 8, 9, 16), weights(8, 8, 3, 3, terms=72), (8,)
    yield from _case("conv/block", lambda x, w, b: (x.conv2d(w, b, padding=1) + x).relu(), *block)
    yield from _case("conv/prologue", lambda x, w, b: (x + 1).conv2d(w, b, padding=1), *block)


def _doubled(x: Any) -> Any:
    """Linear upsampling, which for the reference is a product with each axis's weights."""
    if not isinstance(x, Array):
        return x.interpolate([2 * size for size in x.shape[2:]])
    for _ in range(2):
        size = x.shape[-1]
        places = np.arange(2 * size) / 2 - 0.25
        shares = [np.interp(places, np.arange(size), each) for each in np.eye(size)]
        x = (x @ Array.of(np.array(shares, x.dtype.numpy))).transpose(-1, -2)
    return x


def _sparse_products() -> Iterator[Case]:
    options: dict[str, Any] = {"over": FLOATS[:2], "gradients": True, "quick": False}
    given = (131, 1, 40), weights(5, 40, 72, terms=40), indices(131, below=5)
    yield from _case("experts", lambda x, w, chosen: x @ w[chosen], *given, **options)
    yield from _case("upsampling", _doubled, (2, 3, 19, 37), **options)
