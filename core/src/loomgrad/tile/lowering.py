"""What both lowerings share: the loops, the element of a tile at an index, and the accesses."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import NamedTuple, TypeAlias, TypeVar, cast

from loomgrad.codegen.builder import Builder, lanes, reduce_lanes, scratch
from loomgrad.codegen.claims import Array, NamedKernel
from loomgrad.codegen.strides import accesses_in, stride_of
from loomgrad.dtype import DType, dtypes
from loomgrad.errors import DeviceError
from loomgrad.ops.flash import apply_body
from loomgrad.plugin.programs import Draft
from loomgrad.plugin.target import Target
from loomgrad.tile.ir import Axis, Node
from loomgrad.tile.planning import Plan
from loomgrad.uop.graph import TRUE, ZERO, UOp, as_index
from loomgrad.uop.linear import Linear
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import ravel, unravel
from loomgrad.uop.scalar import identity_of
from loomgrad.uop.shapes import ceil_div, upper

T = TypeVar("T")


class TooLargeError(DeviceError):
    """The tiles do not fit with blocks of these sizes."""


class Run(NamedTuple):
    """Consecutive positions in a tile, from a multiple of their number. Several are a vector."""

    start: UOp = ZERO
    width: int = 1

    @property
    def positions(self) -> UOp:
        return self.start + lanes(self.width)


Index: TypeAlias = tuple[Run, ...]
Sizes: TypeAlias = Mapping[Node, int]
"""Of each loop's block."""


class InMemory(NamedTuple):
    """A tile in an array, with the offset of each index."""

    memory: UOp
    offset: Callable[[Index], UOp]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def kept_dtype(dtype: DType) -> DType:
    """What a variable's memory holds."""
    return dtypes.int32 if dtype in (dtypes.index, dtypes.bool) else dtype


