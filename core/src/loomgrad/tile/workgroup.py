"""Lowers each program to a workgroup, whose threads hold the tiles in their registers.

A thread that needs an element which it does not hold gets it through local memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from loomgrad.codegen.builder import Accumulator, Builder, lanes, reduce_lanes
from loomgrad.dtype import DType, Scalar
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.target import Target
from loomgrad.tile.ir import Axis, Node
from loomgrad.tile.layouts import Layout, blocked, elements_in, register_of
from loomgrad.tile.lowering import (
    Index,
    Lowering,
    Run,
    Sizes,
    TooLargeError,
    kept_dtype,
    with_ones,
    without_ones,
)
from loomgrad.tile.planning import Plan
from loomgrad.uop.graph import FALSE, TRUE, ZERO, UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.scalar import identity_of

_MOST_ELEMENTS = 256  # of one tile in one thread, whose code is unrolled
_BITS_PER_ROUND = 4  # of the thread id, in a reduction through local memory


class Registers(NamedTuple):
    memory: UOp
    layout: Layout


class Workgroup(Lowering):
    """Everything but dots."""

    def __init__(
        self, kernel: Kernel, plan: Plan, sizes: Sizes, target: Target, threads: int
    ) -> None:
        super().__init__(kernel, plan, sizes, target)
        self.b = Builder(self.name, self.program_count, threads)
        accessed = [node.dtype for node in plan.nodes if node.kind == "load" and node.axes]
        self.widest = min(target.vector_bytes // max([2, *[x.itemsize for x in accessed]]), 8) or 1
        self.layouts: dict[tuple[Axis, ...], Layout] = {}
        self.registers: dict[Node, Registers] = {}
        self.spare: list[UOp] = []
        self._shared: dict[Node, UOp] = {}
        self._padding: dict[Node, tuple[int, Scalar]] = {}
        self._statement_start = 0

    def programs(self) -> Iterator[UOp]:
        yield self.b.group

    def end_statement(self) -> None:
        self.spare += self._shared.values()
        self._shared.clear()
        self._statement_start = self.b.place

    def local(self, dtype: DType, size: int) -> UOp:
        """Local memory, to be written only after a barrier, since it may still be being read."""
        fitting = [x for x in self.spare if x.dtype is dtype and size <= x.arg.size < 2 * size]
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

    def _elements_in(self, layout: Layout) -> int:
        if (count := elements_in(layout)) > _MOST_ELEMENTS:
            raise TooLargeError(f"a tile of {self.program.name} does not fit the registers")
        return count

    @contextmanager
    def each(self, layout: Layout) -> Iterator[Index]:
        """Unrolled loops over this thread's runs."""
        self._elements_in(layout)
        with ExitStack() as loops:
            yield tuple(x.run(loops.enter_context(self.b.loop(x.runs, True))) for x in layout)

    def is_owner(self, layout: Layout) -> UOp:
        """True for one of the threads that hold the same elements."""
        spare = (self.b.threads - 1) & ~sum(spread.bits for spread in layout)
        return (self.b.thread & spare).eq(0) if spare else TRUE

    def owned(self, store: Node) -> Iterator[tuple[Index, UOp]]:
        with self.each(layout := self.layout_of(store.axes)) as index:
            yield with_ones(store, index), self.is_owner(layout)

    def allocate(self, variable: Node, layout: Layout) -> None:
        """A carry's next value takes its registers, if it can."""
        carry = None if variable in self.plan.masked else self.plan.carry_to_overwrite(variable)
        if carry and self.registers[carry].layout == layout:
            self.registers[variable] = self.registers[carry]
        else:
            memory = self.b.private(kept_dtype(variable.dtype), self._elements_in(layout))
            self.registers[variable] = Registers(memory, layout)

    def elements(self, variable: Node) -> Iterator[Index]:
        with self.each(self.registers[variable].layout) as index:
            yield with_ones(variable, index)

    def write(self, variable: Node, index: Index, value: UOp) -> None:
        memory, layout = self.registers[variable]
        offset = register_of(layout, without_ones(variable, index))
        self.b.write(memory, offset, value.cast(memory.dtype))

    def define(self, variable: Node) -> None:
        if variable.kind == "reduce":
            self._reduce(variable)
            return
        self.allocate(variable, self.layout_of(variable.axes))
        if variable in self.plan.masked:
            self._mask(variable, variable.inputs[0])
            return
        for index in self.elements(variable):
            self.write(variable, index, self.compute(variable, index))
        if variable.kind == "scan":
            self._scan(variable)

    def _mask(self, variable: Node, mask: Node) -> None:
        """Only the tiles that a mask's edge crosses pay for it, as on a causal one's diagonal."""
        for index in self.elements(variable):
            self.write(variable, index, self.compute_assuming(variable, index, mask, TRUE))
        with self.b.when(self.holds_throughout(mask).logical_not()):
            for index in self.elements(variable):
                other = self.compute_assuming(variable, index, mask, FALSE)
                kept = self.element(variable, index)
                self.write(variable, index, self.element(mask, index).where(kept, other))

    def pad(self, reader: Node, tile: Node, axis: int, value: Scalar) -> bool:
        """Tries to put `value` past the end of a last block, so that whole blocks need no mask."""
        block, depths = tile.shape[axis], self.plan.depth
        is_own = tile in self.registers and tile.kind != "carry" and depths[tile] == depths[reader]
        if not is_own or not isinstance(block, Node):
            return False
        if self._padding.get(tile) != (axis, value):
            capacity = self.registers[tile].layout[axis if tile.axes[1:] else 0].capacity
            with self.b.when(self.is_inside(block, Run(as_index(capacity - 1))).logical_not()):
                for index in self.elements(tile):
                    held = self.read(tile, index)
                    self.write(tile, index, self.is_inside(block, index[axis]).where(held, value))
            self._padding[tile] = axis, value
        return True

    def update(self, carry: Node, value: Node) -> None:
        for index in self.elements(carry) if self.registers[carry] != self.registers[value] else ():
            self.write(carry, index, self.read(value, index))

    def read(self, variable: Node, index: Index) -> UOp:
        (memory, layout), index = self.registers[variable], without_ones(variable, index)
        if tuple(run.spread for run in index) == layout:
            return self.b.read(memory, register_of(layout, index))
        return self._read_shared(variable, [run.positions for run in index])

    def _read_shared(self, variable: Node, at: Sequence[UOp], gate: UOp = TRUE) -> UOp:
        b, (memory, layout) = self.b, self.registers[variable]

        def offset(at: Sequence[UOp]) -> UOp:
            return at[0] * layout[1].capacity + at[1] if at[1:] else at[0]

        if variable not in self._shared:
            shared = self.local(memory.dtype, math.prod(spread.capacity for spread in layout))
            with b.back_at(self._statement_start):
                b.barrier()
                with self.each(layout) as index:
                    value, own = b.read(memory, register_of(layout, index)), self.is_owner(layout)
                    b.write(shared, offset([run.positions for run in index]), value, own)
                b.barrier()
            self._shared[variable] = shared
        for position, spread in zip(at, layout, strict=True):
            gate &= position < spread.capacity
        return b.read(self._shared[variable], offset(at), gate)

    def _reduce(self, node: Node) -> None:
        """Each thread reduces its own elements, and then those that share a line exchange."""
        b, (source,), (op, axis) = self.b, node.inputs, node.arg
        layout, at = self.layout_of(source.axes), axis if source.axes[1:] else 0
        along, kept = layout[at], self._reduced_layout(node)
        self._elements_in(layout)
        self.allocate(node, kept)
        bits = [1 << bit for bit in range(along.bits.bit_length()) if along.bits >> bit & 1]
        is_padded = self.pad(node, source, axis, identity_of(op, source.dtype))
        with self.each(kept) as rest:
            partial = Accumulator(b, b.private(node.dtype, layout[-1].width), op).clear()
            with self.each((along,)) as (run,):
                index = with_ones(source, (*rest[:at], run, *rest[at:]))
                term = self.element(source, index) if is_padded else self.term(node, index)
                partial.set(partial.get().alu(op, term))
            total = reduce_lanes(partial.get(), op, along.width)
            for bit in (each for each in bits if each < self.target.subgroup_size):
                total = total.alu(op, b.effect(Ops.SUBGROUP_XOR, total.dtype, total, arg=bit))
            self.write(node, with_ones(node, rest), total)
        far = [each for each in bits if each >= self.target.subgroup_size]
        for first in range(0, len(far), _BITS_PER_ROUND):
            self._reduce_through_memory(node, sum(far[first : first + _BITS_PER_ROUND]))

    def _reduce_through_memory(self, node: Node, bits: int) -> None:
        b, memory = self.b, self.registers[node].memory
        count, members = memory.arg.size, [x for x in range(bits + 1) if x & bits == x]
        self.spare.append(shared := self.local(memory.dtype, count * b.threads))
        b.barrier()
        own = lanes(count) * b.threads + b.thread
        b.write(shared, own, b.read(memory, lanes(count)))
        b.barrier()
        first = lanes(count) * b.threads + (b.thread & (b.threads - 1 & ~bits))
        parts = [b.read(shared, first + each) for each in members]
        b.write(memory, lanes(count), functools.reduce(lambda x, y: x.alu(node.arg[0], y), parts))

    def _scan(self, node: Node) -> None:
        """Hillis and Steele's scan: each element takes in the one at a distance that doubles."""
        op, axis = node.arg
        at, identity = axis if node.axes[1:] else 0, identity_of(op, node.dtype)
        for power in range((self.size(node.shape[axis]) - 1).bit_length()):
            self.end_statement()
            for index in self.elements(node):
                earlier = [run.positions for run in without_ones(node, index)]
                earlier[at] -= 1 << power
                other = self._read_shared(node, earlier, exists := earlier[at] >= ZERO)
                total = exists.where(other, identity).alu(op, self.read(node, index))
                self.write(node, index, total)
