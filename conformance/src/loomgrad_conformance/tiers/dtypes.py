"""Each declared dtype: its storage, its arithmetic at the edges of its range, and its casts."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from loomgrad import Device
from loomgrad.backend import DType, dtypes, unsigned_of
from loomgrad_conformance.cases import Case, agree, expression
from loomgrad_conformance.compare import compare
from loomgrad_conformance.inputs import Random, edges, feed, listed, normal
from loomgrad_conformance.reference import Array
from loomgrad_conformance.reference.tape import Values

_NARROW = [dtype for dtype in dtypes.floats if dtype.is_narrow_float]


def cases() -> Iterator[Case]:
    for dtype in dtypes.all:
        for check in (
            storage,
            constants,
            arguments,
            casts,
            *[bitcasts] * (dtype is not dtypes.bool),
        ):
            run = functools.partial(check, dtype)
            yield Case(f"dtypes/{check.__name__}/{dtype.name}", run, (dtype,))
    for dtype in _NARROW:
        yield Case(f"dtypes/rounding/{dtype.name}", functools.partial(rounding, dtype), (dtype,))
    pairs = edges(-1, 1), edges(1, -1)
    for dtype in dtypes.all:  # one by one, so that a quick run has them all
        yield from expression("dtypes/comparisons", _comparisons, *pairs, over=[dtype])
        yield from expression("dtypes/arithmetic", _arithmetic, *pairs, over=[dtype], exact=True)
    for dtype in dtypes.floats:
        inputs = (131,), (131,)
        yield from expression("dtypes/last-bit", _last_bit, *inputs, over=[dtype], exact=True)
    for dtype in dtypes.ints:
        yield from expression("dtypes/division", _division, *pairs, over=[dtype])
        shifts = functools.partial(_bits, dtype.itemsize * 8)
        yield from expression("dtypes/bits", shifts, *pairs, over=[dtype])
        yield from expression("dtypes/wrapping", _wrapping, *pairs, over=[dtype])
    yield from expression(
        "dtypes/logic", lambda a, b: (a & b, a | b, a ^ b, ~a), *pairs, over=[dtypes.bool]
    )
    yield from expression(
        "dtypes/neighbours", _write_alternate, (67,), (33,), over=dtypes.all, exact=True
    )
    yield from expression(
        "dtypes/sum", lambda a: (a.sum(1), a.max(1)), normal(5, 67, mean=1), over=dtypes.all
    )
    for dtype, step in ((dtypes.float16, 2.0**-11), (dtypes.bfloat16, 2.0**-8)):
        case = functools.partial(_rounds_each_operation, dtype, step)
        yield Case(f"dtypes/rounds-each-operation/{dtype.name}", case, (dtype,))
    for dtype in _NARROW:
        yield Case(f"dtypes/scalars/{dtype.name}", functools.partial(scalars, dtype), (dtype,))
    tiny = listed([1 + 2.0**-40, 1e200, -1e-200])
    yield from expression("dtypes/precision", lambda a: a * 3 - 3, tiny, over=[dtypes.float64])


def _comparisons(a: Any, b: Any) -> Any:
    return a < b, a <= b, a == b, a != b, (a > b).where(a, b)


def _arithmetic(a: Any, b: Any) -> Any:
    shared = a + b, a * b, a.maximum(b), a.minimum(b)
    return shared if a.dtype is dtypes.bool else (*shared, a - b, -a, a.abs())


def _last_bit(a: Any, b: Any) -> Any:
    """These are correctly rounded everywhere, so a dtype that is secretly narrower shows."""
    return a + b, a * b


def _division(a: Any, b: Any) -> Any:
    return a // b, a % b, a.idiv(b), a.fmod(b), a // 7, a % 4


def _bits(width: int, a: Any, b: Any) -> Any:
    return a & b, a | b, a ^ b, ~a, a << 3, a >> 1, a << width - 1, a >> width - 1


def _wrapping(a: Any, b: Any) -> Any:
    """An overflow is seen by the operations that are fused with it."""
    return a + b < a, (a * b) >> 2, (a + 1).maximum(a), (a - b) // 3, -a < 0


def _write_alternate(a: Any, b: Any) -> Any:
    """A backend that packs narrow elements into words must leave the others in a word alone."""
    a[1::2] = b
    return a


def _rounds_each_operation(dtype: DType, step: float, _: Random) -> None:
    one = feed(np.ones(9, dtype.numpy))
    agree((one + step) - one, Array.of(np.zeros(9, dtype.numpy)), exact=True)


def scalars(dtype: DType, _: Random) -> None:
    """A Python scalar is not rounded to a narrow float, so it may be outside that one's range."""
    values = np.array([-96, 1.5, 64, 0.25, 0], np.float32)
    x, large = feed(values.astype(dtype.numpy)), 2.0**12 + 1
    got = x * 1.06, x / large * large, x + 1.06
    small = (values / np.float32(large)).astype(dtype.numpy).astype(np.float32)
    floats = values * np.float32(1.06), small * np.float32(large), values + np.float32(1.06)
    expected = [each.astype(dtype.numpy) for each in floats]
    agree(got, [Array.of(each) for each in expected], exact=True)


