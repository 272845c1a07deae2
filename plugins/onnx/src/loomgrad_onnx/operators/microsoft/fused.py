"""Norms, embeddings, activations and products, each with the steps around it."""

from typing import Literal, TypeAlias

from loomgrad import Tensor, dtypes
from loomgrad_onnx.operators.convolution import AutoPad, convolve
from loomgrad_onnx.operators.network import layer_norm
from loomgrad_onnx.operators.products import gemm
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import dtype_of, from_start, widened

Activation: TypeAlias = Literal["", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Clip"]


def added(x: Tensor, *others: Tensor | None) -> Tensor:
    """The sum of those that are given, in float32 at least."""
    return sum((each for each in others if each is not None), widened(x))


def check_together(**inputs: Tensor | None) -> None:
    if len({each is None for each in inputs.values()}) > 1:
        raise ValueError(f"{' and '.join(inputs)} must be given together")


@implements("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return added(x, bias).gelu("none").cast(x.dtype)


@implements("com.microsoft.FastGelu")
def tanh_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return added(x, bias).gelu("tanh").cast(x.dtype)


@implements("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return (x * (widened(x) * alpha).sigmoid()).cast(x.dtype)


@implements("SimplifiedLayerNormalization")  # which it puts in the standard's domain
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    axes = tuple(range(from_start(axis, x.ndim), x.ndim))
    factor = (widened(x).square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return (x * factor * scale).cast(scale.dtype), factor.cast(dtype_of(stash_type))


@implements("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = added(x, bias, skip)
    y, mean, factor = layer_norm(total, gamma, beta, epsilon=epsilon, outputs=3)
    return y.cast(x.dtype), mean, factor, total.cast(x.dtype)


@implements("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = added(x, bias, skip)
    y, factor = rms_norm(total, gamma, epsilon=epsilon)
    return y, factor.zeros_like(), factor, total.cast(x.dtype)


@implements("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised embeddings, each sequence's length, and the embeddings before the norm."""
    check_together(segment_ids=segment_ids, segment_embedding=segments)
    places = positions[Tensor.arange(ids.shape[1]) if position_ids is None else position_ids]
    total = added(words[ids], places, None if segments is None else segments[segment_ids])
    y = total.layernorm(-1, epsilon) * gamma + beta
    lengths = (ids.zeros_like() if mask is None else mask == 1).sum(1).cast(dtypes.int32)
    return y.cast(words.dtype), lengths, total.cast(words.dtype)


@implements("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, batch_is_inside: int, is_transposed: int) -> Tensor:
        if batch_is_inside:
            x = x.permute(*range(1, x.ndim - 1), 0, x.ndim - 1)
        return x.transpose(-1, -2) if is_transposed and x.ndim > 1 else x

    left, right = arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)
    return (left.dot(right, widened(a).dtype) * alpha).cast(a.dtype)


def _activated(x: Tensor, activation: Activation, parameters: list[float]) -> Tensor:
    match activation, parameters:
        case "", _:
            return x
        case "Relu" | "Tanh" | "Sigmoid", _:
            return {"Relu": x.relu, "Tanh": x.tanh, "Sigmoid": x.sigmoid}[activation]()
        case "LeakyRelu", [slope, *_]:
            return x.leaky_relu(slope)
        case "HardSigmoid", [slope, offset]:
            return (x * slope + offset).clamp(0, 1)
        case "Clip", [low, high]:
            return x.clamp(low, high)
    raise ValueError(f"the activation {activation} cannot have the parameters {parameters}")


@implements("com.microsoft.FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: Activation,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = [each for each in (activation_alpha, activation_beta) if each is not None]
    return _activated(product, activation, given)


@implements("com.microsoft.FusedConv")
def fused_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: Activation = "",
    activation_params: list[float] | None = None,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    operands = x, weight, bias
    y = convolve(
        *operands, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )
    return _activated(added(y, residual), activation, activation_params or []).cast(x.dtype)
