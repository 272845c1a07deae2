"""A workgroup's dots, on tensor cores or by multiply-adds, from operands in local memory.

A MatrixUnit describes a tensor core instruction of any vendor: mma.sync, WMMA, MFMA or a simdgroup
matrix.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from loomgrad.codegen.builder import lanes, multiply_add
from loomgrad.codegen.fragments import (
    BLOCK,
    blocks_of,
    lane_steps,
    matrix_unit_for,
    row_runs,
    transposed,
)
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.target import Fragment, MatrixUnit, Target
from loomgrad.tile.ir import Node
from loomgrad.tile.layouts import (
    Layout,
    Subgroups,
    has_patches,
    register_of,
    simt_accumulators,
    subgroups_for,
)
from loomgrad.tile.lowering import Sizes, round_up, without_ones
from loomgrad.tile.planning import Plan
from loomgrad.tile.staging import Needs, Staged, WorkgroupWithStages
from loomgrad.uop.args import Matrices
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import next_power_of_two

_UNROLLED = 16  # steps along k without tensor cores; with more, compilers hold too many reads
_ALONG_K = 4  # of those, that are read as one vector
_MOST_BLOCKS = 4  # in one LOAD_MATRICES


def usable_unit(unit: MatrixUnit | None) -> MatrixUnit | None:
    return unit if unit and has_patches(unit) else None


def unit_of(dot: Node, target: Target) -> MatrixUnit | None:
    unit = matrix_unit_for([each.dtype for each in dot.inputs[:2]], dot.dtype, target)
    return usable_unit(unit) if len(dot.axes) == 2 else None


def chains(unit: MatrixUnit) -> bool:
    """Whether a thread's accumulators are its share of a left operand too."""
    held, given = unit.c_layout, unit.a_layout
    alike = all(lane_steps(unit, held, x) == lane_steps(unit, given, x) for x in (0, 1))
    columns = sorted({column for _, column in held[0]})
    is_run = columns == list(range(len(columns))) and unit.k % unit.n == 0
    expected = [(x, y + first) for first in range(0, unit.k, unit.n) for x, y in held[0]]
    return alike and is_run and list(given[0]) == expected


def _uncast(tile: Node) -> Node:
    is_cast = tile.kind == "apply" and tile.arg.op is Ops.CAST and not tile.arg.src[0].src
    return tile.inputs[0] if is_cast and tile.inputs else tile


