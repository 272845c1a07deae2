"""Rewrites a graph with sharded values as one in which each value is on a single device."""

from __future__ import annotations

from loomgrad.dtype import dtypes, unsigned_of
from loomgrad.schedule.collectives import all_reduce, join, share
from loomgrad.schedule.named import decomposed
from loomgrad.schedule.problem import Problem
from loomgrad.uop import tensors
from loomgrad.uop.args import Param, Shape, Slice
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import MOVEMENT, Ops
from loomgrad.uop.placement import Placement, Split, axes_through, placement_by_rule, placement_of
from loomgrad.uop.shapes import upper, with_size

_LINEAR = (Ops.ADD, Ops.RESHAPE, Ops.PERMUTE)


def unshard(problem: Problem) -> None:
    """A sharded input or output becomes one for each of its devices, side by side."""
    graph, params, into = problem.graph, problem.inputs, problem.donated
    if not any(type(node.device) is tuple for node in toposort([graph, *params])):
        return
    rewriter, flat, first = _Rewriter(), list[UOp](), []
    for param in params:
        first.append(len(flat))
        devices = _devices_of(param)
        shape = _part_shape(param.shape, param.axis, len(devices))
        for device in devices:
            flat.append(param.replace(arg=Param(len(flat), shape, device)))
        rewriter.parts[param, param.axis] = flat[first[-1] :]
    graph = _without_idle_splits(decomposed(graph, _is_split_within))
    for node in toposort(graph.src):
        rewriter.add(node)
    outputs = [rewriter.parts[output, output.axis] for output in graph.src]
    homes = [
        None if slot is None else first[slot] + number
        for parts, slot in zip(outputs, into, strict=True)
        for number in range(len(parts))
    ]
    problem.graph = UOp.sink(*[part for parts in outputs for part in parts])
    problem.inputs, problem.donated, problem.constants = flat, homes, set()


def _is_split_within(call: UOp) -> bool:
    return type(call.device) is tuple and placement_by_rule(call) is None


def _without_idle_splits(graph: UOp) -> UOp:
    rebuilt: dict[UOp, UOp] = {}
    for node in graph.toposort():
        src = [rebuilt[source] for source in node.src]
        rebuilt[node] = (
            tensors.split(src[0], node.arg) if node.op is Ops.SPLIT else node.with_src(*src)
        )
    return rebuilt[graph]


def _devices_of(node: UOp) -> tuple[str, ...]:
    return node.device if isinstance(node.device, tuple) else (str(node.device),)


