"""FP8 checkpoints, whose matrices come with a scale for the whole, for each row or each block."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, Protocol

import msgspec

from loomgrad import Tensor, dtypes
from loomgrad_models.checkpoint import Checkpoint
from loomgrad_models.config import Config, Count
from loomgrad_models.errors import ModelError

ACTIVATION_SCALES = r".*\.(input|output|activation|q|k|v|kv|prob)_scale(_ub)?"
"""These only serve to round activations to 8 bits, and here activations keep their precision."""


class _Weights(msgspec.Struct, frozen=True):
    type: Literal["float"] = "float"
    num_bits: Literal[8] = 8
    symmetric: Literal[True] = True
    block_structure: tuple[Count, Count] | None = None
    group_size: int | None = None


class _Group(msgspec.Struct, frozen=True):
    weights: _Weights | None = None


class _Sparsity(msgspec.Struct, frozen=True):
    format: Literal["dense"] = "dense"


class Quantization(Config, frozen=True):
    """The `quantization_config` of a config.json."""

    _harmless = (
        r"activation_\w+|kv_cache_\w+|ignore|ignored_layers|modules_to_\w+|(scale_)?fmt|version"
        r"|dequantize|expert_dtype|global_compression_ratio|quantization_status"
    )

    quant_method: Literal["fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4"]
    format: Literal["float-quantized", "naive-quantized"] = "float-quantized"
    weight_block_size: tuple[Count, Count] | None = None
    config_groups: dict[str, _Group] = msgspec.field(default_factory=dict)
    sparsity_config: _Sparsity | None = None

    def blocks(self) -> set[tuple[int, ...]]:
        """The shapes of the blocks that it mentions."""
        weights = [group.weights for group in self.config_groups.values() if group.weights]
        shapes = {self.weight_block_size, *(each.block_structure for each in weights)}
        shapes |= {(1, size) for each in weights if (size := each.group_size or 0) > 0}
        return {shape for shape in shapes if shape}


class Stored(Protocol):
    """A weight in a file, which takes no memory until it is decoded."""

    def decode(self) -> Tensor: ...


class Weight(NamedTuple):
    """A tensor in a file, and the scale by which each `block` of its elements is multiplied."""

    data: Tensor
    scale: Tensor | None = None
    block: tuple[int, ...] = ()

    def decode(self) -> Tensor:
        if self.scale is None:
            return self.data
        (rows, columns), (height, width) = self.data.shape, self.block
        scale = self.scale.to(None).float().reshape(math.ceil(rows / height), -1)
        scale = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)
        return self.data.to(None).float() * scale[:rows, :columns]


def take_weight(
    checkpoint: Checkpoint[Tensor], name: str, quantization: Quantization | None
) -> Weight:
    """Takes the tensor `name` from `checkpoint`, with its scale if it has one."""
    data, where = checkpoint.take(name), f"the tensor {name} of {checkpoint.source}"
    if not data.is_floating_point():
        raise ModelError(
            f"{where} is quantised to {data.dtype.name}: such weights are read only from GGUF files"
        )
    if quantization is None or data.dtype not in dtypes.fp8s:
        return Weight(data)
    # Despite its name, the "inverse" is multiplied by as well.
    scale_name = f"{name}_scale_inv" if f"{name}_scale_inv" in checkpoint.left else f"{name}_scale"
    scale = checkpoint.take(scale_name)
    is_matrix = data.ndim == 2 and data.numel() > 0
    block = _block_of(data.shape, scale.shape, quantization) if is_matrix else None
    if block is None or not scale.is_floating_point():
        raise ModelError(
            f"{where} has shape {data.shape}, and its quantization_config does not say how to"
            f" apply {scale_name}, which is {scale.dtype.name} of shape {scale.shape}"
        )
    return Weight(data, scale, block)


def _block_of(
    matrix: tuple[int, ...], scales: tuple[int, ...], quantization: Quantization
) -> tuple[int, ...] | None:
    """The shape of the elements that share a scale, unless there is none or more than one."""
    rows, columns = matrix
    if math.prod(scales) == 1:
        return matrix
    if scales in ((rows,), (rows, 1)):
        return 1, columns
    # The last block may be partial, so the size cannot be told from the number of blocks.
    fitting = [
        (height, width)
        for height, width in quantization.blocks()
        if (math.ceil(rows / height), math.ceil(columns / width)) == scales
    ]
    return fitting[0] if len(fitting) == 1 else None
