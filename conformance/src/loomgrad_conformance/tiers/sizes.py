"""Kernels at symbolic sizes, which are tuned for a hint and must be right at any other value."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from loomgrad import Tensor, Variable
from loomgrad.backend import DType, dtypes, upper
from loomgrad_conformance.cases import FLOAT32, Case, Expression, as_list, expect
from loomgrad_conformance.inputs import Random, feed, flags, indices, normal
from loomgrad_conformance.reference import Array
from loomgrad_conformance.reference.tape import Values

N = -1  # stands in a shape for the symbolic size
_MIXED = (dtypes.float32, dtypes.float16)


def _hinted(hint: int, bound: int) -> Any:
    variable: Any = Variable("n", 2, bound)
    return variable.replace(arg=variable.arg._replace(hint=hint))


def _symbolic(values: Values, shape: Sequence[int], n: Any) -> Tensor:
    """A tensor whose buffer holds these values and no more."""
    axes = zip(shape, values.shape, strict=True)
    padded = np.pad(values, [(0, upper(n) - size if each == N else 0) for each, size in axes])
    part = feed(padded)[tuple(slice(n if each == N else None) for each in shape)]
    return part.contiguous().realize()


def _fixed(result: Tensor, shape: Sequence[int]) -> Tensor:
    whole = Tensor.zeros(*map(upper, result.shape), dtype=result.dtype).contiguous()
    whole[tuple(map(slice, result.shape))].assign(result)
    return Tensor(whole.numpy()[tuple(map(slice, shape))])


def _sized(
    name: str,
    function: Expression,
    *operands: tuple[Any, ...],
    hint: int = 32,
    bound: int = 136,
    over: Sequence[DType] = FLOAT32,
    gradients: bool = False,
    quick: bool = True,
) -> Iterator[Case]:
    """An operand is a shape, perhaps after a function that makes an input of a given shape."""

    def check(random: Random, dtype: DType, n: Any) -> None:
        references: list[Any] = []
        tensors: list[Any] = []
        for operand in operands:
            maker, shape = (operand[0], operand[1:]) if callable(operand[0]) else (normal, operand)
            values = maker(*(n.val if each == N else each for each in shape))(random, dtype)
            references.append(Array.of(values))
            tensors.append(_symbolic(values, shape, n))
        expected, got = (_results(function, each, gradients) for each in (references, tensors))
        Tensor.realize(*got)
        for number, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
            expect(f"result {number} at size {n.val}", _fixed(ours, theirs.shape), theirs)

    def case(dtype: DType) -> Case:
        def run(random: Random) -> None:
            for size in (2, hint // 2 + 3, hint, hint + 1, bound):
                check(random, dtype, _hinted(hint, bound).bind(size))

        return Case(f"sizes/{name}/{dtype.name}", run, (dtype,), quick and dtype is over[-1])

    return map(case, over)


def _results(function: Expression, operands: list[Any], gradients: bool) -> list[Any]:
    """With `gradients`, the last operand is the result's gradient."""
    if not gradients:
        return as_list(function(*operands))
    *given, seed = operands
    result = function(*given)
    return [result, *result.gradient(*(x for x in given if x.dtype.is_float), gradient=seed)]


def _small(*shape: int) -> Any:
    return normal(*shape, deviation=0.25)


def _positive(*shape: int) -> Any:
    return normal(*shape, mean=1)


def _tokens(*shape: int) -> Any:
    return indices(*shape, below=11)


def _padding_mask(*shape: int) -> Any:
    return lambda random, dtype: flags(*shape)(random, dtype) | (np.arange(shape[-1]) == 0)


def _attend(q: Any, k: Any, v: Any, mask: Any = None) -> Any:
    return q.scaled_dot_product_attention(k, v, mask)


def _causal(*packed: Any) -> Any:
    q, k, v = (each.transpose(1, 2) for each in packed)
    return q.scaled_dot_product_attention(k, v, is_causal=True).transpose(1, 2)


