"""The UNet, which finds the noise in latents, given the time and the text."""

from __future__ import annotations

import math
import re
from typing import ClassVar, Literal

from loomgrad import Tensor, nn
from loomgrad_models.config import Config, Count, Epsilon, One, Probability, Repeats, Stages
from loomgrad_models.diffusion.blocks import (
    Downsample,
    ResidualBlock,
    Upsample,
    as_image,
    as_sequence,
)
from loomgrad_models.layers import Attention
from loomgrad_models.pretrained import Pretrained, Renames

_Down = Literal["DownBlock2D", "CrossAttnDownBlock2D"]
_Up = Literal["UpBlock2D", "CrossAttnUpBlock2D"]


class UNetConfig(Config, frozen=True):
    _harmless = (
        "conv_(in|out)_kernel|use_linear_projection|upcast_attention|addition_embed_type_num_heads"
    )

    sample_size: Count = 64
    in_channels: Count = 4
    out_channels: Count = 4
    block_out_channels: Stages[Count] = (320, 640, 1280, 1280)
    down_block_types: tuple[_Down, ...] = ("CrossAttnDownBlock2D",) * 3 + ("DownBlock2D",)
    up_block_types: tuple[_Up, ...] = ("UpBlock2D",) + ("CrossAttnUpBlock2D",) * 3
    layers_per_block: Repeats = 2
    transformer_layers_per_block: Repeats | Stages[Repeats] = 1
    attention_head_dim: Count | Stages[Count] = 8
    """Despite its name, the number of heads."""
    cross_attention_dim: Count = 1280
    norm_num_groups: Count = 32
    norm_eps: Epsilon = 1e-5
    addition_embed_type: Literal["text_time"] | None = None
    addition_time_embed_dim: Count | None = None
    projection_class_embeddings_input_dim: Count | None = None
    act_fn: Literal["silu"] = "silu"
    flip_sin_to_cos: Literal[True] = True
    freq_shift: Literal[0] = 0
    downsample_padding: Literal[1] = 1
    center_input_sample: Literal[False] = False
    resnet_time_scale_shift: Literal["default"] = "default"
    class_embed_type: None = None
    num_class_embeds: None = None
    time_cond_proj_dim: None = None
    dropout: Probability = 0.0
    mid_block_type: Literal["UNetMidBlock2DCrossAttn"] = "UNetMidBlock2DCrossAttn"
    mid_block_scale_factor: One = 1.0
    resnet_out_scale_factor: One = 1.0
    time_embedding_type: Literal["positional"] = "positional"
    attention_type: Literal["default"] = "default"

    def __post_init__(self) -> None:
        lists = self.down_block_types, self.up_block_types, self.attention_head_dim
        for each in (*lists, self.transformer_layers_per_block):
            if isinstance(each, tuple) and len(each) != len(self.block_out_channels):
                raise ValueError(f"{each} must have an entry for each of block_out_channels")


SDXL_UNET = UNetConfig(
    sample_size=128,
    block_out_channels=(320, 640, 1280),
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    transformer_layers_per_block=(1, 2, 10),
    attention_head_dim=(5, 10, 20),
    cross_attention_dim=2048,
    addition_embed_type="text_time",
    addition_time_embed_dim=256,
    projection_class_embeddings_input_dim=2816,
)


