"""One executable for the graphs that differ only in their sizes and literals.

Each such graph is built in full, so it is simply compared with the symbolic one at its sizes.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from loomgrad.dtype import Scalar, dtypes
from loomgrad.ops.loops import with_bodies
from loomgrad.runtime.device import devices_of_fixed_shapes
from loomgrad.tensor.storage.graph_key import BODY_PARAM, LITERAL_START, Entry, GraphKey
from loomgrad.tensor.storage.size_history import SizeHistory, defining_positions
from loomgrad.uop.args import Size
from loomgrad.uop.formulas import Formulas
from loomgrad.uop.graph import UOp, as_index, toposort
from loomgrad.uop.opcodes import SIZED, Ops
from loomgrad.uop.shape_env import ShapeEnv

_HAS_SIZES = frozenset({Ops.PARAM, BODY_PARAM, Ops.CONST, *SIZED})


def map_ints(op: Any, dtype: Any, arg: Any, change: Callable[[int, bool], Any]) -> Any:
    """An entry's `arg`, with `change(size, is_offset)` for its integers other than 0 and 1."""

    def size(each: Any) -> Any:
        return change(each, False) if type(each) is int and each > 1 else each

    if op is Ops.CONST:
        is_size = dtype is dtypes.index and abs(arg) > 1
        return (size(abs(arg)), arg < 0) if is_size else arg
    if op is Ops.SHRINK:
        return tuple(
            x._replace(
                start=change(x.start, True) if type(x.start) is int and x.size != 0 else x.start,
                size=size(x.size),
            )
            for x in arg
        )
    if op is Ops.PAD:
        return tuple(x._replace(before=size(x.before), after=size(x.after)) for x in arg)
    return tuple(map(size, arg)) if op in SIZED else (tuple(map(size, arg[0])), *arg[1:])


@functools.lru_cache(maxsize=4096)
def erased(op: Any, dtype: Any, arg: Any) -> tuple[Any, list[int], list[int]]:
    """The `arg` without its sizes, those sizes, and the positions of the offsets among them."""
    sizes, offsets = list[int](), list[int]()

    def erase(size: int, is_offset: bool) -> None:
        offsets.extend([len(sizes)] * is_offset)
        sizes.append(size)

    return map_ints(op, dtype, arg, erase), sizes, offsets


class SizeFree:
    """A graph key in three parts: its `structure`, its `sizes` and its `constants`."""

    def __init__(self, key: GraphKey) -> None:
        self._key, self.offsets = key, list[int]()
        entries, sizes = list[Entry](), list[int]()
        for entry in key.entries:
            if entry[0] in _HAS_SIZES:
                arg, own, offsets = erased(*entry[:3])
                entry = *entry[:2], arg, *entry[3:]
                self.offsets += [len(sizes) + at for at in offsets] if offsets else ()
                sizes += own
            entries.append(entry)
        starts = (each for each in key.literals if isinstance(each, int))
        for at in self.offsets:
            if sizes[at] == LITERAL_START:
                sizes[at] = next(starts)
        self.structure, self.sizes = tuple(entries), tuple(sizes)
        self.constants = [each for each in key.literals if isinstance(each, UOp)]

    def with_sizes(self, sizes: Sequence[Size]) -> GraphKey:
        key = copy.copy(self._key)
        key.entries, key.literals = list(self._filled(iter(sizes))), list(self.constants)
        return key

    def _filled(self, sizes: Iterator[Size]) -> Iterator[Entry]:
        for op, dtype, arg, *sources in self._key.entries:
            if op in _HAS_SIZES:
                arg = map_ints(op, dtype, arg, lambda *_: next(sizes))
            if op is Ops.CONST and isinstance(arg, tuple):
                op, arg = Ops.BIND, (as_index(arg[0]) * (-1 if arg[1] else 1)).simplify()
            yield op, dtype, arg, *sources


class Resizable(NamedTuple):
    """How to tell the graphs that a symbolic one stands for, and its launch arguments for them."""

    defining: list[int]
    """The sizes that give its symbols their values."""
    formulas: Formulas
    """Of those: whether its guards hold, then its variables, then each distinct size."""
    variables: int
    places: list[int]
    """Which of the formulas each size must be."""
    constants: dict[int, UOp]
    """By position, those that are not launch arguments."""

    def scalars(self, key: GraphKey, free: SizeFree) -> list[Scalar] | None:
        values = self.formulas([*map(free.sizes.__getitem__, self.defining)])
        if not values[0] or tuple(map(values.__getitem__, self.places)) != free.sizes:
            return None
        if any(free.constants[at] is not each for at, each in self.constants.items()):
            return None
        varying = [each.arg for at, each in enumerate(free.constants) if at not in self.constants]
        return [*key.scalars(()), *varying, *values[1 : 1 + self.variables]]


class Resizing:
    """What is known of the graphs of one structure."""

    def __init__(self, first: SizeFree) -> None:
        self.history, self._constants = SizeHistory(first.sizes, first.offsets), first.constants
        self._varying: set[int] = set()
        self.made: list[tuple[Resizable, Any]] = []

    def generalize(self, free: SizeFree, outputs: Sequence[UOp]) -> tuple[Resizable, Any]:
        """The symbolic graph that stands for this one and the earlier, as `compile` takes it."""
        pairs = enumerate(zip(self._constants, free.constants, strict=True))
        self._varying.update(at for at, (old, new) in pairs if old is not new)
        with closing(ShapeEnv()) as env:
            given = self.history.symbols(env, free.sizes)
            roots, inputs, variables = free.with_sizes(given).graph(outputs, sorted(self._varying))
            env.reconcile(with_bodies(toposort([*inputs, *roots])), devices_of_fixed_shapes())
            key = GraphKey(variables=variables)
            key.add([*inputs, *roots])
            symbols, distinct = list(key.binds)[len(variables) :], dict.fromkeys(given)
            formulas = env.formulas([*symbols, *distinct])
            defining = defining_positions(given, env)
        places = {size: at for at, size in enumerate(distinct, 1 + len(symbols))}
        fixed = {at: each for at, each in enumerate(free.constants) if at not in self._varying}
        nodes, _, variables = key.graph([*inputs, *roots])
        graph = nodes[len(inputs) :], nodes[: len(inputs)], variables
        return Resizable(defining, formulas, len(symbols), [places[x] for x in given], fixed), graph
