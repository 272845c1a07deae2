"""EfficientNet."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from loomgrad import Tensor, nn
from loomgrad_models.config import Count, Epsilon, Probability, Repeats, Stages
from loomgrad_models.pretrained import Pretrained, Renames
from loomgrad_models.vision.common import ClassifierConfig, ConvNorm

_Coefficient = Annotated[float, msgspec.Meta(gt=0, le=8)]


class EfficientNetConfig(ClassifierConfig, frozen=True):
    """The tuples describe B0's stages, which the two coefficients scale (by default, to B7)."""

    _harmless = "num_hidden_layers"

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
    batch_norm_eps: Epsilon = 1e-3
    dropout_rate: float = 0.5
    hidden_act: Literal["swish", "silu"] = "swish"
    pooling_type: Literal["mean"] = "mean"
    batch_norm_momentum: Probability = 0.1
    drop_connect_rate: Probability = 0.0
    """The dropout in each residual branch grows with its depth, up to this."""

    @classmethod
    def _completed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return {"batch_norm_momentum": 0.99, "drop_connect_rate": 0.2} | settings

    def _block_counts(self) -> list[int]:
        return [math.ceil(each * self.depth_coefficient) for each in self.num_block_repeats]

    def scaled(self, channels: int) -> int:
        """The nearest multiple of the divisor to the scaled width, but at most a tenth under."""
        exact, unit = channels * self.width_coefficient, self.depth_divisor
        rounded = max(unit, int(exact + unit / 2) // unit * unit)
        return rounded + unit * (rounded < 0.9 * exact)


def _conv_norm(config: EfficientNetConfig) -> Callable[..., ConvNorm]:
    return partial(ConvNorm, eps=config.batch_norm_eps, momentum=config.batch_norm_momentum)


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
        padding, conv_norm = (size // 2 - uneven, size // 2) * 2, _conv_norm(config)
        squeezed = max(1, int(inputs * config.squeeze_expansion_ratio))
        self.residual = not first
        self.dropout = config.drop_connect_rate * index / sum(config._block_counts())
        self.widen = conv_norm(inputs, wide, 1) if wide != inputs else None
        self.filter = conv_norm(wide, wide, size, stride, padding, groups=wide)
        self.reduce, self.expand = nn.Conv2d(wide, squeezed, 1), nn.Conv2d(squeezed, wide, 1)
        self.narrow = conv_norm(wide, outputs, 1)

    def __call__(self, x: Tensor) -> Tensor:
        wide = self.filter(self.widen(x).silu() if self.widen else x).silu()
        gate = self.expand(self.reduce(wide.mean((2, 3), keepdim=True)).silu()).sigmoid()
        change = self.narrow(wide * gate)
        return x + change.dropout(self.dropout) if self.residual else change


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
        width, conv_norm = config.scaled(32), _conv_norm(config)
        self.labels, self.dropout = config.labels, config.dropout_rate
        self.stem = conv_norm(config.num_channels, width, 3, 2, padding=(0, 1, 0, 1))
        self.blocks: list[InvertedBottleneck] = []
        for stage, repeats in enumerate(config._block_counts()):
            for repeat in range(repeats):
                block = InvertedBottleneck(config, stage, len(self.blocks), width, repeat == 0)
                self.blocks.append(block)
                width = config.scaled(config.out_channels[stage])
        self.top = conv_norm(width, config.scaled(1280), 1)
        self.classifier = nn.Linear(config.scaled(1280), len(self.labels))

    def __call__(self, images: Tensor) -> Tensor:
        x = self.top(self.stem(images).silu().sequential(self.blocks)).silu()
        return self.classifier(x.mean((2, 3)).dropout(self.dropout))
