"""Rotary position embeddings, and the ways to stretch them over a longer context."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Literal, TypeAlias

from loomgrad import Device, Tensor
from loomgrad_models.config import Config, Count, Finite, Positive
from loomgrad_models.errors import ModelError

Rotation: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""Takes (batch, heads, time, width) and the positions."""

_Scaling: TypeAlias = Literal["default", "linear", "llama3", "yarn", "longrope"]
_STRETCH = "factor", "original_max_position_embeddings"
_SETTINGS_OF = {
    "default": (),
    "linear": ("factor",),
    "llama3": (*_STRETCH, "low_freq_factor", "high_freq_factor"),
    "yarn": (
        *_STRETCH, "attention_factor", "beta_fast", "beta_slow", "truncate", "mscale",
        "mscale_all_dim",
    ),
    "longrope": (*_STRETCH, "attention_factor", "short_factor", "long_factor"),
}  # fmt: skip


class RopeConfig(Config, frozen=True):
    _harmless = r"mrope_\w+|finetuned"  # in text, the three axes of M-RoPE have one position

    rope_type: _Scaling | None = None
    type: _Scaling | None = None  # the older name of rope_type
    rope_theta: Positive | None = None
    factor: Positive | None = None
    low_freq_factor: Finite = 1.0
    high_freq_factor: Finite = 4.0
    original_max_position_embeddings: Count = 8192
    divisors: tuple[Positive, ...] = ()
    """What each frequency is divided by, which is how GGUF files state Llama 3's scaling."""
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    truncate: bool = True
    mscale: Finite | None = None
    mscale_all_dim: Finite | None = None
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()

    @property
    def kind(self) -> _Scaling:
        return self.rope_type or self.type or "default"

    def rotation(self, width: int, default_theta: float, context: int) -> Rotation:
        """Turns channels i and i + `width` / 2 by an angle that grows with the position.

        Channels from `width` on stay as they are.
        """
        theta, factor = self.rope_theta or default_theta, self._factor(context)
        plain = [theta ** (-channel / width) for channel in range(0, width, 2)]
        kept = [self._kept(at, each, width, theta) for at, each in enumerate(plain)]
        speeds = [each * (x + (1 - x) / factor) for each, x in zip(plain, kept, strict=True)]
        is_long = self.kind == "longrope"
        rows = (
            [self.short_factor, self.long_factor]
            if is_long
            else [self.divisors or [1] * len(plain)]
        )
        if any(len(row) != len(plain) for row in rows):
            raise ValueError(f"RoPE needs {len(plain)} of each of its factors")
        table = [[each / by for each, by in zip(speeds, row, strict=True)] for row in rows]
        gain = self._gain(factor)

        @functools.cache  # in a closure, the tensors are not taken for the model's weights
        def speeds_on(device: str | tuple[str, ...]) -> list[Tensor]:
            return [Tensor(row, device, "float32", requires_grad=False) for row in table]

        speeds_on(Device.DEFAULT)  # a recording that filled the cache would be thrown away

        def rotate(x: Tensor, positions: Tensor) -> Tensor:
            speeds, *long = speeds_on(x.device)
            if long:
                last = positions.max(-1, keepdim=True)[..., None]  # of each text by itself
                speeds = (last >= self.original_max_position_embeddings).where(long[0], speeds)
            angles = positions[..., None] * speeds
            angles = angles[:, None] if positions.ndim == 2 else angles  # for all of a row's heads
            cos, sin = (x if gain == 1 else x * gain for x in (angles.cos(), angles.sin()))
            first, second = x[..., :width].chunk(2, dim=-1)
            turned = (first * cos - second * sin).cat(second * cos + first * sin, dim=-1)
            turned = turned.cast(x.dtype)
            return turned if width == x.shape[-1] else turned.cat(x[..., width:], dim=-1)

        return rotate

    def sharpening(self, context: int) -> float:
        """What DeepSeek multiplies its scores by."""
        strength = 0 if self.kind == "default" else self.mscale_all_dim or 0
        return _magnitude(self._factor(context), strength) ** 2

    def saved(self, default_theta: float) -> dict[str, object]:
        """As transformers' `rope_parameters`."""
        if self.divisors:
            raise ModelError("transformers has no setting for the rope_freqs of a GGUF file")
        own = {x: getattr(self, x) for x in _SETTINGS_OF[self.kind] if getattr(self, x) is not None}
        return {"rope_type": self.kind, "rope_theta": self.rope_theta or default_theta, **own}

    def _factor(self, context: int) -> float:
        is_implied = self.kind in ("yarn", "longrope")
        return self.factor or (context / self.original_max_position_embeddings if is_implied else 1)

    def _kept(self, pair: int, speed: float, width: int, theta: float) -> float:
        """1 for a pair that keeps its speed, and 0 for one that is slowed by the whole factor.

        Llama 3 and YaRN slow only the pairs that made few turns over the original context.
        """
        turns = self.original_max_position_embeddings / math.tau
        if self.kind == "llama3":
            turns, low, high = turns * speed, self.low_freq_factor, self.high_freq_factor
            return 1 if turns >= high else 0 if turns <= low else (turns - low) / (high - low)
        if self.kind == "yarn":
            ends = self.beta_fast or 32, self.beta_slow or 1
            low, high = (width / 2 * math.log(turns / each, theta) for each in ends)
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, width - 1)
            return 1 - min(max((pair - low) / (high - low or 0.001), 0), 1)
        return self.kind != "linear"

    def _gain(self, factor: float) -> float:
        """Of the rotated channels."""
        if self.kind not in ("yarn", "longrope"):
            return 1
        if self.attention_factor:
            return self.attention_factor
        if self.kind == "longrope":
            return math.sqrt(1 + math.log(max(factor, 1), self.original_max_position_embeddings))
        if self.mscale and self.mscale_all_dim:
            return _magnitude(factor, self.mscale) / _magnitude(factor, self.mscale_all_dim)
        return _magnitude(factor, 1)


def _magnitude(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
