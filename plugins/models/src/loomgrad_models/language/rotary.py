"""Rotary position embeddings, and the ways to stretch them over a longer context."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from loomgrad import Device, Tensor
from loomgrad_models.config import Config, Count, One, Positive
from loomgrad_models.errors import ModelError

_Scaling: TypeAlias = Literal["default", "linear", "llama3"]


class RopeConfig(Config, frozen=True):
    rope_type: _Scaling | None = None
    type: _Scaling | None = None  # the older name of rope_type
    rope_theta: Positive | None = None
    factor: Positive = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: Count = 8192
    partial_rotary_factor: One = 1.0
    divisors: tuple[Positive, ...] = ()
    """What each frequency is divided by, which is how GGUF files state Llama 3's scaling."""

    def frequencies(self, width: int, default_theta: float) -> list[float]:
        """The angle by which each pair of a head's channels turns from a position to the next."""
        theta = self.rope_theta or default_theta
        plain = [theta ** (-channel / width) for channel in range(0, width, 2)]
        divisors = self.divisors or [1.0] * len(plain)
        return [self._scaled(each) / by for each, by in zip(plain, divisors, strict=True)]

    def saved(self, default_theta: float) -> dict[str, object]:
        """As transformers' `rope_parameters`."""
        if self.divisors:
            raise ModelError("transformers has no setting for the rope_freqs of a GGUF file")
        kind = self.rope_type or self.type or "default"
        llama3 = "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
        names = {"default": (), "linear": ("factor",), "llama3": ("factor", *llama3)}[kind]
        own = {name: getattr(self, name) for name in names}
        return {"rope_type": kind, "rope_theta": self.rope_theta or default_theta, **own}

    def _scaled(self, frequency: float) -> float:
        match self.rope_type or self.type:
            case "linear":
                return frequency / self.factor
            case "llama3":  # slows only the pairs that made few turns over the original context
                turns = self.original_max_position_embeddings * frequency / math.tau
                low, high = self.low_freq_factor, self.high_freq_factor
                kept = 1 if turns >= high else 0 if turns <= low else (turns - low) / (high - low)
                return frequency * (kept + (1 - kept) / self.factor)
        return frequency


def rotation(frequencies: Sequence[float]) -> Callable[[Tensor, Tensor], Tensor]:
    """Turns channels i and i + width / 2 of each head by an angle that grows with the position."""

    @functools.cache  # in a closure, the tensor is not taken for one of the model's weights
    def speeds_on(device: str | tuple[str, ...]) -> Tensor:
        return Tensor(list(frequencies), device, "float32", requires_grad=False)

    speeds_on(Device.DEFAULT)  # a recording that filled the cache would be thrown away

    def rotate(x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[..., None] * speeds_on(x.device)
        angles = angles[:, None] if positions.ndim == 2 else angles  # for all of a row's heads
        cos, sin = angles.cos(), angles.sin()
        first, second = x.chunk(2, dim=-1)
        return (first * cos - second * sin).cat(second * cos + first * sin, dim=-1).cast(x.dtype)

    return rotate
