"""The operations of neural networks."""

from __future__ import annotations

from typing import Self

from loomgrad.dtype import DTypeLike
from loomgrad.tensor.products import Products


class NetworkOps(Products):
    def linear(
        self, weight: Self, bias: Self | None = None, dtype: DTypeLike | None = None
    ) -> Self:
        """`x @ weight + bias` for (in, out) weights. 1-D weights multiply elementwise."""
        result = self * weight if weight.ndim == 1 else self.dot(weight, dtype)
        return result if bias is None else result + bias
