"""The operations of neural networks: norms, convolutions and attention."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from loomgrad.dtype import (
    DType,
    DTypeLike,
    accumulator_of,
    dtypes,
    least_upper_dtype,
    least_upper_float,
)
from loomgrad.errors import MismatchError
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.methods.reductions import Axes
from loomgrad.tensor.tracing import exceeds
from loomgrad.uop import tensors
from loomgrad.uop.args import Window
from loomgrad.uop.graph import toposort
from loomgrad.uop.opcodes import ELEMENTWISE, MOVEMENT
from loomgrad.uop.shapes import capacity, product

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


class Sliding(NamedTuple):
    """How windows move over the trailing axes. `padding` has (before, after) for each."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @staticmethod
    def of(size: Sequence[int], stride: Any, dilation: Any, padding: Any) -> Sliding:
        """`padding` is an int, a number for each axis, or a flat list that starts at the last."""
        rank = len(size)
        amounts = list(padding) if isinstance(padding, Sequence) else [padding] * rank
        amounts = list(map(operator.index, amounts))
        if len(amounts) not in (rank, 2 * rank):
            raise ValueError(f"padding {padding} must have {rank} or {2 * rank} numbers")
        ends = (amounts, amounts) if len(amounts) == rank else (amounts[-2::-2], amounts[::-2])
        steps = [per_axis(each, rank) for each in (stride, dilation)]
        return Sliding(tuple(size), steps[0], steps[1], tuple(zip(*ends, strict=True)))

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple(
            (size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True)
        )

    def input_sizes(self, counts: Sequence[int]) -> tuple[int, ...]:
        """The least size of each axis that gives this many windows."""
        parts = zip(counts, self.stride, self.spans, self.padding, strict=True)
        return tuple((count - 1) * step + span - sum(ends) for count, step, span, ends in parts)


def per_axis(value: int | Sequence[int], rank: int, least: int = 1) -> tuple[int, ...]:
    values = tuple(map(operator.index, value if isinstance(value, Sequence) else [value] * rank))
    if len(values) != rank or any(each < least for each in values):
        raise MismatchError(f"expected {rank} numbers of at least {least}, not {value}")
    return values


