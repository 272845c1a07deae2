"""A run of an ATen graph's nodes that is compiled as one, and what goes in and out of it."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from loomgrad import Device
from loomgrad_aten.dtypes import FROM_TORCH, converted
from loomgrad_aten.layouts import storage_order
from loomgrad_aten.lines import at_line_of
from loomgrad_aten.table import aten, lower, positional
from loomgrad_dynamo.nodes import (
    ON_NUMBERS,
    is_number,
    is_view,
    loomgrad_device,
    root_of,
    sources_of,
    tensors_of,
    traced_layout,
    value_of,
)
from loomgrad_dynamo.running import Runner

Values: TypeAlias = dict[Node, Any]

_ONE_TO_ONE = {
    *(aten.view, aten._unsafe_view, aten.t, aten.transpose, aten.permute),
    *(aten.squeeze, aten.unsqueeze, aten.alias, aten.detach),
}


class Segment:
    """`needed` is what later steps and the caller read. Only the backward pass sees `hidden`."""

    def __init__(
        self, nodes: list[Node], needed: Collection[Node], hidden: Collection[Node]
    ) -> None:
        self._nodes, own = nodes, set(nodes)
        place = {node: at for at, node in enumerate(nodes[0].graph.nodes)}.__getitem__
        used = sources_of(each for node in nodes for each in node.all_input_nodes)
        self.writes = {x: x.all_input_nodes[0] for x in nodes if x.target is aten.copy_.default}
        """The input that each `copy_` writes to."""
        self.numbers = [
            x for x in sorted(needed, key=place) if is_number(x) and sources_of([x]) & own
        ]
        wanted = [x for x in sorted(needed, key=place) if not is_number(x)]
        self.results = [x for x in _results(wanted, own) if x not in self.writes]
        self.outputs = [*self.results, *self.numbers, *self.writes]
        self.inputs = sorted((used | sources_of(self.outputs)) - own, key=place)
        self.released: Collection[Node] = ()
        """The inputs that nobody holds after it."""
        self.device: torch.device = [*tensors_of(nodes[-1])][-1].device
        self.device_name = str(loomgrad_device(self.device))
        free = {x for x in self.results if x in hidden and not any(map(_viewed(x), wanted))}
        convolved = (
            _convolved_shapes(nodes) if Device[self.device_name].target.channels_last else ()
        )
        self.orders = [
            [0, 2, 3, 1]
            if x in free and layout.shape in convolved
            else storage_order(layout.strides)
            for x, layout in zip(self.results, map(traced_layout, self.results), strict=True)
        ]
        """The order in memory of each result's axes."""
        self._runner = Runner(self)

    def __call__(self, values: Values) -> None:
        self._runner(values)

    def lowered(self, given: Mapping[Node, Any]) -> Callable[[Node], Any]:
        """Applies the table to tensors and numbers for the inputs. Gives any node's value."""
        values = dict(given)

        def get(node: Node) -> Any:
            if node not in values:
                args, kwargs = map_arg((node.args, node.kwargs), get)
                with at_line_of(node):
                    values[node] = self._lower(node, args, kwargs)
            return values[node]

        for node in self._nodes:  # in order, which keeps the recursion shallow
            get(node)
        return get

    def _lower(self, node: Node, args: Any, kwargs: Any) -> Any:
        op: Any = node.target
        if op is operator.getitem or is_number(node):
            return ON_NUMBERS.get(op, op)(*args, **kwargs)
        if node in self.writes:
            return converted(args[1], args[0].dtype).expand(args[0].shape)
        traced = value_of(node)
        listed = [traced] if isinstance(traced, torch.Tensor) else traced
        dtypes = [None if each is None else FROM_TORCH[each.dtype] for each in listed]
        found = lower(op, _as_lists(positional(op, args, kwargs)), dtypes, self.device_name)
        return found if listed is traced else found[0]


def _as_lists(x: Any) -> Any:
    return [*map(_as_lists, x)] if isinstance(x, list | tuple) else x


def _viewed(root: Node) -> Callable[[Node], bool]:
    return lambda node: node is not root and root_of(node) is root


def _results(wanted: list[Node], own: Collection[Node]) -> list[Node]:
    """What to store. Views stay views of that, but a lone rearrangement is stored as it is."""
    by_root = defaultdict(list)
    for node in wanted:
        by_root[root_of(node)].append(node)
    return [
        views[0] if len(views) == 1 and _rearranges(views[0]) else root
        for root, views in by_root.items()
        if root in own
    ]


def _rearranges(node: Node) -> bool:
    while is_view(node) and getattr(node.target, "overloadpacket", None) in _ONE_TO_ONE:
        if node.target is aten.view.dtype or not traced_layout(node).is_dense:
            return False
        node = node.args[0]  # type: ignore[assignment]
    return not is_view(node) and node.target is not aten.copy_.default


def _convolved_shapes(nodes: list[Node]) -> set[tuple[int, ...]]:
    """The shapes of the images that go in and out of convolutions."""
    convolutions = [node for node in nodes if node.target is aten.convolution.default]
    images: list[Any] = [each for node in convolutions for each in (node, node.args[0])]
    shapes = (traced_layout(each).shape for each in images)
    return {shape for shape in shapes if len(shape) == 4 and shape[1] >= 8}
