"""A workgroup's dots: operands staged in local memory, and tensor cores or multiply-adds."""

from __future__ import annotations

import itertools

from loomgrad.codegen.builder import lanes, multiply_add
from loomgrad.codegen.claims import NamedKernel
from loomgrad.codegen.fragments import matrix_unit_for, row_runs, transposed
from loomgrad.dtype import DType
from loomgrad.plugin.target import Fragment, MatrixUnit, Target
from loomgrad.tile.ir import Node
from loomgrad.tile.layouts import (
    Layout,
    Subgroups,
    blocked,
    indices,
    is_rectangular,
    simt_accumulators,
)
from loomgrad.tile.lowering import Index, InMemory, Run, Sizes, kept_dtype, round_up, without_ones
from loomgrad.tile.planning import Plan
from loomgrad.tile.workgroup import Workgroup
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.opcodes import Ops

_PADDING_BYTES = 16  # after each line of a staged tile, to avoid bank conflicts
_UNROLLED = 8  # steps along k without tensor cores


def unit_of(dot: Node, target: Target) -> MatrixUnit | None:
    unit = matrix_unit_for([each.dtype for each in dot.inputs[:2]], dot.dtype, target)
    return unit if unit and len(dot.axes) == 2 and is_rectangular(unit) else None


class WorkgroupWithDots(Workgroup):
    def __init__(
        self, kernel: NamedKernel, plan: Plan, sizes: Sizes, target: Target, threads: int
    ) -> None:
        super().__init__(kernel, plan, sizes, target, threads)
        self._subgroups: dict[Node, Subgroups] = {}
        self._staged: dict[Node, InMemory] = {}
        self._accumulators = {dot: self._accumulators_of(dot) for dot in plan.dots}
        for dot, layout in reversed(self._accumulators.items()):
            self.layouts[dot.axes] = without_ones(dot, layout)

    def _accumulators_of(self, dot: Node) -> Layout:
        b, (rows, columns) = self.b, map(self.size, dot.shape)
        unit = unit_of(dot, self.target)
        if unit is None or b.threads < len(unit.c_layout):
            return simt_accumulators(rows, columns, b.thread, b.threads)
        count = b.threads // len(unit.c_layout)
        across = 1 if self.plan.uses_whole_rows else 1 << (count.bit_length() - 1) // 2
        self._subgroups[dot] = Subgroups(unit, b.thread, count // across, across)
        return self._subgroups[dot].accumulators(rows, columns)

    def define(self, variable: Node) -> None:
        if variable.kind == "stage":
            self._stage(variable)
        elif variable.kind == "dot":
            self._dot(variable)
        else:
            super().define(variable)

    def _depth(self, dot: Node) -> int:
        size, subgroups = self.size(dot.inputs[0].shape[1]), self._subgroups.get(dot)
        return round_up(size, subgroups.unit.k if subgroups else min(size, _UNROLLED))

    def _operand(self, stage: Node, index: Index) -> UOp:
        """Zero past the end of the depth."""
        at = 1 - stage.arg
        return self.is_inside(stage.shape[at], index[at]).where(self.compute(stage, index), 0)

    def _stage(self, stage: Node) -> None:
        """A left operand that comes from accumulators, as attention's weights do, stays there."""
        b, (dot,) = self.b, self.plan.users[stage]
        held = [x for x in self.plan.inlined(stage.inputs[0]) if x in self.registers and x.axes[1:]]
        if held and dot in self._subgroups and not stage.arg:
            return
        sizes = [self._depth(dot), self._accumulators[dot][stage.arg].capacity][
            :: 2 * stage.arg - 1
        ]
        order = -1 if self.is_column_major(stage.inputs[0]) else 1
        (lines, length), dtype = sizes[::order], kept_dtype(stage.dtype)
        widest = min(max(self.target.vector_bytes // dtype.itemsize, 1), 8)
        pitch = round_up(length, widest) + _PADDING_BYTES // dtype.itemsize

        def offset(index: Index) -> UOp:
            line, within = index[::order]
            return line.positions * pitch + within.positions

        self._staged[stage] = staged = InMemory(self.local(dtype, lines * pitch), offset)
        layout = blocked((lines, length), b.thread, b.threads, widest)
        is_in_place = held and len(stage.axes) == 2 and order == 1
        if is_in_place and all(
            x.capacity >= size for x, size in zip(self.layout_of(stage.axes), sizes, strict=True)
        ):
            layout = self.layout_of(stage.axes)
        found = [index[::order] for index in self.each(layout)]
        values = [b.emit(self._operand(stage, index).cast(dtype)) for index in found]
        b.barrier()
        for index, value in zip(found, values, strict=True):
            line, within = index[::order]
            gate = self.is_owner(layout) & (line.start < lines) & (within.start < length)
            b.write(staged.memory, offset(index), value, gate)

    def _read_operand(self, stage: Node, index: Index, dtype: DType) -> UOp:
        if (staged := self._staged.get(stage)) is None:
            return self._operand(stage, index)
        return self.b.read(staged.memory, staged.offset(index)).cast(dtype)

    def _dot(self, dot: Node) -> None:
        layout = self._accumulators[dot]
        self.allocate(dot, without_ones(dot, layout))
        starts = [
            self.element(dot.inputs[2], index) if dot.inputs[2:] else UOp.const(dot.dtype, 0)
            for index in self.indices_of(dot)
        ]
        self.assign(dot, starts)
        self.b.barrier()
        if dot in self._subgroups:
            self._with_tensor_cores(dot, self._subgroups[dot])
        else:
            self._with_multiply_adds(dot, layout)
        used = [x for x in dot.inputs[:2] if self.plan.depth[x] == self.plan.depth[dot]]
        self.spare += [self._staged[each].memory for each in used if each in self._staged]

    def _with_multiply_adds(self, dot: Node, layout: Layout) -> None:
        b, (left, right, *_), registers = self.b, dot.inputs, self.registers[dot]
        run = min(depth := self._depth(dot), _UNROLLED)
        with b.loop(depth // run) as step, b.loop(run, unroll=True) as within:
            k = Run(step * run + within)
            factors = {x: self._read_operand(left, (x, k), dot.dtype) for x in layout[0].runs}
            lines = {x: self._read_operand(right, (k, x), dot.dtype) for x in layout[1].runs}
            for row, column in indices(layout):
                offset = registers.find(without_ones(dot, (row, column)))
                assert offset is not None
                total = b.read(registers.memory, offset)
                b.write(registers.memory, offset, multiply_add(factors[row], lines[column], total))

    def _with_tensor_cores(self, dot: Node, subgroups: Subgroups) -> None:
        b, unit, memory = self.b, subgroups.unit, self.registers[dot].memory
        tops, lefts = (subgroups.corners(at, self.size(x)) for at, x in enumerate(dot.shape))
        runs = list(row_runs(unit, unit.c_layout, subgroups.lane))
        count = len(unit.c_layout[0])
        moves = []  # between the tile's registers and the fragments'
        for top, left in itertools.product(tops, lefts):
            for _, row, column, width in runs:
                moves += [self.scalar(dot, top + row, left + column + x) for x in range(width)]
        totals = b.private(dot.dtype, len(moves))
        for at, offset in enumerate(moves):
            b.write(totals, at, b.read(memory, offset))
        for k in range(0, self._depth(dot), unit.k):
            a = [self._fragment(dot.inputs[0], subgroups, unit.a_layout, x, k) for x in tops]
            others = [
                self._fragment(dot.inputs[1], subgroups, transposed(unit.b_layout), x, k)
                for x in lefts
            ]
            for number, pair in enumerate(itertools.product(a, others)):
                place = number * count + lanes(count)
                total = b.effect(Ops.MMA, dot.dtype, *pair, b.read(totals, place), arg=unit)
                b.write(totals, place, total)
        for at, offset in enumerate(moves):
            b.write(memory, offset, b.read(totals, at))

    def _fragment(
        self, stage: Node, subgroups: Subgroups, layout: Fragment, first: UOp, k: int
    ) -> UOp:
        """`layout` has a row of the left operand or a column of the right one, and then k."""
        b, unit = self.b, subgroups.unit
        fragment = b.private(unit.operand, len(layout[0]))
        for element, line, within, width in row_runs(unit, layout, subgroups.lane):
            index = (Run(first + line), Run(as_index(k) + within, width))[:: 1 - 2 * stage.arg]
            b.write(
                fragment, element + lanes(width), self._read_operand(stage, index, unit.operand)
            )
        return b.read(fragment, lanes(len(layout[0])))