def _part_shape(shape: Shape, axis: Split, devices: int) -> Shape:
    return shape if axis is None else with_size(shape, axis, upper(shape[axis]) // devices)


def _local_move(move: UOp, source: UOp, axis: Split, devices: int) -> UOp:
    """`move` on one device's part. Its result is split on `axis`."""
    if axis is None or move.op not in (Ops.RESHAPE, Ops.EXPAND, Ops.SHRINK):
        return move.with_src(source)
    shape = _part_shape(move.shape, axis, devices)
    if move.op is Ops.SHRINK:
        return tensors.shrink(
            source, (*move.arg[:axis], Slice(0, shape[axis]), *move.arg[axis + 1 :])
        )
    return UOp(move.op, move.dtype, (source,), shape)


class _Rewriter:
    def __init__(self) -> None:
        self.parts: dict[tuple[UOp, Split], list[UOp]] = {}
        """Each value's parts, as it is split and as others need it. A plain value is one part."""
        self.terms: dict[UOp, list[UOp]] = {}
        """For a value that is a sum over the devices, what each adds."""

    def add(self, node: UOp) -> None:
        if node.op is Ops.PARAM:
            return
        devices = _devices_of(node)
        if node.op is Ops.COPY:
            parts = [self._whole_on(node.src[0], device) for device in devices]
        elif type(node.device) is not tuple:
            parts = [node.with_src(*[self.parts[source, None][0] for source in node.src])]
        elif node.op is Ops.SPLIT:
            parts = self._as(node.src[0], node.arg, devices)
        elif node.op in _LINEAR and all(source in self.terms for source in node.src):
            # A weight that is used many times has its gradients added up before any are sent.
            by_device = zip(*[self.terms[source] for source in node.src], strict=True)
            self.terms[node] = [node.with_src(*sources) for sources in by_device]
            if node.op is Ops.ADD:
                parts = all_reduce(self.terms[node], Ops.ADD, devices)
            else:
                parts = [node.with_src(part) for part in self.parts[node.src[0], None]]
        else:
            parts = self._computed(node, node.derived(placement_of), devices)
        self.parts[node, node.axis] = parts

    def _whole_on(self, node: UOp, device: str) -> UOp:
        parts = self.parts[node, node.axis]
        if node.axis is not None:
            return join(parts, node.axis, device)
        nearest = next((part for part in parts if part.device == device), parts[0])
        return tensors.to_device(nearest, device)

    def _as(self, node: UOp, axis: Split, devices: tuple[str, ...]) -> list[UOp]:
        """The parts of `node`, were it split on `axis`."""
        if node.device is None and axis is None:
            return self.parts[node, None] * len(devices)
        if (node, axis) not in self.parts:
            self.parts[node, axis] = (
                self._gathered(node, devices) if axis is None else self._shared(node, axis, devices)
            )
        found = self.parts[node, axis]
        if node.device is None:  # it may meet another number of devices later
            del self.parts[node, axis]
        return found

    def _gathered(self, node: UOp, devices: tuple[str, ...]) -> list[UOp]:
        """All-gathers `node`, before its moves and widening casts, which may make it far larger."""
        above = []
        while (node.op in MOVEMENT or _widens(node)) and (node, None) not in self.parts:
            above.append(node)
            node = node.src[0]
        if (node, None) not in self.parts:
            self.parts[node, None] = [self._whole_on(node, device) for device in devices]
        parts = self.parts[node, None]
        for step in reversed(above):
            parts = [step.with_src(part) for part in parts]
        return parts

    def _shared(self, node: UOp, axis: int, devices: tuple[str, ...]) -> list[UOp]:
        """Shards `node` before it is stored or sent, so that a device holds only its share."""
        stored = node.op is Ops.CONTIGUOUS and node.axis is None
        source = node.src[0] if stored else node
        if source.op is Ops.COPY and type(source.src[0].device) is str:
            wholes = self.parts[source.src[0], None] * len(devices)
        else:
            wholes = self._as(source, None, devices)
        parts = [share(whole, axis, number, len(devices)) for number, whole in enumerate(wholes)]
        if node.device is not None:
            parts = list(map(tensors.to_device, parts, devices))
        return list(map(tensors.contiguous, parts)) if stored else parts

    def _computed(self, node: UOp, placement: Placement, devices: tuple[str, ...]) -> list[UOp]:
        needed = zip(node.src, placement.sources, strict=True)
        by_device = zip(*[self._as(source, axis, devices) for source, axis in needed], strict=True)
        parts = [
            _local(node, list(sources), placement, number, len(devices))
            for number, sources in enumerate(by_device)
        ]
        if placement.combine is None:
            return parts
        if placement.combine is Ops.ADD:
            self.terms[node] = parts
        if node.op is Ops.GATHER and node.dtype is not dtypes.bool:
            bits = [part.bitcast(unsigned_of(node.dtype)) for part in parts]
            return [x.bitcast(node.dtype) for x in all_reduce(bits, placement.combine, devices)]
        return all_reduce(parts, placement.combine, devices)


def _widens(node: UOp) -> bool:
    return node.op is Ops.CAST and node.dtype.itemsize >= node.src[0].dtype.itemsize


def _local(node: UOp, src: list[UOp], placement: Placement, number: int, devices: int) -> UOp:
    """What device `number` computes of `node`, from its parts of the sources."""
    axis = placement.sources[0]
    if node.op in MOVEMENT:
        return _local_move(node, src[0], placement.axis, devices)
    if node.op is Ops.REDUCE_AXIS:  # which drops an axis that is left with one element
        return tensors.reduce(src[0], node.arg.op, node.arg.axes)
    if node.op is Ops.UPDATE and axis is not None:
        region = tensors.empty(src[0].shape, node.dtype)
        axes = axes_through(node.src[1], axis, devices)
        for move, moved in zip(toposort([node.src[1]])[1:], axes[1:], strict=True):
            region = _local_move(move, region, moved, devices)
        src[1] = region
    elif node.op in (Ops.GATHER, Ops.SCATTER):
        first = 1 + (node.op is Ops.SCATTER)
        if axis is not None and first + axis < len(src):  # the base's share starts at its own 0
            index, size = src[first + axis], upper(src[0].shape[axis])
            if placement.sources[first + axis] is None:
                # In a tensor's dtype, since this may be stored. What wraps is out of range too.
                least = dtypes.int32 if size * devices <= dtypes.int32.max else dtypes.int64
                narrow = index.dtype is not dtypes.index and index.dtype.max < least.max
                src[first + axis] = (index.cast(least) if narrow else index) - number * size
            else:
                src[first + axis] = tensors.reshape(tensors.iota(size), index.shape)
        elif placement.combine is Ops.ADD and number:  # only the first device adds the base
            src[0] = tensors.full_like(src[0], 0)
    return node.with_src(*src)
