"""Trains a ResNet on CIFAR-10, or on other small images, with random shifts and mirroring."""

import argparse
import math
import sys
import zipfile
from pathlib import Path

import numpy as np

from loomgrad import Tensor, TinyJit, nn
from loomgrad.extend import LoomError
from loomgrad.helpers import trange
from loomgrad_models.vision.common import ConvNorm
from loomgrad_models.vision.resnet import ResidualBlock

SHIFT = 4


class Network:
    """Three stages of `depth` blocks. A depth of 3 is ResNet-20."""

    def __init__(self, channels: int, classes: int, depth: int) -> None:
        self.stem, self.blocks, inputs = ConvNorm(channels, 16, 3), [], 16
        for width in [16] * depth + [32] * depth + [64] * depth:
            self.blocks.append(ResidualBlock(inputs, width, stride=width // inputs))
            inputs = width
        self.classifier = nn.Linear(inputs, classes)

    def __call__(self, images: Tensor) -> Tensor:
        x = self.stem(images / 64 - 2).relu().sequential(self.blocks)
        return self.classifier(x.mean((2, 3)))


def augment(images: Tensor) -> Tensor:
    """Shifts each image by a few pixels, and mirrors half of them."""
    count, _, height, width = images.shape
    down, across = Tensor.randint(2, count, 1, 1, 1, high=2 * SHIFT + 1)
    rows = (Tensor.arange(height)[:, None] + down - SHIFT).clip(0, height - 1)
    columns = (Tensor.arange(width) + across - SHIFT).clip(0, width - 1)
    columns = (Tensor.rand(count, 1, 1, 1) < 0.5).where(width - 1 - columns, columns)
    return images.gather(2, rows.expand(images.shape)).gather(3, columns.expand(images.shape))


def load(path: Path | None) -> tuple[Tensor, ...]:
    if path is None:
        return nn.datasets.cifar()
    names = "train_images", "train_labels", "test_images", "test_labels"
    try:
        with np.load(path) as file:
            arrays = [file[name] for name in names]
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        sys.exit(f"cannot read the arrays {', '.join(names)} from {path}: {error}")
    for images, labels in (arrays[:2], arrays[2:]):
        if images.ndim != 4 or images.shape[1] > 4 or labels.shape != images.shape[:1]:
            sys.exit(f"need NCHW images and a label each, not {images.shape} and {labels.shape}")
    return tuple(map(Tensor, arrays))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        help="an .npz of {train,test}_images (0 to 255) and {train,test}_labels",
    )
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--depth", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    images, labels, test_images, test_labels = load(arguments.data)
    if not 0 < arguments.batch <= len(images):
        sys.exit(f"the batch must have from 1 to {len(images)} images")
    random = np.random.default_rng(arguments.seed)
    Tensor.manual_seed(arguments.seed)
    network = Network(images.shape[1], int(labels.max().item()) + 1, arguments.depth)
    parameters = nn.state.get_parameters(network)
    optimizer = nn.optim.SGD(parameters, momentum=0.9, weight_decay=5e-4, nesterov=True)

    @TinyJit
    @Tensor.train()
    def step(batch: Tensor, learning_rate: Tensor) -> Tensor:
        optimizer.lr.assign(learning_rate)
        optimizer.zero_grad()
        loss = network(augment(images[batch])).sparse_categorical_crossentropy(labels[batch].int())
        loss.backward()
        optimizer.step()
        return loss

    @TinyJit
    def count_right(images: Tensor, labels: Tensor) -> Tensor:
        return (network(images).argmax(1) == labels).sum()

    steps = len(images) // arguments.batch
    for epoch in range(arguments.epochs):
        order = random.permutation(len(images))[: steps * arguments.batch].reshape(steps, -1)
        for at in (progress := trange(steps)):
            done = (epoch + at / steps) / arguments.epochs
            rate = 0.05 * (1 + math.cos(math.pi * done))
            loss = step(Tensor(order[at], dtype="int32"), Tensor([rate]))
            progress.set_description(f"epoch {epoch + 1}, loss {loss.item():.3f}", refresh=False)

    parts = zip(test_images.split(500), test_labels.split(500), strict=True)
    right = sum(count_right(*part).item() for part in parts)
    print(f"accuracy: {100 * right / len(test_labels):.1f}%")


if __name__ == "__main__":
    try:
        main()
    except (LoomError, OSError) as error:
        sys.exit(str(error))
