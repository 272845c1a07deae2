"""Lowers each program to one thread: loops over tiles in memory, in vectors if there are any.

This is how a CPU runs tile kernels. Without vectors it is a GPU's last resort, and the oracle.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from loomgrad.codegen.accumulate import accumulate
from loomgrad.codegen.builder import (
    Accumulator,
    Builder,
    multiply_add,
    reduce_lanes,
    scan_lanes,
    shuffle,
)
from loomgrad.codegen.lowering import LOCAL_ALIGNMENT
from loomgrad.dtype import accumulator_of, dtypes
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.target import Target
from loomgrad.tile.ir import Axis, Node
from loomgrad.tile.lowering import (
    Index,
    InMemory,
    Lowering,
    Run,
    Sizes,
    TooLargeError,
    kept_dtype,
    round_up,
    with_ones,
    without_ones,
)
from loomgrad.tile.planning import Plan
from loomgrad.uop.graph import TRUE, UOp, as_index
from loomgrad.uop.shapes import ceil_div, upper

_THREADS, _GROUPS_PER_CORE = 32, 16
_MOST_PRIVATE_BYTES = 256 << 10
_ALIASING = 128  # elements: rows that are a multiple apart would share few sets of the cache


def register_tile(plan: Plan, target: Target) -> tuple[int, int]:
    """The rows and the lanes of a dot's accumulators. A vector takes two registers."""
    dtypes_used = {node.dtype for node in plan.nodes} - {dtypes.index}
    widest = max(4, *[each.itemsize for each in dtypes_used])
    rows = max(target.vector_registers * 3 // 8, 1) if plan.dots else 1
    return rows, max(2 * target.vector_bytes // widest, 1)


class Serial(Lowering):
    def __init__(
        self, kernel: Kernel, plan: Plan, sizes: Sizes, target: Target, is_plain: bool
    ) -> None:
        super().__init__(kernel, plan, sizes, target)
        self.height, self.width = (1, 1) if is_plain else register_tile(plan, target)
        self._variables: dict[Node, InMemory] = {}
        self._free_local_bytes = 0 if target.has_workgroups else target.local_bytes
        self._private_bytes = 0

    def programs(self) -> Iterator[UOp]:
        count, bound, target = as_index(self.program_count), upper(self.program_count), self.target
        threads = min(_THREADS, target.max_threads, bound)
        most = bound if target.has_workgroups else _GROUPS_PER_CORE * target.cores
        groups = ceil_div(bound, ceil_div(bound, most * threads) * threads)
        self.b = b = Builder(self.name, groups, threads)
        with b.loop(share := ceil_div(self.program_count, b.groups * threads)) as turn:
            number = (b.group * threads + b.thread) * share + turn
            with b.when(number < count):
                yield number.minimum(bound - 1).simplify()

    def _capacity(self, axis: Axis) -> int:
        """Room for whole vectors along it, and for whole register tiles down a dot's rows."""
        height = self.height if any(dot.shape[0] == axis for dot in self.plan.dots) else 1
        return max(round_up(self.size(axis), step) for step in (self.width, height))

    def _pitch(self, axis: Axis) -> int:
        size = round_up(self._capacity(axis), self.width)
        return size + self.width if self.width > 1 and size % _ALIASING == 0 else size

    def _allocate(self, node: Node, size: int) -> UOp:
        dtype = kept_dtype(accumulator_of(node.dtype) if node.kind == "stage" else node.dtype)
        if (nbytes := round_up(size * dtype.itemsize, LOCAL_ALIGNMENT)) <= self._free_local_bytes:
            self._free_local_bytes -= nbytes
            return self.b.local(dtype, size)
        self._private_bytes += size * dtype.itemsize
        if self._private_bytes > _MOST_PRIVATE_BYTES and self.target.computes:
            raise TooLargeError(
                f"the tile kernel {self.program.name} needs over {_MOST_PRIVATE_BYTES >> 10} KiB"
                " for one program's tiles: give it smaller blocks, or loop over its longest axis"
            )
        return self.b.private(dtype, size)

    def _row_major(self, node: Node) -> InMemory:
        sizes = [*map(self._capacity, node.axes[:1]), *map(self._pitch, node.axes[1:])]

        def offset(index: Index) -> UOp:
            *_, row, column = Run(), Run(), *without_ones(node, index)
            return row.positions * math.prod(sizes[1:]) + column.positions

        return InMemory(self._allocate(node, math.prod(sizes)), offset)

    def read(self, variable: Node, index: Index) -> UOp:
        memory, offset = self._variables[variable]
        return self.b.read(memory, offset(index))

    def _set(self, variable: Node, index: Index, value: UOp) -> None:
        memory, offset = self._variables[variable]
        self.b.write(memory, offset(index), value.cast(memory.dtype))

    @contextmanager
    def _runs(self, axes: Sequence[Axis], widths: Sequence[int]) -> Iterator[Index]:
        """Nested loops over the positions that exist, outermost first."""
        with ExitStack() as loops:
            counts = [ceil_div(self.count(x), width) for x, width in zip(axes, widths, strict=True)]
            steps = [loops.enter_context(self.b.loop(count)) for count in counts]
            yield tuple(Run(step * x, x) for step, x in zip(steps, widths, strict=True))

    @contextmanager
    def _each(self, node: Node) -> Iterator[Index]:
        with self._runs(node.axes, (1, self.width)[2 - len(node.axes) :]) as index:
            yield with_ones(node, index)

    def owned(self, store: Node) -> Iterator[tuple[Index, UOp]]:
        with self._each(store) as index:
            yield index, TRUE

    def define(self, variable: Node) -> None:
        if variable.kind == "stage":
            self._stage(variable)
            return
        carry = self.plan.carry_to_overwrite(variable)
        self._variables[variable] = self._variables[carry] if carry else self._row_major(variable)
        match variable.kind:
            case "dot":
                self._dot(variable)
            case "reduce":
                self._reduce(variable)
            case "scan":
                self._scan(variable)
            case _:
                with self._each(variable) as index:
                    self._set(variable, index, self.compute(variable, index))

    def update(self, carry: Node, value: Node) -> None:
        if self._variables[carry] is not self._variables[value]:
            with self._each(carry) as index:
                self._set(carry, index, self.read(value, index))

    @contextmanager
    def _lines(self, node: Node) -> Iterator[tuple[Callable[[Run], Index], int, int]]:
        """Loops over the axis that a reduction or a scan leaves.

        Yields a function from a run along the other to an index, that run's width, and a vector's.
        """
        (source,), (_, axis) = node.inputs, node.arg
        others = source.shape[:axis] + source.shape[axis + 1 :]
        is_across = axis == 0 and math.prod(map(self.size, others)) > 1
        with self._runs(others, [self.width if is_across else 1] * len(others)) as index:
            along = 1 if is_across else self.width
            yield lambda run: (*index[:axis], run, *index[axis:]), along, self.width

    def _reduce(self, node: Node) -> None:
        op, axis = node.arg
        with self._lines(node) as (index_at, step, width):

            def take(number: UOp, totals: Sequence[Accumulator]) -> None:
                totals[0].take(self.term(node, index_at(Run(number * step, step))))

            total = Accumulator(self.b, self.b.private(node.dtype, width), op).clear()
            accumulate(
                self.b, [total], ceil_div(self.count(node.inputs[0].shape[axis]), step), take
            )
            index = index_at(Run())
            self._set(node, index[:axis] + index[axis + 1 :], reduce_lanes(total.get(), op, step))

    def _scan(self, node: Node) -> None:
        op, axis = node.arg
        with self._lines(node) as (index_at, step, width):
            total = Accumulator(self.b, self.b.private(node.dtype, width // step), op).clear()
            with self._runs([node.shape[axis]], [step]) as (run,):
                sums = total.get().alu(op, scan_lanes(self.term(node, index_at(run)), op, step))
                self._set(node, index_at(run), sums)
                total.set(shuffle(sums, sums, [step - 1], step) if step > 1 else sums)

    def _stage(self, stage: Node) -> None:
        """Packs the left operand in the order of its source, and the right one in panels."""
        held = None if stage.arg else self._variables.get(stage.inputs[0])
        if held and held.memory.dtype is accumulator_of(stage.dtype):
            self._variables[stage] = held
            return
        is_column_major, (rows, columns) = self.is_column_major(stage.inputs[0]), stage.shape
        first, second = self._capacity(rows), self._capacity(columns)
        if stage.arg:
            second = round_up(second, self.width)
        elif is_column_major:
            first = self._pitch(rows)
        else:
            second = self._pitch(columns)
        width = 1 if stage.arg and stage.shape[1] == 1 else self.width

        def offset(index: Index) -> UOp:
            down, across = index
            if stage.arg:
                return across.start * first + down.start * width + across.positions - across.start
            if is_column_major:
                return across.positions * first + down.positions
            return down.positions * second + across.positions

        self._variables[stage] = InMemory(self._allocate(stage, first * second), offset)
        widths = (width, 1) if is_column_major and not stage.arg else (1, width)
        order = -1 if is_column_major else 1
        with self._runs(stage.shape[::order], widths[::order]) as index:
            self._set(stage, index[::order], self._inside_only(stage, index[::order]))

    def _inside_only(self, stage: Node, index: Index) -> UOp:
        """Zeros, since whatever else lay past the end could be slow to multiply."""
        return self.exists(stage, index).where(self.compute(stage, index), 0)

    def _dot(self, dot: Node) -> None:
        """A register tile for each few rows of each panel, which stays in the nearest cache."""
        b, (left, right, *initial), (rows, columns) = self.b, dot.inputs, dot.shape
        height, width = min(self.height, self.size(rows)), 1 if columns == 1 else self.width
        with self._runs([columns, rows], [width, height]) as (panel, top):
            # A row past the end repeats the last, and is not kept.
            own = [Run(top.start + row) for row in range(height)]
            read = [Run(each.start.minimum(self.count(rows) - 1)) for each in own]
            totals = [b.register(dot.dtype, 0, width) for _ in own]
            with self._runs([left.shape[1]], [1]) as (k,):
                line = self.read(right, (k, panel))
                for total, row in zip(totals, read, strict=True):
                    total.set(multiply_add(self.read(left, (row, k)), line, total.get()))
            for total, row in zip(totals, own, strict=True):
                terms = (self.element(each, (row, panel)) for each in initial)
                self._set(dot, (row, panel), sum(terms, total.get()))