class Network(TensorBase):
    def linear(
        self: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: DTypeLike | None = None
    ) -> Tensor:
        """`x @ weight + bias` for (in, out) weights. 1-D weights multiply elementwise.

        >>> Tensor([1, 2]).linear(Tensor([[1, 0], [1, 1]]), Tensor([10, 20])).tolist()
        [13, 22]
        """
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

    def _for_heads_of(self: Tensor, query: Tensor) -> Tensor:
        if min(self.ndim, query.ndim) < 3 or query.shape[-3] % self.shape[-3]:
            raise MismatchError(f"the heads of {self.shape} cannot serve those of {query.shape}")
        return self.repeat_interleave(query.shape[-3] // self.shape[-3], -3)

    def _below_max(
        self: Tensor, axis: Axes, dtype: DTypeLike | None
    ) -> tuple[Tensor, Tensor, DType]:
        """The float input, its distance below its maximum, and the dtype of the result."""
        given = self if dtype is None else self.cast(dtype)
        x = given._as_float()
        return x, x - x.detach().max(axis, keepdim=True), least_upper_float(given.dtype)

    def softmax(self: Tensor, axis: Axes = -1, dtype: DTypeLike | None = None) -> Tensor:
        """exp(x), scaled to sum to 1.

        >>> Tensor([7.0, 7.0]).softmax().tolist()
        [0.5, 0.5]
        """
        x, shifted, result = self._below_max(axis, dtype)
        powers = shifted.exp()
        value = powers * powers.sum(axis, keepdim=True).reciprocal()
        return value._with_gradient(_softmax_gradient, x, axis=axis).cast(result)

    def log_softmax(self: Tensor, axis: Axes = -1, dtype: DTypeLike | None = None) -> Tensor:
        """The logarithm of `softmax`, without its underflow.

        >>> Tensor([0.0, 500.0]).log_softmax().tolist()
        [-500.0, 0.0]
        """
        x, shifted, result = self._below_max(axis, dtype)
        value = shifted - shifted.exp().sum(axis, keepdim=True).log()
        return value._with_gradient(_log_softmax_gradient, x, axis=axis).cast(result)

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
        if p == 2:
            norm = x.square().sum(dim, keepdim=True)._root_of_sum()
        elif p == 0:
            norm = x.ne(0).sum(dim, keepdim=True, dtype=x.dtype)
        elif math.isinf(p):
            norm = x.abs().max(dim, keepdim=True) if p > 0 else x.abs().min(dim, keepdim=True)
        else:
            norm = x.abs().pow(p).sum(dim, keepdim=True).pow(1 / p)
        return (x / norm.clamp(eps))._rounded_like(self)

    def _standardized(self: Tensor, axis: Axes, eps: float) -> tuple[Tensor, Tensor]:
        """This float tensor with zero mean and unit variance, and the factor that scaled it."""
        centered = self - self.mean(axis, keepdim=True)
        scale = (centered.square().mean(axis, keepdim=True) + eps).rsqrt()
        return centered * scale, scale

    def _standardized_affine(
        self: Tensor, weight: Tensor, bias: Tensor, axes: Axes, eps: float
    ) -> Tensor:
        """`layernorm`, scaled and shifted by what is constant over `axes`, as in BatchNorm."""
        x, scale, shift = (each._as_float() for each in (self, weight, bias))
        value = x._standardized(axes, eps)[0] * scale + shift
        value = value._with_gradient(_affine_gradient, x, scale, shift, axes=axes, eps=eps)
        return value.cast(
            least_upper_float(least_upper_dtype(self.dtype, weight.dtype, bias.dtype))
        )

    def layernorm(self: Tensor, axis: Axes = -1, eps: float = 1e-5) -> Tensor:
        """Zero mean and unit variance over `axis`, with no affine part.

        >>> Tensor([1.0, 5.0]).layernorm(eps=0).tolist()
        [-1.0, 1.0]
        """
        x = self._as_float()
        value = x._standardized(axis, eps)[0]
        return value._with_gradient(_layernorm_gradient, x, axis=axis, eps=eps)._rounded_like(self)

    def _windows(self: Tensor, sliding: Sliding, fill: float = 0) -> Tensor:
        """Windows over the trailing axes: the shape ends with their positions, then their sizes."""
        first = self.ndim - len(sliding.size)
        x = self._pad_constant(((0, 0),) * first + sliding.padding)
        if any(
            exceeds(span, size) for size, span in zip(x.shape[first:], sliding.spans, strict=True)
        ):
            raise MismatchError(
                f"windows that span {sliding.spans} do not fit the padded shape {x.shape}"
            )
        for axis, window in enumerate(zip(*sliding[:3], strict=True), first):
            x = x._view(tensors.unfold, Window(axis, *window))
        if fill == 0 or not any(map(any, sliding.padding)):
            return x
        # Filled after the windows are cut, so that what overlapping ones share is this tensor.
        inside = self._of(tensors.full(self.shape[first:], True, dtypes.bool, self.device))
        return x._derive(inside._windows(sliding)._node.where(x._node, fill))

    def _patches(self: Tensor, sliding: Sliding, groups: int) -> Tensor:
        """The windows, as (batch, groups, 1, channels of a group, *positions, *sizes)."""
        return self._windows(sliding).unflatten(1, (groups, 1, self.shape[1] // groups))

    def _convolve(
        self: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        sliding: Sliding,
        groups: int,
        dtype: DTypeLike | None = None,
    ) -> Tensor:
        rank, (outputs, inputs) = len(sliding.size), weight.shape[:2]
        filters = weight.reshape(groups, outputs // groups, inputs, *(1,) * rank, *sliding.size)
        offsets = None if bias is None else bias.reshape(groups, outputs // groups, *(1,) * rank)
        patches = self._patches(sliding, groups)
        value = patches._sum_of_products(filters, [3, *range(-rank, 0)], dtype, offsets).flatten(
            1, 2
        )
        return value._with_rule(_convolution_gradient, self, weight, bias, sliding, groups)

    def _with_rule(
        self: Tensor,
        rule: Callable[..., tuple[Tensor, Tensor]],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        sliding: Sliding,
        groups: int,
    ) -> Tensor:
        """This convolution, with gradients for `x` and `weight` that are contractions too."""
        offsets = [] if bias is None else [bias.reshape(self.shape[1], *(1,) * len(sliding.size))]
        return self._with_gradient(
            lambda g, _, x, w, *b: (*rule(g, x, w, sliding, groups), *[g] * len(b)),
            x,
            weight,
            *offsets,
        )

    def _convolve_backwards(
        self: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        sliding: Sliding,
        groups: int,
        sizes: Sequence[int],
    ) -> Tensor:
        """The adjoint of `_convolve` for an input of these spatial sizes."""
        rank = len(sizes)
        swapped = weight.unflatten(0, (groups, weight.shape[0] // groups)).transpose(1, 2)
        if max(sliding.stride) > 1:
            value = self._spread_over_windows(swapped, bias, sliding, sizes)
        else:  # itself a convolution
            ends = zip(sliding.padding, sliding.spans, sizes, self.shape[2:], strict=True)
            padding = tuple(
                (span - 1 - before, size + before - have) for (before, _), span, size, have in ends
            )
            mirrored = swapped.flatten(0, 1).flip(list(range(2, 2 + rank)))
            value = self._convolve(mirrored, bias, sliding._replace(padding=padding), groups)
        return value._with_rule(_transposed_gradient, self, weight, bias, sliding, groups)

    def _spread_over_windows(
        self: Tensor, filters: Tensor, bias: Tensor | None, sliding: Sliding, sizes: Sequence[int]
    ) -> Tensor:
        """Multiplies out each window and adds up the overlaps, so that no zeros are multiplied.

        `filters` is (groups, outputs of a group, inputs of a group, *taps).
        """
        rank, (groups, outputs, inputs) = len(sizes), filters.shape[:3]
        given = [each.dtype for each in (self, filters, bias) if each is not None]
        dtype, ones = least_upper_dtype(*given), (1,) * rank
        x = self.reshape(self.shape[0], groups, 1, inputs, *ones, *self.shape[2:])
        taps = x._sum_of_products(
            filters.reshape(*filters.shape, *ones), [3], accumulator_of(dtype)
        )
        order = 0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank)
        node = taps.flatten(1, 2).permute(order)._node
        for axis in reversed(range(rank)):
            window = Window(2 + axis, *(each[axis] for each in sliding[:3]))
            node = tensors.fold(node, window, sizes[axis] + sum(sliding.padding[axis]))
        crops = [(-before, -after) for before, after in ((0, 0), (0, 0), *sliding.padding)]
        value = taps._derive(node)._pad_constant(crops)
        return (value if bias is None else value + bias.reshape(groups * outputs, *ones)).cast(
            dtype
        )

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
        return self._convolve(weight, bias, sliding, groups, dtype)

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
        return self._convolve_backwards(weight, bias, sliding._replace(padding=ends), groups, sizes)


def _masked(scores: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The masked scores, and a column that says whether each query may attend to any key."""
    if not mask.dtype.is_float:
        return mask.where(scores, -math.inf), mask.any(-1, keepdim=True)
    attends = mask.ne(-math.inf).any(-1, keepdim=True)
    return _gradient_only_where(attends, scores + mask), attends


def _gradient_only_where(kept: Tensor, x: Tensor) -> Tensor:
    return x._with_gradient(lambda g, _, __, kept: (kept.where(g, 0), None), x, kept)


def _masked_gradient(
    g: Tensor, _: Tensor, weights: Tensor, value: Tensor, attends: Tensor
) -> tuple[Tensor, Tensor, None]:
    """The gradients of `weights @ value` in the rows that attend, in the axes of that product."""
    g = _gradient_only_where(attends, g).unsqueeze(-1)
    of_weights = g._sum_of_products(value.transpose(-1, -2).unsqueeze(-3), [-2])
    of_value = g._sum_of_products(attends.where(weights, 0).unsqueeze(-2), [-3])
    return _gradient_only_where(attends, of_weights), of_value.transpose(-1, -2), None


def _written_out(g: Tensor, *_: Tensor) -> tuple[Tensor]:
    """A broadcast gradient, such as a sum's, gets a buffer: fused attention takes matrices."""
    (node,) = g._node.src
    steps = set(toposort([node], lambda each: each.op in ELEMENTWISE or each.op in MOVEMENT))
    leaves = {node, *[source for step in steps for source in step.src]} - steps
    if any(capacity(leaf.shape) >= capacity(g.shape) for leaf in leaves):
        return (g,)
    blank = tensors.empty(g.shape, g.dtype)
    return (g._derive(tensors.update(tensors.to_device(blank, g.device), blank, node)),)


def _softmax_gradient(g: Tensor, y: Tensor, _: Tensor, axis: Axes) -> tuple[Tensor]:
    return (y * (g - (g * y).sum(axis, keepdim=True)),)


def _log_softmax_gradient(g: Tensor, y: Tensor, _: Tensor, axis: Axes) -> tuple[Tensor]:
    return (g - y.exp() * g.sum(axis, keepdim=True),)


def _layernorm_gradient(g: Tensor, _: Tensor, x: Tensor, axis: Axes, eps: float) -> tuple[Tensor]:
    y, scale = x._standardized(axis, eps)
    return ((g - g.mean(axis, keepdim=True) - y * (g * y).mean(axis, keepdim=True)) * scale,)


def _affine_gradient(
    g: Tensor, _: Tensor, x: Tensor, weight: Tensor, __: Tensor, axes: Axes, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The sums that are the gradients of weight and bias serve for that of `x` too."""
    y, scale = x._standardized(axes, eps)
    of_weight, of_bias = (g * y).sum(axes, keepdim=True), g.sum(axes, keepdim=True)
    count = product(x.shape[axis] for axis in x._axes(axes))
    return (g - of_bias / count - y * (of_weight / count)) * (scale * weight), of_weight, of_bias


def _filter_gradient(g: Tensor, x: Tensor, sliding: Sliding, groups: int) -> Tensor:
    rank = len(sliding.size)
    per_patch = g.reshape(g.shape[0], groups, g.shape[1] // groups, 1, *g.shape[2:], *(1,) * rank)
    summed = [0, *range(4, 4 + rank)]
    return x._patches(sliding, groups)._sum_of_products(per_patch, summed).flatten(0, 1)


def _convolution_gradient(
    g: Tensor, x: Tensor, weight: Tensor, sliding: Sliding, groups: int
) -> tuple[Tensor, Tensor]:
    of_input = g._convolve_backwards(weight, None, sliding, groups, x.shape[2:])
    return of_input, _filter_gradient(g, x, sliding, groups)


def _transposed_gradient(
    g: Tensor, x: Tensor, weight: Tensor, sliding: Sliding, groups: int
) -> tuple[Tensor, Tensor]:
    return g._convolve(weight, None, sliding, groups), _filter_gradient(x, g, sliding, groups)
