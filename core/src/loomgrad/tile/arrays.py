"""A kernel's view of its tensors: inputs, which it reads, and outputs, which it writes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from loomgrad.dtype import DType, DTypeLike, dtypes, to_dtype
from loomgrad.tile.ir import Access
from loomgrad.tile.tiles import Operand, Tile, arange, as_operand, broadcast, constant, full, make
from loomgrad.tile.tracing import active_trace


@dataclass(frozen=True)
class _Array:
    number: int
    shape: tuple[int, ...]
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __iter__(self) -> NoReturn:
        raise TypeError("a kernel loops over its tensors with tile.grid and tile.range")

    def _indices(self, index: Any) -> list[Tile]:
        """One for each axis, and such that they broadcast to the shape of the access."""
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) != self.ndim:
            raise IndexError(f"shape {self.shape} needs {self.ndim} indices, not {len(parts)}")
        tiles = [*map(_index, parts, self.shape)]
        vectors = [at for at, each in enumerate(tiles) if len(each.shape) == 1]
        if len(vectors) > 2 or (vectors and any(len(each.shape) == 2 for each in tiles)):
            raise IndexError(
                "at most two indices may have one axis, and none beside an index with two: give"
                " such a one its place with `[:, None]` or `[None, :]`"
            )
        if len(vectors) == 2:
            tiles[vectors[0]] = tiles[vectors[0]][:, None]
        return tiles


def _index(part: Any, size: int) -> Tile:
    if isinstance(part, slice):
        picked = range(size)[part]
        return arange(len(picked)) * picked.step + picked.start
    if isinstance(part := as_operand(part), Tile) and part.dtype.is_int:
        return part.cast(part.node.dtype if part.dtype.itemsize >= 4 else dtypes.int32)
    if not isinstance(part, int):
        raise IndexError(f"an index must be a slice or hold integers, not {part!r}")
    return constant(part + size if part < 0 else part, dtypes.index)


def _with_mask(indices: list[Tile], mask: Tile | None) -> list[Tile]:
    return indices if mask is None else [*indices, mask.cast(dtypes.bool)]


class Input(_Array):
    """Indices with one axis, such as blocks and slices, each give the tile an axis."""

    def __getitem__(self, index: Any) -> Tile:
        return self._load(self._indices(index), True)

    def load(self, *index: Any, mask: Tile | None = None, other: Operand = 0) -> Tile:
        """As indexing, but with `other` where an index is out of range or `mask` is false."""
        indices = self._indices(index)
        for each, size in zip(indices, self.shape, strict=True):
            inside = (each >= 0) & (each <= max(min(size - 1, each.dtype.max), 0)) & (size > 0)
            mask = inside if mask is None else mask.cast(dtypes.bool) & inside
        value = self._load(_with_mask(indices, mask), False)
        return value if mask is None else mask.where(value, other)

    def _load(self, inputs: list[Tile], is_strict: bool) -> Tile:
        shape = broadcast(*[each.shape for each in inputs])
        return make("load", self.dtype, shape, inputs, Access(self.number, self.shape, is_strict))

    def __setitem__(self, *_: object) -> NoReturn:
        raise TypeError("a kernel cannot write to an argument: return a `tile.output`")


class Output(_Array):
    """It is indexed as an `Input` is. An element that is never stored is zero."""

    def __setitem__(self, index: Any, value: Operand) -> None:
        self.store(*(index if isinstance(index, tuple) else (index,)), value=value)

    def store(self, *index: Any, value: Operand, mask: Tile | None = None) -> None:
        """As assignment, but only where `mask` is true."""
        if not active_trace().open_loops:
            raise ValueError("a store must be inside the loop over tile.grid")
        indices = self._indices(index)
        shape = broadcast(*[each.shape for each in indices])
        mask = None if mask is None else full(shape, mask)
        inputs = [*_with_mask(indices, mask), full(shape, value, self.dtype)]
        make("store", dtypes.void, shape, inputs, Access(self.number, self.shape))

    def __getitem__(self, _: object) -> NoReturn:
        raise TypeError("a kernel cannot read its output: keep the value in a tile until the end")


def output(shape: Sequence[int], dtype: DTypeLike) -> Output:
    """A new tensor, which the kernel stores to and then returns."""
    trace, sizes = active_trace(), tuple(map(operator.index, shape))
    if trace.open_loops or min(sizes, default=0) < 0:
        raise ValueError("an output is made before the grid, with sizes that are not negative")
    trace.outputs.append((sizes, to_dtype(dtype)))
    return Output(len(trace.outputs) - 1, sizes, to_dtype(dtype))
