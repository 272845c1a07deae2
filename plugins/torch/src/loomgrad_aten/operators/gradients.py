"""ATen's backward operators as gradients of loomgrad's forward ones."""

from __future__ import annotations

from collections.abc import Callable

from loomgrad import Tensor


def vjp(function: Callable[..., Tensor], g: Tensor, *inputs: Tensor) -> list[Tensor]:
    """The gradients of `function` at `inputs`. Its result is computed only if they need it."""
    leaves = [each.detach().clone() for each in inputs]
    return function(*leaves).gradient(*leaves, gradient=g)
