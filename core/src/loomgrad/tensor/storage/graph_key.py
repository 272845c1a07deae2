"""The key of the cache of executables: a lazy graph's structure, without identities or values."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from loomgrad.dtype import Scalar, accumulator_of, dtypes
from loomgrad.errors import DeviceError, MismatchError
from loomgrad.settings import VIZ
from loomgrad.tensor.storage.deferred import expanded
from loomgrad.tensor.storage.versions import StorageVersion, new_version
from loomgrad.uop.args import Check, Param, Shape, Size, Slice, Var
from loomgrad.uop.graph import UOp, as_index, toposort
from loomgrad.uop.lines import Lines, begin_compiling, inherit_line, listed_lines
from loomgrad.uop.opcodes import SIZED, Ops
from loomgrad.uop.shapes import env_of, map_sizes, tidy

_TRANSPARENT = (Ops.DETACH, Ops.CUSTOM_GRADIENT, Ops.CHECK)
_NEEDED = {Ops.CUSTOM_GRADIENT: 1, Ops.BIND: 0}  # how many of their sources; of others, all
_SPECIAL = frozenset({Ops.CONST, Ops.BIND, Ops.DEFINE_VAR, Ops.PARAM, Ops.NAMED, *SIZED})

Entry: TypeAlias = tuple[Any, ...]
"""An op, a dtype, an `arg`, and the numbers of the sources' entries."""
BODY_PARAM, _WITH_BODY = "parameter of a body", "operation with a body"  # further ops of entries
LITERAL_START = -(2**62)


def needed_sources(node: UOp) -> tuple[UOp, ...]:
    if type(node) is StorageVersion:
        return () if node.buffer is not None else node.src
    return node.src[: _NEEDED.get(node.op)]


def launch_variable(slot: int, like: UOp, low: Scalar, high: Scalar) -> UOp:
    """A stand-in for `like` whose value is in `slot`. Launch arguments have 32 bits or more."""
    wide = like.dtype if like.dtype is dtypes.index else accumulator_of(like.dtype)
    hint = like.src[0].arg.hint if like.op is Ops.BIND else None
    return UOp(Ops.DEFINE_VAR, wide, (), Var(f"s{slot}", low, high, hint)).cast(like.dtype)


def start_bounds(part: Slice, whole: Size) -> tuple[int, int] | None:
    """Where a slice of this size could start, if it could move."""
    if not all(isinstance(each, int) for each in (part.start, part.size, whole)) or part.size == 0:
        return None
    slack: int = whole - 1 - (part.size - 1) * abs(part.step)  # type: ignore[assignment]
    low = 0 if part.step > 0 else whole - 1 - slack
    return (low, low + slack) if slack else None  # type: ignore[return-value]


