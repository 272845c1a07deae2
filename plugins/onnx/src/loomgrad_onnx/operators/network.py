"""Softmax, normalisation and dropout."""

from typing import Literal

from loomgrad import Tensor, dtypes
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import Value, along, dtype_of, from_start, to_array, widened

implements("Softmax", since=13)(Tensor.softmax)


@implements("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    """The largest term stays out of the sum, so that a result near 0 keeps its digits."""
    shifted = widened(x) - x.max(axis, keepdim=True)
    top = shifted == 0
    others = top.where(0, shifted.exp()).sum(axis, keepdim=True) + (top.sum(axis, keepdim=True) - 1)
    return (shifted - others.log1p()).cast(x.dtype)


@implements("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    places = along(Tensor.arange(x.shape[axis]), axis, x.ndim)
    return (places == x.argmax(axis, keepdim=True)).cast(x.dtype)


@implements("Softmax")
def flat_softmax(x: Tensor, *, axis: int = 1) -> Tensor:
    """Before opset 13, these three act on all the axes from `axis` on."""
    return x.flatten(axis).softmax().reshape(x.shape)


@implements("LogSoftmax")
def flat_log_softmax(x: Tensor, *, axis: int = 1) -> Tensor:
    return log_softmax(x.flatten(axis)).reshape(x.shape)


@implements("Hardmax")
def flat_hardmax(x: Tensor, *, axis: int = 1) -> Tensor:
    return hardmax(x.flatten(axis)).reshape(x.shape)


@implements("BatchNormalization", since=7)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: int = 0,
) -> Tensor | tuple[Tensor, ...]:
    axis = min(1, x.ndim - 1)
    if not training_mode:
        return x.batchnorm(scale, bias, mean, (widened(variance) + epsilon).rsqrt(), axis).cast(
            x.dtype
        )
    others = [each for each in range(x.ndim) if each != axis]
    batch_variance, batch_mean = widened(x).var_mean(others, correction=0)
    return (
        x.batchnorm(scale, bias, batch_mean, (batch_variance + epsilon).rsqrt(), axis).cast(
            x.dtype
        ),
        batch_mean.lerp(mean, momentum).cast(mean.dtype),
        batch_variance.lerp(variance, momentum).cast(variance.dtype),
    )


@implements("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    normal = widened(x).layernorm(tuple(range(2, x.ndim)), epsilon)
    return (normal * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)).cast(x.dtype)


@implements("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Tensor | tuple[Tensor, ...]:
    """The standard's own body takes the variance as E[x²] - E[x]², which loses digits."""
    axes = tuple(range(from_start(axis, x.ndim), x.ndim))
    y = widened(x).layernorm(axes, epsilon) * scale
    y = (y if bias is None else y + bias).cast(x.dtype)
    if outputs == 1:
        return y
    variance, mean = widened(x).var_mean(axes, keepdim=True, correction=0)
    return (
        y,
        mean.cast(dtype_of(stash_type)),
        (variance + epsilon).rsqrt().cast(dtype_of(stash_type)),
    )


@implements("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = widened(x).abs().pow(p).sum(axis, keepdim=True).pow(1 / p)
    return (norm == 0).where(0, x / norm).cast(x.dtype)


@implements("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    padding = [((size - 1) // 2, size // 2) if axis == 1 else None for axis in range(x.ndim)]
    energy = widened(x).square().pad(padding).unfold(1, size, 1).mean(-1)
    return (x / (bias + alpha * energy).pow(beta)).cast(x.dtype)


@implements("Dropout", since=7)
def dropout(
    x: Tensor, ratio: Value = None, training: bool = False, *, seed: int | None = None
) -> tuple[Tensor, Tensor]:
    chance = 0.0 if not training else 0.5 if ratio is None else float(to_array(ratio).item())
    if not chance:
        return x, x.ones_like(dtype=dtypes.bool)
    if seed is not None:
        raise NotImplementedError("a node's own seed is not supported: use Tensor.manual_seed")
    kept = Tensor.rand(x.shape, dtype=dtypes.float32) >= chance
    return kept.where(widened(x) / (1 - chance), 0).cast(x.dtype), kept
