"""The tile language: kernels that are written for blocks of elements, and run on every backend.

This is experimental: it may change from one release to the next.
"""

from typing import TYPE_CHECKING

from loomgrad.imports import lazy_names
from loomgrad.tile.arrays import Input, Output, output
from loomgrad.tile.loops import Block, grid, range
from loomgrad.tile.tiles import Tile, arange, full, zeros

if TYPE_CHECKING:
    from loomgrad.tensor.tile_kernels import Arguments, Kernel, kernel
else:  # the compiler does not need `Tensor`
    __getattr__ = lazy_names(__name__, {"tensor.tile_kernels": "Arguments Kernel kernel"})

__all__ = [
    "Arguments", "Block", "Input", "Kernel", "Output", "Tile", "arange", "full", "grid", "kernel",
    "output", "range", "zeros",
]  # fmt: skip
