"""Memory and time of a 12-layer transformer's gradients, with and without `checkpoint`.

Run `python -m benchmarks.checkpointing [--device CUDA]`.
"""

from __future__ import annotations

import argparse
import statistics
import timeit
from collections.abc import Callable

from benchmarks.rows import FLOATS
from loomgrad import Context, Device, GlobalCounters, Tensor, TinyJit, checkpoint, nn

_SIZES = {"CPU": (4, 256, 256), "CUDA": (16, 1024, 768)}  # batch, length and width
_LAYERS, _HEAD, _TURNS = 12, 64, 7


class _Block:
    def __init__(self, width: int) -> None:
        self.norms = [nn.LayerNorm(width) for _ in range(2)]
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def __call__(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norms[0](x)).unflatten(2, (3, -1, _HEAD)).permute(2, 0, 3, 1, 4)
        mixed = heads[0].scaled_dot_product_attention(heads[1], heads[2], is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.norms[1](x)).gelu())


def _prepared(blocks: list[_Block], x: Tensor, wraps: bool) -> tuple[Callable[[], None], int]:
    """A step, and the bytes that its recording holds besides the gradients."""
    weights, before = nn.state.get_parameters(blocks), GlobalCounters.mem_used
    layers = [checkpoint(each) if wraps else each for each in blocks]
    step = TinyJit(lambda x: x.sequential(layers).float().square().mean().gradient(*weights))
    for _ in range(3):
        gradients = step(x)
    held = GlobalCounters.mem_used - before - sum(each.nbytes() for each in gradients)

    def run() -> None:
        step(x)
        Device[x.device].synchronize()

    return run, held


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpointing", description=__doc__)
    parser.add_argument("--device", type=str.upper, choices=FLOATS, default="CPU")
    device = parser.parse_args().device
    with Context(DEVICE=device, DEFAULT_FLOAT=FLOATS[device].name):
        x, blocks = (
            Tensor.randn(_SIZES[device]),
            [_Block(_SIZES[device][2]) for _ in range(_LAYERS)],
        )
        Tensor.realize(x, *nn.state.get_parameters(blocks))
        steps, held = zip(*[_prepared(blocks, x, wraps) for wraps in (False, True)], strict=True)
        turns = [[timeit.timeit(each, number=1) for each in steps] for _ in range(_TURNS)]
    print(f"{Device[device].info.description}; sizes {_SIZES[device]}.\n")
    print("| | Activations, MB | Median, ms |\n| --- | ---: | ---: |")
    for name, nbytes, times in zip(
        ("plain", "checkpoint"), held, zip(*turns, strict=True), strict=True
    ):
        print(f"| {name} | {nbytes / 1e6:,.0f} | {statistics.median(times) * 1e3:.4g} |")


if __name__ == "__main__":
    main()
