"""What both lowerings share: the loops, the element of a tile at an index, and the accesses."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeAlias, TypeVar, cast

from loomgrad.codegen.builder import Builder, lanes, reduce_lanes, scratch
from loomgrad.codegen.claims import Array, NamedKernel
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import accesses_in, stride_of
from loomgrad.dtype import DType, dtypes
from loomgrad.errors import DeviceError
from loomgrad.ops.flash import apply_body, argument
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.programs import Draft
from loomgrad.plugin.target import Target
from loomgrad.tile.ir import Axis, Node
from loomgrad.tile.planning import Plan
from loomgrad.tile.tiles import stored_dtype
from loomgrad.uop.graph import FALSE, TRUE, ZERO, UOp, as_index
from loomgrad.uop.linear import canonical_order, stride_along
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import ravel, unravel, volume
from loomgrad.uop.scalar import identity_of
from loomgrad.uop.shapes import ceil_div, product, tidy, upper
from loomgrad.uop.simplify import conjunction, conjuncts

T = TypeVar("T")

_PROBES = 990  # numbers for ranges, above those of a kernel and below those of a builder


class TooLargeError(DeviceError):
    """The tiles do not fit with blocks of these sizes."""


class Run(NamedTuple):
    """Consecutive positions in a tile, from a multiple of their number. Several are a vector."""

    start: UOp = ZERO
    width: int = 1
    spread: object = None
    """With `number`, which of a thread's own runs it is, if it is one."""
    number: UOp = ZERO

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
    return ceil_div(size, multiple) * multiple


def kept_dtype(dtype: DType) -> DType:
    """What a variable's memory holds."""
    return dtypes.int32 if dtype in (dtypes.index, dtypes.bool) else dtype


def program_count(plan: Plan, sizes: Sizes) -> int:
    return math.prod(ceil_div(loop.arg.longest, sizes[loop]) for loop in plan.grid)


