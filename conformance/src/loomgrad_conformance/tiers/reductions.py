"""Fused kernels with reductions: sums and maxima on any axes, softmax, norms and pools."""

from __future__ import annotations

import math
from collections.abc import Iterator
from operator import methodcaller
from typing import Any

from loomgrad.backend import dtypes
from loomgrad_conformance.cases import FLOAT32, FLOATS, Case, Expression, expression
from loomgrad_conformance.inputs import Input, indices, normal, spiked, uniform, whole

# Each reaches another way to share a reduction among lanes, threads and workgroups.
_LAYOUTS: dict[str, tuple[tuple[int, ...], Any]] = {
    "rows": ((37, 131), 1),
    "rows-aligned": ((16, 256), 1),
    "rows-short": ((301, 3), 1),
    "rows-medium": ((67, 19), 1),
    "rows-long": ((5, 4099), 1),
    "rows-few": ((2, 40009), 1),
    "columns": ((131, 37), 0),
    "columns-aligned": ((64, 128), 0),
    "columns-short": ((3, 301), 0),
    "columns-few": ((9001, 3), 0),
    "columns-long": ((1201, 35), 0),
    "middle": ((5, 67, 19), 1),
    "outer-and-inner": ((7, 5, 9, 11), (0, 2, 3)),
    "alternate": ((5, 7, 3, 18), (0, 2)),
    "full-small": ((13,), None),
    "full": ((53, 59), None),
    "full-long": ((100003,), None),
}


def cases() -> Iterator[Case]:
    yield from _plain()
    yield from _fused()
    yield from _many()
    yield from _norms()
    yield from _pools()


def _case(name: str, function: Expression, *inputs: Input, **options: Any) -> Iterator[Case]:
    return expression(f"fused/{name}", function, *inputs, **options)


def _plain() -> Iterator[Case]:
    for name, (shape, axis) in _LAYOUTS.items():
        quick = math.prod(shape) < 30000
        total, largest = methodcaller("sum", axis), methodcaller("max", axis)
        yield from _case(f"sum/{name}", total, normal(*shape, mean=0.25), quick=quick)
        # All are negative, so that a lane that is filled with zero would win.
        negative = uniform(*shape, low=-9000, high=-1)
        over = dtypes.float32, dtypes.float16, dtypes.int32
        yield from _case(f"max/{name}", largest, negative, over=over, quick=quick)
    for name in ("rows", "rows-few", "columns", "columns-few", "middle", "full-long"):
        shape, axis = _LAYOUTS[name]
        quick = math.prod(shape) < 30000
        with_nan = spiked(*shape, value=math.nan, count=1 if axis is None or not quick else 2)

        def extremes(x: Any, axis: Any = axis) -> Any:
            return x.max(axis), x.min(axis), x.argmax(axis)

        yield from _case(f"max-nan/{name}", extremes, with_nan, over=FLOATS[:3:2], quick=quick)
        ties = whole(*shape, low=-200, high=0)
        over = dtypes.float32, dtypes.float16, dtypes.int32
        yield from _case(
            f"argmax/{name}", methodcaller("argmax", axis), ties, over=over, quick=quick
        )


def _fused() -> Iterator[Case]:
    def case(name: str, function: Expression, *inputs: Input, **options: Any) -> Iterator[Case]:
        return _case(f"reduce/{name}", function, *inputs, **options)

    yield from case("prologue", lambda a, b: ((a - b) * (a - b)).sum(1), (19, 77), (77,))
    yield from case("epilogue", lambda a, b: a.sum(1) * 2 + b, (19, 77), (19,))
    yield from case("strided", lambda a: a[::2, 1::3].sum(1), (19, 200))
    yield from case("flipped", lambda a, b: (a.flip(1) * b).sum(1), (19, 77), (19, 77))
    yield from case("padded", lambda a: (a.pad(((1, 1), (3, 2))) + 1).sum(1), (9, 45))
    yield from case("transposed", lambda a, b: (a.T + b).max(1), (45, 33), (33, 45))
    yield from case("gathered", lambda a, i: a[i].sum(1), (30, 37), indices(5, 21, below=30))
    yield from case("pair", lambda a: (a.sum(1), a.max(1), a.min(1)), (19, 131))
    yield from case("nested", lambda a: a.sum(2).max(1), (7, 19, 35))
    yield from case("both-axes", lambda a: a - a.max(0, True) - a.min(1, True), (35, 37))
    yield from case("in-place", lambda a: a.assign(a - a.max(1, True)), (19, 131))
    yield from case("accumulate", lambda a, b: a.assign(a + b.sum(0)), (67,), (35, 67))
    yield from case("count", lambda a: ((a > 0).sum(1), (a > 2).any(1), (a > -2).all(0)), (19, 67))
    yield from case("product", lambda a: a.prod(1), uniform(9, 67, low=0.8, high=1.2), over=FLOATS)
    yield from case("max-ties", lambda a: a.max(1), whole(19, 67), gradients=True, over=FLOATS)
    narrow = dtypes.uint8, dtypes.int8, dtypes.int16, dtypes.int64
    yield from case("integers", lambda a: (a.sum(1), a.max(0)), (19, 131), over=narrow)
    # One running float32 sum of these would be off by a hundred times the tolerance.
    tenths = uniform(1 << 20, low=0.1, high=0.1001)
    yield from case("long-sum-accuracy", lambda a: a.sum(), tenths, over=FLOAT32, quick=False)
    yield from case("offset-variance", lambda a: a.var(1), normal(5, 1031, mean=300), over=FLOAT32)
    tall = normal(17000, 16, mean=300)
    yield from case("offset-variance-tall", lambda a: a.var(0), tall, over=FLOAT32, quick=False)


