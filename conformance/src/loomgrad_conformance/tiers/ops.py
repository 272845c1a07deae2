"""Single operations: their values and gradients, at ordinary and at awkward values and shapes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from operator import methodcaller
from typing import Any

import numpy as np

from loomgrad import Tensor
from loomgrad.backend import DType, dtypes
from loomgrad_conformance.cases import FLOAT32, FLOATS, Case, Expression, agree, expression, plain
from loomgrad_conformance.compare import TOLERANCES, compare
from loomgrad_conformance.inputs import (
    Input,
    Maker,
    Random,
    edges,
    feed,
    flags,
    indices,
    spiked,
    uniform,
    whole,
)
from loomgrad_conformance.reference import Array
from loomgrad_conformance.reference.pointwise import FLOAT_FUNCTIONS, FUNCTIONS

_SHAPE = (5, 19)
_WIDE = (dtypes.float32, dtypes.float64)
_SOME = (dtypes.float32, dtypes.float16, dtypes.int32)
_DOMAINS = {
    **dict.fromkeys(["sqrt", "rsqrt", "reciprocal", "log", "log2", "log10"], (0.1, 9.0)),
    **dict.fromkeys(["asin", "acos", "atanh"], (-0.95, 0.95)),
    "acosh": (1.1, 9.0),
    "tan": (-1.4, 1.4),
}
# Where each function must be accurate relative to its own value, however small or large that is.
_RANGES = {
    "exp": (1e-9, 85.0),
    "exp2": (1e-9, 125.0),
    "sigmoid": (1e-9, 80.0),
    **dict.fromkeys(
        ["log", "log2", "sqrt", "rsqrt", "reciprocal", "atan", "tanh", "erf"], (1e-30, 1e30)
    ),
}


def cases() -> Iterator[Case]:
    yield from _unary()
    yield from _binary()
    yield from _reductions()
    yield from _movement()
    yield from _selection()
    yield from plain("ops", creation, random_stream, random_integers, large_angles)


def _case(name: str, function: Expression, *inputs: Input, **options: Any) -> Iterator[Case]:
    return expression(f"ops/{name}", function, *inputs, **{"gradients": True, **options})


def _unary() -> Iterator[Case]:
    for name in sorted({*FLOAT_FUNCTIONS, *FUNCTIONS} - {"bitwise_not"}):
        low, high = _DOMAINS.get(name, (-4.0, 4.0))
        function, values = methodcaller(name), uniform(*_SHAPE, low=low, high=high)
        over = FLOATS if name in ("exp", "log", "sqrt", "tanh", "gelu", "round") else _WIDE
        yield from _case(name, function, values, over=over)
        yield from _case(f"{name}/edges", function, edges(), over=FLOAT32, gradients=False)
    for name, (low, high) in _RANGES.items():
        yield Case(f"ops/{name}/range", functools.partial(_over_range, name, low, high))
    yield from _case(
        "classify",
        lambda x: (x.isnan(), x.isinf(), x.isfinite()),
        edges(),
        over=FLOATS,
        gradients=False,
    )
    yield from _case("clip", lambda x: x.clip(-1, 2), whole(*_SHAPE), over=_SOME)
    yield from _case("kinks", lambda x: x.relu() + x.abs() * 2, whole(*_SHAPE), over=_SOME)


def _over_range(name: str, low: float, high: float, random: Random) -> None:
    sizes = np.exp(random.uniform(math.log(low), math.log(high), 500))
    values = np.r_[sizes, -sizes, random.uniform(0, min(high, 100), 200)].astype(np.float32)
    expected = getattr(Array.of(values), name)().numpy()
    got = getattr(feed(values), name)().numpy()
    compare(name, got, expected, dtypes.float32, TOLERANCES[dtypes.float32] * abs(expected))


def large_angles(random: Random) -> None:
    values = random.uniform(-1e5, 1e5, 500).astype(np.float32)
    x, expected = feed(values), Array.of(values)
    agree([x.sin(), x.cos()], [expected.sin(), expected.cos()])


def _binary() -> Iterator[Case]:
    positive = uniform(*_SHAPE, low=0.5, high=3)
    pairs = edges(-1, 1), edges(1, -1)
    for name in ("add", "sub", "mul", "maximum", "minimum"):
        yield from _case(name, lambda a, b, name=name: getattr(a, name)(b), (5, 1, 7), (3, 1))
    yield from _case("div", operator.truediv, (19,), positive)
    yield from _case("pow", operator.pow, positive, (19,), over=FLOATS)
    yield from _case("pow/constants", lambda a: a**2 + a**0.5 + a**-3 + 2**a, positive, over=_WIDE)
    counts = indices(19, below=9)
    yield from _case(
        "pow/integers", lambda a, i: (i**0.5, i**a, 1.5**i), positive, counts, over=FLOAT32
    )
    yield from _case("logaddexp", lambda a, b: a.logaddexp(b), _SHAPE, (19,), over=_WIDE)
    yield from _case(
        "maximum/ties", lambda a, b: a.maximum(b), whole(*_SHAPE), whole(19), over=FLOAT32
    )
    yield from _case("scalars", lambda a: (2 - a) * 3 + 1, _SHAPE)
    yield from _case("where", lambda m, a, b: m.where(a, b), flags(*_SHAPE), (19,), (5, 1))
    values: dict[str, Any] = {"over": _WIDE, "gradients": False}
    for name in ("truediv", "pow", "mod"):
        yield from _case(f"{name}/edges", getattr(operator, name), *pairs, **values)
    yield from _case(
        "remainders",
        lambda a, b: (a % b, a.fmod(b), a // b),
        whole(*_SHAPE, low=-50, high=50),
        positive,
        **values,
    )
    yield from _case("where/edges", lambda a, b: (a < 1).where(a, b * 0), *pairs, **values)
    yield from _case(
        "promotion",
        lambda a, i: (a + i, i / 4, i * 1.5, (i > 0) + i),
        _SHAPE,
        indices(19, below=9),
        **values,
    )


def _reductions() -> Iterator[Case]:
    for name in ("sum", "mean", "max", "min", "var", "logsumexp"):
        yield from _case(name, methodcaller(name, (0, 2), True), (3, 5, 7), over=FLOATS[:2])
    yield from _case("prod", lambda x: x.prod(1), uniform(5, 7, low=0.5, high=2), over=_WIDE)
    yield from _case("argmin", lambda x: (x.argmin(1), x.argmin()), whole(*_SHAPE), gradients=False)
    yield from _case(
        "cummax/nan",
        lambda x: x.cummax(1),
        spiked(*_SHAPE, value=math.nan, count=3),
        over=FLOAT32,
        gradients=False,
    )
    for label, shape in {"scalar": (), "single": (1, 1), "empty": (3, 0)}.items():
        yield from _case(f"shapes/{label}", lambda x: (x * x).sum() + x.exp(), shape, over=FLOAT32)
    yield from _case("shapes/empty-sum", lambda x: x.sum(1) + 1, (3, 0), over=FLOAT32)
    yield from _case(
        "shapes/expanded-sum", lambda x: x.expand(5, 4, 7).sum((0, 1)), (1, 7), over=_SOME
    )


def _movement() -> Iterator[Case]:
    moves: dict[str, Expression] = {
        "reshape": lambda x: x.reshape(7, -1),
        "permute": lambda x: x.permute(2, 0, 1),
        "flip": lambda x: x.flip(0, 2),
        "expand": lambda x: x[:, :1].expand(2, 3, 4, 7),
        "slice": lambda x: x[1, 4:0:-2, None, 1::3],
        "unfold": lambda x: x.unfold(2, 3, 2),
        "roll": lambda x: x.roll(3, 2),
        "repeat": lambda x: x.repeat(2, 1, 2),
        "cat": lambda x: x.cat(x[:, :2], dim=1),
        "stack": lambda x: x.stack(x * 2, x, dim=1),
        "triu": lambda x: x.triu(-1),
    }
    for mode in ("constant", "reflect", "replicate", "circular"):
        moves[f"pad/{mode}"] = methodcaller("pad", ((0, 0), (1, 2), (3, 0)), mode)
    for name, move in moves.items():
        yield from _case(name, move, (3, 5, 7), over=FLOAT32)


def _with_specials(*shape: int) -> Maker:
    def make(random: Random, dtype: DType) -> Any:
        return random.choice(edges()(random, dtype), shape)

    return make


def _selection() -> Iterator[Case]:
    picks = indices(4, 9, low=-7, below=7), indices(9, low=-5, below=5)
    yield from _case("index", lambda x, i, j: x[:, j, i], (3, 5, 7), *picks, over=_SOME)
    yield from _case(
        "gather", lambda x, i: x.gather(1, i), (3, 5, 7), indices(2, 9, 7, below=5), over=_SOME
    )
    outside = indices(67, low=-(2**31), below=2**31)
    yield from _case(
        "gather/outside", lambda x, i: x.gather(0, i, strict=False), (5,), outside, over=FLOAT32
    )
    scattered = (5, 7), indices(9, 7, below=5), (9, 7)
    yield from _case(
        "scatter/sum", lambda x, i, y: x.scatter_reduce(0, i, y, "sum"), *scattered, over=FLOAT32
    )
    yield from _case("masked_fill", lambda x, m: x.masked_fill(m, 3), _SHAPE, flags(19), over=_SOME)
    yield from _case("sort", lambda x: x.sort(), whole(3, 37), over=_SOME)
    yield from _case("sort/descending", lambda x: x.sort(0, True), whole(19, 3), over=FLOAT32)
    yield from _case(
        "sort/edges", lambda x: x.sort(), _with_specials(2, 29), over=FLOAT32, gradients=False
    )
    yield from _case(
        "sort/long", lambda x: x.sort(), (1031,), over=FLOAT32, gradients=False, quick=False
    )
    yield from _case("sort/radix", lambda x: x.sort(), whole(2, 301, low=-99, high=99), over=_SOME)
    yield from _case("topk", lambda x: x.topk(3), (5, 37), over=FLOAT32)
    long: dict[str, Any] = {"over": _SOME, "gradients": False, "quick": False}
    yield from _case("sort/wide", lambda x: x.sort(), whole(2, 5001, low=-99, high=99), **long)
    yield from _case("sort/tiles", lambda x: x.sort(), whole(2, 9001, low=-99, high=99), **long)
    yield from _case("topk/tiles", lambda x: x.topk(50), whole(2, 30011, high=99), **long)
    yield from _case("topk/ties", lambda x: x.topk(3), whole(2, 301), over=_SOME)


def creation(random: Random) -> None:
    got = (
        Tensor.arange(-3, 200, 7),
        Tensor.eye(5, 7),
        Tensor.full((3, 2), 2.5),
        Tensor.linspace(0, 2, 17),
    )
    floats = np.eye(5, 7), np.full((3, 2), 2.5), np.linspace(0, 2, 17)
    expected = np.arange(-3, 200, 7, dtype=np.int32), *(each.astype(np.float32) for each in floats)
    agree(got, [Array.of(each) for each in expected])


def random_stream(random: Random) -> None:
    """The Threefry stream is the same on every device, bit for bit."""
    Tensor.manual_seed(42)
    draws = [3057668, 7134733, 7639241, 7391442], [731542, 6444107, 2674988]
    expected = [Array.of(np.array(each, np.float32) / 2**23) for each in draws]
    agree([Tensor.rand(len(each)) for each in draws], expected, exact=True)


def random_integers(random: Random) -> None:
    """A wide range scales a fraction of 64 random bits, with no 64-bit arithmetic."""
    span = int(random.integers(1 << 17, 1 << 32))
    Tensor.manual_seed(42)
    major, minor = (Tensor.randint(67, high=1 << 32, dtype=dtypes.uint32) for _ in range(2))
    Tensor.manual_seed(42)
    got = Tensor.randint(67, high=span, dtype=dtypes.uint32)
    pairs = zip(major.tolist(), minor.tolist(), strict=True)
    expected = [(high << 32 | low) * span >> 64 for high, low in pairs]
    agree(got, Array.of(np.array(expected, np.uint32)), exact=True)
