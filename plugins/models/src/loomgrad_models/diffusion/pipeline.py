"""From a prompt to an image."""

from __future__ import annotations

import os

import msgspec

from loomgrad import Tensor, TinyJit, dtypes
from loomgrad.dtype import DTypeLike
from loomgrad.helpers import tqdm
from loomgrad_models.clip import ClipText, ProjectedClipText
from loomgrad_models.diffusion.autoencoder import Autoencoder, AutoencoderConfig
from loomgrad_models.diffusion.prompts import PromptTokenizer
from loomgrad_models.diffusion.sampler import NoiseSchedule
from loomgrad_models.diffusion.unet import UNet
from loomgrad_models.errors import ModelError
from loomgrad_models.folder import Folder


class _Index(msgspec.Struct):
    name: str = msgspec.field(name="_class_name")
    force_zeros_for_empty_prompt: bool = True


class StableDiffusion:
    """The text encoders, UNet, autoencoder and noise schedule of one model."""

    def __init__(self, source: str | os.PathLike[str], dtype: DTypeLike = "float32") -> None:
        index = Folder(source).json("model_index.json", _Index)
        if index.name not in ("StableDiffusionPipeline", "StableDiffusionXLPipeline"):
            raise ModelError(f"{source} holds a {index.name}, not Stable Diffusion or SDXL")
        self.xl = "XL" in index.name
        self._blank_is_zeros = self.xl and index.force_zeros_for_empty_prompt
        self.schedule = Folder(source, "scheduler").json("scheduler_config.json", NoiseSchedule)
        if not self.xl:  # older files say 0 by mistake, and diffusers corrects them too
            self.schedule = msgspec.structs.replace(self.schedule, steps_offset=1)
        self.unet = UNet.from_pretrained(Folder(source, "unet"), dtype)
        self.encoders: list[tuple[PromptTokenizer, ClipText]] = []
        for suffix, kind in [("", ClipText), ("_2", ProjectedClipText)][: 1 + self.xl]:
            encoder = kind.from_pretrained(Folder(source, f"text_encoder{suffix}"), dtype)
            length = encoder.config.max_position_embeddings
            tokenizer = PromptTokenizer(Folder(source, f"tokenizer{suffix}"), length)
            self.encoders.append((tokenizer, encoder))
        vae = Folder(source, "vae")
        overflows = self.unet.conv_in.weight.dtype is dtypes.float16
        upcast = overflows and vae.json("config.json", AutoencoderConfig).force_upcast
        self.autoencoder = Autoencoder.from_pretrained(vae, "float32" if upcast else dtype)
        self._shrink = 1 << len(self.autoencoder.config.block_out_channels) - 1

    def noise(self, height: int | None = None, width: int | None = None) -> Tensor:
        """Where an image of this many pixels starts. The default is the size that was trained."""
        native = self.unet.config.sample_size * self._shrink
        sizes = [native if size is None else size for size in (height, width)]
        if any(size < 1 or size % self._shrink for size in sizes):
            raise ModelError(f"the sides {sizes} must be positive multiples of {self._shrink}")
        channels = self.unet.config.in_channels
        return Tensor.randn(1, channels, *(size // self._shrink for size in sizes))

    def __call__(
        self,
        prompt: str,
        negative: str | None = None,
        steps: int = 30,
        guidance: float = 7.5,
        noise: Tensor | None = None,
    ) -> Tensor:
        """An image that is (height, width, 3), from 0 to 1. Guidance above 1 shuns `negative`."""
        plan, noise = self.schedule.steps(steps), self.noise() if noise is None else noise
        text, added = self._condition([negative, prompt] if guidance > 1 else [prompt], noise)
        latents = self.schedule.first_latents(noise, plan[0][1])
        for step in tqdm(plan, "denoising", disable=None):
            latents = self._step(latents, Tensor(step), text, added, guidance)
        return (self.autoencoder.decode(latents)[0].permute(1, 2, 0).float() / 2 + 0.5).clip(0, 1)

    def _condition(self, prompts: list[str | None], noise: Tensor) -> tuple[Tensor, Tensor | None]:
        encoded = [
            (encoder, Tensor([tokenizer(prompt or "") for prompt in prompts]))
            for tokenizer, encoder in self.encoders
        ]
        last, last_tokens = encoded[-1]
        if not self.xl:
            return last(last_tokens).realize(), None
        kept = Tensor([[prompt is not None or not self._blank_is_zeros] for prompt in prompts])
        first, second = (encoder.hidden_states(tokens)[-2] for encoder, tokens in encoded)
        text = kept[:, None].where(first.cat(second, dim=-1), 0)
        height, width = (size * self._shrink for size in noise.shape[2:])
        added = self.unet.added_condition(kept.where(last.pooled(last_tokens), 0), height, width)
        return text.realize(added), added

    @TinyJit
    def _step(
        self, latents: Tensor, step: Tensor, text: Tensor, added: Tensor | None, guidance: float
    ) -> Tensor:
        timestep, sigma, next_sigma = step.chunk(3)
        scaled = (latents * (sigma.square() + 1).rsqrt()).expand(len(text), *latents.shape[1:])
        predicted = self.unet(scaled, timestep, text, added).float()
        if guidance > 1:
            predicted = predicted[:1].lerp(predicted[1:], guidance)
        return self.schedule.euler_step(latents, predicted, sigma, next_sigma)
