"""Convolutions and pooling."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from loomgrad import Tensor, dtypes
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import widened

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Windows(NamedTuple):
    """How a kernel moves over the spatial axes. `pads` has (before, after) for each."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[tuple[int, int]]

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations, strict=True)]

    @property
    def padding(self) -> list[int]:
        """`pads` as Tensor's methods take them: flat, from the last axis."""
        return [amount for ends in reversed(self.pads) for amount in ends]


def windows_of(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: list[int] | None,
    dilations: list[int] | None,
    pads: list[int] | None,
    auto_pad: AutoPad = "NOTSET",
) -> Windows:
    rank = len(kernel)
    if len(sizes) != rank:
        raise ValueError(
            f"a kernel of {tuple(kernel)} does not fit the spatial axes {tuple(sizes)}"
        )
    amounts = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    ends = list(zip(amounts[:rank], amounts[rank:], strict=True))
    windows = Windows(list(kernel), strides or [1] * rank, dilations or [1] * rank, ends)
    if not auto_pad.startswith("SAME"):
        return windows
    totals = [
        max(0, (size - 1) // step * step + span - size)
        for size, step, span in zip(sizes, windows.strides, windows.spans, strict=True)
    ]
    return windows._replace(pads=[_halves(total, auto_pad) for total in totals])


def _halves(total: int, auto_pad: AutoPad) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


@implements("Conv")
def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    windows = windows_of(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    return x.conv2d(weight, bias, group, windows.strides, windows.dilations, windows.padding)


@implements("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    sizes = x.shape[2:]
    windows = windows_of(sizes, weight.shape[2:], strides, dilations, pads)
    extra = output_padding or [0] * len(sizes)
    if output_shape is None and auto_pad.startswith("SAME"):
        output_shape = [size * step for size, step in zip(sizes, windows.strides, strict=True)]
    if output_shape is not None:
        totals = [
            (size - 1) * step + span + more - wanted
            for size, step, span, more, wanted in zip(
                sizes,
                windows.strides,
                windows.spans,
                extra,
                output_shape[-len(sizes) :],
                strict=True,
            )
        ]
        windows = windows._replace(
            pads=[_halves(total, auto_pad) if total > 0 else (0, total) for total in totals]
        )
    ends = [
        (before, after - more) for (before, after), more in zip(windows.pads, extra, strict=True)
    ]
    padding = windows._replace(pads=ends).padding
    return x.conv_transpose2d(weight, bias, group, windows.strides, windows.dilations, padding)


@implements("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    windows = windows_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    if ceil_mode and count_include_pad and max(windows.dilations) > 1:
        # onnx's tests count what overhangs the padding, and ONNX Runtime does not.
        raise NotImplementedError(
            "dilations with both ceil_mode and count_include_pad are ambiguous"
        )
    return x.avg_pool2d(*windows[:3], windows.padding, bool(ceil_mode), bool(count_include_pad))


@implements("LpPool", since=2)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    p: int = 2,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    windows = windows_of(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    if ceil_mode:  # zeros under the last window, so that every mean has the same count
        ends = []
        for size, step, span, (before, after) in zip(
            x.shape[2:], windows.strides, windows.spans, windows.pads, strict=True
        ):
            missing = -(before + size + after - span) % step
            ends.append((before, after + missing * (after + missing < span)))
        windows = windows._replace(pads=ends)
    means = widened(x).abs().pow(p).avg_pool2d(*windows[:3], windows.padding)
    return (means * math.prod(kernel_shape)).pow(1 / p).cast(x.dtype)


@implements("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    storage_order: Literal[0, 1] = 0,
    strides: list[int] | None = None,
    outputs: int,
) -> Tensor | tuple[Tensor, Tensor]:
    sizes = x.shape[2:]
    windows = windows_of(sizes, kernel_shape, strides, dilations, pads, auto_pad)
    if outputs == 1:
        return x.max_pool2d(*windows[:3], windows.padding, bool(ceil_mode))
    best, places = x.max_pool2d(*windows[:3], windows.padding, bool(ceil_mode), return_indices=True)
    if storage_order:
        by_column = Tensor.arange(math.prod(sizes)).reshape(sizes[::-1])
        places = by_column.permute(list(reversed(range(len(sizes))))).flatten()[places]
    planes = Tensor.arange(math.prod(x.shape[:2]), dtype=dtypes.int64)
    return best, planes.reshape(*x.shape[:2], *[1] * len(sizes)) * math.prod(sizes) + places


@implements("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: list[int] | None = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    windows = windows_of(x.shape[2:], kernel_shape, strides, None, pads)
    sizes = [
        (count - 1) * step + size - sum(ends)
        for count, step, size, ends in zip(
            x.shape[2:], windows.strides, kernel_shape, windows.pads, strict=True
        )
    ]
    shape = output_shape or [*x.shape[:2], *sizes]
    zeros = Tensor.zeros(math.prod(shape), dtype=x.dtype)
    return zeros.scatter(0, indices.flatten(), x.flatten()).reshape(shape)


@implements("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@implements("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(list(range(2, x.ndim)), keepdim=True)


@implements("GlobalLpPool", since=2)
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return (
        widened(x).abs().pow(p).sum(list(range(2, x.ndim)), keepdim=True).pow(1 / p).cast(x.dtype)
    )


@implements("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: list[int],
    block_shape: list[int],
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    """Adds each element of each block to the pixel that it covers."""
    windows = windows_of(image_shape, block_shape, strides, dilations, pads)
    count, rank = math.prod(image_shape), len(image_shape)
    pixels = Tensor.arange(count).reshape(image_shape).pad(windows.pads, value=count)
    for axis, (span, step, gap) in enumerate(
        zip(windows.spans, windows.strides, windows.dilations, strict=True)
    ):
        pixels = pixels.unfold(axis, span, step)[..., ::gap]
    targets = pixels.permute([*range(rank, 2 * rank), *range(rank)]).flatten()
    blocks = x.reshape(x.shape[0], x.shape[1] // math.prod(block_shape), targets.numel())
    image = Tensor.zeros(*blocks.shape[:2], count + 1, dtype=x.dtype)  # the last takes the padding
    image = image.scatter_reduce(2, targets.expand(blocks.shape), blocks, "sum")
    return image[..., :count].unflatten(2, image_shape)
