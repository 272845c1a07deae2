"""Products with weights of a few bits, and operators on linearly quantised tensors."""

from typing import Literal

from loomgrad import Tensor, dtypes
from loomgrad_onnx.operators.microsoft.fused import added, check_together, embed_layer_norm
from loomgrad_onnx.operators.network import flat_softmax
from loomgrad_onnx.operators.quantization import (
    StoredMatrix,
    dequantize,
    dynamic_quantize,
    integer_matmul,
    quantize,
)
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import Value, from_start, take, to_tensor, widened

implements("com.microsoft.QuantizeLinear")(quantize)
implements("com.microsoft.DequantizeLinear")(dequantize)


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """The codes in each byte, from the lowest bits up, along a new axis before the last."""
    shifts = (Tensor.arange(8 // bits) * bits).cast(packed.dtype)
    return (packed.unsqueeze(-2) >> shifts[:, None]) & ((1 << bits) - 1)


def _in_order(packed: Tensor, bits: int) -> Tensor:
    return _unpacked(packed, bits).transpose(-1, -2).flatten(-2)


@implements("com.microsoft.GatherBlockQuantized")
def block_quantized_gather(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Unsigned bytes hold packed codes. Integers of under a byte were widened at loading."""
    is_packed = data.dtype == dtypes.uint8
    data = _in_order(data, bits) if is_packed else data
    axis = from_start(quantize_axis, data.ndim)
    if block_size < 1 or scales.shape != tuple(
        -(-size // block_size) if at == axis else size for at, size in enumerate(data.shape)
    ):
        raise ValueError(
            f"scales of shape {scales.shape} do not fit codes of shape {data.shape}, with a"
            f" block_size of {block_size} and a quantize_axis of {quantize_axis}"
        )
    if is_packed:
        middle = scales.full_like(1 << bits - 1)
        zero_points = middle if zero_points is None else _in_order(zero_points, bits)
    table = dequantize(data, scales, zero_points, axis=quantize_axis, block_size=block_size)
    return take(table, gather_axis, indices)


@implements("com.microsoft.MatMulNBits")
def block_quantized_matmul(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """`accuracy_level` allows `a` to be rounded. It never is."""
    if min(K, N, block_size) < 1:
        raise ValueError(f"K, N and block_size must be positive, not {K}, {N} and {block_size}")
    blocks = -(-K // block_size)
    codes = _unpacked(b.reshape(N, blocks, block_size * bits // 8), bits)
    # Vectors unpack whole bytes' low codes and then their high ones, so `a` is put in that order.
    padded = a.pad((0, blocks * block_size - K)).reshape(*a.shape[:-1], blocks, -1, 8 // bits)
    ordered = padded.transpose(-1, -2).flatten(-3).contiguous()
    zero: Tensor | int = 2 ** (bits - 1)
    if zero_points is not None:
        rows = zero_points.reshape(N, -1)
        if rows.shape[1] != (blocks if rows.dtype.is_float else -(-blocks * bits // 8)):
            raise ValueError(f"zero_points of shape {zero_points.shape} do not fit {blocks} blocks")
        zero = (rows if rows.dtype.is_float else _in_order(rows, bits).int())[
            :, :blocks, None, None
        ]
    weight = ((codes.int() - zero).float() * scales.reshape(N, blocks, 1, 1)).cast(a.dtype)
    return added(ordered.dot(weight.flatten(1).T, widened(a).dtype), bias).cast(a.dtype)


@implements("com.microsoft.MatMulIntegerToFloat")
def integer_matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    stored: StoredMatrix | None = None,
) -> Tensor:
    product = integer_matmul(a, b, a_zero, b_zero, stored=stored).float()
    return added(product * (widened(a_scale) * b_scale), bias).cast(a_scale.dtype)


@implements("com.microsoft.DynamicQuantizeMatMul")
def dynamically_quantized_matmul(
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    stored: StoredMatrix | None = None,
) -> Tensor:
    codes, scale, zero = dynamic_quantize(a)
    return integer_matmul_to_float(codes, b, scale, b_scale, zero, b_zero, bias, stored=stored)


@implements("com.microsoft.QGemm")
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    check_together(y_scale=scale, y_zero_point=zero)
    total = added(integer_matmul(a.T if transA else a, b.T if transB else b, a_zero, b_zero), c)
    y = total.float() * (alpha * a_scale * b_scale)
    return y if scale is None else _quantized_like(a, y, scale, zero)


@implements("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    ids: Tensor, segment_ids: Tensor | None, *inputs: Value, epsilon: float = 1e-12
) -> tuple[Tensor, Tensor]:
    """`inputs` are the three tables, gamma and beta; the mask; their scales; their zero points."""
    given = [None if each is None else to_tensor(each) for each in inputs]
    words, positions, segments, gamma, beta = (
        None if codes is None or scale is None else dequantize(codes, scale, zero)
        for codes, scale, zero in zip(given[:5], given[6:11], given[11:], strict=True)
    )
    if words is None or positions is None or gamma is None or beta is None:
        raise ValueError("an embedding, gamma, beta or the scale of one is missing")
    tensors = words, positions, segments, gamma, beta, given[5]
    return embed_layer_norm(ids, segment_ids, *tensors, epsilon=epsilon)[:2]


def _quantized_like(x: Tensor, y: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return quantize(y, scale, Tensor.zeros((), dtype=x.dtype) if zero is None else zero)


@implements("com.microsoft.QLinearAdd")
def quantized_add(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    y = dequantize(a, a_scale, a_zero) + dequantize(b, b_scale, b_zero)
    return _quantized_like(a, y, scale, zero)


@implements("com.microsoft.QLinearMul")
def quantized_multiply(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    y = dequantize(a, a_scale, a_zero) * dequantize(b, b_scale, b_zero)
    return _quantized_like(a, y, scale, zero)


@implements("com.microsoft.QLinearSigmoid")
def quantized_sigmoid(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    return _quantized_like(x, dequantize(x, x_scale, x_zero).sigmoid(), scale, zero)


@implements("com.microsoft.QLinearLeakyRelu")
def quantized_leaky_relu(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _quantized_like(x, dequantize(x, x_scale, x_zero).leaky_relu(alpha), scale, zero)


@implements("com.microsoft.QLinearSoftmax")
def quantized_softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    values = dequantize(x, x_scale, x_zero)
    y = values.softmax(axis) if opset >= 13 else flat_softmax(values, axis=axis)
    return quantize(y, scale, zero)


@implements("com.microsoft.QLinearGlobalAveragePool")
def quantized_global_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    *,
    channels_last: int = 0,
) -> Tensor:
    axes = tuple(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))
    return quantize(dequantize(x, x_scale, x_zero).mean(axes, keepdim=True), scale, zero)


@implements("com.microsoft.QLinearConcat")
def quantized_concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    """`inputs` are each part with its scale and its zero point."""
    first, *others = (dequantize(*inputs[at : at + 3]) for at in range(0, len(inputs), 3))
    return quantize(first.cat(*others, dim=axis), scale, zero)
