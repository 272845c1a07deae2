"""How the shared templates are written in tiles: a kernel's own expressions as loads and stores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from loomgrad.codegen.builder import kernel_name
from loomgrad.dtype import DType, dtypes
from loomgrad.plugin.kernels import Kernel, Ranges
from loomgrad.plugin.programs import Draft
from loomgrad.plugin.target import MatrixUnit, Target
from loomgrad.tile.blocks import serial_sizes
from loomgrad.tile.dots import WorkgroupWithDots
from loomgrad.tile.ir import Fused, Kind
from loomgrad.tile.lowering import TooLargeError
from loomgrad.tile.planning import Plan, Style
from loomgrad.tile.proofs import finish
from loomgrad.tile.serial import Serial
from loomgrad.tile.tiles import Tile, broadcast, make
from loomgrad.tile.tracing import tracing
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp, as_index


@dataclass(frozen=True)
class TilePoint:
    """A `Point` whose positions and values are tiles, which broadcast."""

    places: tuple[tuple[Ranges, Tile], ...] = ()
    values: tuple[tuple[UOp, Tile], ...] = ()

    def at(self, ranges: Sequence[UOp], position: Tile) -> TilePoint:
        return replace(self, places=(*self.places, (tuple(ranges), position)))

    def knowing(self, node: UOp, value: Tile) -> TilePoint:
        return replace(self, values=(*self.values, (node, value)))

    def __call__(self, node: UOp | Size) -> Tile:
        """Out of range, its value means nothing."""
        node = node if isinstance(node, UOp) else as_index(node)
        return self._make("evaluate", node.dtype, (node,))

    def load(self, node: UOp, dtype: DType) -> Tile:
        """Zero out of range."""
        return self._make("evaluate", dtype, (node.cast(dtype),), is_padded=True)

    def store(self, stores: Sequence[UOp]) -> None:
        self._make("emit", dtypes.void, tuple(stores))

    def _make(
        self, kind: Kind, dtype: DType, roots: tuple[UOp, ...], is_padded: bool = False
    ) -> Tile:
        tiles = [tile for _, tile in (*self.places, *self.values)]
        ranges, known = tuple(x for x, _ in self.places), tuple(x for x, _ in self.values)
        shape = broadcast(*[each.shape for each in tiles])
        return make(kind, dtype, shape, tiles, Fused(roots, ranges, known, is_padded))


def workgroup_draft(
    kernel: Kernel, body: Callable[[], None], threads: int, unit: MatrixUnit | None, target: Target
) -> Draft:
    """The tile program that `body` makes, in which every loop must give its block."""
    plan = _plan_of(kernel, body, "workgroup")
    sizes = {loop: loop.arg.size for loop in plan.loops}
    target = replace(target, matrix_units=(unit,) if unit else ())
    return WorkgroupWithDots(kernel, plan, sizes, target, threads, 1).draft()


def serial_drafts(kernel: Kernel, body: Callable[[], None], target: Target) -> Iterator[Draft]:
    """The same program for one thread, with ever smaller blocks where it leaves them open."""
    plan = _plan_of(kernel, body, "vectors")
    for sizes in serial_sizes(plan, target):
        with suppress(TooLargeError):
            yield Serial(kernel, plan, sizes, target, False).draft()


def _plan_of(kernel: Kernel, body: Callable[[], None], style: Style) -> Plan:
    with tracing() as trace:
        body()
    return Plan(finish(trace, kernel_name(kernel), is_trusted=True).program, (), style)
