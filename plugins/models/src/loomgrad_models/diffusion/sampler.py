"""How much noise each step has, and Euler's method for taking it away."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from loomgrad import Tensor
from loomgrad_models.config import Config, Count, Positive, Probability
from loomgrad_models.errors import ModelError

# These differ only in how they solve the same equation, for which Euler's method stands in.
_SOLVERS = (
    "DDIM", "DDPM", "DEISMultistep", "DPMSolverMultistep", "DPMSolverSDE", "DPMSolverSinglestep",
    "EulerAncestralDiscrete", "EulerDiscrete", "HeunDiscrete", "KDPM2AncestralDiscrete",
    "KDPM2Discrete", "LMSDiscrete", "PNDM", "UniPCMultistep",
)  # fmt: skip
_KARRAS_POWER = 7


class NoiseSchedule(Config, frozen=True):
    """The noise that a model was trained with. At each level, latents are clean + sigma·noise."""

    _harmless = (  # the options of the other solvers, and the values for options that are off
        r"solver_\w+|algorithm_type|lower_order_final|euler_at_final|predict_x0|disable_corrector"
        r"|skip_prk_steps|set_alpha_to_one|variance_type|clip_sample(_range)?|lambda_min_clipped"
        r"|noise_sampler_seed|sample_max_value|dynamic_thresholding_ratio|flow_shift"
        r"|time_shift_type|tensor_format"
    )

    num_train_timesteps: Count = 1000
    beta_start: Probability = 0.00085
    beta_end: Probability = 0.012
    beta_schedule: Literal["linear", "scaled_linear"] = "scaled_linear"
    prediction_type: Literal["epsilon", "v_prediction"] = "epsilon"
    timestep_spacing: Literal["linspace", "leading", "trailing"] = "linspace"
    steps_offset: int = 0
    trained_betas: None = None
    rescale_betas_zero_snr: Literal[False] = False
    use_karras_sigmas: bool | None = False
    use_exponential_sigmas: bool | None = False
    sigma_min: Positive | None = None
    sigma_max: Positive | None = None
    final_sigmas_type: Literal["zero", "sigma_min"] = "zero"
    interpolation_type: Literal["linear"] = "linear"
    timestep_type: Literal["discrete"] = "discrete"

    @classmethod
    def _completed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        name = str(settings.get("_class_name", "EulerDiscreteScheduler"))
        if name.removesuffix("Scheduler") not in _SOLVERS:
            raise ValueError(f"the scheduler {name} is not supported")
        return {"beta_start": 0.0001, "beta_end": 0.02, "beta_schedule": "linear"} | settings

    def steps(self, count: int) -> list[tuple[float, float, float]]:
        """Each step's timestep, its sigma, and the sigma that it leads to."""
        trained = self.num_train_timesteps
        if not 1 <= count <= trained:
            raise ModelError(f"the number of steps must be from 1 to {trained}, not {count}")
        power = 2 if self.beta_schedule == "scaled_linear" else 1
        betas = _spaced(self.beta_start, self.beta_end, trained, power)
        levels = np.sqrt(1 / np.cumprod(1 - betas) - 1)
        timesteps = {
            "linspace": np.linspace(0, trained - 1, count),
            "leading": np.arange(count) * (trained // count) + self.steps_offset,
            "trailing": np.round(np.arange(1, count + 1) * trained / count) - 1,
        }[self.timestep_spacing][::-1].astype(float)
        sigmas = np.interp(timesteps, np.arange(trained), levels)
        if self.use_karras_sigmas or self.use_exponential_sigmas:
            high, low = self.sigma_max or sigmas[0], self.sigma_min or sigmas[-1]
            if self.use_karras_sigmas:
                sigmas = _spaced(high, low, count, _KARRAS_POWER)
            else:
                sigmas = np.geomspace(high, low, count)
            timesteps = np.interp(np.log(sigmas), np.log(levels), np.arange(trained))
        targets = np.append(sigmas[1:], levels[0] if self.final_sigmas_type == "sigma_min" else 0)
        return list(zip(timesteps.tolist(), sigmas.tolist(), targets.tolist(), strict=True))

    def first_latents(self, noise: Tensor, sigma: float) -> Tensor:
        return noise * ((sigma**2 + 1) ** 0.5 if self.timestep_spacing == "leading" else sigma)

    def euler_step(self, latents: Tensor, predicted: Tensor, sigma: Tensor, to: Tensor) -> Tensor:
        """Follows the predicted noise in a straight line from one level to the next."""
        noise = predicted
        if self.prediction_type == "v_prediction":
            variance = sigma.square() + 1
            noise = predicted * variance.rsqrt() + latents * sigma / variance
        return latents + noise * (to - sigma)


def _spaced(first: float, last: float, count: int, power: int) -> npt.NDArray[np.float64]:
    """Values whose roots of this power are evenly spaced."""
    return np.linspace(first ** (1 / power), last ** (1 / power), count) ** power