class WorkgroupWithDots(WorkgroupWithStages):
    def __init__(
        self, kernel: Kernel, plan: Plan, sizes: Sizes, target: Target, threads: int, stages: int
    ) -> None:
        super().__init__(kernel, plan, sizes, target, threads, stages)
        self._subgroups: dict[Node, Subgroups] = {}
        self._padded: set[Node] = set()
        self._accumulators = {dot: self._accumulators_of(dot) for dot in plan.dots}
        for dot, layout in reversed(self._accumulators.items()):
            self.layouts[dot.axes] = without_ones(dot, layout)

    def _accumulators_of(self, dot: Node) -> Layout:
        b, (rows, columns) = self.b, map(self.size, dot.shape)
        unit = unit_of(dot, self.target)
        if unit is None or b.threads < len(unit.c_layout):
            return simt_accumulators(rows, columns, b.thread, b.threads)
        grid = subgroups_for(unit, (rows, columns), b.thread, b.threads, self.plan.uses_whole_rows)
        self._subgroups[dot] = grid
        return grid.accumulators(0), grid.accumulators(1)

    def define(self, variable: Node) -> None:
        if variable.kind == "dot":
            self._dot(variable)
        elif variable.kind != "stage":
            super().define(variable)
        elif variable in self.pipelined:
            return
        elif not self._stays_in_registers(variable):
            self.stage(variable)
        else:
            (source,), (dot,) = variable.inputs, self.plan.users[variable]
            if self.pad(dot, source if source in self.registers else _uncast(source), 1, 0):
                self._padded.add(variable)

    def _depth(self, dot: Node) -> int:
        size, subgroups = self.size(dot.inputs[0].shape[1]), self._subgroups.get(dot)
        step = subgroups.unit.k if subgroups else min(next_power_of_two(size), _ALONG_K)
        return round_up(size, step)

    def needs(self, stage: Node) -> Needs:
        (dot,) = self.plan.users[stage]
        depth, other = self._depth(dot), self._accumulators[dot][stage.arg].capacity
        sizes = (depth, other) if stage.arg else (other, depth)
        if dot in self._subgroups:
            return Needs(sizes, stage.dtype, is_row_major=False, may_swizzle=True)
        return Needs(sizes, dot.dtype, is_row_major=bool(stage.arg), may_swizzle=False)

    def _stays_in_registers(self, stage: Node) -> bool:
        """A left operand that comes from accumulators does, as attention's weights do."""
        (dot,) = self.plan.users[stage]
        grid = self._subgroups.get(dot)
        if stage.arg or grid is None or len(stage.axes) < 2 or not self.is_from_registers(stage):
            return False
        given = grid._replace(sizes=(grid.sizes[0], self._depth(dot)))
        layout = given.accumulators(0), given.accumulators(1)
        return grid.counts[1] == 1 and chains(grid.unit) and self.layout_of(stage.axes) == layout

    def _dot(self, dot: Node) -> None:
        layout, initial = self._accumulators[dot], dot.inputs[2:]
        self.allocate(dot, without_ones(dot, layout))
        if not initial or self.registers.get(initial[0]) != self.registers[dot]:
            for index in self.elements(dot):
                start = self.element(initial[0], index) if initial else UOp.const(dot.dtype, 0)
                self.write(dot, index, start)
        self.await_stages()
        if dot in self._subgroups:
            self._with_tensor_cores(dot, self._subgroups[dot])
        else:
            self._with_multiply_adds(dot, layout)
        used = [x for x in dot.inputs[:2] if self.plan.depth[x] == self.plan.depth[dot]]
        own = [self.staged[x] for x in used if x in self.staged and x not in self.pipelined]
        self.spare += [each.tile.memory for each in own]

    def _with_multiply_adds(self, dot: Node, layout: Layout) -> None:
        b, (rows, columns), memory = self.b, layout, self.registers[dot].memory
        left, right = (self.staged[each] for each in dot.inputs[:2])
        depth, width = self._depth(dot), columns.width
        run, along = math.gcd(depth, _UNROLLED), math.gcd(depth, _ALONG_K)
        factors = b.private(dot.dtype, along * rows.runs)
        line = b.private(dot.dtype, columns.runs * width)
        with b.loop(depth // run) as step, b.loop(run // along, unroll=True) as part:
            first = step * run + part * along
            if left.order == 1:
                with self.each((rows,)) as (row,):
                    found = self._read(left, row.start, first + lanes(along))
                    b.write(factors, lanes(along) * rows.runs + row.number, found)
            with b.loop(along, unroll=True) as k:
                if left.order == -1:
                    with b.loop(rows.repeats, unroll=True) as repeat:
                        row, patch = rows.run(repeat * rows.patch), lanes(rows.patch)
                        found = self._read(left, row.start + patch, first + k)
                        b.write(factors, k * rows.runs + row.number + patch, found)
                with self.each((columns,)) as (column,):
                    found = self._read(right, first + k, column.positions)
                    b.write(line, register_of((columns,), (column,)), found)
                with self.each(layout) as (row, column):
                    factor = b.read(factors, k * rows.runs + row.number)
                    other = b.read(line, register_of((columns,), (column,)))
                    offset = register_of(
                        without_ones(dot, layout), without_ones(dot, (row, column))
                    )
                    b.write(memory, offset, multiply_add(factor, other, b.read(memory, offset)))

    def _read(self, staged: Staged, row: UOp, column: UOp) -> UOp:
        return self.b.read(staged.tile.memory, staged.offset(row, column))

    def _with_tensor_cores(self, dot: Node, grid: Subgroups) -> None:
        b, unit, memory = self.b, grid.unit, self.registers[dot].memory
        rows, columns, count = grid.repeats(0), grid.repeats(1), len(unit.c_layout[0])
        with b.loop(self._depth(dot) // unit.k, unroll=True) as step:
            left, right = (self._fragments(each, grid, step) for each in dot.inputs[:2])
            with b.loop(columns, unroll=True) as column, b.loop(rows, unroll=True) as row:
                place = (row * columns + column) * count + lanes(count)
                operands = left(row), right(column), b.read(memory, place)
                b.write(memory, place, b.effect(Ops.MMA, dot.dtype, *operands, arg=unit))

    def _fragments(self, stage: Node, grid: Subgroups, step: UOp) -> Callable[[UOp], UOp]:
        """Loads this thread's part of a warp tile's operands. The function reads one matrix's."""
        b, unit = self.b, grid.unit
        layout = transposed(unit.b_layout) if stage.arg else unit.a_layout
        size = len(layout[0])
        fragments = b.private(unit.operand, grid.repeats(stage.arg) * size)
        if stage not in self.staged:
            self._from_accumulators(stage, grid, step, fragments)
        elif self.target.loads_matrices and unit.operand.itemsize == 2 and blocks_of(layout):
            self._by_blocks(stage, grid, layout, step * unit.k, fragments)
        else:
            self._by_runs(stage, grid, layout, step * unit.k, fragments)
        return lambda number: b.read(fragments, number * size + lanes(size))

    def _from_accumulators(self, stage: Node, grid: Subgroups, step: UOp, fragments: UOp) -> None:
        b, (rows, columns) = self.b, self.layout_of(stage.axes)
        parts = grid.unit.k // grid.unit.n
        with self.each((rows,)) as (row,), b.loop(parts, unroll=True) as part:
            matrix, within = row.number.floordiv(rows.patch), row.number.floormod(rows.patch)
            place = ((matrix * parts + part) * rows.patch + within) * columns.width
            index = row, columns.run(step * parts + part)
            value = (self.compute if stage in self._padded else self.operand)(stage, index)
            b.write(fragments, place + lanes(columns.width), value)

    def _by_runs(
        self, stage: Node, grid: Subgroups, layout: Fragment, k: UOp, fragments: UOp
    ) -> None:
        """`layout` has a row of the left operand or a column of the right one, and then k."""
        b, staged, axis = self.b, self.staged[stage], stage.arg
        with b.loop(grid.repeats(axis), unroll=True) as number:
            first = grid.corner(axis) + number * grid.matrix(axis)
            for element, line, within, length in row_runs(grid.unit, layout, grid.lane):
                for start in range(0, length, width := math.gcd(length, staged.tile.chunk)):
                    at = first + line, k + within + start + lanes(width)
                    place = number * len(layout[0]) + element + start + lanes(width)
                    b.write(fragments, place, self._read(staged, *at[:: 1 - 2 * axis]))

    def _by_blocks(
        self, stage: Node, grid: Subgroups, layout: Fragment, k: UOp, fragments: UOp
    ) -> None:
        """As `ldmatrix` does: each thread points at one line of one block."""
        b, staged, axis, own = self.b, self.staged[stage], stage.arg, blocks_of(layout)
        together = math.gcd(_MOST_BLOCKS // len(own), grid.repeats(axis))
        blocks = [(x + at * grid.matrix(axis), y) for at in range(together) for x, y in own]
        block, is_k_last = grid.lane.floordiv(BLOCK), staged.order == 1 - 2 * axis
        bits = [(block.floordiv(x).floormod(2), blocks[x]) for x in (1, 2) if x < len(blocks)]
        at = [sum((bit * corner[x] for bit, corner in bits), k * x) for x in (0, 1)]
        at[0 if is_k_last else 1] += grid.lane.floormod(BLOCK)
        size, arg = 2 * len(blocks), Matrices(len(blocks), not is_k_last)
        with b.loop(grid.repeats(axis) // together, unroll=True) as number:
            first = grid.corner(axis) + number * (together * grid.matrix(axis))
            offset = staged.offset(*(first + at[0], at[1])[:: 1 - 2 * axis])
            found = b.effect(Ops.LOAD_MATRICES, stage.dtype, staged.tile.memory, offset, arg=arg)
            b.write(fragments, number * size + lanes(size), found)
