"""What the classifiers share."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from loomgrad import Tensor, nn
from loomgrad_models.config import TransformersConfig


class ClassifierConfig(TransformersConfig, frozen=True):
    id2label: dict[int, str] = msgspec.field(default_factory=lambda: {0: "0", 1: "1"})

    @property
    def labels(self) -> list[str]:
        return [label for _, label in sorted(self.id2label.items())]


class ConvNorm:
    """A convolution and its BatchNorm. Unless told otherwise, only a stride shrinks the image."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        stride: int = 1,
        padding: Sequence[int] | None = None,
        groups: int = 1,
        eps: float = 1e-5,
        momentum: float = 0.1,
    ) -> None:
        self.convolution = nn.Conv2d(
            inputs, outputs, size, stride, padding or size // 2, groups=groups, bias=False
        )
        self.normalization = nn.BatchNorm(outputs, eps, momentum=momentum)

    def __call__(self, x: Tensor) -> Tensor:
        return self.normalization(self.convolution(x))
