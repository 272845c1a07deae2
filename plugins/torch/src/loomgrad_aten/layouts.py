"""PyTorch's strides as movements of a dense array, which fuse into kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from loomgrad import Tensor, dtypes, ops
from loomgrad.extend import call_operation


def storage_order(strides: Sequence[int]) -> list[int]:
    """The axes, from the outermost."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return strides


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class Box(NamedTuple):
    """A view as a slice of each axis of a row-major `grid`, whose last axis it only indexes."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    """The view's axis for each of the grid's. Its other axes are broadcast."""
    grid: tuple[int, ...]
    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def _part(self, whole: Tensor) -> Tensor:
        counts = [*map(self.shape.__getitem__, self.axes), 1]
        parts = zip(self.starts, counts, self.steps, self.grid, strict=True)
        slices = [
            slice(None) if count is size else slice(start, start + (count - 1) * step + 1, step)
            for start, count, step, size in parts
        ]
        return whole.reshape(self.grid)[tuple(slices)].reshape(counts[:-1])

    def read(self, whole: Tensor) -> Tensor:
        sizes = [size if axis in self.axes else 1 for axis, size in enumerate(self.shape)]
        return self._part(whole).permute(inverse(self.axes)).reshape(sizes).expand(self.shape)

    def write(self, whole: Tensor, value: Tensor) -> None:
        kept = tuple(slice(None) if axis in self.axes else 0 for axis in range(len(self.shape)))
        self._part(whole).assign(value[kept].permute(inverse(inverse(self.axes))))


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def moving(self) -> list[int]:
        """The axes along which the address changes, from the outermost."""
        return [x for x in storage_order(self.strides) if self.shape[x] > 1 and self.strides[x]]

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        reaches = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in reaches)

    @property
    def is_dense(self) -> bool:
        """Whether its elements lie side by side in some order, each once."""
        wanted = dense_strides(self.shape, storage_order(self.strides))
        return all(
            n < 2 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True)
        )

    def box(self, capacity: int) -> Box | None:
        """This layout in a storage of `capacity` elements, if it is a box there."""
        axes, outer, rest = self.moving, capacity, self.offset
        grid, starts, steps = [], [], []
        for count, stride in [*[(self.shape[x], self.strides[x]) for x in axes], (1, 1)]:
            inner = math.gcd(stride, outer)
            start, rest = divmod(rest, inner)
            size, step, outer = outer // inner, stride // inner, inner
            if start + (count - 1) * step >= size:
                return None
            grid.append(count if size == count else size)
            starts.append(start)
            steps.append(step)
        return Box(self.shape, tuple(axes), tuple(grid), tuple(starts), tuple(steps))

    def window(self, capacity: int) -> tuple[int, int, Box | Layout]:
        """The start and length of the least storage that holds it, and its place in that."""
        outermost = self.moving[:1]
        for stride, count in [(self.strides[x], self.shape[x]) for x in outermost] or [(1, 1)]:
            for lead in (0, self.offset % stride):
                first, length = self.offset - lead, count * stride
                box = self._replace(offset=lead).box(length)
                if box is not None and first + length <= capacity:
                    return first, length, box
        return self.offset, self.span, self._replace(offset=0)

    def _places(self, device: str) -> Tensor:
        kind = dtypes.int32 if self.offset + self.span < 2**31 else dtypes.int64
        places = Tensor.full((), self.offset, device, kind)
        for size, stride in zip(self.shape, self.strides, strict=True):
            places = places.unsqueeze(-1) + Tensor.arange(size, dtype=kind, device=device) * stride
        return places

    def read(self, whole: Tensor) -> Tensor:
        """Its elements by a gather, which serves any strides."""
        flat, places = whole.reshape(-1), self._places(whole.device)
        found: Tensor = call_operation(lambda x, at: ops.gather(x, [at]), flat, places)
        return found

    def write(self, whole: Tensor, value: Tensor) -> None:
        flat, places = whole.reshape(-1), self._places(whole.device)
        flat.assign(call_operation(lambda x, y, at: ops.scatter(x, y, [at]), flat, value, places))
