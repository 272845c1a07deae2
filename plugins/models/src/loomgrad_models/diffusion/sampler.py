"""How much noise each step has, and Euler's method for taking it away."""

from __future__ import annotations

from typing import Literal

import numpy as np

from loomgrad import Tensor
from loomgrad_models.errors import ModelError
from loomgrad_models.pretrained import Config, Count


class NoiseSchedule(Config, frozen=True):
    """The noise that a model was trained with. At each level, latents are clean + sigma·noise."""

    num_train_timesteps: Count = 1000
    beta_start: float = 0.00085
    beta_end: float = 0.012
    beta_schedule: Literal["scaled_linear"] = "scaled_linear"
    prediction_type: Literal["epsilon", "v_prediction"] = "epsilon"
    timestep_spacing: Literal["linspace", "leading", "trailing"] = "linspace"
    steps_offset: int = 0
    trained_betas: None = None
    rescale_betas_zero_snr: Literal[False] = False

    def steps(self, count: int) -> list[tuple[float, float, float]]:
        """Each step's timestep, its sigma, and the sigma that it leads to."""
        trained = self.num_train_timesteps
        if not 1 <= count <= trained:
            raise ModelError(f"the number of steps must be from 1 to {trained}, not {count}")
        betas = np.linspace(self.beta_start**0.5, self.beta_end**0.5, trained) ** 2
        signal = np.cumprod(1 - betas)
        timesteps = {
            "linspace": np.linspace(0, trained - 1, count),
            "leading": np.arange(count) * (trained // count) + self.steps_offset,
            "trailing": np.round(np.arange(1, count + 1) * trained / count) - 1,
        }[self.timestep_spacing][::-1].astype(float)
        sigmas = np.interp(timesteps, np.arange(trained), np.sqrt(1 / signal - 1)).tolist()
        return list(zip(timesteps.tolist(), sigmas, [*sigmas[1:], 0.0], strict=True))

    def first_latents(self, noise: Tensor, sigma: float) -> Tensor:
        return noise * ((sigma**2 + 1) ** 0.5 if self.timestep_spacing == "leading" else sigma)

    def euler_step(self, latents: Tensor, predicted: Tensor, sigma: Tensor, to: Tensor) -> Tensor:
        """Follows the predicted noise in a straight line from one level to the next."""
        noise = predicted
        if self.prediction_type == "v_prediction":
            variance = sigma.square() + 1
            noise = predicted * variance.rsqrt() + latents * sigma / variance
        return latents + noise * (to - sigma)
