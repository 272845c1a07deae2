"""Random programs whose arguments change size from call to call, with no `Variable` in them.

Their values are small whole numbers, so any order of summation gives the same result.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loomgrad import Context, Tensor, TinyJit
from loomgrad_conformance.cases import expect
from loomgrad_conformance.compare import WrongResultError
from loomgrad_conformance.inputs import feed
from loomgrad_conformance.reference import Array

_STATEMENTS, _CALLS, _MOST_ELEMENTS = 9, 6, 20_000
# `a` and `b` are earlier values, `i` and `j` axes of `a`, `n` its size on `i`, and `k` is 1 to 3.
_EXPRESSIONS = (
    "{a} + {b}",
    "{a} * {b}",
    "({a} > {b}).where({a}, {b} - 1)",
    "{a} @ {b}",
    "{a} @ {b}.transpose(-1, -2)",
    "{a}.transpose(-1, -2) @ {b}",
    "{a}.sum({i})",
    "{a} - {a}.sum({i}, keepdim=True)",
    "{a} * ({a} == {a}.max({i}, keepdim=True))",
    "{a}.cumsum({i})",
    "{a}.sort({i})[0].detach()",
    "{a}.transpose({i}, {j})",
    "{a}.flip({i})",
    "{a}.roll({k}, {i})",
    "{a}.tril({n} - {a}.shape[{j}])",
    "{a}.unsqueeze({i})",
    "{a}.flatten({i})",
    "{a}.reshape(-1, {n})",
    "{a}.reshape({n}, -1)",
    "{a}.flatten({i}).flip(-1).reshape({a}.shape)",
    "{a}.unfold({i}, 2, {k}).sum(-1)",
    "{a}.cat({b}, dim={i})",
    "{a}.cat({a} * 2, dim={i})",
    "{a}.pad([({k}, {n} % 3) if at == {i} else (0, 0) for at in range(len({a}.shape))])",
    "{a}[{before}{k}:]",
    "{a}[{before}:-{k}]",
    "{a}[{before}::{k}]",
    "{a}[{before}::-2]",
    "{a}[{before}{n} // 2 :]",
    "{a}[{before}:6]",
    "{a}[{before}-1]",
    "{a}[{before}: {b}.shape[0]]",
    "{a} + ({n} - 2 * {k})",
    "{a} * 2 if {n} > 7 else {a} - 1",
    "-{a} if {n} % 2 or {n} == {b}.shape[-1] else {a}",
    "{a}.transpose({i}, -1) + kind.arange(0, {n})",
    "{a}.reshape(1, 1, -1, {n}).conv2d(kind.full((2, 1, 2, 2), 1.0), stride={k}, padding=1)",
)


def _shapes(chance: random.Random) -> list[list[tuple[int, ...]]]:
    """For each call, those of the arguments. Two axes may change apart, or stay, or be 1."""
    lengths = [
        [chance.choice((1, 2, 3, 4, 5, 8, 9, 16, 17, 33)) if varies else 4 for _ in range(_CALLS)]
        for varies in (True, chance.random() < 0.5)
    ]
    if chance.random() < 0.7:
        lengths = [[max(size, 2) + 3 for size in each] for each in lengths]
    width = chance.choice((3, 4, 8))
    return [[(width, width), (n, width), (m, n, width)] for n, m in zip(*lengths, strict=True)]


def _generate(chance: random.Random, calls: Sequence[Sequence[Array]]) -> str:
    """Keeps the statements that the reference accepts in every call."""
    scopes: list[dict[str, Any]] = [
        {"kind": Array, **{f"v{at}": x for at, x in enumerate(each)}} for each in calls
    ]
    lines, count = ["def f(kind, v0, v1, v2):"], 3
    while count < 3 + _STATEMENTS:
        a, b = (f"v{max(chance.randrange(count) for _ in range(tries))}" for tries in (2, 1))
        i, j = (chance.randrange(max(len(scopes[0][a].shape), 1)) for _ in range(2))
        fields = {"a": a, "b": b, "i": i, "j": j, "k": chance.randint(1, 3)}
        text = chance.choice(_EXPRESSIONS).format(**fields, n=f"{a}.shape[{i}]", before=":, " * i)
        try:
            values = [eval(text, dict(scope)) for scope in scopes]
        except (ValueError, IndexError, TypeError):
            continue
        arrays = [each.numpy() for each in values]
        if all(
            0 < x.size < _MOST_ELEMENTS and 0 < x.ndim < 5 and abs(x).max() < 200 for x in arrays
        ):
            for scope, value in zip(scopes, values, strict=True):
                scope[f"v{count}"] = value
            lines.append(f"    v{count} = {text}")
            count += 1
    last = [f"v{at}" for at in range(count - 3, count)]
    lines.append(f"    total = {' + '.join(f'{each}.sum()' for each in last)}")
    return "\n".join([*lines, f"    return {', '.join(last)}, *total.gradient(v0, v1, v2)"])


def check_seed(seed: int) -> None:
    """Runs a seed's program plainly and under TinyJit. A failure shows it."""
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    calls = [
        [numbers.integers(-2, 3, shape).astype(np.float32) for shape in shapes]
        for shapes in _shapes(chance)
    ]
    text = _generate(chance, [list(map(Array.of, each)) for each in calls])
    exec(text, scope := dict[str, Callable[..., Any]]())
    with Context(DYNAMIC=1):
        for name, function in ("plainly", scope["f"]), ("under TinyJit", TinyJit(scope["f"])):
            for number, arrays in enumerate(calls):
                try:
                    found = function(Tensor, *map(feed, arrays))
                    Tensor.realize(*found)
                    for at, expected in enumerate(scope["f"](Array, *map(Array.of, arrays))):
                        expect(f"result {at}", found[at], expected)
                except Exception as error:
                    shapes = [[x.shape for x in each] for each in calls[: number + 1]]
                    message = f"{error!r}\nrun {name} on shapes {shapes}:\n{text}"
                    raise WrongResultError(message) from error