def _many() -> Iterator[Case]:
    """Each reduction in a kernel asks for local memory, and for scratch memory if it is split."""

    def case(name: str, function: Expression, *inputs: Input, **options: Any) -> Iterator[Case]:
        return _case(f"many/{name}", function, *inputs, **{"over": FLOATS, **options})

    def column_sums(*xs: Any) -> Any:
        return sum(x.sum(0) for x in xs)

    def shifted_sums(x: Any) -> Any:
        return sum((x + shift).abs().sum(-1) for shift in range(16))

    def statistics(x: Any) -> Any:
        return x.sum(0), x.max(0), x.min(0), (x > 0).sum(0), (x > 3).any(0), x.square().sum(0)

    def passes(x: Any) -> Any:
        return x.layernorm(0).softmax(0) - x.min(0, True)

    positive = uniform(260, 512, low=0, high=1)
    yield from case("column-sums", column_sums, *[positive] * 13, over=FLOATS[1:2])
    yield from case("row-sums", shifted_sums, (5, 1031))
    yield from case("statistics", statistics, (260, 136))
    yield from case("passes", passes, (260, 136), over=FLOAT32)
    yield from case("split", column_sums, *[uniform(9001, 3, low=0, high=1)] * 20, over=FLOAT32)
    yield from case("split-statistics", statistics, (9001, 4), over=FLOAT32)


def _rms_norm(x: Any, weight: Any) -> Any:
    return x * (x.square().mean(-1, True) + 1e-5).rsqrt() * weight


def _batch_norm(x: Any, weight: Any, bias: Any) -> Any:
    return x.layernorm((0, 2, 3)) * weight + bias


def _norms() -> Iterator[Case]:
    def case(name: str, function: Expression, *inputs: Input, **options: Any) -> Iterator[Case]:
        return _case(name, function, *inputs, **{"over": FLOATS, "gradients": True, **options})

    for name in ("rows", "rows-aligned", "rows-short", "rows-long", "columns", "middle"):
        shape, axis = _LAYOUTS[name]
        for method in ("softmax", "layernorm"):
            yield from case(f"{method}/{name}", methodcaller(method, axis), shape)
    wide = FLOAT32 + FLOATS[3:]
    yield from case(
        "softmax/vocabulary", lambda x: x.softmax(), (2, 50257), over=FLOAT32, quick=False
    )
    yield from case("softmax/large", lambda x: x.softmax(), normal(9, 67, mean=-500), over=wide)
    yield from case(
        "softmax/masked", lambda x: x.softmax(), spiked(9, 67, value=-math.inf, count=200)
    )
    yield from case("softmax/log", lambda x: x.log_softmax(), (19, 131))
    yield from case("softmax/logsumexp", lambda x: x.logsumexp(1), (19, 131))
    labelled = (37, 10), indices(37, below=10)
    yield from case("softmax/loss", lambda x, y: x.sparse_categorical_crossentropy(y), *labelled)
    affine = (3, 11, 96), (96,), (96,)
    yield from case("layernorm/affine", lambda x, w, b: x.layernorm() * w + b, *affine)
    yield from case(
        "layernorm/residual", lambda x, y: ((x + y).layernorm(), x + y), (9, 77), (9, 77)
    )
    yield from case("layernorm/rms", _rms_norm, (19, 131), (131,), over=wide)
    yield from case("layernorm/rms-forward", _rms_norm, (19, 128), (128,), gradients=False)
    yield from case("layernorm/batch", _batch_norm, (6, 19, 7, 9), (19, 1, 1), (19, 1, 1))
    channels_last = methodcaller("layernorm", 0), (6001, 16)
    yield from case(
        "layernorm/channels", *channels_last, over=FLOAT32, gradients=False, quick=False
    )
    yield from case("layernorm/deviation", lambda x: x.std(1), (19, 131))


def _pools() -> Iterator[Case]:
    pools: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
        "2x2": ((2, 5, 12, 34), {}),
        "ragged": ((2, 3, 11, 13), {"kernel_size": (3, 2)}),
        "overlapping": ((2, 3, 13, 37), {"kernel_size": (3, 3), "stride": 2, "padding": 1}),
        "dilated": ((1, 3, 13, 19), {"kernel_size": (2, 3), "stride": 1, "dilation": 2}),
        "1d": ((3, 5, 67), {"kernel_size": (4,), "stride": 3}),
        "3d": ((1, 2, 6, 7, 9), {"kernel_size": (2, 2, 3)}),
    }
    for name, (shape, options) in pools.items():
        for kind in ("max", "avg"):
            pool = methodcaller(f"{kind}_pool2d", **options)
            yield from _case(f"pool/{kind}-{name}", pool, shape, over=FLOATS[:2], gradients=True)
    wide = methodcaller("avg_pool2d", (5, 5), stride=1, padding=2), (2, 9, 22, 27)
    yield from _case("pool/avg-wide", *wide, over=FLOAT32, quick=False)
    yield from _case("pool/max-forward", lambda x: x.relu().max_pool2d(), (2, 3, 10, 38))
