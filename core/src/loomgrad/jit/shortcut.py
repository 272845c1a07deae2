"""A cheaper replay of a function of its arguments alone, for when Python takes longer than it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from loomgrad import settings
from loomgrad.device import engine_lock
from loomgrad.dtype import DType, Scalar, dtypes
from loomgrad.engine.replayer import Replayer
from loomgrad.engine.storage import Cell, Version
from loomgrad.jit.results import Lineages, Result
from loomgrad.uop.args import Shape


def _kind_of(cell: Cell) -> tuple[object, ...]:
    version, flags = cell.version, cell.flags
    return version.shape, version.dtype, version.device, flags.requires_grad, flags.is_leaf


class Shortcut:
    """Repeats a replay that read whole tensors, wrote nothing, and returned new ones."""

    def __init__(
        self,
        cells: Sequence[Cell],
        replayer: Replayer,
        scalars: Sequence[Scalar],
        lineages: Lineages,
        fresh: Sequence[tuple[DType, Shape]],
        template: Result | Sequence[Result],
    ) -> None:
        self._stamp, self._default_int = settings.stamp(), dtypes.default_int
        self._kinds = list(map(_kind_of, cells))
        self._replayer, self._scalars, self._lineages = replayer, scalars, lineages
        self._launch = replayer.launcher()
        results = [template] if isinstance(template, Result) else template
        self._container: Any = None if isinstance(template, Result) else type(template)
        slots = replayer.executable.outputs
        self._results = list(zip(slots, fresh, results, strict=True))

    def __call__(self, args: tuple[Any, ...]) -> Any:
        """The function's result, or None if this call is not like the last."""
        cells: list[Cell] = []
        given: list[Any] = []
        for arg in args:
            if type(cell := getattr(arg, "_place", None)) is not Cell or cell in cells:
                return None
            cells.append(cell)
            given.append(cell.version.buffer)
        if (
            list(map(_kind_of, cells)) != self._kinds
            or None in given
            or settings.stamp() != self._stamp
            or dtypes.default_int is not self._default_int
        ):
            return None
        with engine_lock:
            buffers = self._replayer.allocate(given)
            self._launch(buffers, self._scalars)
        tensors, made = [], []
        for slot, (dtype, shape), result in self._results:
            made.append(cell := Cell(Version.holding(buffers[slot], dtype, shape)))
            cell.flags.requires_grad = result.requires_grad
            tensors.append(result.kind._at(cell))
        for position, lineage in self._lineages.of(cells):
            made[position].version.lineage = lineage
        return tensors[0] if self._container is None else self._container(tensors)
