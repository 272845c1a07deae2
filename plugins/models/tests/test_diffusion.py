"""Stable Diffusion and SDXL against diffusers on the same random weights."""

import json

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import pre_tokenizers

from loomgrad import Tensor
from loomgrad_models.diffusion import NoiseSchedule, StableDiffusion
from loomgrad_models.errors import ModelError
from loomgrad_models.folder import Folder

NOISE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
PROMPT = "A  cat's 2 hats, né!"


def save_pipeline(folder, randomized, xl):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*alphabet, *(char + "</w>" for char in alphabet), "at", "at</w>"]
    words += ["<|startoftext|>", "<|endoftext|>"]
    vocabulary, merges = {word: at for at, word in enumerate(words)}, [("a", "t"), ("a", "t</w>")]
    text = transformers.CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=20,
        projection_dim=8,
        bos_token_id=len(words) - 2,
        eos_token_id=len(words) - 1,
    )
    extras = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": 32,
        "transformer_layers_per_block": (1, 2),
        "use_linear_projection": True,
    }
    unet = diffusers.UNet2DConditionModel(
        sample_size=6,
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(2, 4),
        cross_attention_dim=32 if xl else 16,
        norm_num_groups=4,
        **(extras if xl else {}),
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        norm_num_groups=4,
        scaling_factor=5.0,
    )
    parts = {
        "unet": randomized(unet),
        "vae": randomized(vae),
        "text_encoder": randomized(transformers.CLIPTextModel(text)),
        "tokenizer": transformers.CLIPTokenizer(vocabulary, merges, model_max_length=20),
        "scheduler": diffusers.EulerDiscreteScheduler(
            **NOISE,
            steps_offset=1,
            timestep_spacing="leading" if xl else "linspace",
            prediction_type="epsilon" if xl else "v_prediction",
        ),
    }
    if xl:
        pipeline = diffusers.StableDiffusionXLPipeline(
            text_encoder_2=randomized(transformers.CLIPTextModelWithProjection(text)),
            tokenizer_2=transformers.CLIPTokenizer(
                vocabulary, merges, model_max_length=20, pad_token="!"
            ),
            **parts,
        )
    else:
        pipeline = diffusers.StableDiffusionPipeline(
            safety_checker=None, feature_extractor=None, requires_safety_checker=False, **parts
        )
    pipeline.save_pretrained(folder)
    # The published models have these two files in place of a tokenizer.json.
    (folder / "tokenizer/tokenizer.json").unlink()
    (folder / "tokenizer/vocab.json").write_text(json.dumps(vocabulary))
    (folder / "tokenizer/merges.txt").write_text("#version: 0.2\na t\na t</w>\n")
    return pipeline


@pytest.mark.parametrize("xl", [False, True], ids=["SD", "SDXL"])
def test_text_to_image(tmp_path, randomized, close, example, xl):
    reference = save_pipeline(tmp_path, randomized, xl)
    model = StableDiffusion(tmp_path)
    noise = torch.randn(1, 4, 6, 5, generator=torch.Generator().manual_seed(0))
    expected = reference(
        PROMPT,
        height=16,  # diffusers wants multiples of 8 here, but takes the size from the latents
        width=16,
        **dict.fromkeys(["original_size", "target_size"] if xl else [], (12, 10)),
        num_inference_steps=4,
        guidance_scale=3.0,
        latents=noise,
        output_type="pt",
    ).images
    image = model(PROMPT, steps=4, guidance=3.0, noise=Tensor(noise.numpy()))
    close(image, expected[0].permute(1, 2, 0))
    with pytest.raises(ModelError, match="18 is the most"):
        model("a " * 19)
    with pytest.raises(ModelError, match="multiples of 2"):
        model.noise(11, 12)
    if xl:
        latents = reference.vae.encode(expected).latent_dist.mean * 5
        close(model.autoencoder.encode(Tensor(expected.numpy())), latents)
    else:
        options = "--steps", 1, "--guidance", 3, "--height", 12, "--width", 10, "--seed", 5
        example("text_to_image", PROMPT, tmp_path / "a.png", "--model", tmp_path, *options)
        Tensor.manual_seed(5)
        image = model(PROMPT, steps=1, guidance=3.0, noise=model.noise(12, 10)).numpy()
        np.testing.assert_allclose(Image.open(tmp_path / "a.png"), image * 255, atol=0.51)


@pytest.mark.parametrize("spacing", ["linspace", "leading", "trailing"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta_schedule": "linear", "final_sigmas_type": "sigma_min"},
        {"use_karras_sigmas": True},
        {"use_karras_sigmas": True, "sigma_min": 0.002, "sigma_max": 80.0},
        {"use_exponential_sigmas": True},
    ],
)
def test_noise_levels(tmp_path, spacing, options):
    settings = NOISE | options | {"timestep_spacing": spacing, "steps_offset": 1}
    reference = diffusers.EulerDiscreteScheduler(**settings)
    reference.save_pretrained(tmp_path)
    reference.set_timesteps(7)
    expected = np.stack([reference.timesteps, reference.sigmas[:-1], reference.sigmas[1:]], 1)
    steps = Folder(tmp_path).json("scheduler_config.json", NoiseSchedule).steps(7)
    # diffusers finds a sigma's timestep from logarithms in float32.
    searched = "use_karras_sigmas" in options or "use_exponential_sigmas" in options
    np.testing.assert_allclose(np.array(steps)[:, 0], expected[:, 0], 1e-4, 1e-3 * searched)
    np.testing.assert_allclose(np.array(steps)[:, 1:], expected[:, 1:], rtol=1e-4)
