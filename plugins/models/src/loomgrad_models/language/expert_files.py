"""Experts in transformers' files. The model holds each projection as (experts, outputs, inputs).

Files have a tensor for each expert, or one for all in which the gate is joined to the up
projection. gpt-oss interleaves those two, and transposes them or packs them as MXFP4.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from loomgrad import Tensor, dtypes
from loomgrad.nn.gguf import Packed, format_of
from loomgrad_models.checkpoint import Checkpoint
from loomgrad_models.errors import ModelError
from loomgrad_models.language.llama_config import LlamaConfig
from loomgrad_models.quantization import Quantization, Stored, Weight, take_weight

STACKED = re.compile(r"(.*\.experts)\.(gate_proj|up_proj|down_proj|w[123])\.(weight|bias)")
_MXFP4 = 39


class _Stack(NamedTuple):
    parts: list[Weight]

    def decode(self) -> Tensor:
        """Joined on the host, since no kernel could take hundreds of buffers."""
        first = self.parts[0].decode()
        parts = (each.decode().to(None).cast(first.dtype).flatten() for each in self.parts)
        joined = np.stack([each.bitcast("uint8").numpy() for each in parts])
        return Tensor(joined).bitcast(first.dtype).reshape(len(joined), *first.shape)


def take_experts(
    checkpoint: Checkpoint[Tensor],
    name: str,
    quantization: Quantization | None,
    config: LlamaConfig,
) -> Stored:
    """The tensor whose `name` matches `STACKED`. A gate must be taken before its up projection."""
    owner, projection, part = STACKED.findall(name)[0]
    joined = f"{owner}.{'down' if projection == 'down_proj' else 'gate_up'}_proj"
    if not config.family.clamped_experts and joined not in checkpoint.left:
        names = [f"{owner}.{at}.{projection}.{part}" for at in range(config.num_local_experts)]
        parts = [take_weight(checkpoint, each, quantization) for each in names]
        for each, weight in zip(names, parts, strict=True):
            checkpoint.check_shape(each, weight.data.shape, parts[0].data.shape)
        return _Stack(parts)

    def take(name: str, rank: int, is_packed: bool = False) -> Tensor:
        data = checkpoint.take(name)
        if projection == "gate_proj":
            checkpoint.left[name] = data
        is_plain = data.is_floating_point() and data.dtype not in dtypes.fp8s
        if data.ndim != rank or not (data.dtype is dtypes.uint8 if is_packed else is_plain):
            raise ModelError(
                f"the tensor {name} of {checkpoint.source} is {data.dtype.name} of shape"
                f" {data.shape}, which is not a way to store experts that is supported"
            )
        return data.to(None)

    def own(both: Tensor) -> Tensor:
        if projection == "down_proj":
            return both
        at, half = int(projection == "up_proj"), both.shape[1] // 2
        return both[:, at::2] if config.family.clamped_experts else both[:, at * half :][:, :half]

    if part == "bias":
        return Weight(own(take(f"{joined}_bias", 2)).contiguous())
    if f"{joined}_blocks" in checkpoint.left:
        blocks, scales = take(f"{joined}_blocks", 4, True), take(f"{joined}_scales", 3, True)
        checkpoint.check_shape(f"{joined}_blocks", blocks.shape, (*scales.shape, 16))
        return Packed(own(_as_ggml(blocks, scales)).contiguous(), format_of(_MXFP4))
    data = take(joined, 3)
    return Weight(own(data.transpose(1, 2) if config.family.clamped_experts else data).contiguous())


def _as_ggml(blocks: Tensor, scales: Tensor) -> Tensor:
    """Here a byte holds two neighbours, and in GGML elements i and i + 16, after their scale."""
    first, second = blocks.chunk(2, dim=-1)
    even, odd = (first & 15) | (second << 4), (first >> 4) | (second & 240)
    return scales[..., None].cat(Tensor.stack(even, odd, dim=-1).flatten(-2), dim=-1).flatten(-2)


def stored_experts(tensors: dict[str, Tensor], config: LlamaConfig) -> Iterator[tuple[str, Tensor]]:
    """All of `tensors`, with the experts as transformers writes them."""
    for name, tensor in tensors.items():
        if not (found := STACKED.fullmatch(name)):
            yield name, tensor
            continue
        owner, projection, part = found.groups()
        if not config.family.clamped_experts:
            yield from ((f"{owner}.{at}.{projection}.{part}", x) for at, x in enumerate(tensor))
        elif projection != "up_proj":
            if projection == "gate_proj":
                up, projection = tensors[f"{owner}.up_proj.{part}"], "gate_up_proj"
                tensor = Tensor.stack(tensor, up, dim=2).flatten(1, 2)
            is_bias = part == "bias"
            yield f"{owner}.{projection}{'_bias' * is_bias}", tensor.transpose(1, -1)
