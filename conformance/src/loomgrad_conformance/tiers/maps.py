"""Fused kernels without a reduction: maps, gathers, scatters and scans; and symbolic sizes."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from loomgrad import Variable
from loomgrad.backend import dtypes
from loomgrad_conformance.cases import FLOAT32, FLOATS, Case, Expression, expression
from loomgrad_conformance.inputs import Input, flags, indices, normal, uniform, whole
from loomgrad_conformance.reference import Array


def cases() -> Iterator[Case]:
    yield from _maps()
    yield from _scatters()
    yield from _scans()
    yield from _symbolic()


def _swap(a: Any, b: Any) -> Any:
    first, second = a + b, a - b
    return a.assign(first), b.assign(second)


def _updates(a: Any, b: Any, c: Any, d: Any, *steps: Any) -> Any:
    """They share a launch, all but the last, which may need a function of its own."""
    return a.assign(a - steps[0]), b * steps[1], c.assign(c + 2 * steps[2]), d.T + steps[3]


def _write_inside(a: Any, b: Any) -> Any:
    a[1:-1, 3::2] = b * 2
    return a


def _mixed_widths(a: Any, b: Any) -> Any:
    return (a > b), a.cast("int8") + b.cast("int16"), a.cast("float32") * 0.5


def _maps() -> Iterator[Case]:
    def case(name: str, function: Expression, *inputs: Input, **options: Any) -> Iterator[Case]:
        return expression(f"fused/map/{name}", function, *inputs, **options)

    for size in (1, 7, 64, 1021, 4096):
        yield from case(f"flat-{size}", lambda a, b: a * b + 1, (size,), (size,))
    yield from case("flat-100003", lambda a, b: a * b + 1, (100003,), (100003,), quick=False)
    yield from case(
        "chain", lambda a, b: (a.tanh() * b.sigmoid()).exp(), (37, 53), (37, 53), over=FLOATS
    )
    yield from case("row", lambda a, b: a + b, (37, 53), (53,))
    yield from case("row-aligned", lambda a, b: a + b, (24, 64), (64,))
    yield from case("column", lambda a, b: a * b, (37, 53), (37, 1))
    yield from case("outer", lambda a, b: a * b, (67, 1), (1, 35))
    yield from case("channels", lambda a, b, c: a * b + c, (3, 5, 7, 9), (5, 1, 1), (5, 1, 1))
    yield from case("short-rows", lambda a, b: a - b, (211, 3), (3,))
    yield from case("scalar", lambda a, b: a * b, (5, 67), ())
    yield from case("strided", lambda a: a[1::3, ::2] + 1, (41, 134))
    yield from case("offset", lambda a: a[1:] + a[:-1], (513,))
    stencil = (lambda a: a[1:, 1:] - a[:-1, 1:]), (132, 134)
    yield from case("stencil", *stencil, over=FLOAT32, quick=False)
    yield from case("window", lambda a: a[2:-3, 5:69] * 2, (21, 80))
    yield from case("flipped", lambda a: a.flip(1) + a.flip(0), (19, 67))
    yield from case("padded", lambda a: a.pad(((1, 2), (3, 5))) + 1, (17, 35))
    yield from case("padded-value", lambda a: (a + 1).pad(((0, 0), (1, 15)), value=3), (9, 48))
    yield from case("reflected", lambda a: a.pad(((0, 0), (2, 3), (4, 1)), "reflect"), (2, 9, 21))
    yield from case("transposed", lambda a: a.T + 1, (67, 131))
    yield from case("transposed-aligned", lambda a: a.T + 1, (128, 64))
    yield from case("transposed-mixed", lambda a, b: a.T + b, (45, 70), (70, 45))
    yield from case("permuted", lambda a: a.permute(0, 2, 3, 1) * 2, (3, 35, 5, 9))
    yield from case("heads", lambda a: a.transpose(1, 2).reshape(2, 13, 48) + 1, (2, 3, 13, 16))
    yield from case("reshaped", lambda a: a.T.reshape(15, 77) + 1, (35, 33))
    yield from case("joined", lambda a, b: (a + 1).cat(b * 2, a, dim=1), (9, 21), (9, 16))
    yield from case("triangle", lambda a: a.tril(1) + 1, (37, 41))
    yield from case("masked", lambda m, a, b: m.where(a, b), flags(13, 77), (13, 77), (77,))
    yield from case("rows-gathered", lambda a, i: a[i] + 1, (50, 67), indices(3, 11, below=50))
    yield from case("gathered", lambda a, i: a.gather(1, i), (9, 50), indices(9, 37, below=50))
    outside = (50,), indices(99, below=90)
    yield from case("gathered-outside", lambda a, i: a.gather(0, i, strict=False), *outside)
    yield from case("outputs", lambda a, b: (a + b, a * b, a.maximum(b)), (23, 45), (23, 45))
    yield from case("output-widths", _mixed_widths, whole(7, 75), whole(7, 75))
    yield from case("in-place", lambda a, b: a.assign(a * 2 + b), (23, 45), (45,))
    yield from case("in-place-pair", _swap, (1031,), (1031,))
    yield from case("bundle", _updates, *[(3,), (7, 9), (20003,), (40, 40)] * 2)
    yield from case("in-place-transposed", lambda a: a.assign(a.T + 1), (67, 67))
    yield from case("in-place-view", _write_inside, (11, 77), (9, 37))
    narrow = (dtypes.uint8, dtypes.int8, dtypes.int16, dtypes.int64, dtypes.bool)
    yield from case("integers", lambda a, b: a * b + a, (13, 131), (131,), over=narrow)
    yield from case("integers-transposed", lambda a: a.T.contiguous(), (70, 37), over=narrow)


def _set_rows(a: Any, index: Any, rows: Any) -> Any:
    a[index] = rows
    return a


def _scatters() -> Iterator[Case]:
    def case(name: str, function: Expression, *inputs: Input, **options: Any) -> Iterator[Case]:
        return expression(f"fused/scatter/{name}", function, *inputs, **options)

    rows, columns = indices(7, 90, below=23), indices(41, 35, below=5)
    yield from case("last-wins", lambda a, i, b: a.scatter(1, i, b), (7, 23), rows, (7, 90))
    yield from case("columns", lambda a, i, b: a.scatter(0, i, b), (5, 35), columns, (41, 35))
    yield from case("rows", _set_rows, (11, 37), indices(29, below=11), (29, 37))
    many = (11, 40), indices(301, below=11), (301, 40)
    yield from case("rows-many", _set_rows, *many, over=FLOAT32)
    for how in ("sum", "amax", "amin"):
        combine = functools.partial(lambda a, i, b, how: a.scatter_reduce(1, i, b, how), how=how)
        yield from case(how, combine, whole(7, 23), rows, whole(7, 90))
    histogram = whole(13), indices(701, below=13), whole(701, low=-1, high=2)
    yield from case("histogram", lambda a, i, b: a.scatter_reduce(0, i, b, "sum"), *histogram)
    long: dict[str, Any] = {"over": (*FLOAT32, dtypes.int32), "quick": False}
    for name, bins in ("many-to-few", 7), ("many-to-many", 30011):  # which a large GPU spreads
        given = whole(bins), indices(100_003, below=bins), whole(100_003)
        yield from case(name, lambda a, i, b: a.scatter_reduce(0, i, b, "sum"), *given, **long)
    lines = whole(70, 300), indices(70, 5003, below=300), whole(70, 5003)
    yield from case("lines", lambda a, i, b: a.scatter_reduce(1, i, b, "sum"), *lines, **long)
    yield from case("lines-last-wins", lambda a, i, b: a.scatter(1, i, b), *lines, **long)
    segments = whole(9001, 8), indices(100_003, 1, below=9001), whole(100_003, 8)
    yield from case(
        "segments",
        lambda a, i, b: a.scatter_reduce(0, i.expand(b.shape), b, "sum"),
        *segments,
        **long,
    )
    for table, width, count in ((50, 67, 33), (5, 128, 40), (301, 3, 17)):
        inputs = (table, width), indices(count, below=table)
        name = f"embedding-{table}x{width}"
        yield from case(name, lambda a, i: a[i], *inputs, over=FLOATS, gradients=True)
    repeated = (23, 72), indices(3, 100, below=23)
    yield from case("embedding-many", lambda a, i: a[i], *repeated, over=FLOAT32, gradients=True)


def _scans() -> Iterator[Case]:
    def case(name: str, function: Expression, *inputs: Input, **options: Any) -> Iterator[Case]:
        return expression(f"fused/scan/{name}", function, *inputs, **options)

    yield from case("rows", lambda a: a.cumsum(1), (13, 131), gradients=True)
    yield from case("short", lambda a: a.cumsum(1), (131, 3))
    yield from case("columns", lambda a: a.cumsum(0), (67, 37), gradients=True)
    yield from case("middle", lambda a: (a * 2).cumsum(1) + a, (3, 29, 19))
    yield from case("long", lambda a: a.cumsum(0), normal(20011, mean=1), quick=False)
    long_rows = whole(2, 20008)
    yield from case("long-rows", lambda a: a.cumsum(1), long_rows, over=FLOAT32, quick=False)
    yield from case("reversed", lambda a: a.flip(1).cumsum(1).flip(1), (3, 1031))
    yield from case("max", lambda a: a.cummax(1), (5, 259))
    yield from case("logs", lambda a: a.logcumsumexp(1), (5, 259), over=FLOAT32, gradients=True)
    yield from case("logs-long", lambda a: a.logcumsumexp(0), (20011, 2), over=FLOATS, quick=False)
    yield from case(
        "product", lambda a: a.cumprod(1), uniform(5, 67, low=0.8, high=1.2), over=FLOATS
    )


def _at_sizes(function: Expression, most: int) -> Expression:
    """Calls `function` with several sizes, which for tensors are values of one variable."""

    def run(*operands: Any) -> list[Any]:
        results = []
        for size in (1, most // 3, most - 1, most):
            is_reference = isinstance(operands[0], Array)
            n = size if is_reference else Variable("n", 1, most).bind(size)
            results.append(function(n, *operands).realize())
        return results

    return run


def _into(target: Any, key: Any, value: Any) -> Any:
    """A tensor of a symbolic shape cannot be read, so it is written into a fixed one."""
    result = target.clone()
    result[key].assign(value)
    return result


def _symbolic() -> Iterator[Case]:
    def case(
        name: str, most: int, function: Expression, *inputs: Input, **options: Any
    ) -> Iterator[Case]:
        options.setdefault("over", (*FLOAT32, dtypes.float16))
        return expression(f"fused/symbolic/{name}", _at_sizes(function, most), *inputs, **options)

    every = slice(None)
    yield from case("map-rows", 37, lambda n, a: _into(a, slice(n), a[:n] * 2), (37, 21))
    yield from case(
        "map-columns", 67, lambda n, a: _into(a, (every, slice(n)), a[:, :n] + 1), (5, 67)
    )
    yield from case("offset", 40, lambda n, a: a[:, n : n + 19] + 1, (3, 64))
    yield from case("sum-rows", 301, lambda n, a: a[:, :n].sum(1), (7, 301))
    yield from case("sum-columns", 67, lambda n, a: a[:n].sum(0), (67, 35))
    yield from case("sum-long", 9001, lambda n, a: a[:n].sum(), normal(9001, mean=1))
    yield from case("max", 131, lambda n, a: a[:, :n].max(1), normal(7, 131, mean=-9))
    yield from case("mean", 131, lambda n, a: a[:, :n].mean(1), (7, 131))
    yield from case(
        "softmax", 77, lambda n, a: _into(a, (every, slice(n)), a[:, :n].softmax()), (5, 77)
    )
    yield from case(
        "scan", 77, lambda n, a: _into(a, (every, slice(n)), a[:, :n].cumsum(1)), (5, 77)
    )
    operands = (37, 70), (70, 45), (37, 45)
    yield from case("matmul-m", 37, lambda n, a, b, c: _into(c, slice(n), a[:n] @ b), *operands)
    yield from case(
        "matmul-n", 45, lambda n, a, b, c: _into(c, (every, slice(n)), a @ b[:, :n]), *operands
    )
    yield from case("matmul-k", 70, lambda n, a, b: a[:, :n] @ b[:n], *operands[:2])
    yield from case(
        "decoding",
        50,
        lambda n, q, k, v: q.scaled_dot_product_attention(k[:, :, :n], v[:, :, :n]),
        *[(1, 3, 1, 16), (1, 3, 50, 16), (1, 3, 50, 16)],
    )
    yield from case(
        "decoding-long",
        700,
        lambda n, q, k, v: q.scaled_dot_product_attention(
            k[:, :, :n], v[:, :, :n], enable_gqa=True
        ),
        *[(1, 3, 1, 64), (1, 1, 700, 64), (1, 1, 700, 64)],
        over=FLOAT32,
        quick=False,
    )
