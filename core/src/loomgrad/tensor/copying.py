"""Pickling, copying and printing tensors."""

from __future__ import annotations

import pickle
from typing import Any, Self

import numpy as np

from loomgrad.engine.checks import failures_of
from loomgrad.engine.storage import Cell, Flags, View
from loomgrad.tensor.disk import DiskCell
from loomgrad.tensor.exchange import Exchange
from loomgrad.tensor.host_data import view_on_host
from loomgrad.tensor.tracing import active_trace, refuse_while_recording
from loomgrad.uop.node import UOp
from loomgrad.uop.shapes import capacity

FORMAT_VERSION = 1
_MOST_SHOWN = 1 << 20  # the largest storage, in elements, that repr fetches from its device


class Copying(Exchange):
    def __reduce__(self) -> tuple[Any, ...]:
        """Keeps the value, flags, gradient and aliasing, but no history.

        A view takes all of its base along. A tensor on disk comes back on the default device.

        >>> pickle.loads(pickle.dumps(Tensor([1, 2]) * 2)).tolist()
        [2, 4]
        """
        refuse_while_recording("copy or pickle a tensor")
        place = self.to(None)._place if isinstance(self._place.cell, DiskCell) else self._place
        region = None if place is place.cell else place.region
        state = {name: value for name, value in vars(self).items() if name not in _IDENTITY}
        how = region, place.is_detached, self.requires_grad
        return _restore, (FORMAT_VERSION, type(self), place.cell, *how), state or None

    def __copy__(self) -> Self:
        """Another object for the same storage."""
        return self._view(lambda region: region)

    def __repr__(self) -> str:
        """Shows the elements if they are known; it computes nothing.

        >>> tensor = Tensor([1, 2], "CPU")
        >>> tensor, tensor + 1
        (<Tensor (2,) int32 on CPU: [1, 2]>, <Tensor (2,) int32 on CPU, not computed>)
        """
        text = f"<Tensor {self.shape} {self.dtype.name} on {self.device}"
        text += ", requires_grad" if self.requires_grad else ""
        cell = self._place.cell
        buffer, sizes = cell.version.buffer, tuple(n for n in cell.shape if isinstance(n, int))
        if buffer is None and not isinstance(cell, DiskCell):
            return f"{text}, not computed>"
        fixed = sizes == cell.shape and all(isinstance(size, int) for size in self.shape)
        if buffer is None or not fixed or capacity(sizes) > _MOST_SHOWN or active_trace.get():
            return f"{text}>"
        if failures_of(cell.version):
            return f"{text}, failed>"
        values = view_on_host(buffer.to_array(sizes, self.dtype.numpy), self._place.region)
        shown = values.astype(np.float32) if self.dtype.is_narrow_float else values
        gap = "\n" if values.ndim > 1 else " "
        return f"{text}:{gap}{np.array2string(shown, separator=', ', threshold=100)}>"


_IDENTITY = ("_place", "_born")


def _restore(
    version: int,
    kind: type[Copying],
    cell: Cell,
    region: UOp | None,
    detached: bool,
    requires_grad: bool | None,
) -> Copying:
    if version != FORMAT_VERSION:
        raise pickle.UnpicklingError(
            f"this tensor was pickled in format {version}, and this loomgrad reads {FORMAT_VERSION}"
        )
    if region is None:
        return kind._at(cell)
    view = View(cell, region, detached)
    if requires_grad is not view.flags.requires_grad:
        view.flags = Flags(requires_grad, is_leaf=requires_grad is not None)
        cell.flags.is_leaf |= view.flags.is_leaf and not cell.flags.requires_grad
    return kind._at(view)
