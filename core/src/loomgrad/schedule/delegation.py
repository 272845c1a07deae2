"""Delegates to a backend the subgraphs that it claims, and the rest to its fallback device.

A subgraph becomes a call. Any other node of a partial device moves to the fallback, and a value is
copied, once, to each device that reads it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from loomgrad.dtype import dtypes
from loomgrad.plugin.events import Delegated
from loomgrad.plugin.subgraphs import Node, Subgraph, Value
from loomgrad.plugin.trace import emit
from loomgrad.schedule.prepare import holder, is_transfer
from loomgrad.schedule.problem import Delegate, Problem
from loomgrad.uop import tensors
from loomgrad.uop.args import PluginCall
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import ELEMENTWISE, Ops
from loomgrad.uop.shapes import call_under, sizes_in

_FOLDS = {Ops.ADD: "sum", Ops.MUL: "prod", Ops.MAX: "amax", Ops.MIN: "amin"}
_ATTRIBUTES = {
    Ops.PERMUTE: "order",
    Ops.SHRINK: "slices",
    Ops.PAD: "paddings",
    Ops.UNFOLD: "window",
}
_OFFERED = ELEMENTWISE | {Ops.NAMED, Ops.REDUCE_AXIS, Ops.RESHAPE, Ops.EXPAND, *_ATTRIBUTES}
_NO_WORK = (Ops.PARAM, Ops.COPY, Ops.CALL, Ops.RESHAPE, Ops.CONTIGUOUS, Ops.SINK)


def delegate_subgraphs(problem: Problem) -> None:
    for device, delegate in problem.delegates.items():
        nodes = problem.graph.toposort()
        if any(node.device == device for node in nodes):
            problem.graph = _Delegation(nodes, device, delegate).graph


def _name_of(node: UOp) -> str:
    if node.op is Ops.NAMED:
        return str(node.arg.operation.name)
    return _FOLDS[node.arg.op] if node.op is Ops.REDUCE_AXIS else node.op.name.lower()


def _attributes_of(node: UOp) -> tuple[tuple[str, Any], ...]:
    if node.op is Ops.NAMED:
        return tuple(node.arg.attributes)
    if node.op is Ops.REDUCE_AXIS:
        return (("axes", node.arg.axes),)
    return ((_ATTRIBUTES[node.op], node.arg),) if node.op in _ATTRIBUTES else ()


def _subgraph(members: Sequence[UOp]) -> tuple[Subgraph, list[UOp]]:
    """Also gives the nodes of its inputs."""
    outside = dict.fromkeys(x for node in members for x in node.src if x not in members)
    inputs = [each for each in outside if each.op is not Ops.CONST]
    values: dict[UOp, Value] = {}
    for node in dict.fromkeys([*inputs, *outside, *members]):
        shape: Any = node.shape
        constant = node.arg if node.op is Ops.CONST else None
        values[node] = Value(len(values), shape, node.dtype, constant)
    nodes = [
        Node(
            _name_of(each),
            (*map(values.__getitem__, each.src),),
            values[each],
            _attributes_of(each),
        )
        for each in members
    ]
    return Subgraph(tuple(map(values.__getitem__, inputs)), tuple(nodes)), inputs


def _is_offered(node: UOp) -> bool:
    """Whether it and its operands are arrays of fixed shapes, with elements that can be stored."""
    arrays = node, *node.src
    sizes = [*sizes_in(node), *[size for each in arrays for size in each.shape]]
    is_storable = all(each.dtype is not dtypes.index and 0 not in each.shape for each in arrays)
    return node.op in _OFFERED and not node.tag and is_storable and UOp not in map(type, sizes)


class _Delegation:
    def __init__(self, nodes: list[UOp], device: str, delegate: Delegate) -> None:
        self.device, self.delegate, self.fallback = device, delegate, delegate.fallback or device
        self._new: dict[UOp, UOp] = {}
        """Each value, on whichever device computes it."""
        claimed, declined = list[Subgraph](), list[str]()
        subgraphs = self._subgraphs(nodes)
        inner = {member for members in subgraphs.values() for member in members[:-1]}
        for root in (each for each in nodes[:-1] if each not in inner):
            members = subgraphs.get(root, [root])
            if root in subgraphs and (subgraph := self._call(members)):
                claimed.append(subgraph)
                continue
            for node in members:
                self._new[node] = self._declined(node)
                declined += [_name_of(node)] * (node.device == device and node.op not in _NO_WORK)
        self.graph = UOp.sink(*self._outputs(nodes[-1].src))
        copies = [each for each in self.graph.toposort() if is_transfer(each)]
        crossing = [x for x in copies if device in {x.device} ^ {x.src[0].device}]
        emit(Delegated(device, self.fallback, tuple(claimed), tuple(declined), tuple(crossing)))

    def _subgraphs(self, nodes: list[UOp]) -> Mapping[UOp, list[UOp]]:
        """By its last node. A node joins its readers if all are in one, so there is no cycle."""
        readers: dict[UOp, set[UOp]] = defaultdict(set)
        with_results = {call_under(node) for node in nodes if node.op is Ops.RESULT}
        subgraphs: dict[UOp, list[UOp]] = defaultdict(list)
        for node in reversed(nodes):
            root = node
            is_offered = node.device == self.device and node not in with_results
            if is_offered and _is_offered(node) and self._is_supported(node):
                if len(readers[node]) == 1 and (reader := next(iter(readers[node]))) in subgraphs:
                    root = reader
                subgraphs[root].insert(0, node)
            for source in node.src:
                readers[source].add(root)
        return dict(subgraphs)

    def _is_supported(self, node: UOp) -> bool:
        return self.delegate.supports(_subgraph([node])[0].nodes[0])

    def _call(self, members: list[UOp]) -> Subgraph | None:
        subgraph, inputs = _subgraph(members)
        if (function := self.delegate.compile(subgraph)) is None:
            return None
        name = "_".join(dict.fromkeys(each.name for each in subgraph.nodes))
        call = PluginCall(name, function, subgraph.result.shape, len(inputs))
        sources = tuple(self._on(self._new[each], self.device) for each in inputs)
        self._new[members[-1]] = UOp(Ops.CALL, members[-1].dtype, sources, call)
        return subgraph

    def _declined(self, node: UOp) -> UOp:
        sources = [self._new[each] for each in node.src]
        if node.op is Ops.COPY and self.fallback != self.device == node.device:
            (value,) = sources  # which is copied only if it is read there
            return (
                value if value.device or value.op is Ops.EMPTY else self._on(value, self.fallback)
            )
        if node.op is Ops.CONTIGUOUS and self.fallback != self.device == sources[0].device:
            return sources[0]  # all there is in a buffer
        if node.op in (Ops.COPY, Ops.RESHAPE, Ops.CONTIGUOUS):
            return node.with_src(*sources)
        if node.op is Ops.CALL or node.device != self.device:
            places = [each.device for each in node.src]
        else:
            places = [each.device and self.fallback for each in node.src]
        return node.with_src(*map(self._on, sources, places))

    def _on(self, value: UOp, device: Any) -> UOp:
        if device in (None, value.device):
            return value
        if value.op is Ops.RESHAPE:
            return value.with_src(self._on(value.src[0], device))
        if value.device is None and value.op is not Ops.EMPTY:
            value = tensors.to_device(value, self.fallback)
        return tensors.to_device(value, device)

    def _outputs(self, wanted: Sequence[UOp]) -> list[UOp]:
        """An output that needs a buffer of its own gets it by a copy, and not by a kernel."""
        outputs, held = [], set[UOp]()
        for number, old in enumerate(wanted):
            new = self._on(self._new[old], old.device)
            if self.fallback != self.device == old.device:
                if is_transfer(stored := holder(new)):
                    new = tensors.reshape(stored.replace(tag=number + 1), new.shape)
                elif stored.op is Ops.PARAM or stored in held:
                    new = UOp(Ops.COPY, new.dtype, (new,), self.device, tag=number + 1)
                held.add(stored)
            outputs.append(new)
        return outputs
