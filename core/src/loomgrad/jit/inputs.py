"""Finds a recording's inputs at each replay. What stays the same between calls is found once."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from loomgrad.device import engine_lock
from loomgrad.engine.realize import realize
from loomgrad.engine.storage import Cell, Memo, Version
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.tracing import Locator, Successors
from loomgrad.uop.args import Devices
from loomgrad.uop.node import UOp


class TensorGuard(NamedTuple):
    """What must be found for a replay to be right. `cell` is a position among the input cells."""

    locator: Locator
    cell: int | None
    region: UOp | None  # None for an argument, whose region is in the recording's key
    requires_grad: bool | None
    device: Devices | None
    axis: int | None


class Values(NamedTuple):
    """The inputs' buffers, and those of their versions that have checks or are shared."""

    buffers: list[Any]
    checked: list[Version]
    shared: list[Cell]
    stamp: object
    """It stays the same object while the constants keep their versions."""


class Inputs:
    """A model's weights are captured, and mostly not written. They then cost a replay nothing."""

    def __init__(
        self,
        guards: Sequence[TensorGuard],
        written: Collection[int],
        changing: Collection[int] = (),
    ) -> None:
        """`changing` are the positions of captured tensors that the function rebinds."""
        self._count = len({guard.cell for guard in guards} - {None})
        is_given = [type(source) is int or of_grad for (source, of_grad), *_ in guards]
        moving = {
            None,
            *changing,
            *[each.cell for each, given in zip(guards, is_given, strict=True) if given],
        }
        self._moving = [guard for guard in guards if guard.cell in moving]
        self._captured = [guard for guard in guards if guard.cell not in moving]
        self._sources = {guard.locator.source for guard in self._captured}
        self._moving_cells = sorted(at for at in moving if at is not None)
        self._varying = sorted({*self._moving_cells, *written})
        self._constants = sorted(set(range(self._count)) - set(self._varying))
        self.has_gradients = any(each.locator.grad and each.cell is not None for each in guards)
        self._cells, self._values = Memo(), Memo()

    def find(self, tensors: Sequence[TensorBase], successors: Successors) -> list[Cell] | None:
        """The input cells, unless the inputs differ from those that were recorded."""
        known = self._cells.value if self._are_usual(successors) else None
        if (known := known or self._find_captured(successors)) is None:
            return None
        cells: list[Cell] = known[0].copy()
        if not _fill(cells, self._moving, tensors, successors):
            return None
        moving = set(map(cells.__getitem__, self._moving_cells))
        is_distinct = len(moving) == len(self._moving_cells) and known[1].isdisjoint(moving)
        return cells if is_distinct else None

    def _are_usual(self, successors: Successors) -> bool:
        return not successors or self._sources.isdisjoint(successors)

    def _find_captured(self, successors: Successors) -> tuple[list[Any], set[Cell]] | None:
        cells: list[Any] = [None] * self._count
        if not _fill(cells, self._captured, (), successors):
            return None
        if len(distinct := set(cells) - {None}) + len(self._moving_cells) < self._count:
            return None
        if self._are_usual(successors):
            with engine_lock:
                self._cells, self._values = Memo(distinct), Memo()
                self._cells.value = cells, distinct
                if not _fill(cells, self._captured, (), {}):  # another thread has just replaced one
                    self._cells.value = None
        return cells, distinct

    def read(self, cells: list[Cell], successors: Successors) -> Values:
        """Computes what is pending. Call it with `engine_lock` held."""
        known: Values | None = self._values.value if self._are_usual(successors) else None
        if known is None:
            known = _with_values(
                Values([None] * self._count, [], [], object()), cells, self._constants
            )
            usual = self._cells.value
            if usual is not None and all(cells[at] is usual[0][at] for at in self._constants):
                self._values = Memo(map(cells.__getitem__, self._constants), of_values=True)
                self._values.value = known
        return _with_values(known, cells, self._varying)


def _with_values(known: Values, cells: list[Cell], positions: list[int]) -> Values:
    buffers, checked, shared = known.buffers.copy(), known.checked.copy(), known.shared.copy()
    for position in positions:
        version = (cell := cells[position]).version
        if version.buffer is None:
            realize([cells[at].version for at in positions])
        buffers[position] = version.buffer
        if version.checks is not None:
            checked.append(version)
        if cell.exported:
            shared.append(cell)
    return Values(buffers, checked, shared, known.stamp)


def _fill(
    cells: list[Any],
    guards: Sequence[TensorGuard],
    arguments: Sequence[TensorBase],
    successors: Successors,
) -> bool:
    """Puts the guards' cells in their positions, and says whether the guards hold."""
    for (source, of_grad), position, region, requires_grad, device, axis in guards:
        tensor: Any = arguments[source] if type(source) is int else successors.get(source, source)  # type: ignore[arg-type]
        tensor = tensor._grad if of_grad else tensor
        if tensor is None or position is None:
            if tensor is not None or position is not None:
                return False
            continue
        place = tensor._place
        cell = place.cell
        if region is not None and (
            place.region is not region
            or place.flags.requires_grad is not requires_grad
            or cell.version.device != device
            or (type(device) is tuple and cell.version.axis != axis)
        ):
            return False
        if cells[position] not in (None, cell):
            return False
        cells[position] = cell
    return True