def sinusoids(values: Tensor, width: int) -> Tensor:
    """Adds a last axis that holds the cosines, then the sines, of each value at many speeds."""
    speeds = (Tensor.arange(width // 2) * (-math.log(10000) / (width // 2))).exp()
    angles = values.float()[..., None] * speeds
    return angles.cos().cat(angles.sin(), dim=-1)


class Embedder:
    def __init__(self, inputs: int, width: int) -> None:
        self.linear_1, self.linear_2 = nn.Linear(inputs, width), nn.Linear(width, width)

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear_2(self.linear_1(x.cast(self.linear_1.weight.dtype)).silu())


class TransformerBlock:
    def __init__(self, width: int, heads: int, text_width: int) -> None:
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.attn1 = Attention(width, heads, bias=False)
        self.attn2 = Attention(width, heads, text_width, bias=False)
        self.widen, self.narrow = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def __call__(self, x: Tensor, text: Tensor) -> Tensor:
        x = x + self.attn1(self.norm1(x))
        x = x + self.attn2(self.norm2(x), text)
        value, gate = self.widen(self.norm3(x)).chunk(2, dim=-1)
        return x + self.narrow(value * gate.gelu(approximate="none"))


class SpatialTransformer:
    """Treats the pixels as a sequence, which attends to itself and to the text."""

    def __init__(self, config: UNetConfig, level: int) -> None:
        width = config.block_out_channels[level]
        heads, depth = (
            each if isinstance(each, int) else each[level]
            for each in (config.attention_head_dim, config.transformer_layers_per_block)
        )
        self.norm = nn.GroupNorm(config.norm_num_groups, width, eps=1e-6)
        self.proj_in, self.proj_out = nn.Linear(width, width), nn.Linear(width, width)
        self.transformer_blocks = [
            TransformerBlock(width, heads, config.cross_attention_dim) for _ in range(depth)
        ]

    def __call__(self, image: Tensor, text: Tensor) -> Tensor:
        x = self.proj_in(as_sequence(self.norm(image)))
        for block in self.transformer_blocks:
            x = block(x, text)
        return image + as_image(self.proj_out(x), image)


class Level:
    """The layers at one size: a residual block for each of `inputs`, some followed by attention."""

    def __init__(self, config: UNetConfig, level: int, inputs: list[int], attentions: int) -> None:
        width, time_width = config.block_out_channels[level], 4 * config.block_out_channels[0]
        self.resnets = [
            ResidualBlock(
                each, width, config.norm_num_groups, config.norm_eps, time_width, config.dropout
            )
            for each in inputs
        ]
        self.attentions = [SpatialTransformer(config, level) for _ in range(attentions)]
        self.downsamplers: list[Downsample] = []
        self.upsamplers: list[Upsample] = []

    def layer(self, at: int, x: Tensor, time: Tensor, text: Tensor) -> Tensor:
        x = self.resnets[at](x, time)
        return self.attentions[at](x, text) if at < len(self.attentions) else x


class UNet(Pretrained):
    config_type = UNetConfig
    weights_stem = "diffusion_pytorch_model"
    renames: ClassVar[Renames] = {
        r"\.([qkv])_proj": r".to_\1",
        r"\.out_proj": ".to_out.0",
        r"\.widen": ".ff.net.0.proj",
        r"\.narrow": ".ff.net.2",
    }

    def __init__(self, config: UNetConfig) -> None:
        self.config, widths, depth = config, config.block_out_channels, config.layers_per_block
        self.time_embedding = Embedder(widths[0], 4 * widths[0])
        added = config.addition_embed_type and config.projection_class_embeddings_input_dim
        self.add_embedding = Embedder(added, 4 * widths[0]) if added else None
        self.conv_in = nn.Conv2d(config.in_channels, widths[0], 3, padding=1)

        skips, self.down_blocks = [widths[0]], []
        for level, (kind, width) in enumerate(zip(config.down_block_types, widths, strict=True)):
            inputs = [skips[-1]] + [width] * (depth - 1)
            block = Level(config, level, inputs, depth if "Attn" in kind else 0)
            block.downsamplers = [Downsample(width, padding=1)] if level < len(widths) - 1 else []
            skips += [width] * (depth + len(block.downsamplers))
            self.down_blocks.append(block)

        self.mid_block = Level(config, len(widths) - 1, [widths[-1]] * 2, attentions=1)

        below, self.up_blocks = widths[-1], []
        for level, up_kind in reversed(list(enumerate(config.up_block_types[::-1]))):
            inputs = [width + skips.pop() for width in [below] + [widths[level]] * depth]
            block = Level(config, level, inputs, depth + 1 if "Attn" in up_kind else 0)
            block.upsamplers = [Upsample(widths[level])] if level else []
            below = widths[level]
            self.up_blocks.append(block)

        self.conv_norm_out = nn.GroupNorm(config.norm_num_groups, widths[0], config.norm_eps)
        self.conv_out = nn.Conv2d(widths[0], config.out_channels, 3, padding=1)

    def __call__(
        self, latents: Tensor, timestep: Tensor, text: Tensor, added: Tensor | None = None
    ) -> Tensor:
        """`timestep` is (batch,) or (1,). SDXL also takes `added`, from `added_condition`."""
        time = self.time_embedding(sinusoids(timestep, self.config.block_out_channels[0]))
        if self.add_embedding:
            if added is None:
                raise TypeError("this UNet needs the argument `added`")
            time = time + self.add_embedding(added)

        skips = [x := self.conv_in(latents.cast(self.conv_in.weight.dtype))]
        for block in self.down_blocks:
            for at in range(len(block.resnets)):
                skips.append(x := block.layer(at, x, time, text))
            for downsample in block.downsamplers:
                skips.append(x := downsample(x))
        for at in range(2):
            x = self.mid_block.layer(at, x, time, text)
        for block in self.up_blocks:
            for at in range(len(block.resnets)):
                x = block.layer(at, x.cat(skips.pop(), dim=1), time, text)
            for upsample in block.upsamplers:
                x = upsample(x, skips[-1].shape[2:])
        return self.conv_out(self.conv_norm_out(x).silu())

    def added_condition(self, pooled_text: Tensor, height: int, width: int) -> Tensor:
        """Tells SDXL the text's gist, and that the image is of this size and is not a crop."""
        framing = Tensor([[height, width, 0, 0, height, width]] * pooled_text.shape[0])
        waves = sinusoids(framing, self.config.addition_time_embed_dim or 0).flatten(1)
        return pooled_text.cat(waves.cast(pooled_text.dtype), dim=1)

    @classmethod
    def _rearranged(cls, name: str, tensor: Tensor) -> Tensor:
        """Stable Diffusion 1 holds these linear layers as 1×1 convolutions."""
        is_convolution = tensor.ndim == 4 and re.search(r"proj_(in|out)\.weight$", name)
        return tensor.flatten(1) if is_convolution else tensor
