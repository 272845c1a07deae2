"""The operations of neural networks: norms, convolutions and attention."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from loomgrad import ops
from loomgrad.dtype import (
    DType,
    DTypeLike,
    accumulator_of,
    dtypes,
    least_upper_dtype,
    least_upper_float,
    to_dtype,
)
from loomgrad.errors import MismatchError
from loomgrad.ops import Operation
from loomgrad.ops.convolutions import Sliding, per_axis, windows
from loomgrad.ops.flash import scores_shape
from loomgrad.runtime.device import Device
from loomgrad.tensor.autocasting import narrowed
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.composites import composite
from loomgrad.tensor.methods.random import draw_state
from loomgrad.tensor.methods.reductions import Axes
from loomgrad.tensor.tracing import exceeds
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp
from loomgrad.uop.shapes import product, tidy

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


class Network(TensorBase):
    def linear(
        self: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: DTypeLike | None = None
    ) -> Tensor:
        """`x @ weight + bias` for (in, out) weights. 1-D weights multiply elementwise.

        >>> Tensor([1, 2]).linear(Tensor([[1, 0], [1, 1]]), Tensor([10, 20])).tolist()
        [13, 22]
        """
        x, weight, bias = narrowed(self, weight, bias)
        return x._linear(weight, bias, dtype)

    @composite
    def _linear(
        self: Tensor, weight: Tensor, bias: Tensor | None, dtype: DTypeLike | None
    ) -> Tensor:
        if weight.ndim == 1:
            weight = weight.unsqueeze(-1)
            return self.unsqueeze(-1)._sum_of_products(weight, [-1], dtype, bias)
        return self._dot(weight, dtype, bias)

    def sequential(self: Tensor, ll: Iterable[Callable[[Any], Any]]) -> Tensor:
        """Applies each function to the result of the one before it.

        >>> Tensor([-1, 2]).sequential([Tensor.relu, Tensor.sum]).item()
        2
        """
        return functools.reduce(lambda x, layer: layer(x), ll, self)

    def batchnorm(
        self: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        invstd: Tensor,
        axis: int | Sequence[int] = 1,
    ) -> Tensor:
        """`(x - mean) * invstd * weight + bias`, where all four run along `axis`.

        >>> Tensor([[3.0, 8.0]]).batchnorm(None, None, Tensor([1, 2]), Tensor([0.5, 0.5])).tolist()
        [[1.0, 3.0]]
        """
        axes = self._axes(axis)
        shape = [size if each in axes else 1 for each, size in enumerate(self.shape)]
        given = [each for each in (weight, bias, mean, invstd) if each is not None]
        dtype = least_upper_float(least_upper_dtype(*(each.dtype for each in (self, *given))))

        def spread(x: Tensor) -> Tensor:
            return (x if x.ndim == self.ndim else x.reshape(shape))._as_float()

        scale = spread(invstd) if weight is None else spread(invstd) * spread(weight)
        result = (self._as_float() - spread(mean)) * scale
        return (result if bias is None else result + spread(bias)).cast(dtype)

    def dropout(self: Tensor, p: float = 0.5) -> Tensor:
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
        self: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        enable_gqa: bool = False,
    ) -> Tensor:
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
        self, key, value = narrowed(self, key, value)
        if enable_gqa:
            key, value = key._for_heads_of(self), value._for_heads_of(self)
        dtype = least_upper_float(least_upper_dtype(self.dtype, key.dtype, value.dtype))
        mask = attn_mask if attn_mask is None or attn_mask.dtype.is_float else attn_mask.bool()
        drops = dropout_p and (self.training or not 0 <= dropout_p <= 1)
        is_unusual = drops and not (0 < dropout_p < 1 and dtypes.default_float <= dtypes.float32)
        if is_unusual or min(self.ndim, key.ndim, value.ndim) < 2:
            weights = self._attention_weights(key, mask, is_causal, dtype)
            return weights.dropout(dropout_p).cast(dtype).dot(value)
        if self.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
            shapes = f"{self.shape}, {key.shape} and {value.shape}"
            raise RuntimeError(f"cannot multiply attention's matrices of shapes {shapes}")
        q, k, v = (x._node if x.dtype.is_float else x._node.cast(dtype) for x in (self, key, value))
        given = None if mask is None else mask._node
        operands, attributes = ops.attention_arguments(q, k, v, given, is_causal)
        shape = scores_shape(operands[:2], (), operands[3:])
        if not drops or 0 in shape:
            return self._derive(ops.attention(*operands, **attributes)[0], key, value, mask)
        state = draw_state(Device[self.device].name, product(shape))
        like = tensors.full(shape, False, dtypes.bool, self.device)
        bits = ops.dropout_bits(like, *state, p=dropout_p)
        operands, attributes = ops.with_dropout(operands, attributes, bits, dropout_p)
        return self._derive(ops.dropout_attention(*operands, **attributes)[0], key, value, mask)

    def _attention_weights(
        self: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, dtype: DType
    ) -> Tensor:
        scores = self.dot(key.transpose(-1, -2), accumulator_of(dtype))
        scores = scores * (1 / math.sqrt(max(self.shape[-1], 1)))
        if is_causal:
            scores = scores._derive((scores._above_diagonal() <= 0).where(scores._node, -math.inf))
        if mask is None:
            return scores.softmax(-1)
        is_added = mask.dtype.is_float
        scores = scores + mask if is_added else mask.where(scores, -math.inf)
        attends = (mask.ne(-math.inf) if is_added else mask).any(-1, keepdim=True)
        return attends.where(attends.where(scores, 0).softmax(-1), 0)

    def _for_heads_of(self: Tensor, query: Tensor) -> Tensor:
        if min(self.ndim, query.ndim) < 3 or query.shape[-3] % self.shape[-3]:
            raise MismatchError(f"the heads of {self.shape} cannot serve those of {query.shape}")
        return self.repeat_interleave(query.shape[-3] // self.shape[-3], -3)

    def _normalized(
        self: Tensor, norm: Operation, axis: Axes, dtype: DTypeLike | None = None, **options: float
    ) -> Tensor:
        given = self if dtype is None else self.cast(dtype)
        result = least_upper_float(given.dtype)
        x = given._node.cast(accumulator_of(result))
        return self._derive(norm(x, axes=tuple(sorted(self._axes(axis))), **options).cast(result))

    def softmax(self: Tensor, axis: Axes = -1, dtype: DTypeLike | None = None) -> Tensor:
        """exp(x), scaled to sum to 1.

        >>> Tensor([7.0, 7.0]).softmax().tolist()
        [0.5, 0.5]
        """
        return self._normalized(ops.softmax, axis, dtype)

    def log_softmax(self: Tensor, axis: Axes = -1, dtype: DTypeLike | None = None) -> Tensor:
        """The logarithm of `softmax`, without its underflow.

        >>> Tensor([0.0, 500.0]).log_softmax().tolist()
        [-500.0, 0.0]
        """
        return self._normalized(ops.log_softmax, axis, dtype)

    def softmin(self: Tensor, axis: Axes = -1, dtype: DTypeLike | None = None) -> Tensor:
        """`softmax` of the negation.

        >>> Tensor([0.0, 500.0]).softmin().tolist()
        [1.0, 0.0]
        """
        return (-self.cast(least_upper_float(self.dtype))).softmax(axis, dtype)

    def normalize(self: Tensor, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Tensor:
        """Divided by the `p`-norm over `dim`, or by `eps` if that is larger.

        >>> Tensor([[1.0, 3.0]]).normalize(p=1).tolist()
        [[0.25, 0.75]]
        """
        x = self._as_float()
        return (x / x.norm(p, dim, keepdim=True).clamp(eps))._rounded_like(self)

    def _batch_norm(self: Tensor, weight: Tensor, bias: Tensor, axes: Axes, eps: float) -> Tensor:
        """`layernorm`, scaled and shifted by what is constant over `axes`."""
        dtype = least_upper_float(least_upper_dtype(self.dtype, weight.dtype, bias.dtype))
        nodes = [each._node.cast(accumulator_of(dtype)) for each in (self, weight, bias)]
        value = ops.batch_norm(*nodes, axes=self._axes(axes), eps=float(eps))
        return self._derive(value.cast(dtype), weight, bias)

    def layernorm(self: Tensor, axis: Axes = -1, eps: float = 1e-5) -> Tensor:
        """Zero mean and unit variance over `axis`, with no affine part.

        >>> Tensor([1.0, 5.0]).layernorm(eps=0).tolist()
        [-1.0, 1.0]
        """
        return self._normalized(ops.layer_norm, axis, eps=float(eps))

    def _check_windows(self: Tensor, sliding: Sliding) -> None:
        sizes = zip(self.shape[-len(sliding.size) :], sliding.padding, strict=False)
        padded = tuple(tidy(size + sum(ends)) for size, ends in sizes)
        if any(map(exceeds, sliding.spans, padded)):
            raise MismatchError(
                f"windows that span {sliding.spans} do not fit the padded sizes {padded}"
            )

    def _windows(self: Tensor, sliding: Sliding, fill: float = 0) -> Tensor:
        """Windows over the trailing axes: the shape ends with their positions, then their sizes."""
        self._check_windows(sliding)
        found = windows(self._node, sliding)
        if fill == 0 or not any(map(any, sliding.padding)):
            return self._derive(found)
        # Filled after the windows are cut, so that what overlapping ones share is this tensor.
        inside = tensors.full(self.shape[-len(sliding.size) :], True, dtypes.bool, self.device)
        return self._derive(windows(inside, sliding).where(found, fill))

    def _convolved(
        self: Tensor,
        convolve: Operation,
        weight: Tensor,
        bias: Tensor | None,
        dtype: DTypeLike | None,
        *others: UOp,
        **options: Any,
    ) -> Tensor:
        self, weight, bias = narrowed(self, weight, bias)
        common = least_upper_dtype(self.dtype, weight.dtype)
        result = common if dtype is None else to_dtype(dtype)
        nodes = (tensors.as_stored(each._node.cast(common)) for each in (self, weight))
        wide = accumulator_of(least_upper_dtype(common, result))
        total = self._derive(convolve(*nodes, *others, **options, dtype=wide), weight)
        offsets = None if bias is None else bias.reshape(total.shape[1], *(1,) * (self.ndim - 2))
        return total._biased(offsets, result, dtype)

    def _check_filters(
        self: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool
    ) -> None:
        fits = self.ndim == weight.ndim >= 3 and groups > 0 and weight.shape[0] % groups == 0
        if fits:
            outputs, inputs = (weight.shape[0], weight.shape[1] * groups)[
                :: -1 if transposed else 1
            ]
            fits = self.shape[1] == inputs and (bias is None or bias.numel() == outputs)
        if not fits:
            added = "" if bias is None else f" and bias {bias.shape}"
            raise MismatchError(
                f"cannot convolve {self.shape} with weights {weight.shape}{added}"
                f" in {groups} group(s)"
            )

    def conv2d(
        self: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        groups: int = 1,
        stride: Any = 1,
        dilation: Any = 1,
        padding: Any = 0,
        dtype: DTypeLike | None = None,
    ) -> Tensor:
        """Cross-correlates (batch, channels, ...) with (outputs, channels / groups, ...) weights.

        There may be any number of spatial axes. `padding` is an int, a number for each of them, or
        a flat list of (before, after) that starts at the last.

        >>> Tensor([[[1, 2, 3]]]).conv2d(Tensor([[[1, 10]]])).tolist()
        [[[21, 32]]]
        """
        self._check_filters(weight, bias, groups, transposed=False)
        sliding = Sliding.of(weight.shape[2:], stride, dilation, padding)
        self._check_windows(sliding)
        return self._convolved(ops.convolution, weight, bias, dtype, sliding=sliding, groups=groups)

    image_conv2d = conv2d

    def conv_transpose2d(
        self: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        groups: int = 1,
        stride: Any = 1,
        dilation: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
    ) -> Tensor:
        """The adjoint of `conv2d`, for (channels, outputs / groups, ...) weights.

        >>> Tensor([[[1, 2]]]).conv_transpose2d(Tensor([[[1, 10]]]), stride=2).tolist()
        [[[1, 10, 2, 20]]]
        """
        self._check_filters(weight, bias, groups, transposed=True)
        sliding = Sliding.of(weight.shape[2:], stride, dilation, padding)
        extra = per_axis(output_padding, self.ndim - 2, least=0)
        sizes = list(map(operator.add, sliding.input_sizes(self.shape[2:]), extra))
        if any(exceeds(1, size) for size in sizes):
            raise MismatchError(f"padding {padding} leaves nothing of the result for {self.shape}")
        # The output padding takes the place of padding that would have been cut off.
        ends = tuple((a, b - more) for (a, b), more in zip(sliding.padding, extra, strict=True))
        shape = self.shape[0], weight.shape[1] * groups, *map(tidy, sizes)
        like, sliding = tensors.empty(shape, self.dtype), sliding._replace(padding=ends)
        options: dict[str, Any] = {"sliding": sliding, "groups": groups}
        return self._convolved(ops.transposed_convolution, weight, bias, None, like, **options)
