"""Experimental: parts of a tensor graph, as a backend that claims them whole sees them."""

from __future__ import annotations

from typing import Any, NamedTuple

from loomgrad.dtype import DType, Scalar
from loomgrad.pickling import pickled_as


@pickled_as("subgraph value")
class Value(NamedTuple):
    """A row-major array. `number` tells it from the subgraph's others."""

    number: int
    shape: tuple[int, ...]
    dtype: DType
    constant: Scalar | None = None
    """The value of a scalar that is known now, which is in no buffer."""


@pickled_as("subgraph node")
class Node(NamedTuple):
    """A named operation such as "dot", or a primitive such as "add"."""

    name: str
    operands: tuple[Value, ...]
    result: Value
    named_attributes: tuple[tuple[str, Any], ...] = ()

    @property
    def attributes(self) -> dict[str, Any]:
        return dict(self.named_attributes)


@pickled_as("subgraph")
class Subgraph(NamedTuple):
    """Nodes in running order. Only the last one's result is needed outside it."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]

    @property
    def result(self) -> Value:
        return self.nodes[-1].result