def program_count(plan: Plan, sizes: Sizes) -> int:
    return math.prod(-(-loop.arg.longest // sizes[loop]) for loop in plan.grid)


def without_ones(node: Node, per_axis: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(each for each, axis in zip(per_axis, node.shape, strict=True) if axis != 1)


def with_ones(node: Node, index: Index) -> Index:
    runs = iter(index)
    return tuple(Run() if axis == 1 else next(runs) for axis in node.shape)


class Lowering:
    """A subclass says where variables live, and which elements a thread computes."""

    b: Builder

    def __init__(self, kernel: NamedKernel, plan: Plan, sizes: Sizes, target: Target) -> None:
        self.kernel, self.plan, self.sizes, self.target = kernel, plan, sizes, target
        self.program = plan.program
        self.name = f"tile_{re.sub(r'[^A-Za-z0-9]', '_', self.program.name)}"
        self.only_stamps = False
        """Whether a store only notes who makes it, which the next run then compares."""
        self._starts: dict[Node, UOp] = {}
        self._stops: dict[Node, UOp] = {}
        self._is_probing = False

    def programs(self) -> Iterator[UOp]:
        """Makes the builder, and yields a program's number within whatever loops it needs."""
        raise NotImplementedError

    def define(self, variable: Node) -> None:
        raise NotImplementedError

    def update(self, carry: Node, value: Node) -> None:
        raise NotImplementedError

    def read(self, variable: Node, index: Index) -> UOp:
        raise NotImplementedError

    def owned(self, store: Node) -> Iterator[tuple[Index, UOp]]:
        """The elements that this thread stores, each if its gate is true."""
        raise NotImplementedError

    def end_statement(self) -> None:
        """Lets go of whatever served only the last statement."""

    def draft(self) -> Draft:
        for number in self.programs():
            b, grid = self.b, self.plan.grid
            self._failure = b.register(dtypes.int32, 0) if self.program.flag is not None else None
            if self.target.finds_races:
                self._stamp = b.register(dtypes.int32, 0)
                self._stamp.set((number * b.threads + b.thread).cast(dtypes.int32))
            counts = tuple(-(-loop.arg.longest // self.sizes[loop]) for loop in grid)
            for loop, step in zip(grid, unravel(number, counts), strict=True):
                self._starts[loop] = step * self.sizes[loop]
                self._stops[loop] = as_index(loop.arg.longest)
            self._statements()
            if self._failure and not self.only_stamps:
                self._write(
                    cast(int, self.program.flag), [ZERO], (code := self._failure.get()), code > 0
                )
        return self.b.finish()

    def _statements(self) -> None:
        open_loops: list[ExitStack] = []
        for node in self.plan.nodes:
            if node in self.plan.variables:
                self.define(node)
            elif node.kind == "update":
                self.update(*node.inputs)
            elif node.kind == "store":
                for index, gate in self.owned(node):
                    self._store(node, index, gate)
            elif node.kind == "loop" and not node.arg.is_grid:
                start, stop = (self.element(each, ()).simplify() for each in node.inputs)
                open_loops.append(ExitStack())
                count = ceil_div((stop - start).maximum(0), self.sizes[node])
                step = open_loops[-1].enter_context(self.b.loop(count))
                self._starts[node], self._stops[node] = start + step * self.sizes[node], stop
            elif node.kind == "end" and open_loops:
                open_loops.pop().close()
            self.end_statement()

    def size(self, axis: Axis) -> int:
        return axis if isinstance(axis, int) else self.sizes[axis]

    def count(self, axis: Axis) -> UOp:
        """How many positions of the current block exist."""
        if isinstance(axis, int):
            return as_index(axis)
        return (self._stops[axis] - self._starts[axis]).minimum(self.sizes[axis]).simplify()

    def exists(self, node: Node, index: Index) -> UOp:
        pairs = zip(node.shape, index, strict=True)
        return functools.reduce(operator.and_, [self.is_inside(*x) for x in pairs], TRUE).simplify()

    def is_inside(self, axis: Axis, run: Run) -> UOp:
        """A gate is a scalar where the lanes are sure to agree, which keeps an access a vector."""
        ends = [as_index(self.size(axis))]
        if isinstance(axis, Node):
            ends.append((self._stops[axis] - self._starts[axis]).simplify())
        gates = [
            (run.positions if Linear.of(end).common_factor() % run.width else run.start) < end
            for end in ends
        ]
        return functools.reduce(operator.and_, gates).simplify()

    def element(self, node: Node, index: Index, known: dict[object, UOp] | None = None) -> UOp:
        """`index` may have more axes than the node, which broadcasts."""
        runs = zip(index[len(index) - len(node.shape) :], node.shape, strict=True)
        index, known = (
            tuple(Run() if x == 1 else run for run, x in runs),
            {} if known is None else known,
        )
        if (node, index) not in known:
            if node not in self.plan.variables:
                known[node, index] = self.compute(node, index, known)
            elif self._is_probing:
                known[node, index] = UOp.const(node.dtype, 0)
            else:
                known[node, index] = self.read(node, index).cast(node.dtype)
        return known[node, index]

    def compute(self, node: Node, index: Index, known: dict[object, UOp] | None = None) -> UOp:
        """The element of a tile that is an expression of others."""
        known = {} if known is None else known
        match node.kind:
            case "apply":
                return apply_body(
                    node.arg, [self.element(each, index, known) for each in node.inputs]
                )
            case "view":
                inner = tuple(Run() if at is None else index[at] for at in node.arg)
                return self.element(node.inputs[0], inner, known)
            case "arange":
                return index[0].positions
            case "loop":
                return self._starts[node] + (index[0].positions if index else ZERO)
            case "start":
                return self._starts[node.inputs[0]]
            case "stop":
                return self._starts[node.inputs[0]] + self.count(node.inputs[0])
            case "load":
                at, gate = self._locate(node, index, TRUE, known)
                if 0 in node.arg.shape:
                    return UOp.const(node.dtype, 0)
                operand: Array = self.kernel.operands[node.arg.array]
                return operand.point_at(at, gate)(operand.node)
        return self.element(node.inputs[0], index, known)  # of a carry, a stage or a scan, at first

    def term(self, reduction: Node, index: Index) -> UOp:
        """An element to be reduced, or the identity past the end of the reduced axis."""
        (source,), (op, axis) = reduction.inputs, reduction.arg
        inside = self.is_inside(source.shape[axis], index[axis])
        return inside.where(self.element(source, index), identity_of(op, source.dtype))

    def is_column_major(self, node: Node) -> bool:
        """Whether the loads of a tile with two axes are contiguous along the first."""
        sizes = map(self.size, node.shape)
        down, across = (UOp.range(max(size, 2), number) for number, size in enumerate(sizes))
        self._is_probing = True
        accesses = accesses_in([self.element(node, (Run(down), Run(across))).simplify()])
        self._is_probing = False
        steps = [(stride_of(each, [down]), stride_of(each, [across])) for each in accesses]
        return any(x == 1 and y != 0 for x, y in steps) and not any(y == 1 and x for x, y in steps)

    def _locate(
        self, access: Node, index: Index, gate: UOp, known: dict[object, UOp]
    ) -> tuple[list[UOp], UOp]:
        """Where an access goes, and whether it happens. One that is out of range is reported."""
        at, inside = [self.element(each, index, known) for each in access.indices], TRUE
        gate &= self.exists(access, index)
        gate &= TRUE if access.mask is None else self.element(access.mask, index, known)
        for axis in access.arg.unproved:
            size = min(access.arg.shape[axis], at[axis].dtype.max)
            inside &= (at[axis] >= 0) & (at[axis] < size)
        if access.arg.code and access.arg.unproved and not self._is_probing:
            self._report(gate & inside.logical_not(), access.arg.code)
        return [each.cast(dtypes.index) for each in at], (gate & inside).simplify()

    def _report(self, is_bad: UOp, code: int) -> None:
        assert self._failure is not None
        codes = is_bad.simplify().cast(dtypes.int32) * code
        worst = reduce_lanes(codes, Ops.MAX, upper(codes.shape[0]) if codes.shape else 1)
        self._failure.set(self._failure.get().maximum(worst))

    def _store(self, store: Node, index: Index, gate: UOp) -> None:
        known: dict[object, UOp] = {}
        (at, gate), result = self._locate(store, index, gate, known), store.arg.array
        if self.kernel.results[result] is None or 0 in store.arg.shape:
            return
        if self.target.finds_races and result in self.program.zeroed:
            self._compare_stamps(store, at, gate, math.prod(run.width for run in index))
        if not self.only_stamps:
            self._write(result, at, self.element(store.inputs[-1], index, known), gate)

    def _write(self, result: int, at: list[UOp], value: UOp, gate: UOp) -> None:
        point = cast(Array, self.kernel.results[result]).point_at(at, gate)
        self.b.store_all(self.kernel.store_at(result, point, gate, value))

    def _compare_stamps(self, store: Node, at: list[UOp], gate: UOp, width: int) -> None:
        """Each element that is stored has a stamp of its own. Of two that race, one is lost."""
        b, shape = self.b, store.arg.shape
        stamps, offset = scratch(dtypes.int32, math.prod(shape), store.arg.array), ravel(at, shape)
        workers, first = program_count(self.plan, self.sizes) * b.threads, self._stamp.get()
        own = first + lanes(width).cast(dtypes.int32) * workers
        self._stamp.set(first + width * workers)
        if self.only_stamps:
            b.write(stamps, offset, own, gate)
        else:
            self._report(gate & b.read(stamps, offset, gate).ne(own), store.arg.code + 1)