def _maps() -> Iterator[Case]:
    yield from _sized("map", lambda a, b: a * b + 1, (3, N), (3, N), over=_MIXED)
    yield from _sized("broadcast", lambda a, b, c: a * b + c, (3, N, 24), (N, 24), (3, 1, 1))
    yield from _sized("outer", lambda a, b: a * b, (N, 1), (N,))
    yield from _sized("transpose", lambda a: a.transpose(1, 2).contiguous(), (2, 40, N))
    yield from _sized("transpose-back", lambda a: a.transpose(1, 2).contiguous(), (2, N, 40))
    yield from _sized("coarsened", lambda a, b: a + b, (N, 5, 131), (131,), hint=128, quick=False)
    yield from _sized(
        "embedding", lambda w, at: w[at], (11, 24), (_tokens, 3, N), (3, N, 24), gradients=True
    )
    yield from _sized("scan", lambda a: a.cumsum(1), (_positive, 3, N))
    yield from _sized("scan-rows", lambda a: a.cumsum(1), (_positive, N, 20))
    long = {"hint": 8192, "bound": 20001, "over": (dtypes.int32,)}
    yield from _sized("scan-long", lambda a: a.cumsum(0), (N,), **long)  # type: ignore[arg-type]


def _reductions() -> Iterator[Case]:
    yield from _sized("sum-rows", lambda a: a.sum(1), (_positive, 7, N), over=_MIXED)
    yield from _sized("sum-columns", lambda a: a.sum((0, 1)), (_positive, 8, N, 24), hint=128)
    yield from _sized("sum-long", lambda a: a.sum(), (_positive, N), hint=1 << 15, bound=70001)
    yield from _sized("max-long", lambda a: a.max(1), (3, N), hint=1024, bound=3001)
    yield from _sized("softmax", lambda a: a.softmax(), (2, N, N), (2, N, N), gradients=True)
    yield from _sized(
        "layernorm", lambda a, w: a.layernorm() * w, (3, N, 40), (40,), (3, N, 40), gradients=True
    )
    yield from _sized(
        "variance", lambda a: a.var(), (_positive, N, 512), hint=1024, bound=1100, quick=False
    )


def _products() -> Iterator[Case]:
    operands = (2, N, 40), (_small, 24, 40), (_small, 2, N, 24)
    yield from _sized("linear", lambda x, w: x @ w.T, *operands, gradients=True, over=_MIXED)
    yield from _sized("scores", lambda q, k: q @ k.transpose(1, 2), (2, N, 24), (2, N, 24))
    yield from _sized("weighted", lambda p, v: p @ v, (2, N, N), (2, N, 24), over=_MIXED)
    yield from _sized("batches", lambda a, b: a @ b, (N, 17, 9), (N, 9, 18), hint=8, bound=21)
    yield from _sized(
        "split-k", lambda a, b: a.T @ b, (N, 24), (N, 40), hint=2048, bound=4501, over=_MIXED
    )
    yield from _sized(
        "convolution",
        lambda x, w: x.conv2d(w, padding=1),
        *[(N, 5, 6, 7), (8, 5, 3, 3), (N, 8, 6, 7)],
        hint=8,
        bound=19,
        gradients=True,
    )


def _attention() -> Iterator[Case]:
    masked = *[(2, 2, N, 16)] * 3, (_padding_mask, 2, 1, 1, N), (2, 2, N, 16)
    yield from _sized("attention-masked", _attend, *masked, gradients=True)
    yield from _sized("attention-causal", _causal, *[(2, N, 2, 16)] * 4, gradients=True)
    yield from _sized("attention", _attend, *[(1, 2, N, 16)] * 3, over=(dtypes.float16,))
    yield from _sized("attention-batches", _attend, *[(N, 1, 20, 16)] * 3, hint=4, bound=9)
    yield from _sized("few-queries", _attend, (2, N, 16), *[(2, 50, 16)] * 2, hint=4, bound=37)
    yield from _sized(
        "decoding", _attend, (2, 1, 64), *[(2, N, 64)] * 2, hint=1024, bound=2100, quick=False
    )


def cases() -> Iterator[Case]:
    for group in (_maps, _reductions, _products, _attention):
        yield from group()
