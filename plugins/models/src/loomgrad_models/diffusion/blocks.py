"""The convolutional parts that the UNet and the autoencoder share."""

from __future__ import annotations

from collections.abc import Sequence

from loomgrad import Tensor, nn


class ResidualBlock:
    """Two convolutions. Between them, in the UNet, the embedded time shifts each channel."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        groups: int,
        eps: float,
        time_width: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        self.dropout = dropout
        self.norm1 = nn.GroupNorm(groups, inputs, eps)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.time_emb_proj = nn.Linear(time_width, outputs) if time_width else None
        self.norm2 = nn.GroupNorm(groups, outputs, eps)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.conv_shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else None

    def __call__(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        change = self.conv1(self.norm1(x).silu())
        if self.time_emb_proj and time is not None:
            change = change + self.time_emb_proj(time.silu())[:, :, None, None]
        change = self.conv2(self.norm2(change).silu().dropout(self.dropout))
        return change + (self.conv_shortcut(x) if self.conv_shortcut else x)


class Downsample:
    def __init__(self, channels: int, padding: int | Sequence[int]) -> None:
        self.conv = nn.Conv2d(channels, channels, 3, stride=2, padding=padding)

    def __call__(self, x: Tensor) -> Tensor:
        return self.conv(x)


class Upsample:
    def __init__(self, channels: int) -> None:
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)

    def __call__(self, x: Tensor, size: tuple[int, ...] | None = None) -> Tensor:
        """Doubles the image. `size` is one less where halving had rounded up."""
        doubled = x.repeat_interleave(2, dim=2).repeat_interleave(2, dim=3)
        return self.conv(doubled if size is None else doubled[:, :, : size[0], : size[1]])


def as_sequence(image: Tensor) -> Tensor:
    return image.flatten(2).transpose(1, 2)


def as_image(sequence: Tensor, like: Tensor) -> Tensor:
    return sequence.transpose(1, 2).reshape(like.shape)