def _bit_patterns(dtype: DType, random: Random, count: int) -> Values:
    """Random bits, but no NaN, whose bits a device may change."""
    if dtype is dtypes.bool:
        return random.random(count) < 0.5
    values = random.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype.numpy)
    return np.where(values != values, np.zeros(1, dtype.numpy), values)


def storage(dtype: DType, random: Random) -> None:
    values = np.concatenate([_bit_patterns(dtype, random, 131), edges()(random, dtype)])
    agree(
        [feed(values), feed(values).flip(0).contiguous()],
        [Array.of(values), Array.of(values[::-1])],
        exact=True,
    )


def constants(dtype: DType, random: Random) -> None:
    """The renderer can write the dtype's awkward values as literals."""
    values = edges()(random, dtype)
    positions, got = feed(np.arange(len(values), dtype=np.int32)), feed(values[::-1])
    for at, value in enumerate(Array.of(values).numpy().tolist()):
        got = (positions == at).where(value, got)
    agree(got, Array.of(values), exact=True)


def arguments(dtype: DType, random: Random) -> None:
    """A literal that keeps changing becomes an argument of the launch."""
    mask, values = normal(9)(random, dtypes.bool), normal(9)(random, dtype)
    for value in Array.of(edges()(random, dtype)).numpy().tolist():
        got = feed(mask).where(value, feed(values))
        agree(got, Array.of(mask).where(value, Array.of(values)), exact=True)


def casts(dtype: DType, random: Random) -> None:
    """To every declared dtype. A float is cast to an integer only if it fits."""
    values = np.concatenate([edges()(random, dtype), normal(20, deviation=30)(random, dtype)])
    got, expected = [], []
    for target in filter(Device.default.target.supports, dtypes.all):
        given, wide = values, values.astype(np.float64)
        if dtype.is_float and target.is_int:
            given = np.where((target.min <= wide) & (wide <= target.max), values, values[1])
        elif dtype.itemsize > 2 and dtype.is_int and target.is_narrow_float:
            given = np.where(abs(wide) < 1 << 24, values, values[1])  # either way it rounds once
        got.append(feed(given).cast(target))
        expected.append(Array.of(given).cast(target))
    agree(got, expected, exact=True)


def bitcasts(dtype: DType, random: Random) -> None:
    values = _bit_patterns(dtype, random, 67)
    bits = (
        unsigned_of(dtype) if Device.default.target.supports(unsigned_of(dtype)) else dtypes.uint32
    )
    for source, target in ((dtype, bits), (bits, dtype), (dtype, dtypes.uint8)):
        given = values.view(source.numpy)
        agree(feed(given).bitcast(target), Array.of(given.view(target.numpy)), exact=True)


def rounding(dtype: DType, random: Random) -> None:
    """Every value of a narrow float widens exactly, and those near ties round to nearest even."""
    every = np.arange(1 << 8 * dtype.itemsize).astype(unsigned_of(dtype).numpy).view(dtype.numpy)
    wide = every.astype(np.float32)
    normal_range = ~(abs(wide) < np.finfo(np.float32).tiny)  # a device may flush the rest to zero
    every, wide = every[normal_range], wide[normal_range]
    compare(
        "the widened value", feed(every).float().numpy(), wide.astype(np.float64), dtypes.float32
    )
    ties = (wide[:-1] / 2 + wide[1:] / 2)[:: 1 + len(wide) // 4000]
    near = np.concatenate(
        [ties, np.nextafter(ties, 0), ties * np.float32(1 + 2**-23), wide[::7] * 2]
    )
    agree(feed(near).cast(dtype), Array.of(near.astype(dtype.numpy)), exact=True)
