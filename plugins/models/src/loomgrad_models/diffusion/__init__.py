"""Stable Diffusion 1 and 2 and SDXL, from folders in the layout of diffusers."""

from loomgrad_models.diffusion.autoencoder import Autoencoder, AutoencoderConfig
from loomgrad_models.diffusion.pipeline import StableDiffusion
from loomgrad_models.diffusion.sampler import NoiseSchedule
from loomgrad_models.diffusion.unet import SDXL_UNET, UNet, UNetConfig

__all__ = [
    "SDXL_UNET",
    "Autoencoder",
    "AutoencoderConfig",
    "NoiseSchedule",
    "StableDiffusion",
    "UNet",
    "UNetConfig",
]
