"""Storage, views and writes. A view is the array of the positions that it has in its cell."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from loomgrad.backend import DType, dtypes
from loomgrad_conformance.reference.tape import Node, Values, backpropagate, join

_BY_NUMPY = {dtype.numpy: dtype for dtype in dtypes.all}


@dataclass(eq=False)
class Cell:
    node: Node


def held(values: Any, dtype: DType) -> Values:
    """`values` as the reference holds that dtype: floats unrounded, integers wrapped."""
    return np.asarray(values).astype(np.float64 if dtype.is_float else dtype.numpy)


def _sizes(given: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], Sequence) else given


class Views:
    def __init__(self, cell: Cell, dtype: DType, index: Values | None = None) -> None:
        self.cell, self.dtype, self._index = cell, dtype, index
        self.shape: tuple[int, ...] = (cell.node.value if index is None else index).shape
        self.ndim = len(self.shape)

    @classmethod
    def of(cls, values: Values) -> Self:
        dtype = _BY_NUMPY[values.dtype]
        return cls(Cell(Node(held(values, dtype))), dtype)

    @classmethod
    def arange(cls, start: int, stop: int) -> Self:
        return cls.of(np.arange(start, stop, dtype=np.int32))

    @classmethod
    def full(cls, shape: tuple[int, ...], fill_value: float) -> Self:
        return cls.of(np.full(shape, fill_value, dtypes.from_py(fill_value).numpy))

    @property
    def index(self) -> Values:
        return self.cell.node.positions if self._index is None else self._index

    @property
    def node(self) -> Node:
        return self.cell.node if self._index is None else self.cell.node.take(self._index)

    def numpy(self) -> Values:
        return self.node.value

    def _new(self, node: Node, dtype: DType | None = None) -> Self:
        return type(self)(Cell(node), dtype or self.dtype)

    def _view(self, index: Any) -> Self:
        return type(self)(self.cell, self.dtype, np.asarray(index))

    def _pick(self, choose: Callable[[Values], Any]) -> Self:
        """An independent array of what `choose` takes from the positions; zero where it has -1."""
        return self._new(self.cell.node.take(np.asarray(choose(self.index))))

    def realize(self, *others: Any) -> Self:
        return self

    def clone(self) -> Self:
        return self._pick(np.asarray)

    contiguous = clone

    def detach(self) -> Self:
        """Unlike a tensor's, this is no alias."""
        return self._new(Node(self.numpy()))

    def cast(self, dtype: DType | str) -> Self:
        target = dtypes.fields()[dtype] if isinstance(dtype, str) else dtype
        node = self.node
        if target is self.dtype:
            return self.clone()
        value = held(node.value.astype(self.dtype.numpy).astype(target.numpy), target)
        return self._new(Node(value, (node, np.asarray)), target)

    def bitcast(self, dtype: DType) -> Self:
        return self.of(self.numpy().astype(self.dtype.numpy, order="C").view(dtype.numpy))

    def gradient(self, *targets: Self, gradient: Self | None = None) -> list[Self]:
        """The targets must be arrays that have not been written to, and not views."""
        found = backpropagate(self.node, np.ones(()) if gradient is None else gradient.numpy())
        return [x._new(Node(found.get(x.node, np.zeros(x.shape)))) for x in targets]

    def reshape(self, *shape: Any) -> Self:
        return self._view(self.index.reshape(_sizes(shape)))

    def flatten(self, start_dim: int = 0) -> Self:
        return self.reshape(*self.shape[:start_dim], int(np.prod(self.shape[start_dim:])))

    def unsqueeze(self, dim: int) -> Self:
        return self._view(np.expand_dims(self.index, dim))

    def permute(self, *order: Any) -> Self:
        return self._view(self.index.transpose(_sizes(order)))

    def transpose(self, dim0: int = 1, dim1: int = 0) -> Self:
        return self._view(self.index.swapaxes(dim0, dim1))

    T = property(transpose)

    def flip(self, *axis: Any) -> Self:
        return self._view(np.flip(self.index, _sizes(axis)))

    def expand(self, *shape: Any) -> Self:
        return self._view(np.broadcast_to(self.index, _sizes(shape)))

    def unfold(self, dim: int, size: int, step: int) -> Self:
        windows = np.lib.stride_tricks.sliding_window_view(self.index, size, dim)
        return self._view(windows.take(range(0, self.shape[dim] - size + 1, step), dim % self.ndim))

    def roll(self, shifts: int, dims: int) -> Self:
        return self._pick(lambda index: np.roll(index, shifts, dims))

    def repeat(self, *repeats: Any) -> Self:
        return self._pick(lambda index: np.tile(index, _sizes(repeats)))

    def tril(self, diagonal: int = 0) -> Self:
        return self._pick(lambda index: np.tril(index + 1, diagonal) - 1)

    def triu(self, diagonal: int = 0) -> Self:
        return self._pick(lambda index: np.triu(index + 1, diagonal) - 1)

    def pad(self, padding: Any, mode: str = "constant", value: float = 0) -> Self:
        """Takes a (before, after) pair for each axis."""
        modes: dict[str, Any] = {"replicate": "edge", "circular": "wrap"}
        node = join([Node(held(value, self.dtype)), self.cell.node])
        index = np.pad(self.index + 1, padding, modes.get(mode, mode))
        return self._new(node.take(index))

    def cat(self, *others: Self, dim: int = 0) -> Self:
        nodes = [each.node for each in (self, *others)]
        starts = np.cumsum([0, *(node.value.size for node in nodes)])
        parts = [node.positions + start for node, start in zip(nodes, starts, strict=False)]
        return self._new(join(nodes).take(np.concatenate(parts, dim)))

    def stack(self, *others: Self, dim: int = 0) -> Self:
        return self.unsqueeze(dim).cat(*(each.unsqueeze(dim) for each in others), dim=dim)

    def _select(self, key: Any) -> tuple[Values, bool]:
        """The positions that `key` names, and whether they make a view."""
        parts = key if isinstance(key, tuple) else (key,)
        plain = tuple(part.numpy() if isinstance(part, Views) else part for part in parts)
        return self.index[plain], not any(isinstance(part, Views | list) for part in parts)

    def __getitem__(self, key: Any) -> Self:
        index, is_view = self._select(key)
        return self._view(index) if is_view else self._pick(lambda _: index)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._view(self._select(key)[0]).assign(value)

    def assign(self, value: Any) -> Self:
        if not isinstance(value, Views):
            value = self.of(np.array(value, self.dtype.numpy))
        new = value.cast(self.dtype).expand(self.shape).node
        self.cell.node = self.cell.node.put(self.index, new)
        return self

    def _along(self, dim: int, index: Self) -> Values:
        """The positions that `gather` reads."""
        grid = list(np.indices(index.shape))
        picks = index.numpy().astype(np.int64)
        picks = np.where(picks < 0, picks + self.shape[dim], picks)
        inside = (picks >= 0) & (picks < self.shape[dim])
        grid[dim] = np.where(inside, picks, 0)
        return np.where(inside, self.index[tuple(grid)], -1)

    def gather(self, dim: int, index: Self, strict: bool = True) -> Self:
        return self._pick(lambda _: self._along(dim, index))

    def scatter(self, dim: int, index: Self, src: Self) -> Self:
        result = self.clone()
        result._view(result._along(dim, index)).assign(src[tuple(map(slice, index.shape))])
        return result

    def sort(self, dim: int = -1, descending: bool = False) -> tuple[Self, Self]:
        ranks = np.unique(self.numpy(), return_inverse=True)[1].reshape(self.shape)
        order = np.argsort(-ranks if descending else ranks, dim, kind="stable")
        positions = self.of(order.astype(np.int32))
        return self.gather(dim, positions), positions

    def topk(self, k: int, dim: int = -1) -> tuple[Self, ...]:
        first = (slice(None),) * (dim % self.ndim) + (slice(k),)
        return tuple(each[first] for each in self.sort(dim, descending=True))
