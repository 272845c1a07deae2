"""Names what an image shows, with a ResNet trained on ImageNet. Needs: pip install pillow."""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from loomgrad import Tensor
from loomgrad.extend import LoomError
from loomgrad_models.vision import ResNet, TimmResNet


def read_image(path: Path) -> Tensor:
    """The middle of the picture, as the normalised 224×224 batch that the network expects."""
    with Image.open(path) as file:
        upright = ImageOps.exif_transpose(file).convert("RGB")
    square = ImageOps.fit(upright, (256, 256), Image.Resampling.BICUBIC).crop((16, 16, 240, 240))
    mean, deviation = Tensor([0.485, 0.456, 0.406]), Tensor([0.229, 0.224, 0.225])
    return ((Tensor(np.asarray(square)) / 255 - mean) / deviation).permute(2, 0, 1)[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("--model", default="microsoft/resnet-50", help="a hub name or a folder")
    parser.add_argument("--timm", action="store_true", help="the model is in timm's format")
    arguments = parser.parse_args()

    image = read_image(arguments.image)
    model = (TimmResNet if arguments.timm else ResNet).from_pretrained(arguments.model)
    shares, classes = model(image)[0].softmax().topk(min(5, len(model.labels)))
    shares.realize(classes)
    for share, number in zip(shares.tolist(), classes.tolist(), strict=True):
        print(f"{share:6.1%}  {model.labels[number]}")


if __name__ == "__main__":
    try:
        main()
    except (LoomError, OSError) as error:
        sys.exit(str(error))
