"""Trains on handwritten digits, with each batch divided among the ranks of a job.

    mpiexec -n 2 python examples/mnist_parallel.py --checkpoint digits.safetensors

The losses are those of one process, to rounding. A job that is started again goes on from its
checkpoint, on any number of ranks.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from mnist import load_digits

import loomgrad_distributed as distributed
from loomgrad import Tensor, TinyJit, nn

BATCH = 48


def layers() -> list[Callable[[Tensor], Tensor]]:
    """With no BatchNorm, an image's loss does not depend on the others in its rank's part."""
    return [
        *(nn.Conv2d(1, 16, 5), Tensor.relu, Tensor.max_pool2d),
        *(nn.Conv2d(16, 32, 5), Tensor.relu, Tensor.max_pool2d),
        *(lambda x: x.flatten(1), nn.Linear(32 * 4 * 4, 10)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="an .npz of `images` (0 to 255) and `labels`")
    parser.add_argument("--steps", type=int, default=300, help="in all, with those of earlier runs")
    parser.add_argument("--checkpoint", type=Path)
    arguments = parser.parse_args()

    world = distributed.init()
    if BATCH % world.size:
        parser.error(f"a batch of {BATCH} cannot be divided among {world.size} ranks")
    images, labels = load_digits(arguments.data)
    Tensor.manual_seed(world.rank)
    model = layers()
    optimizer = distributed.DataParallel(nn.optim.SGD(nn.state.get_parameters(model), 0.03, 0.9))
    state, done = {"model": model, "optimizer": optimizer}, 0
    if arguments.checkpoint:
        notes = distributed.load_checkpoint(arguments.checkpoint, state, missing_ok=True)
        done = notes.get("steps", 0)

    @TinyJit
    @Tensor.train()
    def step(images: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = (images / 255).sequential(model).sparse_categorical_crossentropy(labels).backward()
        optimizer.step()
        return distributed.all_reduce(loss.detach(), "mean")

    for number in range(done + 1, arguments.steps + 1):
        # Every rank draws the same batch, which follows from the step's number, and takes its part.
        batch = np.random.default_rng(number).choice(len(labels), BATCH, replace=False)
        part = np.split(batch, world.size)[world.rank]
        loss = step(Tensor(images[part]), Tensor(labels[part]))
        if world.rank == 0:
            print(f"step {number}: loss {loss.item():.6f}", flush=True)
        if arguments.checkpoint and (number % 100 == 0 or number == arguments.steps):
            distributed.save_checkpoint(arguments.checkpoint, state, steps=number)


if __name__ == "__main__":
    main()
