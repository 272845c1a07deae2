"""Fusion: decides which values are materialized, and which kernel computes each.

The graph is walked from consumers to producers. All the uses of a value, with their indices, are
known by the time that it is reached, so the choice is local: rematerialize it at each use, or
materialize it once.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import attrgetter

from loomgrad.dtype import dtypes
from loomgrad.ops.registry import loop_of
from loomgrad.plugin.events import FusionRefused
from loomgrad.plugin.target import Target
from loomgrad.plugin.trace import compiler_is_traced, emit
from loomgrad.schedule import costs
from loomgrad.schedule.groups import UNROLLED_NUMBERS, Group, Use
from loomgrad.schedule.prepare import holder, is_free, is_transfer
from loomgrad.schedule.problem import Problem
from loomgrad.schedule.reasons import tell_required_buffers
from loomgrad.uop.args import Intrinsic, Recomputation
from loomgrad.uop.graph import TRUE, UOp, toposort
from loomgrad.uop.indexing import (
    Index,
    broadcast_index,
    fresh_index,
    invariant_run,
    reduced_index,
    reshaped_index,
    source_index,
)
from loomgrad.uop.opcodes import MOVEMENT, Ops
from loomgrad.uop.ranges import volume_hint
from loomgrad.uop.shapes import call_under, count_hint

_LAUNCH_BYTES = 1 << 15  # what one more kernel costs, in bytes moved
_MOST_USES = 8
_FEW_ROWS = 4  # fit one register tile, so that an operand is dequantized only once
_TRIVIAL_OPS = 2  # this many ops on one buffer are always rematerialized
_MOST_REPEATED_OPS = 80  # bounds the code, and so the compile time, that rematerializing adds
_RECENT_KERNELS = 8  # that are searched for a reduction's sibling
_HOISTED_LOOP = 8  # a loop at least this long hides the work that is hoisted out of it


def whole_buffer_sources(node: UOp) -> tuple[UOp, ...]:
    """The values that `node` needs as buffers, rather than element by element."""
    if node.op in (Ops.CUSTOM, Ops.CALL):
        return tuple(map(holder, node.src))
    if node.op in (Ops.UPDATE, Ops.SCATTER) or is_transfer(node):
        return (holder(node.src[0]),)
    return ()


def fuse(problem: Problem) -> None:
    """Partitions the graph into groups, one for each kernel, in topological order."""
    outputs, wanted = problem.outputs, problem.materialized
    nodes = toposort(outputs)
    fusion = _Fusion(costs.estimate(nodes, wanted | set(outputs)), wanted, problem.targets)
    if any(0 in node.shape for node in nodes):
        nodes = toposort(outputs, lambda node: 0 not in node.shape)
    if compiler_is_traced():
        readers = {source: node for node in nodes for source in whole_buffer_sources(node)}
        tell_required_buffers(problem, nodes, readers)
    fusion.needed_by |= dict.fromkeys(outputs, len(nodes))
    for position in reversed(range(len(nodes))):
        fusion.place(nodes[position], position)
    problem.groups = fusion.groups[::-1]


class _Fusion:
    def __init__(
        self, estimates: dict[UOp, costs.Cost], wanted: set[UOp], targets: Mapping[str, Target]
    ) -> None:
        self.costs, self.wanted, self.targets = estimates, wanted, targets
        self.convolves = any(node.op is Ops.UNFOLD for node in estimates)
        self.reshapes = Counter(node.src[0] for node in estimates if node.op is Ops.RESHAPE)
        self.groups: list[Group] = []
        self.uses: dict[UOp, dict[tuple[Group, Index], Use]] = defaultdict(dict)
        self.needed_by: dict[UOp, int] = {}  # the first position that needs the whole buffer
        self.further: dict[UOp, list[UOp]] = defaultdict(list)  # each operation's RESULT nodes
        self.under: dict[tuple[UOp, Index], tuple[UOp, Index]] = {}  # `_reduction_under`'s answers
        self.broadcast = functools.cache(broadcast_index)

    def place(self, node: UOp, position: int) -> None:
        uses = list(self.uses.pop(node, {}).values())
        if node.op is Ops.PARAM:
            for use in filter(attrgetter("operand"), uses):
                use.group.factors.add(node)
            return
        if not (uses or node in self.needed_by):
            return
        if node.op is Ops.RESULT:  # saved by the first result's kernel, which runs earlier
            self.further[call_under(node)].append(node)
            self.needed_by[node.src[0]] = position
        elif node.op in costs.OWN_KERNEL or is_transfer(node):
            self._start_group(node, position)
        elif node in self.needed_by or (node in self.wanted and node.device is not None):
            self._store(node, position, uses)
        elif reason := self._reason_to_store(node, uses):
            emit(FusionRefused(node, reason))
            self._store(node, position, uses)
        else:
            for use in uses:
                self._inline(node, use)
            return
        for use in uses:
            use.group.loaded.append((node, use.index))

    def _reason_to_store(self, node: UOp, uses: list[Use]) -> str | None:
        if node.device is None or node.dtype is dtypes.index:
            return None
        size = (cost := self.costs[node]).size
        if node.op in MOVEMENT and node.op is not Ops.PAD and self.costs[node.src[0]].size < size:
            return None
        if not all(use.group.has_room(node) for use in uses):
            return "its consumer has as many buffers or operations as one kernel may"
        stored_anyway = cost.leads_to is not None or self._overloads(uses[0], node)
        if stored_anyway and any(use.operand for use in uses) and _merges_permuted_axes(node):
            if self.reshapes[node.src[0]] == 1:
                return "a contraction reads it in this layout"
            if node.src[0] not in self.wanted:  # one buffer then serves all its reshapes
                emit(FusionRefused(node.src[0], "contractions read it in this layout"))
                self.wanted.add(node.src[0])
        if is_free(node):
            return None
        if cost.reduction is not None:
            if len(uses) > 1:
                return "it ends a reduction, and is read in several places"
            return self._try_reduction(node, uses[0])
        if _widens_integers(node) and any(use.operand for use in uses):
            return None  # its source is smaller to store, and dot instructions need its bounds
        if node.op is Ops.GATHER and all(use.operand and use.reuse == 1 for use in uses):
            return None  # paged attention: a copy would triple the traffic of its keys and values
        if any(use.operand and self._overloads(use, node) for use in uses):
            return "it is too much work for a contraction's operand"
        if any(self._burdens(use.group, node) for use in uses):
            return "it is too much work for a contraction's epilogue"
        if len(uses) > _MOST_USES or self._repeats_too_much(node, uses):
            return "it is read in too many places"
        if cost.work <= _TRIVIAL_OPS and len(cost.reads) <= 1:
            return None
        count = sum(min(use.count, size) if _is_hoisted(use, cost) else use.count for use in uses)
        itemsize = 4 if node.dtype is dtypes.bool else node.dtype.itemsize  # masks are slow to move
        storing = (size + min(count, size * len(uses))) * itemsize + _LAUNCH_BYTES
        return "recomputing it costs more" if (count - size) * cost.as_bytes > storing else None

    def _overloads(self, use: Use, node: UOp) -> bool:
        """Whether `node` is too costly as a prologue. Dequantizing for a few rows never is."""
        cost, most = self.costs[node], use.group.target.prologue_ops
        widens = sum(read.dtype.itemsize for read in cost.reads) < node.dtype.itemsize
        return cost.work > most and not (most and widens and use.reuse <= _FEW_ROWS)

    def _burdens(self, group: Group, node: UOp) -> bool:
        return self.costs[node].own_work > _MOST_REPEATED_OPS and group.has_contraction

    def _repeats_too_much(self, node: UOp, uses: list[Use]) -> bool:
        if len(uses) == len(uses[0].passes) == 1:
            return False
        places = sum(
            len(use.passes) if use.innermost in UOp.sink(*use.index).ranges else 1 for use in uses
        )
        return (places - 1) * self.costs[node].work > _MOST_REPEATED_OPS

    def _reduction_under(self, node: UOp, index: Index) -> tuple[UOp, Index]:
        """The reduction that `node` could be the epilogue of, and where `index` would need it."""
        path, place = [], (node, index)
        while place not in self.under and (source := self.costs[node].leads_to) is not None:
            path.append(place)
            moved = source_index(node, index)[0] if node.op in MOVEMENT else index
            place = node, index = source, broadcast_index(moved, source.shape)
        found = self.under.get(place, place)
        self.under |= dict.fromkeys(path, found)
        return found

    def _try_reduction(self, node: UOp, use: Use) -> str | None:
        """Fuses the reduction now, or says why not: a later refusal would strand its epilogue."""
        reduce, index = self._reduction_under(node, use.index)
        use = use.at(index)
        if (reason := use.group.refusal(reduce, use)) is None:
            use.group.admit(reduce, use)
        return reason

    def _store(self, node: UOp, position: int, uses: list[Use]) -> None:
        """Materializes `node`, if possible in an existing kernel that precedes its other users."""
        needed = self.needed_by.get(node, math.inf)
        first = min((use.group.position for use in uses), default=math.inf)
        hosts = [use for use in uses if use.group.position == first < needed]
        reduce = self.costs[node].reduction
        ends_reduction = reduce is not None
        siblings = () if reduce is None else self._siblings(node, reduce, min(first, needed))
        for use in itertools.chain(hosts if len(hosts) == 1 else (), siblings):
            if (
                use.group.has_room(node)
                and not self._repeats_too_much(node, [use])
                and (ends_reduction or not self._burdens(use.group, node))
                and use.group.can_store(node, use, ends_reduction)
                and not (ends_reduction and self._try_reduction(node, use))
            ):
                use.group.stored[node] = use.index
                self._inline(node, use)
                return
        self._start_group(node, position)

    def _siblings(self, node: UOp, reduce: UOp, before: float) -> Iterator[Use]:
        """Uses that would fuse `reduce` into kernels with a like reduction of the same inputs."""
        if reduce.op is Ops.NAMED:
            return
        terms = reduce.src[0]
        for group in self.groups[: -_RECENT_KERNELS - 1 : -1]:
            if (
                group.position < before
                and group.is_like(node)
                and any(
                    other.op is Ops.REDUCE_AXIS
                    and (other.src[0].shape, other.arg.axes) == (terms.shape, reduce.arg.axes)
                    and not self._reads(other.src[0]).isdisjoint(self._reads(terms))
                    for other in group.reductions
                )
            ):
                index = reshaped_index(group.index, group.root.shape, node.shape)
                yield Use(group, index, count_hint(node.shape), None)

    def _reads(self, terms: UOp) -> frozenset[UOp]:
        return self.costs[terms].reads | {terms}

    def _start_group(self, node: UOp, position: int) -> None:
        device = str(node.device)
        writes = node.op in (Ops.UPDATE, Ops.SCATTER)
        index = fresh_index(node.src[1].shape if writes else node.shape, 0)
        group = Group(node, position, device, self.targets[device], index, {node: index})
        self.groups.append(group)
        for source in whole_buffer_sources(node):
            self.needed_by[source] = position
        if node.op not in (Ops.CUSTOM, Ops.CALL) and not is_transfer(node):
            ranges = group.ranges
            innermost = ranges[-1] if ranges and not self._awaits_layout(group, node) else None
            use = Use(group, index, volume_hint(ranges), innermost)
            if costs.is_loop(node):
                group.admit(node, use)
            self._inline(node, use)

    def _awaits_layout(self, group: Group, node: UOp) -> bool:
        """Whether `node` may be an image, whose layout will decide which loop is innermost."""
        return self.convolves and group.target.channels_last and len(node.shape) >= 4

    def _inline(self, node: UOp, use: Use) -> None:
        group, cost = use.group, self.costs[node]
        group.nodes += use.copies
        group.frontier.discard(node)
        if type(node.tag) is Recomputation:
            group.recomputation = max(group.recomputation, node.tag.turn)
        if cost.reduction is node:  # reserves buffer arguments for its operands
            group.frontier.update(each for each in node.src if each.device is not None)
        if use.count > cost.size and _is_hoisted(use, cost):
            use = replace(use, count=cost.size)
        for source, needed in self._source_uses(node, use):
            if source.device is not None:
                group.frontier.add(source)
            key = group, needed.index
            if (other := self.uses[source].setdefault(key, needed)) is not needed:
                self.uses[source][key] = replace(
                    needed,
                    count=max(needed.count, other.count),
                    masked=needed.masked or other.masked,
                    passes=needed.passes | other.passes,
                )

    def _source_uses(self, node: UOp, use: Use) -> Iterator[tuple[UOp, Use]]:
        index, src = use.index, node.src
        if node.op in MOVEMENT:
            if node.op is Ops.UNFOLD and use.operand:
                use.group.note_windows(node, index)
            moved, inside = source_index(node, index)
            yield src[0], use.at(moved, masked=inside is not TRUE)
        elif node.op is Ops.REDUCE_AXIS:
            yield src[0], self._use_of_terms(node, use)
        elif node.op is Ops.NAMED:
            yield from zip(src, self._uses_of_operands(node, use), strict=True)
        elif node.op is Ops.UPDATE:
            yield src[2], use
        elif node.op in (Ops.GATHER, Ops.SCATTER):
            pickers = src[1:] if node.op is Ops.GATHER else src[2:]
            split = len(index) - (len(src[0].shape) - len(pickers))
            for picker in pickers:
                yield picker, use.at(broadcast_index(index[:split], picker.shape))
            if node.op is Ops.SCATTER:
                yield src[1], use
            else:
                picked = tuple(_unknown(index[:split], axis) for axis in range(len(pickers)))
                yield src[0], use.at(picked + index[split:], masked=True)
        else:
            for source in src:
                yield source, use.at(self.broadcast(index, source.shape))

    def _uses_of_operands(self, call: UOp, use: Use) -> Iterator[Use]:
        group, loop = use.group, loop_of(call)
        if loop.writes_rows:
            group.contiguous = use.index[-1]
        for result in self.further[call]:
            group.stored[result] = loop.result_index(call, result.arg, use.index)
        has_order = group.reduced and not self._awaits_layout(group, call)
        for index, count, is_factor, reuse in loop.reads(call, use.index, group.reduced):
            innermost = group.reduced[-1] if is_factor and has_order else None
            yield Use(
                group,
                index,
                count,
                innermost,
                1,
                not is_factor,
                is_factor,
                frozenset([call]),
                reuse,
            )

    def _use_of_terms(self, reduce: UOp, use: Use) -> Use:
        shape = costs.reduced_shape(reduce)
        if costs.is_loop(reduce):
            entries = use.group.reduced
            count = min(use.count, count_hint(reduce.shape)) * count_hint(shape)
            innermost = None if self._awaits_layout(use.group, reduce.src[0]) else entries[-1]
            use = replace(use, count=count, innermost=innermost, passes=frozenset([reduce]))
        else:
            entries = fresh_index(shape, UNROLLED_NUMBERS + 8 * use.copies.bit_length())
            length = count_hint(shape)
            use = replace(use, count=use.count * length, copies=use.copies * length, masked=True)
        return use.at(reduced_index(use.index, reduce.arg.axes, entries))


def _merges_permuted_axes(node: UOp) -> bool:
    if node.op is not Ops.RESHAPE or node.src[0].op is not Ops.PERMUTE:
        return False
    return sum(size != 1 for size in node.shape) < sum(size != 1 for size in node.src[0].shape)


def _widens_integers(node: UOp) -> bool:
    if node.op is not Ops.CAST or not (node.dtype.is_int and node.src[0].dtype.is_int):
        return False
    return node.src[0].dtype.itemsize < node.dtype.itemsize


def _is_hoisted(use: Use, cost: costs.Cost) -> bool:
    """Whether the value is invariant in a long innermost loop, and so is hoisted out of it."""
    if use.innermost is None or cost.work > _MOST_REPEATED_OPS:
        return False
    return invariant_run(use.index, use.innermost) >= _HOISTED_LOOP


def _unknown(index: Index, axis: int) -> UOp:
    """A placeholder for an index that is read from a tensor at `index`."""
    return UOp(Ops.INTRINSIC, dtypes.index, index, Intrinsic(f"picked{axis}"))
