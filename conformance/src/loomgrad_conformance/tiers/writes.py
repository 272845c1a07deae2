"""Writes, and recorded functions: each gives what eager execution in program order would."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from loomgrad import Context, Tensor, TinyJit, Variable
from loomgrad.backend import dtypes
from loomgrad_conformance.cases import FLOAT32, Case, Expression, agree, as_list, expression, plain
from loomgrad_conformance.compare import require
from loomgrad_conformance.inputs import Random, feed, normal, whole
from loomgrad_conformance.reference import Array

_SHAPE = (19, 19)
_CALLS = 5


def cases() -> Iterator[Case]:
    for write in (
        earlier_reader,
        through_views,
        shifted,
        from_own_product,
        rotation,
        one_row,
        stencil,
    ):
        over = *FLOAT32, dtypes.bfloat16, dtypes.int8
        small = whole(*_SHAPE, low=-1, high=2)
        yield from expression(f"writes/{write.__name__}", write, small, small, over=over)
    for size in (17, 33, 65):  # one more than a vector holds
        kinds = dtypes.float32, dtypes.float16, dtypes.bfloat16, dtypes.int8
        yield from expression(f"writes/tail-{size}", middle_row, whole(3, size, low=1), over=kinds)
    for step in (new_inputs, accumulator, swapped_state, written_argument, long_chain):
        for mode, name in ((1, "graph"), (2, "launches")):
            yield Case(f"writes/jit/{step.__name__}/{name}", _replayed(step, mode))
    yield from plain(
        "writes/jit", result_fed_back, key_value_cache, random_draws, index_out_of_range
    )


def earlier_reader(a: Any, b: Any) -> Any:
    before = a.T * 2
    a += b
    return before, a


def through_views(a: Any, b: Any) -> Any:
    row, column = a[3], a.T[5]
    a.flip(0)[::2, 1:] = b[:10, 1:]
    column += 1
    return row, a


def shifted(a: Any, b: Any) -> Any:
    a[1:] = a[:-1]
    b[:, :-1] += b[:, 1:]
    return a, b


def from_own_product(a: Any, b: Any) -> Any:
    return a.assign(a @ b + a)


def rotation(a: Any, b: Any) -> Any:
    kept = a.clone()
    a.assign(b)
    b.assign(kept.T)
    return a, b


def one_row(a: Any, b: Any) -> Any:
    """The elements on both sides of a short write are left alone."""
    a.realize()[7:8] *= 3
    b.realize().flatten()[5:38] += 2
    return a, b


def middle_row(a: Any) -> Any:
    a[1:2] *= 3
    return a


def stencil(a: Any, b: Any) -> Any:
    for _ in range(3):
        a[1:-1, 1:-1] = a[:-2, 1:-1] - a[1:-1, 2:] + b[1:-1, 1:-1]
    return a


def new_inputs(state: list[Any], x: Any) -> Any:
    return (x @ state[0]).relu() @ state[1], x.sum(0)


def accumulator(state: list[Any], x: Any) -> Any:
    before = state[0].sum(1)
    state[0] += x @ state[1]
    return before


def swapped_state(state: list[Any], x: Any) -> Any:
    first, second = state[1].T + x, state[0] - 1
    return state[0].assign(first).max(0) + state[1].assign(second).min(1)


def written_argument(state: list[Any], x: Any) -> Any:
    x[2:5] = (x @ state[0])[:3]
    return x + 1


def long_chain(state: list[Any], x: Any) -> Any:
    """Temporaries share memory, so each launch must wait for those that still read it."""
    for _ in range(12):
        x = (x.T + state[0]).contiguous() - x.max(0)
    return x


def _replayed(step: Expression, mode: int) -> Callable[[Random], None]:
    """Nothing is read until the last call, so results must outlast later replays."""

    def run(random: Random) -> None:
        first, second, *inputs = whole(2 + _CALLS, *_SHAPE)(random, dtypes.float32)

        def results(make: Callable[[Any], Any], record: Callable[[Any], Any]) -> list[Any]:
            state, given = [make(first), make(second)], [make(each) for each in inputs]
            function = record(lambda x: step(state, x))
            return [*(each for x in given for each in as_list(function(x))), *given, *state]

        with Context(JIT=mode):
            agree(
                results(Tensor, TinyJit), results(Array.of, lambda function: function), exact=True
            )

    return run


def result_fed_back(random: Random) -> None:
    def step(x: Any) -> Any:
        return (x.T + x.max(1)).contiguous().flip(0) - x

    values, recorded = whole(*_SHAPE)(random, dtypes.int32), TinyJit(step)
    x, expected = feed(values), Array.of(values)
    for _ in range(_CALLS):
        x, expected = recorded(x), step(expected)
    agree(x, expected)


def key_value_cache(random: Random) -> None:
    """One recording serves every position."""

    def step(cache: Any, position: Any, x: Any) -> Any:
        cache[position : position + 1].assign(x)
        seen = cache[: position + 1]
        return (x @ seen.T).softmax() @ seen

    empty, recorded = np.zeros((9, 24), np.float32), TinyJit(step)
    cache, expected = feed(empty), Array.of(empty)
    for position, x in enumerate(normal(9, 1, 24, deviation=0.3)(random, dtypes.float32)):
        got = recorded(cache, Variable("position", 0, 8).bind(position), feed(x))
        agree(got, step(expected, position, Array.of(x)), when=f" at position {position}")
    agree(cache, expected, exact=True)


def random_draws(random: Random) -> None:
    def draws(function: Callable[[Tensor], Tensor]) -> Sequence[Any]:
        Tensor.manual_seed(7)
        return [function(Tensor([1.0])).tolist() for _ in range(_CALLS)]

    def step(x: Tensor) -> Tensor:
        return Tensor.rand(5) * x

    got, expected = draws(TinyJit(step)), draws(step)
    require(got == expected, f"replays drew {got}, and plain calls {expected}")
    require(len({tuple(each) for each in got}) == _CALLS, f"draws repeat: {got}")


def index_out_of_range(random: Random) -> None:
    """A kernel finds it, also in a replay. It touches no memory, and later calls are right."""

    def step(table: Tensor, rows: Tensor) -> Tensor:
        table[rows] = 1
        return table[rows]

    recorded, values = TinyJit(step), whole(*_SHAPE)(random, dtypes.int32)
    for last in (19, -1, 18, 2**31 - 1, -20, 0):
        table, rows = feed(values), (Tensor([3] * 299 + [last]) + 0).realize()
        expected, is_valid = values.copy(), -19 <= last < 19
        expected[[3, last] if is_valid else 3] = 1
        try:
            recorded(table, rows).numpy()
        except IndexError:
            require(not is_valid, f"row {last} of 19 was refused")
        else:
            require(is_valid, f"row {last} of 19 was no error")
        agree(table, Array.of(expected), exact=True)
