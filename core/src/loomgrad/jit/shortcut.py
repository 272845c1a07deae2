"""A cheaper replay of a function of its arguments alone, for when Python takes longer than it.

It is written for the interpreter: plain loops over lists that were made in advance, and few calls.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from loomgrad import settings
from loomgrad.device import engine_lock
from loomgrad.dtype import DType, Scalar, dtypes
from loomgrad.engine.lineage import origins_of
from loomgrad.engine.replayer import Replayer
from loomgrad.engine.storage import Cell, Version, new_version
from loomgrad.jit.results import Lineages, Result
from loomgrad.uop.args import Shape

_kind_of = attrgetter(
    "version.shape", "version.dtype", "version.device", "flags.requires_grad", "flags.is_leaf"
)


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
        self._replayer, self._launch, self._scalars = replayer, replayer.launcher(), scalars
        results = [template] if isinstance(template, Result) else template
        self._container: Any = None if isinstance(template, Result) else type(template)
        parts = replayer.executable.outputs, fresh, results, lineages.sources
        self._results = [
            (slot, *layout, result.kind._at, result.requires_grad, sources)
            for slot, layout, result, sources in zip(*parts, strict=True)
        ]

    def replay(self, args: tuple[Any, ...]) -> Any:
        """The function's result, or None if this call is not like the last."""
        versions: list[Version] = []
        buffers: list[Any] = []
        kinds = []
        try:
            for arg in args:
                version = arg._place.version
                if version.buffer is None or version in versions:
                    return None
                versions.append(version)
                buffers.append(version.buffer)
                kinds.append(_kind_of(arg._place))
        except AttributeError:  # a view, or no tensor
            return None
        if (
            kinds != self._kinds
            or settings.stamp() != self._stamp
            or dtypes.default_int is not self._default_int
        ):
            return None
        with engine_lock:
            self._launch(self._replayer.allocate(buffers), self._scalars)
        tensors = []
        for slot, dtype, shape, tensor_at, requires_grad, sources in self._results:
            version = new_version(dtype, shape, buffers[slot].device, (), buffers[slot])
            version.lineage = origins_of(map(versions.__getitem__, sources))
            cell = Cell(version)
            cell.flags.requires_grad = requires_grad
            tensors.append(tensor_at(cell))
        return tensors[0] if self._container is None else self._container(tensors)
