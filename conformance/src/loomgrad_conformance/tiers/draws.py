"""Normal draws and attention's dropout, which must follow from the device's own uniform draws."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from loomgrad import Tensor
from loomgrad.backend import DType, dtypes
from loomgrad_conformance.cases import Case, agree
from loomgrad_conformance.inputs import Random, feed, normal
from loomgrad_conformance.reference import Array
from loomgrad_conformance.reference.tape import Values

_DROPPED = 0.25


def _next_draws(seed: int, *shape: int) -> Values:
    """What the stream gives next, once it has that seed."""
    Tensor.manual_seed(seed)
    found: Values = Tensor.rand(*shape, dtype=dtypes.float32).numpy()
    Tensor.manual_seed(seed)
    return found


def _normals(_: Random) -> None:
    u, v = _next_draws(5, 2, 50_021).astype(np.float64)
    expected = np.cos(math.tau * u) * np.sqrt(-2 * np.log1p(-v))
    agree(Tensor.randn(len(u), dtype=dtypes.float32), Array.of(expected.astype(np.float32)))


def _dropout(queries: int, keys: int, is_causal: bool, dtype: DType, random: Random) -> None:
    *arrays, seed = (normal(2, size, 64)(random, dtype) for size in (queries, keys, keys, queries))
    references: list[Any] = [Array.of(each) for each in arrays]
    q, k, v = references
    scores = q.cast(dtypes.float32) @ k.cast(dtypes.float32).transpose(-1, -2) * 0.125
    seen: Any = Array.of(np.tri(queries, keys, 0 if is_causal else keys, dtype=bool))
    kept: Any = Array.of(_next_draws(6, 2, queries, keys) >= _DROPPED)
    weights = kept.where(seen.where(scores, -math.inf).softmax() * (1 / (1 - _DROPPED)), 0)
    expected = (weights @ v.cast(dtypes.float32)).cast(dtype)
    q, k, v = given = [feed(each) for each in arrays]
    with Tensor.train():
        got = q.scaled_dot_product_attention(k, v, dropout_p=_DROPPED, is_causal=is_causal)
    agree(
        [got, *got.gradient(*given, gradient=feed(seed))],
        [expected, *expected.gradient(*references, gradient=Array.of(seed))],
    )


def cases() -> Iterator[Case]:
    yield Case("fused/draws/normals", _normals)
    for name, sizes, dtype in (
        ("causal", (150, 150, True), dtypes.float32),
        ("ragged", (45, 300, False), dtypes.float32),
        ("ragged", (45, 300, False), dtypes.bfloat16),
        ("aligned", (256, 256, False), dtypes.float16),
    ):
        run = functools.partial(_dropout, *sizes, dtype)
        yield Case(f"fused/draws/dropout-{name}/{dtype.name}", run, (dtype,), name == "ragged")
