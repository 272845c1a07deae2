"""Whether the copy engine can fetch a contraction's operands, and the tensor maps that say how."""

from __future__ import annotations

import math
from typing import NamedTuple

from loomgrad.backend import Ranges, Strided, UOp, max_volume

DEPTH = 64  # elements along K in a stage: one swizzled line of 128 bytes
RANK = 5  # the most that a tensor map has: a matrix, and three ranges of a batch
_ITEMSIZE = 2
_STEP = 16 // _ITEMSIZE  # what starts and strides must be multiples of


class TensorMap(NamedTuple):
    """A view of one of a function's buffer arguments, innermost axis first.

    `start` and `strides` are in bytes, and the innermost stride is left out.
    """

    argument: int
    start: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


class Operand(NamedTuple):
    """A batch of matrices whose rows run along `rows`, which is the end of M or of N."""

    access: Strided
    rows: Ranges
    batch: Ranges
    depth: int
    pitch: int
    """The stride of the axis of the matrix that is not contiguous."""
    transposed: bool
    """Whether that axis is K."""

    def tensor_map(self, argument: int, tile_rows: int, sharers: int) -> TensorMap:
        """Its box is one block's share of the lines in a stage."""
        rows, unused = max_volume(self.rows), [1] * (RANK - 2 - len(self.batch))
        matrix = (rows, self.depth) if self.transposed else (self.depth, rows)
        sizes = *matrix, *(max_volume([axis]) for axis in self.batch), *unused
        outer = [self.access.strides[axis] for axis in self.batch] + [self.pitch] * len(unused)
        strides = tuple(stride * _ITEMSIZE for stride in (self.pitch, *outer))
        box = DEPTH, (DEPTH if self.transposed else tile_rows) // sharers, *[1] * (RANK - 2)
        return TensorMap(argument, self.access.offset * _ITEMSIZE, sizes, strides, box)


def _even_end(ranges: Ranges, access: Strided) -> Ranges:
    """The innermost of `ranges`, as many as `access` runs through with one stride."""
    start, stride = len(ranges) - 1, access.strides.get(ranges[-1], 0)
    while start and access.strides.get(ranges[start - 1], 0) == stride * max_volume(ranges[start:]):
        start -= 1
    return ranges[start:]


def operand_of(node: UOp, own: Ranges, k: Ranges) -> Operand | None:
    """`own` is M or N. None if no tensor map can describe the operand."""
    if (access := Strided.of(node)) is None or _even_end(k, access) != k:
        return None
    rows = _even_end(own, access)
    batch = tuple(axis for axis in access.strides if axis not in rows + k)
    transposed = access.strides.get(k[-1]) != 1
    line, across = (rows, k) if transposed else (k, rows)
    pitch = access.strides.get(across[-1], 0)
    strides = [pitch, *(access.strides[axis] for axis in batch)]
    if (
        access.strides.get(line[-1]) != 1
        or len(strides) >= RANK
        or min(strides) < max_volume(line)
        or math.gcd(access.offset, *strides) % _STEP
        or max(map(max_volume, (rows, k))) >= 1 << 30
    ):
        return None
    return Operand(access, rows, batch, max_volume(k), pitch, transposed)
