"""EfficientNet."""

from __future__ import annotations

import math
from typing import Annotated, ClassVar, Literal

import msgspec

from loomgrad import Tensor, nn
from loomgrad_models.pretrained import Count, Pretrained, Renames, Repeats, Stages
from loomgrad_models.vision.common import ClassifierConfig, ConvNorm

_Coefficient = Annotated[float, msgspec.Meta(gt=0, le=8)]


class EfficientNetConfig(ClassifierConfig, frozen=True):
    """The tuples describe B0's stages, which the two coefficients scale (by default, to B7)."""

    model_type: Literal["efficientnet"] = "efficientnet"
    num_channels: Count = 3
    width_coefficient: _Coefficient = 2.0
    depth_coefficient: _Coefficient = 3.1
    depth_divisor: Count = 8
    kernel_sizes: Stages[Count] = (3, 3, 5, 3, 5, 5, 3)
    out_channels: Stages[Count] = (16, 24, 40, 80, 112, 192, 320)
    strides: Stages[Count] = (1, 2, 2, 2, 1, 2, 1)
    num_block_repeats: Stages[Repeats] = (1, 2, 2, 3, 3, 4, 1)
    expand_ratios: Stages[Count] = (1, 6, 6, 6, 6, 6, 6)
    depthwise_padding: tuple[int, ...] = ()
    """The blocks whose input has an odd size, and so is padded evenly despite a stride."""
    squeeze_expansion_ratio: float = 0.25
    batch_norm_eps: float = 1e-3
    dropout_rate: float = 0.5
    hidden_act: Literal["swish", "silu"] = "swish"
    pooling_type: Literal["mean"] = "mean"

    def scaled(self, channels: int) -> int:
        """The nearest multiple of the divisor to the scaled width, but at most a tenth under."""
        exact, unit = channels * self.width_coefficient, self.depth_divisor
        rounded = max(unit, int(exact + unit / 2) // unit * unit)
        return rounded + unit * (rounded < 0.9 * exact)


class InvertedBottleneck:
    """Widens, filters each channel alone, gates the channels by their means, and narrows again."""

    def __init__(
        self, config: EfficientNetConfig, stage: int, index: int, inputs: int, first: bool
    ) -> None:
        wide, outputs = (
            inputs * config.expand_ratios[stage],
            config.scaled(config.out_channels[stage]),
        )
        size, stride = config.kernel_sizes[stage], config.strides[stage] if first else 1
        uneven = stride == 2 and index not in config.depthwise_padding
        padding, eps = (size // 2 - uneven, size // 2) * 2, config.batch_norm_eps
        squeezed = max(1, int(inputs * config.squeeze_expansion_ratio))
        self.residual = not first
        self.widen = ConvNorm(inputs, wide, 1, eps=eps) if wide != inputs else None
        self.filter = ConvNorm(wide, wide, size, stride, padding, groups=wide, eps=eps)
        self.reduce, self.expand = nn.Conv2d(wide, squeezed, 1), nn.Conv2d(squeezed, wide, 1)
        self.narrow = ConvNorm(wide, outputs, 1, eps=eps)

    def __call__(self, x: Tensor) -> Tensor:
        wide = self.filter(self.widen(x).silu() if self.widen else x).silu()
        gate = self.expand(self.reduce(wide.mean((2, 3), keepdim=True)).silu()).sigmoid()
        change = self.narrow(wide * gate)
        return x + change if self.residual else change


class EfficientNet(Pretrained):
    config_type = EfficientNetConfig
    renames: ClassVar[Renames] = {
        r"^stem\.convolution": "efficientnet.embeddings.convolution",
        r"^stem\.normalization": "efficientnet.embeddings.batchnorm",
        r"^(blocks|top)": r"efficientnet.encoder.\1",
        r"\.(reduce|expand)\.": r".squeeze_excite.\1.",
        r"widen\.convolution": "expansion.expand_conv",
        r"widen\.normalization": "expansion.expand_bn",
        r"filter\.convolution": "depthwise_conv.depthwise_conv",
        r"filter\.normalization": "depthwise_conv.depthwise_norm",
        r"narrow\.convolution": "projection.project_conv",
        r"narrow\.normalization": "projection.project_bn",
        r"top\.convolution": "top_conv",
        r"top\.normalization": "top_bn",
    }

    def __init__(self, config: EfficientNetConfig) -> None:
        width, eps = config.scaled(32), config.batch_norm_eps
        self.labels, self.dropout = config.labels, config.dropout_rate
        self.stem = ConvNorm(config.num_channels, width, 3, 2, padding=(0, 1, 0, 1), eps=eps)
        self.blocks: list[InvertedBottleneck] = []
        for stage, repeats in enumerate(config.num_block_repeats):
            for repeat in range(math.ceil(repeats * config.depth_coefficient)):
                block = InvertedBottleneck(config, stage, len(self.blocks), width, repeat == 0)
                self.blocks.append(block)
                width = config.scaled(config.out_channels[stage])
        self.top = ConvNorm(width, config.scaled(1280), 1, eps=eps)
        self.classifier = nn.Linear(config.scaled(1280), len(self.labels))

    def __call__(self, images: Tensor) -> Tensor:
        x = self.top(self.stem(images).silu().sequential(self.blocks)).silu()
        return self.classifier(x.mean((2, 3)).dropout(self.dropout))
