"""Finishes a trace: finds the accesses that need a check, and the outputs that need zeros."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, cast

from loomgrad.dtype import DType, dtypes
from loomgrad.ops.flash import apply_body, argument
from loomgrad.ops.tiled import TileProgram
from loomgrad.tile.ir import Node, flatten
from loomgrad.tile.tracing import Trace, refuse_early_exit
from loomgrad.uop.args import BadAccess
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops

_Bounds: TypeAlias = dict[Node, tuple[int, int]]


class Traced(NamedTuple):
    program: TileProgram
    results: dict[int, int]
    """For each output that is stored to, which of the program's results it is."""
    check: BadAccess
    """Explains the flag."""
    dtypes: set[DType]
    """Those that the device must have."""


def finish(trace: Trace, name: str, is_trusted: bool = False) -> Traced:
    """A kernel that `is_trusted` stores each element once, and has no bad index."""
    if trace.open_loops:
        refuse_early_exit(trace)
    nodes, messages = trace.nodes, list[str]()
    bounds = _bounds(nodes)
    if any(x.kind == "loop" and x.arg.is_grid and not x.arg.longest for x in nodes):
        nodes = []
    stores = _stores(nodes)
    written = sorted({each.arg.array for each in stores})
    written.sort(key=lambda each: not trace.outputs[each][1].is_float)  # as an operation's must be
    results = {output: at for at, output in enumerate(written)}
    zeroed = [
        results[each] for each in written if not (is_trusted or _is_covered(each, stores, bounds))
    ]
    for node in nodes:
        if node.kind == "store":
            node.arg = node.arg._replace(array=results[node.arg.array])
        if node.kind in ("load", "store"):
            sizes = enumerate(zip(node.indices, node.arg.shape, strict=True))
            unproved = tuple(at for at, (x, size) in sizes if not _is_within(bounds[x], size))
            may_stray = unproved and node.arg.is_strict and not is_trusted
            may_race = node.kind == "store" and node.arg.array in zeroed
            code = len(messages) + 1 if may_stray or may_race else 0
            node.arg = node.arg._replace(unproved=unproved, code=code)
            messages += _messages(node, name) if code else ()
    # An output with no elements still has its stores checked, so it gets a stand-in.
    types = [
        ((1,), x) if 0 in shape else (shape, x)
        for shape, x in map(trace.outputs.__getitem__, written)
    ]
    flag = len(types) if messages and types else None
    if flag is not None:
        types, zeroed = [*types, ((1,), dtypes.int32)], [*zeroed, flag]
    program = TileProgram(name, flatten(nodes), tuple(types), tuple(zeroed), flag)
    used = {node.dtype for node in nodes} - {dtypes.void, dtypes.index}
    return Traced(program, results, BadAccess(tuple(messages)), used)


def _messages(access: Node, name: str) -> tuple[str, str]:
    where = f"{access.line.file}:{access.line.number}" if access.line else name
    return (
        f"{where}: {name} has an index that is out of range for shape {access.arg.shape}",
        f"{where}: {name} races, since an element that this line stores is stored again",
    )


def _is_within(bounds: tuple[int, int], size: int) -> bool:
    return bounds[0] >= 0 and bounds[1] < size


def _bounds(nodes: Sequence[Node]) -> _Bounds:
    """The least and the greatest element of each tile of integers. Loops learn their lengths."""
    bounds: _Bounds = {}
    for node in (each for each in nodes if each.dtype.is_int):
        widest = dtypes.int32 if node.dtype is dtypes.index else node.dtype
        low, high = widest.min, widest.max
        if node.kind == "arange":
            low, high = 0, cast(int, node.shape[0]) - 1
        elif node.kind == "loop":
            low, high = bounds[node.inputs[0]][0], bounds[node.inputs[1]][1] - 1
            node.arg = node.arg._replace(longest=max(high + 1 - low, 0))
        elif node.kind in ("view", "start", "stop"):
            low, high = (end + (node.kind == "stop") for end in bounds[node.inputs[0]])
        elif node.kind == "evaluate":
            low, high = node.arg.roots[0].vmin, node.arg.roots[0].vmax
        elif node.kind == "apply":
            value = apply_body(
                node.arg, [_bounded(at, x, bounds) for at, x in enumerate(node.inputs)]
            )
            low, high = value.vmin, value.vmax
        bounds[node] = int(low), int(max(low, high))
    return bounds


def _bounded(number: int, node: Node, bounds: _Bounds) -> UOp:
    if node not in bounds:
        return argument(number, node.dtype)
    return UOp.variable(f"bounded{number}", *bounds[node], node.dtype)


def _stores(nodes: Sequence[Node]) -> dict[Node, set[Node]]:
    """Each store, with the loops around it."""
    found, loops = {}, set[Node]()
    for node in nodes:
        if node.kind == "store":
            found[node] = set(loops)
        elif node.kind in ("loop", "end"):
            loops ^= {node if node.kind == "loop" else node.inputs[0]}
    return found


def _is_covered(output: int, stores: dict[Node, set[Node]], bounds: _Bounds) -> bool:
    """Whether one store writes each element once: its indices are its loops, and whole axes."""
    store, *others = (each for each in stores if each.arg.array == output)
    if others or store.mask or 0 in store.arg.shape:
        return False
    loops, axes = [], []
    for index, size in zip(store.indices, store.arg.shape, strict=True):
        axes += [at for at, axis in enumerate(reversed(index.shape)) if axis != 1]
        while index.kind == "view" or _is_identity(index):
            if len(index.axes) != len(index.inputs[0].axes):
                return False
            index = index.inputs[0]
        if index.kind == "loop" and [bounds[x] for x in index.inputs] == [(0, 0), (size, size)]:
            loops.append(index)
        elif bounds[index] != (0, size - 1) or not (
            index.kind == "arange" or (size == 1 and not index.axes)
        ):
            return False
    is_each_once = len(set(loops)) == len(loops) and len(set(axes)) == len(axes)
    return is_each_once and set(loops) == stores[store]


def _is_identity(node: Node) -> bool:
    is_unary = node.kind == "apply" and len(node.inputs) == 1
    return is_unary and node.arg.simplify().op is Ops.DEFINE_VAR
