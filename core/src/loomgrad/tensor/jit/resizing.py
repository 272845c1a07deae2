"""Arguments whose sizes change from call to call, for which one recording serves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from loomgrad.pickling import pickled_as
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.jit.arguments import Arguments
from loomgrad.tensor.storage.resizing import erased, map_ints
from loomgrad.tensor.storage.size_history import defining_positions
from loomgrad.tensor.storage.versions import StorageOrView
from loomgrad.uop.args import Shape, Size
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import SIZED, Ops
from loomgrad.uop.shape_env import ShapeEnv
from loomgrad.uop.shapes import map_sizes

RESIZED = "resized"  # in a key, marks that its sizes are left out


@pickled_as("size pattern")
class SizePattern(NamedTuple):
    """Which of a call's sizes give the symbols their values, and what the others must be."""

    defining: list[int]
    constants: list[int]
    places: list[int]
    """For each size, its position among the symbols' values and then the constants."""

    @staticmethod
    def of(sizes: Sequence[Size], env: ShapeEnv) -> SizePattern:
        constants = [each for each in dict.fromkeys(sizes) if isinstance(each, int)]
        defining = defining_positions(sizes, env)
        known = [*map(sizes.__getitem__, defining), *constants]
        return SizePattern(defining, constants, [*map(known.index, sizes)])

    def values(self, sizes: list[int]) -> list[int] | None:
        values = [*map(sizes.__getitem__, self.defining)]
        return (
            values if [*map((values + self.constants).__getitem__, self.places)] == sizes else None
        )


class ResizedArguments(Arguments):
    """Their key leaves out the tensors' `sizes`. An integer that is one of those goes with it."""

    __slots__ = ("_aliased", "_firsts", "_symbolic", "env", "is_resizable", "offsets", "sizes")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.sizes, self.offsets, self._firsts = list[int](), list[int](), list[int]()
        self.is_resizable = True
        named: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        self._aliased = _aliased_sizes(named) if int in map(type, named.values()) else {}
        keyed = named | self._aliased
        super().__init__(tuple(map(keyed.get, range(len(args)))), {k: keyed[k] for k in kwargs})
        self.args, self.kwargs = args, kwargs

    def _layout_of(self, impl: StorageOrView, position: int) -> object:
        storage = impl.storage
        self._firsts.append(len(self.sizes))
        is_fixed = UOp not in map(type, storage.shape)
        self.is_resizable &= is_fixed and type(storage.version.device) is str
        is_plain = impl is storage and is_fixed
        layout, sizes, offsets = map_layout(
            storage.shape if is_plain else impl.region, self._unbound
        )
        self.offsets += [len(self.sizes) + at for at in offsets]
        self.sizes += sizes
        return layout

    def make_symbolic(self, sizes: Sequence[Size], env: ShapeEnv) -> None:
        """Has the function see these in place of `self.sizes`."""
        self._symbolic, self.env = sizes, env

    def _region_for(self, impl: StorageOrView, position: int) -> UOp:
        """A RESHAPE that is tagged with the symbols' environment gives the storage its symbols."""
        sizes = iter(self._symbolic[self._firsts[position] :])
        region, *moves = toposort([impl.region])
        shape = map_ints(Ops.EMPTY, None, region.shape, lambda *_: next(sizes))
        if shape != region.shape:
            region = UOp(Ops.RESHAPE, region.dtype, (region,), shape, tag=self.env)
        for move in moves:
            arg = (
                map_ints(move.op, None, move.arg, lambda *_: next(sizes))
                if move.op in SIZED
                else move.arg
            )
            region = UOp(move.op, move.dtype, (region,), arg)
        return region

    def for_function(
        self, tensors: dict[TensorBase, TensorBase], binds: dict[UOp, UOp]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = self.swap(tensors, binds)
        named: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        named |= {
            name: named[owner].shape[axis] for name, (_, owner, axis) in self._aliased.items()
        }
        return tuple(map(named.get, range(len(args)))), {name: named[name] for name in kwargs}


def map_layout(
    region: UOp | Shape, change: Callable[[Size], Size]
) -> tuple[Hashable, list[int], list[int]]:
    """As `erased`, for a view's region or a whole storage's shape. `change` takes its variables."""
    moves = (
        [(x.op, x.arg) for x in toposort([region])]
        if isinstance(region, UOp)
        else [(Ops.EMPTY, region)]
    )
    layout, sizes, offsets = [], list[int](), list[int]()
    for op, arg in moves:
        if op in SIZED:
            arg, own, starts = erased(op, None, map_sizes(arg, change))
            offsets += [len(sizes) + at for at in starts]
            sizes += own
        layout.append((op, arg))
    return tuple(layout), sizes, offsets


def _aliased_sizes(named: dict[Any, Any]) -> dict[Any, tuple[str, Any, int]]:
    """For each integer that is the size of an argument, that argument and axis."""
    axes = {
        size: (RESIZED, name, axis)
        for name, value in reversed(named.items())
        if isinstance(value, TensorBase)
        for axis, size in enumerate(value.shape)
    }
    return {name: axes[x] for name, x in named.items() if type(x) is int and x > 1 and x in axes}
