"""Linear quantisation, and products of quantised tensors."""

from typing import NamedTuple

from loomgrad import Device, Tensor, dtypes
from loomgrad_onnx.operators.casts import converted
from loomgrad_onnx.operators.convolution import AutoPad, convolve
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import along, dtype_of, widened

_SEVEN_BITS = 64  # the largest magnitude that `reduce_range` leaves


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point for all of `x`, each slice or each block, shaped to broadcast."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.repeat_interleave(block_size, axis).shrink_to(x.shape)
    return along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter


def _centered(x: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    return x.int() if zero_point is None else x.int() - _spread(zero_point, x, axis).int()


def _quantized(steps: Tensor, zero_point: Tensor, saturate: int = 1) -> Tensor:
    dtype = zero_point.dtype
    if dtype.is_float:
        return converted(widened(steps) + zero_point.float(), dtype, saturate)
    return (widened(steps).round() + zero_point.float()).clamp(dtype.min, dtype.max).cast(dtype)


@implements("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    if zero_point is None:
        zero_point = Tensor.zeros(
            (), dtype=dtype_of(output_dtype) if output_dtype else dtypes.uint8
        )
    within = (
        dtype_of(precision)
        if precision
        else scale.dtype
        if scale.dtype.is_float
        else dtypes.float32
    )
    steps = x.cast(within) / _spread(scale, x, axis, block_size).cast(within)
    return _quantized(steps, _spread(zero_point, x, axis, block_size), saturate)


@implements("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = x.float()
    if zero_point is not None:
        steps = steps - _spread(zero_point, x, axis, block_size).float()
    values = steps * _spread(scale, x, axis, block_size)
    return values.cast(dtype_of(output_dtype) if output_dtype else scale.dtype)


@implements("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The standard's own body divides by zero where all of `x` is zero."""
    x = x.contiguous()  # for two passes, which would each compute an activation again
    low, high = x.min().minimum(0), x.max().maximum(0)
    scale = (high == low).where(1, (high - low) / 255)
    zero_point = (-low / scale).round().clamp(0, 255).cast(dtypes.uint8)
    return _quantized(x / scale, zero_point), scale, zero_point


class StoredMatrix(NamedTuple):
    """What is found once of a stored integer matrix, where each call would read it again."""

    column_sums: Tensor
    has_seven_bits: bool

    @staticmethod
    def of(b: Tensor) -> "StoredMatrix":
        is_narrow = b.dtype == dtypes.int8 and bool((b.int().abs() <= _SEVEN_BITS).all().item())
        return StoredMatrix(_sum_columns(b).realize(), is_narrow)


def _sum_columns(b: Tensor) -> Tensor:
    return b.int().sum(-2, keepdim=True)


@implements("MatMulInteger")
def integer_matmul(
    a: Tensor,
    b: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    *,
    stored: StoredMatrix | None = None,
) -> Tensor:
    """Multiplies the bytes as they are, for dot instructions, and takes off the zero points after.

    (a - p)(b - q) = ab - p Σb - (Σa - kp) q, which holds in wrapping arithmetic too.
    """
    if a.ndim == 1:
        return integer_matmul(a[None], b, a_zero, b_zero).squeeze(-1 if b.ndim == 1 else -2)
    if b.ndim == 1:
        return integer_matmul(a, b[:, None], a_zero, b_zero).squeeze(-1)
    if stored and stored.has_seven_bits and Device[b.device].target.packs_weights:
        b = b.maximum(-_SEVEN_BITS).minimum(_SEVEN_BITS)  # known bounds allow quicker instructions
    product, row_sums = a.dot(b, dtypes.int32), a.int().sum(-1, keepdim=True)
    if a_zero is not None:
        offset = _spread(a_zero, a, -2).int()
        product = product - offset * (stored.column_sums if stored else _sum_columns(b))
        row_sums = row_sums - offset * a.shape[-1]
    return product if b_zero is None else product - row_sums * _spread(b_zero, b, -1).int()


@implements("QLinearMatMul")
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    if a.dtype.is_float or b.dtype.is_float:
        raise NotImplementedError("float8 operands are not supported")
    factor = _spread(a_scale, a, -2).float() * _spread(b_scale, b, -1).float()
    product = integer_matmul(a, b, a_zero, b_zero)
    return _quantized(product * (factor / _spread(scale, product, -2)), _spread(zero, product, -2))


@implements("ConvInteger")
def integer_convolution(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    operands = _centered(x, x_zero, 1), _centered(weight, weight_zero, 0)
    return convolve(
        *operands, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )


@implements("QLinearConv")
def quantized_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    operands = _centered(x, x_zero, 1), _centered(weight, weight_zero, 0), bias
    total = convolve(
        *operands, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )
    return _quantized(total * (x_scale * _spread(weight_scale, total, 1) / scale), zero)
