"""Values that remember how they were made, for reverse-mode gradients."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Values: TypeAlias = npt.NDArray[Any]
Pullback: TypeAlias = Callable[[Values], Any]

_clock = itertools.count()


class Node:
    """Each edge is an operand, and the map from this node's gradient to that operand's."""

    def __init__(self, value: Any, *edges: tuple[Node, Pullback]) -> None:
        self.value: Values = np.asarray(value)
        self.born = next(_clock)
        self.edges = [edge for edge in edges if self.is_float and edge[0].is_float]

    @property
    def is_float(self) -> bool:
        return self.value.dtype.kind == "f"

    def take(self, index: Values) -> Node:
        """The elements at flat positions `index`; zero at -1."""
        flat = np.append(self.value, np.zeros(1, self.value.dtype))

        def pullback(gradient: Values) -> Values:
            sums = np.bincount(index.ravel() + 1, gradient.ravel(), flat.size)
            return sums[1:].reshape(self.value.shape)

        return Node(flat[index], (self, pullback))

    def put(self, index: Values, new: Node) -> Node:
        """A copy with `new` at flat positions `index`. Among duplicates the last wins."""
        positions = self.positions.ravel()
        positions[index] = self.value.size + new.positions
        return join([self, new]).take(positions.reshape(self.value.shape))

    @property
    def positions(self) -> Values:
        return np.arange(self.value.size).reshape(self.value.shape)


def join(nodes: Sequence[Node]) -> Node:
    """The nodes' elements, flat and one after another."""

    def edge(node: Node, end: int) -> tuple[Node, Pullback]:
        return node, lambda g: g[end - node.value.size : end].reshape(node.value.shape)

    ends = itertools.accumulate(node.value.size for node in nodes)
    return Node(np.concatenate([node.value.ravel() for node in nodes]), *map(edge, nodes, ends))


def backpropagate(root: Node, seed: Values) -> dict[Node, Values]:
    """The gradient of `sum(root * seed)` for each node that it depends on."""
    gradients, waiting = {root: seed}, {root}
    while waiting:
        waiting.remove(node := max(waiting, key=lambda each: each.born))
        for source, pullback in node.edges:
            share = _unbroadcast(np.asarray(pullback(gradients[node])), source.value.shape)
            gradients[source] = np.asarray(gradients.get(source, 0.0) + share)
            waiting.add(source)
    return gradients


def _unbroadcast(gradient: Values, shape: tuple[int, ...]) -> Values:
    gradient = np.broadcast_to(gradient, np.broadcast_shapes(gradient.shape, shape))
    gradient = gradient.sum(tuple(range(gradient.ndim - len(shape))))
    stretched = tuple(at for at, size in enumerate(shape) if size == 1)
    return np.asarray(gradient.sum(stretched, keepdims=True))