def without_ones(node: Node, per_axis: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(each for each, axis in zip(per_axis, node.shape, strict=True) if axis != 1)


def with_ones(node: Node, index: Index) -> Index:
    runs = iter(index)
    return tuple(Run() if axis == 1 else next(runs) for axis in node.shape)


class Lowering:
    """A subclass says where variables live, and which elements a thread computes."""

    b: Builder

    def __init__(self, kernel: Kernel, plan: Plan, sizes: Sizes, target: Target) -> None:
        self.kernel, self.plan, self.sizes, self.target = kernel, plan, sizes, target
        self.program = plan.program
        prefix = "tile_" * isinstance(kernel, NamedKernel)
        self.name = prefix + re.sub(r"[^A-Za-z0-9]", "_", self.program.name)
        self.only_stamps = False
        """Whether a store only notes who makes it, which the next run then compares."""
        self._is_probing = False
        self._assumed: dict[Node, UOp] = {}
        self._origins: dict[Node, UOp] = dict.fromkeys(plan.grid, ZERO)
        self._starts: dict[Node, UOp] = {}
        self._stops = {loop: self.element(loop.inputs[1], ()).simplify() for loop in plan.grid}
        self._counts = tuple(ceil_div(tidy(self._stops[x]), sizes[x]) for x in plan.grid)
        self.program_count = product(self._counts)

    @property
    def _claimed(self) -> NamedKernel:
        return cast(NamedKernel, self.kernel)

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
            b, grid, counts = self.b, self.plan.grid, self._counts
            self._failure = b.register(dtypes.int32, 0) if self.program.flag is not None else None
            if self.target.finds_races:
                self._stamp = b.register(dtypes.int32, 0)
                self._stamp.set((number * b.threads + b.thread).cast(dtypes.int32))
            for loop, step, count in zip(grid, unravel(number, counts), counts, strict=True):
                self.move(loop, step.minimum(upper(count) - 1).simplify())  # for its bounds
            self.end_statement()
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
            elif node.kind == "emit":
                for index, gate in self.owned(node):
                    self._emit(node, index, gate)
            elif node.kind == "loop" and not node.arg.is_grid:
                start, stop = (self.element(each, ()).simplify() for each in node.inputs)
                self._origins[node], self._stops[node] = start, stop
                count = as_index(ceil_div((stop - start).maximum(0), self.sizes[node]))
                open_loops.append(ExitStack())
                open_loops[-1].enter_context(self.steps(node, count))
            elif node.kind == "end" and open_loops:
                open_loops.pop().close()
            self.end_statement()

    @contextmanager
    def steps(self, loop: Node, count: UOp) -> Iterator[None]:
        with self.b.loop(count) as step:
            self.move(loop, step)
            yield

    def move(self, loop: Node, step: UOp) -> None:
        self._starts[loop] = self._origins[loop] + step * self.sizes[loop]

    def size(self, axis: Axis) -> int:
        return axis if isinstance(axis, int) else self.sizes[axis]

    def count(self, axis: Axis) -> UOp:
        """How many positions of the current block exist."""
        if isinstance(axis, int):
            return as_index(axis)
        return (self._stops[axis] - self._starts[axis]).minimum(self.sizes[axis]).simplify()

    def exists(self, node: Node, index: Index) -> UOp:
        pairs = zip(node.shape, index, strict=True)
        return conjunction([self.is_inside(*x) for x in pairs]).simplify()

    def is_inside(self, axis: Axis, run: Run) -> UOp:
        inside = run.positions < self.size(axis)
        if isinstance(axis, Node):
            inside &= self._starts[axis] + run.positions < self._stops[axis]
        return inside.simplify()

    def element(self, node: Node, index: Index, known: dict[object, UOp] | None = None) -> UOp:
        """`index` may have more axes than the node, which broadcasts."""
        runs = zip(index[len(index) - len(node.shape) :], node.shape, strict=True)
        index, known = (
            tuple(Run() if x == 1 else run for run, x in runs),
            {} if known is None else known,
        )
        if (node, index) not in known:
            if node in self._assumed:
                known[node, index] = self._assumed[node]
            elif node not in self.plan.variables:
                known[node, index] = self.compute(node, index, known)
            elif self._is_probing:
                known[node, index] = argument(0, stored_dtype(node.dtype)).cast(node.dtype)
            else:
                known[node, index] = self.read(node, index).cast(node.dtype)
        return known[node, index]

    def compute(self, node: Node, index: Index, known: dict[object, UOp] | None = None) -> UOp:
        """The element of a tile that is an expression of others."""
        known = {} if known is None else known
        match node.kind:
            case "apply":
                return apply_body(node.arg, [self.element(x, index, known) for x in node.inputs])
            case "evaluate":
                point, inside = self._point(node, index, known)
                value = point(node.arg.roots[0])
                return inside.where(value, 0) if node.arg.is_padded else value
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
                operand: Array = self._claimed.operands[node.arg.array]
                return operand.point_at(at, gate)(operand.node)
        return self.element(node.inputs[0], index, known)  # of a carry, a stage or a scan, at first

    def term(self, reduction: Node, index: Index) -> UOp:
        """An element to be reduced, or the identity past the end of the reduced axis."""
        (source,), (op, axis) = reduction.inputs, reduction.arg
        inside = self.is_inside(source.shape[axis], index[axis])
        return inside.where(self.element(source, index), identity_of(op, source.dtype))

    def compute_assuming(self, node: Node, index: Index, mask: Node, value: UOp) -> UOp:
        self._assumed[mask] = value
        found = self.compute(node, index)
        del self._assumed[mask]
        return found

    @contextmanager
    def probing(self, sizes: Sequence[int], width: int = 1) -> Iterator[Index]:
        """An index of ranges, at which a tile's expression can be looked at with no effect."""
        counts = *sizes[:-1], ceil_div(sizes[-1], width)
        *outer, last = (UOp.range(max(count, 2), at) for at, count in enumerate(counts, _PROBES))
        self._is_probing = True
        yield *map(Run, outer), Run(last * width, width)
        self._is_probing = False

    def is_column_major(self, node: Node) -> bool:
        """Whether the loads of a tile with two axes are contiguous along the first."""
        with self.probing([*map(self.size, node.shape)]) as index:
            accesses = accesses_in([self.element(node, index).simplify()])
        down, across = ([run.start.simplify()] for run in index)
        steps = [(stride_of(each, down), stride_of(each, across)) for each in accesses]
        return any(x == 1 and y != 0 for x, y in steps) and not any(y == 1 and x for x, y in steps)

    def holds_throughout(self, mask: Node) -> UOp:
        """True only if all of a mask is. Linear comparisons are tried at their worst corners."""
        with self.probing([*map(self.size, mask.shape)] or [1]) as index:
            tests = conjuncts(self.element(mask, index).simplify())
        holds, axes = TRUE, [run.start.simplify() for run in index]
        for test in sorted(tests, key=canonical_order):
            is_of_positions = test.op is Ops.CMPLT and test.src[0].dtype is dtypes.index
            excess = (test.src[0] - test.src[1]).simplify() if is_of_positions else None
            steps = [None if excess is None else stride_along(excess, axis) for axis in axes]
            if None in steps:
                return FALSE
            worst = [
                as_index(int(x.vmax) * (cast(int, y) > 0)) for x, y in zip(axes, steps, strict=True)
            ]
            holds &= test.substitute(dict(zip(axes, worst, strict=True)))
        return holds

    def _point(self, node: Node, index: Index, known: dict[object, UOp]) -> tuple[Point, UOp]:
        """Where a kernel's own expression is evaluated, and whether that is in range."""
        point, inside = Point(), TRUE
        given = iter([self.element(each, index, known) for each in node.inputs])
        for ranges, position in zip(node.arg.ranges, given, strict=False):
            point = point.at(ranges, position)
            inside &= position < volume(ranges)
        for each, value in zip(node.arg.known, given, strict=True):
            point = point.knowing(each, value.cast(each.dtype))
        return point, inside.simplify()

    def _emit(self, node: Node, index: Index, gate: UOp) -> None:
        point, inside = self._point(node, index, {})
        gate &= inside & self.exists(node, index)
        stores = point.all(node.arg.roots)
        self.b.store_all(x.with_src(*x.src[:2], x.src[2] & gate, x.src[3]) for x in stores)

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
        if self._claimed.results[result] is None or 0 in store.arg.shape:
            return
        if self.target.finds_races and result in self.program.zeroed:
            self._compare_stamps(store, at, gate, math.prod(run.width for run in index))
        if not self.only_stamps:
            self._write(result, at, self.element(store.inputs[-1], index, known), gate)

    def _write(self, result: int, at: list[UOp], value: UOp, gate: UOp) -> None:
        point = cast(Array, self._claimed.results[result]).point_at(at, gate)
        self.b.store_all(self._claimed.store_at(result, point, gate, value))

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