class GraphKey:
    """`entries` give the structure. What differs between graphs of one structure is kept apart:

    `inputs` are the computed versions, `binds` the bound variables, and `literals` the constants
    and the starts of slices, which may become launch arguments.
    """

    def __init__(self, shapes: Mapping[UOp, Shape] = {}, variables: Iterable[UOp] = ()) -> None:
        """`shapes` are the symbolic ones by which a recording knows some of its inputs.

        `variables` are launch variables that the graph has already.
        """
        self._shapes, self._sizes = shapes, dict[UOp, Size]()
        self.entries: list[Entry] = []
        self.inputs: list[StorageVersion] = []
        self.binds: dict[UOp, UOp] = {each: each for each in variables}
        self.literals: list[UOp | int] = []
        self.passed: list[StorageVersion] = []
        """The versions that are not computed yet."""
        self.flags: dict[UOp, Check] = {}
        """Those of the CHECK nodes."""
        self.numbers: dict[UOp, int] = {}
        self.sharded = False

    def add(self, roots: Iterable[UOp]) -> None:
        numbers, entries = self.numbers, self.entries
        is_new = (lambda node: node not in numbers) if numbers else None
        for node in toposort(roots, is_new, needed_sources):
            op = node.op
            entry: Entry
            if isinstance(node, StorageVersion):
                if node.buffer is not None:
                    self.inputs.append(node)
                    shape = self._shapes.get(node, node.shape)
                    impl: tuple[Any, ...] = self._abstract(shape), node.device
                    if type(node.device) is tuple:
                        impl, self.sharded = (*impl, node.axis), True
                    entry = Ops.PARAM, node.dtype, impl
                elif not node.src:
                    raise DeviceError("this tensor's value was lost when a write to it failed")
                else:
                    self.passed.append(node)
                    source = numbers[node.src[0]]
                    if type(node.device) is tuple:  # it is computed as it was said to be split
                        entries.append((Ops.SPLIT, node.dtype, node.axis, source))
                        source, self.sharded = len(entries) - 1, True
                    if not node.wants_buffer:
                        numbers[node] = source
                        continue
                    entry = Ops.CONTIGUOUS, node.dtype, None, source
            elif op in _TRANSPARENT:
                numbers[node] = numbers[node.src[0]]
                if op is Ops.CHECK:
                    self.flags[node.src[1]] = node.arg
                continue
            elif op not in _SPECIAL:
                entry = op, node.dtype, node.arg, *map(numbers.__getitem__, node.src)
            elif (
                op is Ops.CONST and node.dtype is not dtypes.index and node.dtype is not dtypes.bool
            ):
                self.literals.append(node)
                entry = op, node.dtype, None
            elif op is Ops.BIND or op is Ops.DEFINE_VAR:
                is_size = node.dtype is dtypes.index
                named = as_index(self.abstract_size(node)) if is_size else self._variable(node)
                entry = Ops.BIND, node.dtype, named
            elif op is Ops.NAMED:
                entry = self._call(node)
            elif op is Ops.PARAM:
                entry = (
                    BODY_PARAM,
                    node.dtype,
                    (self._abstract(node.shape), node.arg[::2], node.arg.axis),
                )
            elif op is Ops.RESHAPE and node.src[0].op is Ops.EMPTY:  # it may be an input's region
                entry = Ops.EMPTY if node.tag else op, node.dtype, self._abstract(node.arg)
                entry += () if node.tag else (numbers[node.src[0]],)
            else:
                arg = self._abstract(node.arg) if op in SIZED else node.arg
                if op is Ops.SHRINK:
                    arg = tuple(map(self._without_start, arg, self._abstract(node.src[0].shape)))
                entry = op, node.dtype, arg, *[numbers[source] for source in node.src]
            numbers[node] = len(entries)
            entries.append(entry)

    def _call(self, node: UOp) -> Entry:
        sources = map(self.numbers.__getitem__, node.src)
        if (body := node.arg.body) is not None:
            self.add([body])
            return _WITH_BODY, node.dtype, node.arg.with_body(None), *sources, self.numbers[body]
        return Ops.NAMED, node.dtype, node.arg, *sources

    def add_flags(self) -> list[StorageVersion]:
        """An output for each flag."""
        outputs = [new_version(flag.dtype, flag.shape, flag.device, (flag,)) for flag in self.flags]
        self.add(outputs)
        return outputs

    def _without_start(self, part: Slice, whole: Size) -> Slice:
        if start_bounds(part, whole) is None:
            return part
        self.literals.append(part.start)
        return Slice(LITERAL_START, part.size, part.step)

    def _abstract(self, arg: tuple[Any, ...]) -> Any:
        for part in arg:
            if type(part) is not int:
                return map_sizes(arg, self.abstract_size)
        return arg

    def abstract_size(self, size: Size) -> Size:
        """`size`, with a launch variable for each bound one."""
        if isinstance(size, int):
            return size
        if size not in self._sizes:
            known = as_index(env.resolved(size) if (env := env_of(size)) else size)
            leaves = toposort([known], sources=needed_sources)
            named = {x: self._variable(x) for x in leaves if x.op in (Ops.BIND, Ops.DEFINE_VAR)}
            self._sizes[size] = tidy(known.substitute(named))
        return self._sizes[size]

    def _variable(self, bind: UOp) -> UOp:
        if bind not in self.binds:
            if bind.op is not Ops.BIND:
                raise MismatchError(
                    f"variable {bind.arg.name} has no value: bind it before computing"
                )
            self.binds[bind] = launch_variable(len(self.binds), bind, bind.vmin, bind.vmax)
        return self.binds[bind]

    def slots_of(self, binds: Iterable[UOp]) -> list[int | None]:
        """Where each is among the launch arguments, if it is."""
        return list(map({bind: slot for slot, bind in enumerate(self.binds)}.get, binds))

    def scalars(self, varying: Collection[int]) -> list[Scalar]:
        """The launch arguments, when the literals at these positions are among them."""
        if not self.binds and not varying:
            return []
        literals = (self.literals[position] for position in varying)
        values = [each.arg if isinstance(each, UOp) else each for each in literals]
        return [bind.src[1].arg for bind in self.binds] + values

    def lines(self) -> Lines:
        """The user's line for each entry."""
        return listed_lines(self.numbers, len(self.entries))

    def graph(
        self, outputs: Sequence[UOp], varying: Collection[int] = ()
    ) -> tuple[list[UOp], list[UOp], list[UOp]]:
        """The outputs, inputs and variables for `compile`. The `varying` literals are variables."""
        slots = {position: slot for slot, position in enumerate(varying, len(self.binds))}
        literals = enumerate(self.literals)
        nodes: list[UOp] = []
        params: list[UOp] = []
        variables = list(self.binds.values())

        def with_start(part: Slice, whole: Size) -> Slice:
            if part.start != LITERAL_START or (bounds := start_bounds(part, whole)) is None:
                return part
            position, start = next(literals)
            if position in slots:
                start = launch_variable(slots[position], UOp.const(dtypes.index, 0), *bounds)
                variables.append(start)
            return part._replace(start=start)

        for op, dtype, arg, *sources in self.entries:
            src = tuple(nodes[source] for source in sources)
            if op is Ops.PARAM:
                params.append(node := UOp(op, dtype, (), Param(len(params), *arg)))
            elif op is BODY_PARAM:
                shape, (slot, device), axis = arg
                node = UOp(Ops.PARAM, dtype, (), Param(slot, shape, device, axis))
            elif op is _WITH_BODY:
                node = UOp(Ops.NAMED, dtype, src[:-1], arg.with_body(src[-1]))
            elif op is Ops.BIND:
                node = arg
            elif op is Ops.CONST and arg is None:
                position, node = next(literals)  # type: ignore[assignment]
                if position in slots:
                    node = launch_variable(slots[position], node, dtype.min, dtype.max)
                    variables.append(node)
            elif op is Ops.SHRINK:
                node = UOp(op, dtype, src, tuple(map(with_start, arg, src[0].shape)))
            else:
                node = UOp(op, dtype, src, arg)
            nodes.append(node)
        if VIZ.value and self.passed:
            begin_compiling(nodes, self.lines())
        elif VIZ.value:  # it is the key of such a graph, and not of tensors
            for node, number in self.numbers.items():
                inherit_line(nodes[number], node)
        variables = [each.src[0] if each.op is Ops.CAST else each for each in variables]
        return expanded([nodes[self.numbers[each]] for each in outputs]), params, variables
