"""Lowers each program to a workgroup, whose threads hold the tiles in their registers.

A thread that needs an element which it does not hold gets it through local memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loomgrad.codegen.builder import Builder, lanes, reduce_lanes
from loomgrad.codegen.claims import NamedKernel
from loomgrad.dtype import DType
from loomgrad.plugin.target import Target
from loomgrad.tile.ir import Axis, Node
from loomgrad.tile.layouts import Layout, blocked, elements_in, indices
from loomgrad.tile.lowering import (
    Index,
    Lowering,
    Run,
    Sizes,
    TooLargeError,
    kept_dtype,
    program_count,
    with_ones,
    without_ones,
)
from loomgrad.tile.planning import Plan
from loomgrad.uop.graph import TRUE, ZERO, UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.scalar import identity_of

_MOST_ELEMENTS = 256  # of one tile in one thread, whose code is unrolled
_BITS_PER_ROUND = 4  # of the thread id, in a reduction through local memory


class Registers(NamedTuple):
    memory: UOp
    layout: Layout
    slots: dict[tuple[UOp, ...], int]

    def find(self, index: Index) -> UOp | None:
        """The offset of these elements, if this thread holds them."""
        found = [self.slots.get(each) for each in _positions(index)]
        is_held = found[0] is not None and found == list(range(found[0], found[0] + len(found)))
        return lanes(len(found)) + found[0] if is_held else None  # type: ignore[operator]


def _positions(index: Index) -> list[tuple[UOp, ...]]:
    return [
        tuple((run.start + lane * (run.width > 1)).simplify() for run in index)
        for lane in range(math.prod(run.width for run in index))
    ]


class Workgroup(Lowering):
    """Everything but dots."""

    def __init__(
        self, kernel: NamedKernel, plan: Plan, sizes: Sizes, target: Target, threads: int
    ) -> None:
        super().__init__(kernel, plan, sizes, target)
        self.b = Builder(self.name, program_count(plan, sizes), threads)
        accessed = [node.dtype for node in plan.nodes if node.kind == "load" and node.axes]
        self.widest = min(target.vector_bytes // max([2, *[x.itemsize for x in accessed]]), 8) or 1
        self.layouts: dict[tuple[Axis, ...], Layout] = {}
        self.registers: dict[Node, Registers] = {}
        self.spare: list[UOp] = []
        self._shared: dict[Node, UOp] = {}

    def programs(self) -> Iterator[UOp]:
        yield self.b.group

    def end_statement(self) -> None:
        self.spare += self._shared.values()
        self._shared.clear()

    def local(self, dtype: DType, size: int) -> UOp:
        """Local memory, to be written only after a barrier, since it may still be being read."""
        fitting = [each for each in self.spare if each.dtype is dtype and each.arg.size >= size]
        if not fitting:
            return self.b.local(dtype, size)
        self.spare.remove(memory := min(fitting, key=lambda each: each.arg.size))
        return memory

    def layout_of(self, axes: tuple[Axis, ...]) -> Layout:
        """Tiles of one shape have one layout. A tile of one axis has that of a wider tile."""
        if axes not in self.layouts:
            reductions = [node for node in self.plan.nodes if node.kind == "reduce"]
            wider = next((x for x in reductions if x.axes == axes and x.inputs[0].axes[1:]), None)
            sizes = [*map(self.size, axes)]
            self.layouts[axes] = (
                self._reduced_layout(wider)
                if wider
                else blocked(sizes, self.b.thread, self.b.threads, self.widest)
            )
        return self.layouts[axes]

    def _reduced_layout(self, reduction: Node) -> Layout:
        axes = reduction.inputs[0].axes
        return (self.layout_of(axes)[1 - reduction.arg[1]],) if axes[1:] else ()

    def each(self, layout: Layout) -> list[Index]:
        if elements_in(layout) > _MOST_ELEMENTS:
            raise TooLargeError(f"a tile of {self.program.name} does not fit the registers")
        return indices(layout)

    def is_owner(self, layout: Layout) -> UOp:
        """True for one of the threads that hold the same elements."""
        spare = (self.b.threads - 1) & ~sum(spread.bits for spread in layout)
        return (self.b.thread & spare).eq(0) if spare else TRUE

    def owned(self, store: Node) -> Iterator[tuple[Index, UOp]]:
        layout = self.layout_of(store.axes)
        for index in self.each(layout):
            yield with_ones(store, index), self.is_owner(layout)

    def allocate(self, variable: Node, layout: Layout) -> None:
        held = [each for index in self.each(layout) for each in _positions(index)]
        memory = self.b.private(kept_dtype(variable.dtype), len(held))
        self.registers[variable] = Registers(memory, layout, {x: at for at, x in enumerate(held)})

    def assign(self, variable: Node, values: Sequence[UOp]) -> None:
        """Takes a value for each index of its layout."""
        memory = self.registers[variable].memory
        width = memory.arg.size // len(values)
        for number, value in enumerate(values):
            self.b.write(memory, number * width + lanes(width), value.cast(memory.dtype))
        self.end_statement()

    def indices_of(self, variable: Node) -> list[Index]:
        return [with_ones(variable, index) for index in indices(self.registers[variable].layout)]

    def define(self, variable: Node) -> None:
        if variable.kind == "reduce":
            self._reduce(variable)
            return
        self.allocate(variable, self.layout_of(variable.axes))
        self.assign(variable, [self.compute(variable, x) for x in self.indices_of(variable)])
        if variable.kind == "scan":
            self._scan(variable)

    def update(self, carry: Node, value: Node) -> None:
        self.assign(carry, [self.read(value, index) for index in self.indices_of(carry)])

    def read(self, variable: Node, index: Index) -> UOp:
        registers, index = self.registers[variable], without_ones(variable, index)
        if (offset := registers.find(index)) is not None:
            return self.b.read(registers.memory, offset)
        return self._read_shared(variable, [run.positions for run in index])

    def _read_shared(self, variable: Node, at: Sequence[UOp], gate: UOp = TRUE) -> UOp:
        b, (memory, layout, _) = self.b, self.registers[variable]

        def offset(at: Sequence[UOp]) -> UOp:
            return at[0] * layout[1].capacity + at[1] if at[1:] else at[0]

        if variable not in self._shared:
            shared = self.local(memory.dtype, math.prod(spread.capacity for spread in layout))
            b.barrier()
            for index in indices(layout):
                value = self.read(variable, with_ones(variable, index))
                b.write(shared, offset([x.positions for x in index]), value, self.is_owner(layout))
            b.barrier()
            self._shared[variable] = shared
        for position, spread in zip(at, layout, strict=True):
            gate &= position < spread.capacity
        return b.read(self._shared[variable], offset(at), gate)

    def _reduce(self, node: Node) -> None:
        """Each thread reduces its own elements, and then those that share a line exchange."""
        (source,), (op, axis) = node.inputs, node.arg
        layout, at = self.layout_of(source.axes), axis if source.axes[1:] else 0
        along = layout[at]
        self.each(layout)
        self.allocate(node, self._reduced_layout(node))
        totals = []
        for rest in indices(self.registers[node].layout):
            terms = [
                self.term(node, with_ones(source, (*rest[:at], run, *rest[at:])))
                for run in along.runs
            ]
            total = functools.reduce(lambda a, b: a.alu(op, b), terms)
            totals.append(reduce_lanes(total, op, along.runs[0].width))
        bits = [1 << bit for bit in range(along.bits.bit_length()) if along.bits >> bit & 1]
        for bit in (each for each in bits if each < self.target.subgroup_size):
            others = [self.b.effect(Ops.SUBGROUP_XOR, x.dtype, x, arg=bit) for x in totals]
            totals = [own.alu(op, other) for own, other in zip(totals, others, strict=True)]
        self.assign(node, totals)
        far = [each for each in bits if each >= self.target.subgroup_size]
        for first in range(0, len(far), _BITS_PER_ROUND):
            self._reduce_through_memory(node, sum(far[first : first + _BITS_PER_ROUND]))

    def _reduce_through_memory(self, node: Node, bits: int) -> None:
        b, memory = self.b, self.registers[node].memory
        count, members = memory.arg.size, [x for x in range(bits + 1) if x & bits == x]
        self.spare.append(shared := self.local(memory.dtype, count * b.threads))
        b.barrier()
        for slot in range(count):
            b.write(shared, slot * b.threads + b.thread, b.read(memory, slot))
        b.barrier()
        first = b.thread & (b.threads - 1 & ~bits)
        for slot in range(count):
            parts = [b.read(shared, slot * b.threads + first + each) for each in members]
            b.write(memory, slot, functools.reduce(lambda x, y: x.alu(node.arg[0], y), parts))

    def _scan(self, node: Node) -> None:
        """Hillis and Steele's scan: each element takes in the one at a distance that doubles."""
        op, axis = node.arg
        at, identity = axis if node.axes[1:] else 0, identity_of(op, node.dtype)
        for power in range((self.size(node.shape[axis]) - 1).bit_length()):
            sums = []
            for index in self.indices_of(node):
                earlier = [run.positions for run in without_ones(node, index)]
                earlier[at] -= 1 << power
                other = self._read_shared(node, earlier, exists := earlier[at] >= ZERO)
                sums.append(exists.where(other, identity).alu(op, self.read(node, index)))
            self.assign(node, sums)

    def scalar(self, variable: Node, row: UOp, column: UOp) -> UOp:
        """The offset of one of this thread's elements of a tile that has two axes."""
        offset = self.registers[variable].find((Run(row), Run(column)))
        assert offset is not None
        return offset
