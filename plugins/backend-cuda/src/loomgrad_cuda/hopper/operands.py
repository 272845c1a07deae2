"""Whether the copy engine can fetch a product's operands, and the tensor maps that say how."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from loomgrad.backend import Ranges, Strided, UOp, dtypes, extent, max_volume

SIXTEEN_BIT = dtypes.float16, dtypes.bfloat16
DEPTH = 64  # elements along K in a slab: one swizzled line of 128 bytes
LINE_BYTES = 128
RANK = 5  # the most axes that a tensor map has
_ITEMSIZE = 2
_STEP = 16 // _ITEMSIZE  # what starts and strides must be multiples of


class TensorMap(NamedTuple):
    """A view of a buffer, innermost axis first, and the box that one copy takes from it.

    `start` and `strides` are in bytes, and the innermost stride is left out.
    """

    buffer: UOp
    start: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]

    @staticmethod
    def of(
        buffer: UOp, offset: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]
    ) -> TensorMap:
        """From a description in elements, of any rank up to RANK."""
        ones = [1] * RANK
        nbytes = tuple(stride * _ITEMSIZE for stride in [*strides, *[strides[0]] * RANK])
        sizes, box = (*sizes, *ones)[:RANK], (*box, *ones)[:RANK]
        return TensorMap(buffer, offset * _ITEMSIZE, sizes, nbytes[: RANK - 1], box)


class Operand(NamedTuple):
    """Matrices whose rows run along `rows`, which is the end of M or of N."""

    buffer: UOp
    offset: int
    rows: Ranges
    batch: Mapping[UOp, int]
    """The stride along each of the other ranges that it varies with."""
    depth: int
    pitch: int
    """The stride of the axis of the matrix that is not contiguous."""
    transposed: bool
    """Whether that axis is K."""

    def tensor_map(self, tile_rows: int, sharers: int = 1) -> TensorMap:
        """Its box is one block's share of the lines in a slab."""
        rows = max_volume(self.rows)
        matrix = (rows, self.depth) if self.transposed else (self.depth, rows)
        sizes = *matrix, *(max_volume([axis]) for axis in self.batch)
        box = DEPTH, (DEPTH if self.transposed else tile_rows) // sharers
        return TensorMap.of(
            self.buffer, self.offset, sizes, [self.pitch, *self.batch.values()], box
        )

    def matrix(self, batch: Ranges) -> str:
        """C++ for the tensor map's last coordinates, at a tile's place in the kernel's batch."""
        return f"{{{', '.join(digit('tile.matrix', batch, axis) for axis in self.batch)}}}"


def digit(number: str, ranges: Ranges, axis: UOp) -> str:
    """C++ for the index along `axis` at a row-major position in `ranges`."""
    return f"{number} / {max_volume(ranges[ranges.index(axis) + 1 :])} % {max_volume([axis])}"


def suits_wgmma(operands: Sequence[UOp], result: UOp, ranges: Ranges) -> bool:
    return (
        operands[0].dtype in SIXTEEN_BIT
        and all(operand.dtype is operands[0].dtype for operand in operands)
        and result.dtype is dtypes.float32
        and all(isinstance(extent(axis), int) for axis in ranges)
    )


def _even_end(ranges: Ranges, access: Strided) -> Ranges:
    """The innermost of `ranges`, as many as `access` runs through with one stride."""
    start, stride = len(ranges) - 1, access.strides.get(ranges[-1], 0)
    while start and access.strides.get(ranges[start - 1], 0) == stride * max_volume(ranges[start:]):
        start -= 1
    return ranges[start:]


def operand_of(node: UOp, own: Ranges, k: Ranges) -> Operand | None:
    """`own` is M or N. None if no tensor map can describe the operand."""
    if not own or (access := Strided.of(node)) is None or _even_end(k, access) != k:
        return None
    rows = _even_end(own, access)
    batch = {axis: stride for axis, stride in access.strides.items() if axis not in rows + k}
    transposed = access.strides.get(k[-1]) != 1
    line, across = (rows, k) if transposed else (k, rows)
    pitch = access.strides.get(across[-1], 0)
    strides = [pitch, *batch.values()]
    if (
        access.strides.get(line[-1]) != 1
        or len(strides) >= RANK
        or min(strides) < max_volume(line)
        or math.gcd(access.offset, *strides) % _STEP
        or max(map(max_volume, (rows, k))) >= 1 << 30
    ):
        return None
    return Operand(access.buffer, access.offset, rows, batch, max_volume(k), pitch, transposed)
