"""The variational autoencoder between images and the latents that are denoised."""

from __future__ import annotations

from typing import ClassVar, Literal

from loomgrad import Tensor, nn
from loomgrad_models.config import Config, Count, Repeats, Stages
from loomgrad_models.diffusion.blocks import (
    Downsample,
    ResidualBlock,
    Upsample,
    as_image,
    as_sequence,
)
from loomgrad_models.layers import Attention
from loomgrad_models.pretrained import Pretrained, Renames

_EPS = 1e-6


class AutoencoderConfig(Config, frozen=True):
    _harmless = "sample_size"

    in_channels: Count = 3
    out_channels: Count = 3
    block_out_channels: Stages[Count] = (128, 256, 512, 512)
    layers_per_block: Repeats = 2
    latent_channels: Count = 4
    norm_num_groups: Count = 32
    scaling_factor: float = 0.18215
    force_upcast: bool = True
    act_fn: Literal["silu"] = "silu"
    shift_factor: None = None
    latents_mean: None = None
    down_block_types: tuple[Literal["DownEncoderBlock2D"], ...] = ()
    up_block_types: tuple[Literal["UpDecoderBlock2D"], ...] = ()
    use_quant_conv: Literal[True] = True
    use_post_quant_conv: Literal[True] = True
    mid_block_add_attention: Literal[True] = True


class Middle:
    """Where the image is smallest, every pixel attends to all the others."""

    def __init__(self, width: int, groups: int) -> None:
        self.resnets = [ResidualBlock(width, width, groups, _EPS) for _ in range(2)]
        self.group_norm, self.attention = nn.GroupNorm(groups, width, _EPS), Attention(width, 1)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.resnets[0](x)
        return self.resnets[1](x + as_image(self.attention(as_sequence(self.group_norm(x))), x))


class Level:
    def __init__(self, inputs: int, outputs: int, depth: int, groups: int) -> None:
        widths = [inputs] + [outputs] * (depth - 1)
        self.resnets = [ResidualBlock(width, outputs, groups, _EPS) for width in widths]
        self.resample: Downsample | Upsample | None = None

    def __call__(self, x: Tensor) -> Tensor:
        x = x.sequential(self.resnets)
        return self.resample(x) if self.resample else x


def _levels(widths: tuple[int, ...], depth: int, groups: int) -> list[Level]:
    return [Level(widths[max(at - 1, 0)], width, depth, groups) for at, width in enumerate(widths)]


class Encoder:
    def __init__(self, config: AutoencoderConfig) -> None:
        widths, groups = config.block_out_channels, config.norm_num_groups
        self.conv_in = nn.Conv2d(config.in_channels, widths[0], 3, padding=1)
        self.down_blocks = _levels(widths, config.layers_per_block, groups)
        for level, width in zip(self.down_blocks, widths[:-1], strict=False):
            level.resample = Downsample(width, padding=(0, 1, 0, 1))
        self.mid_block = Middle(widths[-1], groups)
        self.conv_norm_out = nn.GroupNorm(groups, widths[-1], _EPS)
        self.conv_out = nn.Conv2d(widths[-1], 2 * config.latent_channels, 3, padding=1)

    def __call__(self, images: Tensor) -> Tensor:
        x = self.mid_block(self.conv_in(images).sequential(self.down_blocks))
        return self.conv_out(self.conv_norm_out(x).silu())


class Decoder:
    def __init__(self, config: AutoencoderConfig) -> None:
        widths, groups = config.block_out_channels[::-1], config.norm_num_groups
        self.conv_in = nn.Conv2d(config.latent_channels, widths[0], 3, padding=1)
        self.mid_block = Middle(widths[0], groups)
        self.up_blocks = _levels(widths, config.layers_per_block + 1, groups)
        for level, width in zip(self.up_blocks, widths[:-1], strict=False):
            level.resample = Upsample(width)
        self.conv_norm_out = nn.GroupNorm(groups, widths[-1], _EPS)
        self.conv_out = nn.Conv2d(widths[-1], config.out_channels, 3, padding=1)

    def __call__(self, latents: Tensor) -> Tensor:
        x = self.mid_block(self.conv_in(latents)).sequential(self.up_blocks)
        return self.conv_out(self.conv_norm_out(x).silu())


class Autoencoder(Pretrained):
    """Images are NCHW, from -1 to 1. Latents are scaled to about unit variance."""

    config_type = AutoencoderConfig
    weights_stem = "diffusion_pytorch_model"
    renames: ClassVar[Renames] = {
        r"(down|up)(_blocks\.\d+)\.resample": r"\1\2.\1samplers.0",
        r"\.group_norm": ".attention.group_norm",
        r"\.attention": ".attentions.0",
        r"\.([qkv])_proj": r".to_\1",
        r"\.out_proj": ".to_out.0",
    }
    _older_names: ClassVar[Renames] = {
        r"\.(q|k|v)(uery|ey|alue)\.": r".to_\1.",
        r"\.proj_attn\.": ".to_out.0.",
    }

    def __init__(self, config: AutoencoderConfig) -> None:
        self.config, channels = config, config.latent_channels
        self.encoder, self.quant_conv = Encoder(config), nn.Conv2d(2 * channels, 2 * channels, 1)
        self.post_quant_conv, self.decoder = nn.Conv2d(channels, channels, 1), Decoder(config)

    def encode(self, images: Tensor) -> Tensor:
        """The mean of the latents' distribution."""
        mean, _ = self.quant_conv(self.encoder(images)).chunk(2, dim=1)
        return mean * self.config.scaling_factor

    def decode(self, latents: Tensor) -> Tensor:
        unscaled = (latents / self.config.scaling_factor).cast(self.post_quant_conv.weight.dtype)
        return self.decoder(self.post_quant_conv(unscaled))
