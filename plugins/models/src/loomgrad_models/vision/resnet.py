"""ResNet, from the files of transformers or of timm."""

from __future__ import annotations

from typing import ClassVar, Literal

from loomgrad import Tensor, nn
from loomgrad_models.config import Config, Count, Depth, Stages, TransformersConfig
from loomgrad_models.pretrained import Pretrained, Renames
from loomgrad_models.vision.common import ClassifierConfig, ConvNorm


class ResNetConfig(ClassifierConfig, frozen=True):
    model_type: Literal["resnet"] = "resnet"
    num_channels: Count = 3
    embedding_size: Count = 64
    hidden_sizes: Stages[Count] = (256, 512, 1024, 2048)
    depths: Stages[Depth] = (3, 4, 6, 3)
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    hidden_act: Literal["relu"] = "relu"
    downsample_in_first_stage: Literal[False] = False
    downsample_in_bottleneck: Literal[False] = False

    def __post_init__(self) -> None:
        if len(self.hidden_sizes) != len(self.depths):
            raise ValueError("hidden_sizes and depths must be equally long")


class ResidualBlock:
    def __init__(self, inputs: int, outputs: int, stride: int, bottleneck: bool = False) -> None:
        if bottleneck:
            narrow = outputs // 4
            self.layer = [
                ConvNorm(inputs, narrow, 1),
                ConvNorm(narrow, narrow, 3, stride),
                ConvNorm(narrow, outputs, 1),
            ]
        else:
            self.layer = [ConvNorm(inputs, outputs, 3, stride), ConvNorm(outputs, outputs, 3)]
        same_shape = inputs == outputs and stride == 1
        self.shortcut = None if same_shape else ConvNorm(inputs, outputs, 1, stride)

    def __call__(self, x: Tensor) -> Tensor:
        change = x
        for layer in self.layer[:-1]:
            change = layer(change).relu()
        return (self.layer[-1](change) + (self.shortcut(x) if self.shortcut else x)).relu()


class ResNet(Pretrained):
    config_type: ClassVar[type[Config]] = ResNetConfig
    renames: ClassVar[Renames] = {
        r"^stem": "resnet.embedder.embedder",
        r"^stages\.(\d+)": r"resnet.encoder.stages.\1.layers",
        r"^fc": "classifier.1",
    }

    def __init__(self, config: ResNetConfig) -> None:
        width, bottleneck = config.embedding_size, config.layer_type == "bottleneck"
        self.labels = config.labels
        self.stem = ConvNorm(config.num_channels, width, 7, stride=2)
        self.stages: list[list[ResidualBlock]] = []
        for outputs, depth in zip(config.hidden_sizes, config.depths, strict=True):
            first = ResidualBlock(width, outputs, 2 if self.stages else 1, bottleneck)
            rest = [ResidualBlock(outputs, outputs, 1, bottleneck) for _ in range(depth - 1)]
            self.stages.append([first, *rest])
            width = outputs
        self.fc = nn.Linear(width, len(self.labels))

    def __call__(self, images: Tensor) -> Tensor:
        x = self.stem(images).relu().max_pool2d(3, stride=2, padding=1)
        for stage in self.stages:
            x = x.sequential(stage)
        return self.fc(x.mean((2, 3)))


class TimmConfig(TransformersConfig, frozen=True):
    architecture: Literal["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"]
    num_classes: Count = 1000
    global_pool: Literal["avg"] = "avg"
    model_args: Config | None = None
    """Each would change the architecture, so each is refused."""


class TimmResNet(ResNet):
    """The same network under timm's names. Its files name no classes, so they are numbered."""

    config_type = TimmConfig
    renames: ClassVar[Renames] = {
        r"^stem": "layer.0",
        r"^stages\.(\d+)": lambda match: f"layer{int(match[1]) + 1}",
        r"layer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
        r"layer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
        r"shortcut\.convolution": "downsample.0",
        r"shortcut\.normalization": "downsample.1",
    }

    def __init__(self, config: TimmConfig) -> None:
        layers = int(config.architecture.removeprefix("resnet"))
        depths = {18: (2, 2, 2, 2), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
        super().__init__(
            ResNetConfig(
                id2label={number: str(number) for number in range(config.num_classes)},
                hidden_sizes=(64, 128, 256, 512) if layers < 50 else (256, 512, 1024, 2048),
                depths=depths.get(layers, (3, 4, 6, 3)),
                layer_type="basic" if layers < 50 else "bottleneck",
            )
        )
