"""Inlines a group's values into one kernel, as expressions of loads."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Generator
from dataclasses import dataclass, replace
from typing import TypeAlias

from loomgrad.dtype import dtypes
from loomgrad.ops.registry import loop_of
from loomgrad.plugin.kernels import Custom, Kernel, Scatter
from loomgrad.schedule.costs import is_loop, reduced_shape
from loomgrad.schedule.fusion import whole_buffer_sources
from loomgrad.schedule.groups import Group
from loomgrad.schedule.layouts import Layouts
from loomgrad.settings import SPEC
from loomgrad.uop.args import Memory, Shape
from loomgrad.uop.graph import FALSE, TRUE, ZERO, UOp, as_index, toposort
from loomgrad.uop.indexing import (
    Index,
    broadcast_index,
    reduced_index,
    source_index,
)
from loomgrad.uop.linear import Linear
from loomgrad.uop.opcodes import ELEMENTWISE, MOVEMENT, Ops
from loomgrad.uop.ranges import load, store
from loomgrad.uop.shapes import margins_of, upper

Request: TypeAlias = tuple[UOp, Index, UOp]  # a value, where it is needed, and under what gate
Inlining: TypeAlias = Generator[Request, UOp, UOp]


@dataclass
class Inlined:
    """A kernel, and the value behind each of its GLOBALs."""

    kernel: Kernel
    values: dict[UOp, UOp]


class InliningCache:
    """Inlines groups of one structure only once, since a model repeats its layers."""

    def __init__(self, stored: Collection[UOp], layouts: Layouts) -> None:
        self._stored, self._layouts = stored, layouts
        self._known: dict[object, tuple[Kernel, dict[UOp, int]]] = {}

    def inline(self, group: Group) -> Inlined:
        if group.root.op is Ops.CUSTOM:  # which is written already, and reads whole buffers
            return _inline(group, self._stored, self._layouts)
        structure, numbers = self._structure_of(group)
        if (known := self._known.get(structure)) is not None:
            nodes = list(numbers)
            return Inlined(known[0], {memory: nodes[at] for memory, at in known[1].items()})
        new = _inline(group, self._stored, self._layouts)
        self._known[structure] = new.kernel, {x: numbers[value] for x, value in new.values.items()}
        return new

    def _structure_of(self, group: Group) -> tuple[object, dict[UOp, int]]:
        """All that `_Inliner` reads of a group, with a number in the place of each value."""
        own, stored, layouts = group.stored, self._stored, self._layouts

        def sources(node: UOp) -> tuple[UOp, ...]:
            return () if node.device is None or (node in stored and node not in own) else node.src

        numbers: dict[UOp, int] = {}
        entries: list[object] = []
        for node in toposort(own, sources=sources):
            numbers[node] = len(numbers)
            if node.device is None:  # which reads no buffer, and so is the same in each layer
                entries.append(node)
                continue
            if node.op is Ops.PARAM or node in stored:
                place = layouts.get(node), node in group.prepacked, own.get(node)
                entries.append((node.op is Ops.EMPTY, node.dtype, node.shape, *place))
                if node not in own:
                    continue
            entries.append((node.op, node.dtype, node.arg, node.tag, *map(numbers.get, node.src)))
        order = tuple(map(numbers.get, (group.root, *own)))
        return (group.index, group.reduced, order, *entries), numbers


def _inline(group: Group, stored: Collection[UOp], layouts: Layouts) -> Inlined:
    inliner = _Inliner(group, stored, layouts)
    kernel = inliner.kernel()
    if SPEC.value >= 2:
        nodes = toposort(group.stored, lambda node: node in group.stored or node not in stored)
        margins = dict.fromkeys(each for node in nodes for each in margins_of(node))
        premises = tuple(each >= 0 for each in margins if isinstance(each, UOp))
        kernel = replace(kernel, premises=premises)
    return Inlined(kernel, {memory: value for value, memory in inliner.memories.items()})


class _Inliner:
    def __init__(self, group: Group, stored: Collection[UOp], layouts: Layouts) -> None:
        self.group, self.stored, self.layouts = group, stored, layouts
        self.memories: dict[UOp, UOp] = {}
        self.done: dict[Request, UOp] = {}
        self.results: list[UOp] = []  # of its named operation

    def kernel(self) -> Kernel:
        root, index, ranges = self.group.root, self.group.index, self.group.ranges
        if root.op is Ops.CUSTOM:
            return self._custom(root)
        if root.op is Ops.SCATTER:
            return self._scatter(root, index)
        stores = []
        for node, at in self.group.stored.items():
            value = self.value(node.src[2] if node.op is Ops.UPDATE else node, at)
            if node.op is Ops.UPDATE:
                for move in reversed(toposort([node.src[1]], lambda part: part.op in MOVEMENT)):
                    at = source_index(move, at)[0]
            stores.append(store(self.memory(node), self.layouts[node].offset(at), value))
        return Kernel(ranges, UOp.sink(*stores).simplify().src)

    def _scatter(self, root: UOp, index: Index) -> Scatter:
        base, values, *pickers = root.src
        split = len(index) - (len(base.shape) - len(pickers))
        picks = [self.value(each, broadcast_index(index[:split], each.shape)) for each in pickers]
        picked, inside = _checked(picks, base.shape)
        offset = self.layouts[root].offset(picked + index[split:])
        write = store(self.memory(root), offset, self.value(values, index), inside).simplify()
        # Points that differ along a range which is itself an index of the target cannot collide.
        apart = {next(iter(form.terms)) for at in picked if len((form := Linear.of(at)).terms) == 1}
        ordered = tuple(axis for axis in index[:split] if axis.ranges and axis not in apart)
        anywhere = tuple(
            UOp.range(max(upper(size), 1), axis) if at.ranges & {*ordered} else ZERO
            for axis, (at, size) in enumerate(zip(picked + index[split:], base.shape, strict=True))
        )
        span = self.layouts[root].offset(anywhere)
        return Scatter(self.group.ranges, (write,), ordered, root.arg, int(span.vmax - span.vmin))

    def _custom(self, root: UOp) -> Custom:
        body, result = root.arg
        values = list(whole_buffer_sources(root))
        values[result] = root
        slots = {node: values[node.arg.slot] for node in body.toposort() if node.op is Ops.GLOBAL}
        body = body.substitute({slot: self.memory(value) for slot, value in slots.items()})
        return Custom((), body.src, body.arg.name)

    def memory(self, node: UOp) -> UOp:
        if node not in self.memories:
            layout, is_constant = self.layouts[node], node in self.group.prepacked
            memory = Memory(len(self.memories), layout.size, is_constant, fewest=layout.fewest)
            self.memories[node] = UOp(Ops.GLOBAL, node.dtype, (), memory)
        return self.memories[node]

    def value(self, node: UOp, index: Index) -> UOp:
        """Runs `_compute` on a stack of its own, since graphs may be deep."""
        first = node, index, TRUE
        stack = [(first, self._compute(*first))]
        reply: UOp | None = None
        while stack:
            request, computing = stack[-1]
            try:
                needed = next(computing) if reply is None else computing.send(reply)
            except StopIteration as finished:
                reply = self.done[request] = finished.value
                stack.pop()
                continue
            if (reply := self.done.get(needed)) is None:
                stack.append((needed, self._compute(*needed)))
        return self.done[first]

    def _compute(self, node: UOp, index: Index, gate: UOp) -> Inlining:
        op, src = node.op, node.src
        own = self.group.stored.get(node) == index and op not in (Ops.UPDATE, Ops.SCATTER)
        if gate is FALSE or op is Ops.EMPTY:
            return node.const_like(0)
        if op is Ops.PARAM or (node in self.stored and not own):
            return load(self.memory(node), self.layouts[node].offset(index), gate)
        if op in ELEMENTWISE:
            operands = []
            for source in src:
                operands.append((yield source, broadcast_index(index, source.shape), gate))
            return node.with_src(*operands)
        if op in MOVEMENT:
            moved, inside = source_index(node, index)
            value = yield src[0], moved, gate if inside is TRUE else (gate & inside).simplify()
            return value if inside is TRUE else inside.where(value, 0)
        if op is Ops.GATHER:
            return (yield from self._gather(node, index, gate))
        if op is Ops.REDUCE_AXIS:
            return (yield from self._reduce(node, index, gate))
        if op is Ops.NAMED:
            return (yield from self._call(node, index))
        if op is Ops.RESULT:  # which is stored after the first result
            return self.results[int(node.arg)]
        if op is Ops.SCAN:
            terms, along = (yield src[0], index, gate), index[node.arg.axes[0]]
            return (
                UOp(Ops.PREFIX, node.dtype, (terms, along), node.arg.op) if along.ranges else terms
            )
        if op is Ops.COPY:
            return (yield src[0], index, gate)
        return index[0] if op is Ops.IOTA else node

    def _gather(self, node: UOp, index: Index, gate: UOp) -> Inlining:
        base, *pickers = node.src
        split = len(index) - (len(base.shape) - len(pickers))
        picks = []
        for picker in pickers:
            picks.append((yield picker, broadcast_index(index[:split], picker.shape), gate))
        picked, inside = _checked(picks, base.shape)
        return inside.where((yield base, picked + index[split:], (gate & inside).simplify()), 0)

    def _call(self, node: UOp, index: Index) -> Inlining:
        loop, operands = loop_of(node), []
        for source, read in zip(node.src, loop.reads(node, index, self.group.reduced), strict=True):
            operands.append((yield source, read.at, TRUE))
        self.results = loop.elements(node, operands, index, self.group.reduced)
        return self.results[0]

    def _reduce(self, node: UOp, index: Index, gate: UOp) -> Inlining:
        op, axes = node.arg
        if is_loop(node):
            terms = yield node.src[0], reduced_index(index, axes, self.group.reduced), gate
            return UOp(Ops.REDUCE, node.dtype, (terms, *self.group.reduced), op)
        parts = []
        for point in itertools.product(*(range(upper(size)) for size in reduced_shape(node))):
            at = reduced_index(index, axes, tuple(map(as_index, point)))
            parts.append((yield node.src[0], at, gate))
        return functools.reduce(lambda a, b: a.alu(op, b), parts)


def _checked(picks: list[UOp], shape: Shape) -> tuple[Index, UOp]:
    """Indices that were read from tensors, and the condition that all are in range."""
    index, inside = [], TRUE
    for pick, size in zip(picks, shape, strict=False):
        at = pick.cast(dtypes.index).simplify()
        # Tested in its own dtype, so that a narrower index arithmetic cannot wrap it into range.
        tested = at.src[0] if at.op is Ops.CAST else at
        inside &= tested >= 0
        if upper(size) <= tested.dtype.max:
            inside &= tested < upper(size)
        if not isinstance(size, int):
            inside &= at < size
        index.append(at)
    return tuple(index), inside.simplify()
