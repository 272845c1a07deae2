"""An ATen graph as a list of steps: segments that loomgrad compiles, and calls into PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from loomgrad_aten.table import aten
from loomgrad_dynamo.nodes import (
    CONTROL_FLOW,
    has_plain_values,
    is_lowered,
    is_number,
    is_view,
    loomgrad_device,
    note_if_lacked,
    sources_of,
    tensors_of,
    value_of,
)
from loomgrad_dynamo.segments import Segment, Values

_CHECKED_BY_TRACING = (aten._assert_tensor_metadata.default,)


class Program:
    """Views and sizes belong to no step, and each step works out those that it needs.

    The outputs at the positions in `saved` may have any layout. The `released` inputs are freed as
    soon as they have been read.
    """

    def __init__(
        self, module: GraphModule, saved: Sequence[int] = (), released: Collection[Node] = ()
    ) -> None:
        self._boxed_call = True  # so that AOTAutograd hands over its references to the inputs
        graph = module.graph
        self._inputs = graph.find_nodes(op="placeholder")
        self._result: Any = cast(Any, graph.output_node().args[0])
        self._constants = {x: _attribute(module, x) for x in graph.find_nodes(op="get_attr")}
        visible = self._result[: saved[0]] if saved else ()
        hidden = {self._result[at] for at in saved}.difference(visible)
        self._steps: list[tuple[Callable[[Values], None], list[Node]]] = []
        needed = set(graph.output_node().all_input_nodes)
        for group in reversed(_grouped([*graph.nodes])):  # each learns what later ones need
            step = _Call(group) if isinstance(group, Node) else Segment(group, needed, hidden)
            kept = sources_of(needed, step.outputs)
            dead = [*sources_of(step.inputs).union(step.outputs).difference(kept)]
            if isinstance(step, Segment):
                step.released = {*dead}.intersection(released)
            self._steps.insert(0, (step, dead))
            needed = kept.difference(step.outputs).union(step.inputs)
            hidden.difference_update(step.inputs)

    def __call__(self, arguments: list[Any]) -> Any:
        values = _Values(zip(self._inputs, arguments, strict=True))
        arguments.clear()
        values.update(self._constants)
        with torch._C._DisableAutocast():
            for step, dead in self._steps:
                step(values)
                for node in dead:
                    values.pop(node, None)
            if isinstance(self._result, Node):
                return values[self._result]
            return tuple([values[x] if isinstance(x, Node) else x for x in self._result])


def _attribute(module: GraphModule, node: Node) -> Any:
    """A constant tensor, or a subgraph, which is compiled if it is a branch or a loop's body."""
    value = operator.attrgetter(str(node.target))(module)
    if isinstance(value, GraphModule) and all(each.target in CONTROL_FLOW for each in node.users):
        program = Program(value)
        return lambda *arguments: program([*arguments])
    return value


class _Values(dict[Node, Any]):
    """The values that steps have left. A view or a size is worked out when it is asked for."""

    def __missing__(self, node: Node) -> Any:
        return _in_pytorch(node, self)


def _in_pytorch(node: Node, values: Values) -> Any:
    op: Any = node.target
    op = aten.reshape.default if op in _RESHAPES else op  # a saved value may have another layout
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return op(*args, **kwargs)


_RESHAPES = aten.view.default, aten._unsafe_view.default


class _Call:
    def __init__(self, node: Node) -> None:
        note_if_lacked(node)
        self._node, self.inputs, self.outputs = node, node.all_input_nodes, [node]

    def __call__(self, values: Values) -> None:
        values[self._node] = _in_pytorch(self._node, values)


def _grouped(nodes: list[Node]) -> list[Node | list[Node]]:
    """The steps in order. One of PyTorch's ends a segment only if it needs to come after it."""
    devices = [each.device for node in nodes for each in tensors_of(node)]
    device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
    groups: list[Node | list[Node]] = []
    current: dict[Node, None] = {}
    for node in nodes:
        is_light = is_view(node) or is_number(node) or node.target in _CHECKED_BY_TRACING
        if node.op != "call_function" or is_light:
            continue
        is_part = node.target is operator.getitem and node.args[0] in current
        if is_part or is_lowered(node, device) or _is_plain_write(node, device):
            current[node] = None
            continue
        is_pure = not node.is_impure(impure_random=False)
        if current and not (is_pure and sources_of(node.all_input_nodes).isdisjoint(current)):
            groups.append([*current])
            current = {}
        groups.append(node)
    return [*groups, [*current]] if current else groups


def _is_plain_write(node: Node, device: torch.device) -> bool:
    """Whether it copies a new value into an input, as a functional graph does at its end."""
    if node.target is not aten.copy_.default or loomgrad_device(device) is None:
        return False
    target: Any = node.args[0]
    is_ours = all(each.device == device for each in tensors_of(node)) and has_plain_values(node)
    return target.op == "placeholder" and is_ours and value_of(target).numel() != 0
