"""Draws a picture from a prompt, with Stable Diffusion or SDXL. Needs: pip install pillow."""

import argparse
import sys
from pathlib import Path

from PIL import Image

from loomgrad import Tensor
from loomgrad.extend import LoomError
from loomgrad_models.diffusion import StableDiffusion


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("output", type=Path, help="the PNG file to write")
    parser.add_argument("--model", default="stabilityai/stable-diffusion-xl-base-1.0")
    parser.add_argument("--negative", help="what the picture should not show")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--guidance", type=float, default=7.5)
    parser.add_argument("--height", type=int)
    parser.add_argument("--width", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    arguments = parser.parse_args()
    if arguments.output.suffix.lower() != ".png" or not arguments.output.parent.is_dir():
        sys.exit(f"{arguments.output} must be a .png in a folder that exists")

    model = StableDiffusion(arguments.model, arguments.dtype)
    Tensor.manual_seed(arguments.seed)
    noise = model.noise(arguments.height, arguments.width)
    image = model(arguments.prompt, arguments.negative, arguments.steps, arguments.guidance, noise)
    Image.fromarray((image * 255).round().cast("uint8").numpy()).save(arguments.output)


if __name__ == "__main__":
    try:
        main()
    except (LoomError, OSError) as error:
        sys.exit(str(error))
