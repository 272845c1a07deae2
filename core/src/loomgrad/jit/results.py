"""What a recorded function leaves behind, in a form that each replay can build again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from loomgrad.engine.lineage import Dependence, Origin, ancestors
from loomgrad.engine.storage import Cell, Flags, Version, View
from loomgrad.jit.arguments import map_leaves, map_region, tensors_in
from loomgrad.tensor.base import TensorBase
from loomgrad.uop.args import Size
from loomgrad.uop.node import UOp
from loomgrad.uop.shapes import capacity

Rebind: TypeAlias = "Callable[[Size], Size] | None"
"""Gives a symbolic size its value in one replay. None if there are no variables."""


class Result:
    """A tensor that the function left behind, as a view of an input cell or a fresh one."""

    def __init__(self, tensor: TensorBase, cell: int, region: UOp | None, is_fresh: bool) -> None:
        self.is_fresh = is_fresh
        self.kind, self.requires_grad = type(tensor), tensor.requires_grad
        self.cell, self.region = cell, region

    def over(self, cells: list[Cell], rebind: Rebind) -> TensorBase:
        cell, region = cells[self.cell], self.region
        if region is None and cell.owner is None and self.is_fresh:
            cell.flags.requires_grad = self.requires_grad
            return self.kind._at(cell)
        if region is not None and rebind is not None:
            region = map_region(region, rebind)
        view = View(cell, cell.region if region is None else region)
        if cell.flags.requires_grad is not self.requires_grad:
            view.flags = Flags(self.requires_grad)
        return self.kind._at(view)


def describe(left: Any, inputs: dict[Cell, int]) -> tuple[Any, list[Version]]:
    """`left` with a Result for each tensor, and the values of the fresh cells that those name."""
    found: dict[TensorBase, None] = dict.fromkeys(tensors_in(left))
    sharing = Counter(tensor._place.cell for tensor in found)
    fresh: dict[Version, int] = {}
    results = {}
    for tensor in found:
        place = tensor._place
        cell, region = place.cell, None if place.region is place.cell.region else place.region
        if cell in inputs:
            results[tensor] = Result(tensor, inputs[cell], region, False)
            continue
        version = cell.version
        if (
            region is not None
            and sharing[cell] == 1
            and capacity(place.shape) <= capacity(cell.shape)
        ):
            version, region = place.read(), None  # no one else can see the rest of the cell
        results[tensor] = Result(
            tensor, len(inputs) + fresh.setdefault(version, len(fresh)), region, True
        )
    template = map_leaves(
        left, lambda leaf: results[leaf] if isinstance(leaf, TensorBase) else leaf
    )
    return template, list(fresh)


def rebuild(template: Any, cells: list[Cell], rebind: Rebind) -> Any:
    """What `describe` was given, over the cells of one replay."""
    if type(template) is Result:
        return template.over(cells, rebind)
    built: dict[Result, TensorBase] = {}

    def build(leaf: Any) -> Any:
        if not isinstance(leaf, Result):
            return rebind(leaf) if rebind and isinstance(leaf, UOp) else leaf
        if leaf not in built:
            built[leaf] = leaf.over(cells, rebind)
        return built[leaf]

    return map_leaves(template, build)


class Lineages:
    """What the values that a replay leaves would have had gradients for.

    The writes share one lineage, which covers them all.
    """

    def __init__(
        self,
        starts: list[Version],
        writes: dict[int, Version],
        fresh: list[Version],
        given: Collection[int | None],
    ) -> None:
        position_of = {version: position for position, version in enumerate(starts)}
        found = ancestors([*writes.values(), *fresh], starts)
        sets = [frozenset(map(position_of.__getitem__, sources)) for sources in found]
        of_writes = frozenset[int]().union(*sets[: len(writes)])
        sets[: len(writes)] = [each and of_writes for each in sets[: len(writes)]]
        changing = {*given, *writes}
        kinds = [each for each in dict.fromkeys(sets) if each]
        self._kinds = [Dependence([*each - changing], [*each & changing]) for each in kinds]
        self._kind_of = [(at, kinds.index(each)) for at, each in enumerate(sets) if each]
        self.sources = sets
        """For each write and then each fresh value, the positions of its inputs."""

    def of(self, cells: list[Cell], is_as_before: bool) -> list[tuple[int, list[Origin]]]:
        """Positions among the writes and then the fresh values, each with its lineage."""
        lineages = [kind.lineage(cells, is_as_before) for kind in self._kinds]
        return [(position, lineages[kind]) for position, kind in self._kind_of]
