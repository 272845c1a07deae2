"""Attention, named and written by hand, which a target may run as one kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from loomgrad.backend import DType
from loomgrad_conformance.cases import FLOATS, Case, Expression, expression
from loomgrad_conformance.inputs import Input, Random, normal, weights, whole
from loomgrad_conformance.reference.tape import Values


def _operands(queries: int, keys: int, depth: int, width: int | None = None) -> list[Input]:
    return [(1, 2, queries, depth), (1, 2, keys, depth), (1, 2, keys, width or depth)]


def _attend(q: Any, k: Any, v: Any, mask: Any = None) -> Any:
    return q.scaled_dot_product_attention(k, v, mask)


def _causal(q: Any, k: Any, v: Any) -> Any:
    return q.scaled_dot_product_attention(k, v, is_causal=True)


def _grouped(q: Any, k: Any, v: Any) -> Any:
    return q.scaled_dot_product_attention(k, v, enable_gqa=True)


def _paged(q: Any, k: Any, v: Any, rows: Any) -> Any:
    return _grouped(q, k[rows].transpose(1, 2), v[rows].transpose(1, 2))


def _cache_rows(random: Random, _: DType) -> Values:
    return random.integers(0, 50, (3, 70)).astype(np.int32)


def _by_hand(q: Any, k: Any, v: Any) -> Any:
    return (q @ k.transpose(-1, -2) * 0.125).softmax() @ v


def _windowed(q: Any, k: Any, v: Any, everything: Any) -> Any:
    return _attend(q, k, v, everything.tril(2).triu(-40))


def _after_prefix(q: Any, k: Any, v: Any, everything: Any) -> Any:
    return _attend(q, k, v, everything.tril(128))


def _all_true(*shape: int) -> Input:
    return lambda _random, _dtype: np.ones(shape, bool)


def _projected(packed: Any, w: Any) -> Any:
    """The operands are strided views of one buffer, and the result is stored transposed."""
    q, k, v = (packed[:, :, at].transpose(1, 2) for at in range(3))
    return _causal(q, k, v).transpose(1, 2).reshape(2, 21, 48) @ w


def _late_keys(random: Random, _: DType) -> Values:
    """Whole blocks of leading keys are masked, so a running maximum starts at minus infinity."""
    return np.arange(150) >= random.integers(64, 149, (19, 1))


def _bias(random: Random, dtype: DType) -> Values:
    values = normal(2, 19, 37)(random, dtype)
    values[..., 1::3] = -math.inf
    return values


def cases() -> Iterator[Case]:
    def case(name: str, function: Expression, *inputs: Input, **options: Any) -> Iterator[Case]:
        options.setdefault("over", FLOATS[:3])
        return expression(f"fused/attention/{name}", function, *inputs, **options)

    yield from case("ragged", _attend, *_operands(19, 37, 24), over=FLOATS)
    yield from case("odd-depth", _attend, *_operands(35, 21, 7))
    yield from case("one-query", _attend, *_operands(1, 131, 64))
    yield from case("one-query-long", _attend, *_operands(1, 1103, 32), quick=False)
    yield from case("wide", _attend, *_operands(70, 96, 128), quick=False)
    yield from case("widest", _causal, *_operands(70, 70, 256), quick=False)
    yield from case("other-width", _attend, *_operands(33, 67, 32, 48))
    yield from case("causal", _causal, *_operands(37, 37, 16))
    yield from case("causal-aligned", _causal, *_operands(256, 256, 64), quick=False)
    yield from case("causal-ragged", _causal, *_operands(139, 139, 32), quick=False)
    yield from case("causal-more-keys", _causal, *_operands(19, 70, 16))
    yield from case("leading-keys-masked", _attend, *_operands(19, 150, 16), _late_keys)
    yield from case("additive-mask", _attend, *_operands(19, 37, 16), _bias)
    yield from case("grouped", _grouped, (2, 6, 19, 16), (2, 2, 23, 16), (2, 2, 23, 16))
    paged = (3, 8, 1, 32), (50, 2, 32), (50, 2, 32), _cache_rows
    yield from case("paged", _paged, *paged, over=FLOATS[:3:2], quick=False)
    yield from case("by-hand", _by_hand, *_operands(35, 67, 32))
    yield from case("projected", _projected, (2, 21, 3, 3, 16), weights(48, 24, terms=48))
    # Scores of over 100, whose exponentials overflow. Whole numbers keep the scores exact.
    large = whole(1, 2, 19, 16, low=5, high=7), whole(1, 2, 67, 16, low=5, high=7)
    yield from case("large-scores", _attend, *large, (1, 2, 67, 16), over=FLOATS[:1])

    def gradients(
        name: str, function: Expression, *inputs: Input, **options: Any
    ) -> Iterator[Case]:
        options.setdefault("over", FLOATS[::3])
        return case(f"gradients/{name}", function, *inputs, gradients=True, **options)

    yield from gradients("causal", _causal, *_operands(19, 23, 16))
    yield from gradients("causal-long", _causal, *_operands(139, 203, 40), quick=False)
    # Every query sees many keys, so that narrow floats' errors are of one size in all rows.
    for name, shape in ("aligned", (256, 384, 64)), ("ragged", (139, 267, 40)):
        yield from gradients(
            f"after-prefix-{name}",
            _after_prefix,
            *_operands(*shape),
            _all_true(*shape[:2]),
            over=FLOATS[:3],
            quick=False,
        )
    yield from gradients("by-hand", _by_hand, *_operands(35, 67, 32, 48), quick=False)
    yield from gradients(
        "window", _windowed, *_operands(150, 150, 16), _all_true(150, 150), quick=False
    )
    yield from gradients("masked", _attend, *_operands(19, 150, 16), _late_keys, quick=False)
    biased = *[(3, 2, 35, 16)] * 3, (1, 2, 35, 35)
    yield from gradients("bias", _attend, *biased, quick=False)
    yield from gradients("grouped", _grouped, (2, 6, 19, 16), *[(2, 2, 23, 16)] * 2, quick=False)
    yield from gradients("shared-keys", _attend, (2, 3, 19, 16), *[(2, 1, 23, 16)] * 2, quick=False)
    yield from gradients(
        "projected", _projected, (2, 21, 3, 3, 16), weights(48, 24, terms=48), quick=False
    )
