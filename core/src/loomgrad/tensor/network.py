"""The operations of neural networks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeVar

from loomgrad.dtype import DTypeLike, accumulator_of, dtypes, least_upper_dtype, least_upper_float
from loomgrad.errors import MismatchError
from loomgrad.tensor.losses import Losses
from loomgrad.uop import tensors
from loomgrad.uop.node import toposort
from loomgrad.uop.op import ELEMENTWISE, MOVEMENT
from loomgrad.uop.shapes import capacity

T = TypeVar("T", bound="NetworkOps")


class NetworkOps(Losses):
    def linear(
        self, weight: Self, bias: Self | None = None, dtype: DTypeLike | None = None
    ) -> Self:
        """`x @ weight + bias` for (in, out) weights. 1-D weights multiply elementwise.

        >>> Tensor([1, 2]).linear(Tensor([[1, 0], [1, 1]]), Tensor([10, 20])).tolist()
        [13, 22]
        """
        if weight.ndim == 1:
            weight = weight.unsqueeze(-1)
            return self.unsqueeze(-1)._sum_of_products(weight, [-1], dtype, bias)
        return self._dot(weight, dtype, bias)

    def sequential(self, ll: Iterable[Callable[[Any], Any]]) -> Self:
        """Applies each function to the result of the one before it.

        >>> Tensor([-1, 2]).sequential([Tensor.relu, Tensor.sum]).item()
        2
        """
        return functools.reduce(lambda x, layer: layer(x), ll, self)

    def batchnorm(
        self,
        weight: Self | None,
        bias: Self | None,
        mean: Self,
        invstd: Self,
        axis: int | Sequence[int] = 1,
    ) -> Self:
        """`(x - mean) * invstd * weight + bias`, where all four run along `axis`.

        >>> Tensor([[3.0, 8.0]]).batchnorm(None, None, Tensor([1, 2]), Tensor([0.5, 0.5])).tolist()
        [[1.0, 3.0]]
        """
        axes = self._axes(axis)
        shape = [size if each in axes else 1 for each, size in enumerate(self.shape)]
        given = [each for each in (weight, bias, mean, invstd) if each is not None]
        dtype = least_upper_float(least_upper_dtype(*(each.dtype for each in (self, *given))))

        def spread(x: Self) -> Self:
            return (x if x.ndim == self.ndim else x.reshape(shape))._as_float()

        scale = spread(invstd) if weight is None else spread(invstd) * spread(weight)
        result = (self._as_float() - spread(mean)) * scale
        return (result if bias is None else result + spread(bias)).cast(dtype)

    def dropout(self, p: float = 0.5) -> Self:
        """In training, zeroes each element with probability `p` and scales up the others.

        >>> Tensor.manual_seed(42)
        >>> with Tensor.train():
        ...     Tensor.ones(4).dropout().tolist()
        [0.0, 2.0, 2.0, 2.0]
        """
        if not 0 <= p <= 1:
            raise ValueError(f"dropout's p must be from 0 to 1, not {p}")
        if not self.training or p == 0:
            return self.clone()
        if p == 1:
            return self.zeros_like(dtype=dtypes.bool, requires_grad=False).where(self, 0)
        draws = self._draws(self.shape, device=self.device, contiguous=False, requires_grad=False)
        return (draws >= p).contiguous().where(self._as_float() / (1 - p), 0)._rounded_like(self)

    def scaled_dot_product_attention(
        self,
        key: Self,
        value: Self,
        attn_mask: Self | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        enable_gqa: bool = False,
    ) -> Self:
        """`softmax(query @ keyᵀ / sqrt(width) + mask) @ value`, over the last two axes.

        A bool or integer mask is nonzero where a query may attend, and a float mask is added.
        A query that may attend to nothing gives zeros. With `enable_gqa`, each head of `key` and
        `value`, on axis -3, serves a run of query heads.

        >>> query, key = Tensor.zeros(2, 4), Tensor.zeros(2, 4)
        >>> query.scaled_dot_product_attention(key, Tensor([[2.0], [4.0]]), is_causal=True).tolist()
        [[2.0], [3.0]]
        """
        if is_causal and attn_mask is not None:
            raise RuntimeError("attention takes attn_mask or is_causal, not both")
        if attn_mask is not None and min(self.ndim, key.ndim, value.ndim) < 2:
            shapes = f"{self.shape}, {key.shape} and {value.shape}"
            raise MismatchError(f"masked attention needs matrices, not shapes {shapes}")
        if enable_gqa:
            key, value = key._for_heads_of(self), value._for_heads_of(self)
        dtype = least_upper_float(least_upper_dtype(self.dtype, key.dtype, value.dtype))
        scores = self.dot(key.transpose(-1, -2), accumulator_of(dtype))
        scores = scores * (1 / math.sqrt(max(self.shape[-1], 1)))
        if is_causal:
            scores = scores._derive((scores._above_diagonal() <= 0).where(scores._node, -math.inf))
        elif attn_mask is not None:
            scores, attends = _masked(scores, attn_mask)
        weights = scores.softmax(-1)
        weights = (weights.dropout(dropout_p) if dropout_p else weights).cast(dtype)
        result = weights.dot(value)
        if attn_mask is not None:
            # A row of -inf has NaN weights. Replacing its scores would keep the fused kernels from
            # skipping masked blocks, so the NaN is dropped from the result and from each gradient.
            result = attends.where(result, 0)
            result = result._with_gradient(_masked_gradient, weights, value.cast(dtype), attends)
        return result._with_gradient(_written_out, result)

    def _for_heads_of(self, query: Self) -> Self:
        if min(self.ndim, query.ndim) < 3 or query.shape[-3] % self.shape[-3]:
            raise MismatchError(f"the heads of {self.shape} cannot serve those of {query.shape}")
        return self.repeat_interleave(query.shape[-3] // self.shape[-3], -3)


def _masked(scores: T, mask: T) -> tuple[T, T]:
    """The masked scores, and a column that says whether each query may attend to any key."""
    if not mask.dtype.is_float:
        return mask.where(scores, -math.inf), mask.any(-1, keepdim=True)
    attends = mask.ne(-math.inf).any(-1, keepdim=True)
    return _gradient_only_where(attends, scores + mask), attends


def _gradient_only_where(kept: T, x: T) -> T:
    return x._with_gradient(lambda g, _, __, kept: (kept.where(g, 0), None), x, kept)


def _masked_gradient(g: T, _: T, weights: T, value: T, attends: T) -> tuple[T, T, None]:
    """The gradients of `weights @ value` in the rows that attend, in the axes of that product."""
    g = _gradient_only_where(attends, g).unsqueeze(-1)
    of_weights = g._sum_of_products(value.transpose(-1, -2).unsqueeze(-3), [-2])
    of_value = g._sum_of_products(attends.where(weights, 0).unsqueeze(-2), [-3])
    return _gradient_only_where(attends, of_weights), of_value.transpose(-1, -2), None


def _written_out(g: T, *_: T) -> tuple[T]:
    """A broadcast gradient, such as a sum's, gets a buffer: fused attention takes matrices."""
    (node,) = g._node.src
    steps = set(toposort([node], lambda each: each.op in ELEMENTWISE or each.op in MOVEMENT))
    leaves = {node, *[source for step in steps for source in step.src]} - steps
    if any(capacity(leaf.shape) >= capacity(g.shape) for leaf in leaves):
        return (g,)
    blank = tensors.empty(g.shape, g.dtype)
    return (g._derive(tensors.update(tensors.to_device(blank, g.device), blank, node)),)
