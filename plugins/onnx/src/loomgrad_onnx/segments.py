"""Runs a graph as a chain of recordings, with a break wherever the host needs a device's values.

A segment starts at some node and goes on until one cannot be traced. `TinyJit` records it, with
symbols for the sizes that change. Most graphs are one segment.
"""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from loomgrad import Tensor, TinyJit
from loomgrad.extend import Pure
from loomgrad_onnx.tracing import GraphBreak, tracing
from loomgrad_onnx.values import (
    HOST_LIMIT,
    SymbolicArray,
    Value,
    code_of,
    dtype_of,
    elements_of,
    host_value,
    tensors_in,
    to_array,
)

if TYPE_CHECKING:
    from loomgrad_onnx.graph import Graph

_KEPT = 16  # segments that start at one node, and differ in what the host gives them
_LARGEST_SIZE = 2**24
_SIGNS = {"+": 1, "-": -1}


class _Numbers(NamedTuple):
    """A host value. A sign among its elements stands for the next size, with that sign."""

    elements: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class _Bytes(NamedTuple):
    """A host value that holds no sizes."""

    data: bytes
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


# How a segment gets each value: as an argument, or as a constant's position, or in the ways above.
_Layout: TypeAlias = tuple[tuple[str, _Numbers | _Bytes | int | str | None], ...]
_ARGUMENT, _SEQUENCE = "argument", "sequence"


class Segments:
    __slots__ = ("_constants", "_graph", "_last_reads", "_positions", "_recordings")

    def __init__(self, graph: Graph, constants: list[Value]) -> None:
        """`constants` are those of the whole model, which a recording captures and may prepack."""
        self._graph, self._constants = graph, constants
        self._positions: dict[int, int] = {}
        self._last_reads = {name: at for at, node in enumerate(graph.nodes) for name in node.reads}
        self._last_reads |= dict.fromkeys(graph.outputs, len(graph.nodes))
        self._recordings: dict[int, Callable[[_Layout], TinyJit[Any]]] = {}

    def run(self, given: Mapping[str, Value]) -> list[Value]:
        """The graph's outputs, computed. Each is a tensor of its own, a given one or a weight."""
        graph, at = self._graph, 0
        values = self._live(given, at)
        while at < len(graph.nodes):
            node, scope = graph.nodes[at], self._scope(values)
            for name in node.host_inputs:
                if isinstance(scope[name], Tensor):
                    with node.named_in_errors(scope):
                        values[name] = to_array(scope[name])
            stop = at if self._takes_sequence(at, values) else self._advance(at, values)
            if stop == at:
                node.run(scope)
                if tensors := tensors_in(scope[name] for name in node.outputs):
                    Tensor.realize(*tensors)
            values = self._live(values, at := max(stop, at + 1))
        scope = self._scope(values)
        return [scope[name] for name in graph.outputs]

    def _scope(self, values: dict[str, Value]) -> ChainMap[str, Value]:
        return ChainMap(values, self._graph.constants, {"": None})

    def _live(self, values: Mapping[str, Value], at: int) -> dict[str, Value]:
        return {name: x for name, x in values.items() if self._last_reads.get(name, -1) >= at}

    def _takes_sequence(self, at: int, values: Mapping[str, Value]) -> bool:
        """Sequences stay out of recordings' arguments, since each length would need its own."""
        return any(isinstance(values.get(name), list) for name in self._graph.nodes[at].reads)

    def _advance(self, start: int, values: dict[str, Value]) -> int:
        """Runs the segment from `start`, adds its results to `values`, and gives its end."""
        if len(self._positions) != len(self._constants):
            self._positions = {id(each): at for at, each in enumerate(self._constants)}
        if start not in self._recordings:
            self._recordings[start] = functools.lru_cache(_KEPT)(
                lambda layout: TinyJit(Pure(functools.partial(self._trace, start, layout)))
            )
        tensors, sizes = list[Tensor](), list[int]()
        on_host = self._graph.nodes[start].host_inputs
        layout = tuple(
            (name, self._packed(each, name in on_host, tensors, sizes))
            for name, each in values.items()
        )
        # Empty tensors carry the sizes, since TinyJit makes symbols only of axes.
        carriers = [Tensor(np.empty((0, size), np.float32)) for size in sizes]
        stop, made = self._recordings[start](layout)(tensors, carriers)
        for name, each in made:
            values[name] = self._received(each)
        return int(stop)

    def _packed(self, value: Value, on_host: bool, tensors: list[Tensor], sizes: list[int]) -> Any:
        """What is in the layout selects a recording, so all that may change is kept out of it."""
        if (position := self._positions.get(id(value))) is not None:
            return position
        if value is None or isinstance(value, list):
            return None if value is None else _SEQUENCE
        if not isinstance(value, Tensor):
            array = to_array(value)
            if array.dtype.kind in "biu" and array.size <= HOST_LIMIT:
                numbers = elements_of(array)
                sizes += [abs(each) for each in numbers if _is_size(each)]
                kept = tuple(("+" if x > 0 else "-") if _is_size(x) else x for x in numbers)
                return _Numbers(kept, array.shape, array.dtype)
            if on_host:
                return _Bytes(array.tobytes(), array.shape, array.dtype)
            value = Tensor(array)
        tensors.append(value)
        return _ARGUMENT

    def _unpacked(self, how: Any, tensors: Iterator[Tensor], sizes: Iterator[int]) -> Value:
        if isinstance(how, _Numbers):
            numbers = [_SIGNS[x] * next(sizes) if x in _SIGNS else x for x in how.elements]
            return host_value(numbers, how.shape, how.dtype)
        if isinstance(how, _Bytes):
            return np.frombuffer(how.data, how.dtype).reshape(how.shape)
        if isinstance(how, int):
            return self._constants[how]
        return next(tensors) if how == _ARGUMENT else None if how is None else []

    def _trace(
        self, start: int, layout: _Layout, arguments: list[Tensor], carriers: list[Tensor]
    ) -> tuple[int, list[Any]]:
        tensors, sizes = iter(arguments), (each.shape[1] for each in carriers)
        given = {name: self._unpacked(how, tensors, sizes) for name, how in layout}
        scope, nodes, stop = self._scope(given).new_child(), self._graph.nodes, start
        with tracing([*arguments, *tensors_in(self._constants)]), suppress(GraphBreak):
            while stop < len(nodes) and not self._takes_sequence(stop, given):
                nodes[stop].run(scope)
                stop += 1
        made = self._live(scope.maps[0], stop)
        return stop, [(name, self._sent(each)) for name, each in made.items()]

    def _sent(self, value: Value) -> Any:
        """A result in a form that a replay can make again."""
        if (position := self._positions.get(id(value))) is not None:
            return position
        if isinstance(value, np.ndarray | SymbolicArray):
            return elements_of(value), value.shape, code_of(value)
        if isinstance(value, list):
            return [each.clone() for each in value]
        return None if value is None else value.clone()

    def _received(self, result: Any) -> Value:
        if isinstance(result, tuple):
            elements, shape, code = result
            return host_value(elements, shape, dtype_of(code).numpy)
        return self._constants[result] if isinstance(result, int) else result


def _is_size(number: int) -> bool:
    return 1 < abs(number) < _LARGEST_SIZE
