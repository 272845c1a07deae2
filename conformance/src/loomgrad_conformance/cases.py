"""What a case is, and the commonest kind: an expression whose value the reference knows."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from loomgrad import Tensor
from loomgrad.backend import DType, dtypes
from loomgrad_conformance.compare import allowance, compare, require
from loomgrad_conformance.inputs import Input, Random, draw, feed, normal
from loomgrad_conformance.reference import Array

Expression: TypeAlias = Callable[..., Any]

FLOAT32 = (dtypes.float32,)
FLOATS = (dtypes.float32, dtypes.float16, dtypes.bfloat16, dtypes.float64)
NUMBERS = (*FLOATS, dtypes.int32)


@dataclass(frozen=True)
class Case:
    """`run` computes on the default device, and raises if a result is wrong.

    It is unsupported on a device that lacks a dtype in `needs`, or gives no values if it
    `reads_values`.
    """

    id: str
    run: Callable[[Random], None]
    needs: tuple[DType, ...] = ()
    quick: bool = True
    reads_values: bool = True

    @property
    def seed(self) -> int:
        return zlib.crc32(self.id.encode())


def plain(tier: str, *checks: Callable[[Random], None], reads_values: bool = True) -> list[Case]:
    """A case for each function, under its name."""
    return [Case(f"{tier}/{each.__name__}", each, reads_values=reads_values) for each in checks]


def expect(label: str, got: Any, expected: Array, exact: bool = False) -> None:
    """Checks a tensor's dtype, shape and values. With `exact`, floats too must be equal."""
    dtype, values = expected.dtype, expected.numpy()
    require(got.dtype is dtype, f"{label} has dtype {got.dtype.name}, not {dtype.name}")
    allowed = allowance(values, dtype) if dtype.is_float and not exact else 0.0
    compare(label, got.numpy(), values, dtype, allowed)


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def agree(got: Any, expected: Any, exact: bool = False, when: str = "") -> None:
    """Computes one or several tensors together, and checks each."""
    Tensor.realize(*as_list(got))
    for number, pair in enumerate(zip(as_list(got), as_list(expected), strict=True)):
        expect(f"result {number}{when}", *pair, exact=exact)


def expression(
    name: str,
    function: Expression,
    *inputs: Input,
    over: Sequence[DType] = NUMBERS,
    gradients: bool = False,
    exact: bool = False,
    needs: tuple[DType, ...] = (),
    quick: bool = True,
) -> Iterator[Case]:
    """A case `name/DTYPE` for each dtype, in which tensors and the reference must agree.

    With `gradients`, those of the first result by each float input are further results. A quick
    run has one of the dtypes, which the name decides: for half of all names, the first.
    """
    pick = zlib.crc32(name.encode())
    sampled = over[0] if pick % 2 else over[pick // 2 % len(over)]

    def case(dtype: DType) -> Case:
        def run(random: Random) -> None:
            arrays = [draw(each, random, dtype) for each in inputs]
            references: list[Any] = [Array.of(array) for array in arrays]
            tensors: list[Any] = [feed(array) for array in arrays]
            expected, got = as_list(function(*references)), as_list(function(*tensors))
            if gradients and dtype.is_float:
                seed = normal(*expected[0].shape)(random, expected[0].dtype)
                expected += _gradients(expected[0], references, Array.of(seed))
                got += _gradients(got[0], tensors, feed(seed))
            agree(got, expected, exact)

        return Case(f"{name}/{dtype.name}", run, (dtype, *needs), quick and dtype is sampled)

    return map(case, over)


def _gradients(result: Any, inputs: list[Any], seed: Any) -> list[Any]:
    return list(result.gradient(*(x for x in inputs if x.dtype.is_float), gradient=seed))
