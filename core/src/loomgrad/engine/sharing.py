"""Memory that another library can read and write at any time."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence

from loomgrad.device import engine_lock
from loomgrad.engine.buffer import Buffer
from loomgrad.engine.checks import raise_if_failed
from loomgrad.engine.interrupts import Uninterrupted
from loomgrad.engine.lineage import origins_of
from loomgrad.engine.realize import overwrite, realize
from loomgrad.engine.storage import Cell, Place, Version
from loomgrad.errors import JitError


def export(cell: Cell) -> Buffer:
    """Fixes a cell's address for others to use. What was built from it keeps the value it had."""
    with engine_lock:
        realize([cell.version])
        raise_if_failed(cell.version)
        buffer = _buffer_of(cell)
        if not cell.exported:
            old, new = weakref.ref(cell.version), Version.holding(buffer, cell.dtype, cell.shape)
            if cell.version.src:  # history that it was told to keep
                new.src, new.keeps_history = (cell.version,), True
            elif not cell.flags.is_leaf:
                new.lineage = origins_of([cell.version])
            with Uninterrupted():
                cell.advance(new)
                cell.exported = True
                cell.note_rearranged()
                overwrite([old], [], lambda: None)
        wait_for([cell])
        return buffer


def snapshot(place: Place) -> Version:
    """A copy of a shared value as it is now, for an expression that is computed later."""
    with engine_lock:
        copy = Version.of(place.read())
        if place.region is place.cell.region:
            copy.buffer = _buffer_of(place.cell).clone()
        else:
            copy.keeps_history = True
            realize([copy])
        copy.keeps_history, copy.depth = False, 1  # gradients pass through it, and it is no result
        wait_for([place.cell])
        return copy


def wait_for(cells: Iterable[Cell]) -> None:
    """Lets the kernels finish that use these cells, before their owners change or free them."""
    for device in {_buffer_of(cell).pool.device for cell in cells}:
        device.synchronize()


def refuse_hidden_aliases(shared: Sequence[Cell], written: Sequence[Cell]) -> None:
    """A schedule orders reads and writes by cell, and two imports of one array are two cells."""
    for cell, other in itertools.product(filter(shared.__contains__, written), shared):
        (where, start, end), (elsewhere, first, last) = _span(cell), _span(other)
        if cell is not other and where == elsewhere and start < last and first < end:
            raise JitError(
                "a TinyJit cannot write to memory that it also has through another import:"
                " import the array once, and take views of that tensor"
            )


def _span(cell: Cell) -> tuple[object, int, int]:
    buffer = _buffer_of(cell)
    *where, address = buffer.pool.allocator.export(buffer.handle) or (id(buffer), 0)
    return where, address, address + buffer.nbytes


def _buffer_of(cell: Cell) -> Buffer:
    assert isinstance(cell.version.buffer, Buffer)
    return cell.version.buffer
