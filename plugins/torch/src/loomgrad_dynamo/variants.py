"""Compiles a segment for the layouts that its inputs have. Dynamo says which sizes are symbolic."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from loomgrad import Tensor
from loomgrad.backend import Scalar
from loomgrad.extend import Exported, Exporter, collecting_seldom
from loomgrad.runtime import Borrower, compile
from loomgrad_aten.dtypes import FROM_TORCH
from loomgrad_aten.layouts import Box, Layout
from loomgrad_aten.lines import at_line_of
from loomgrad_dynamo.nodes import value_of

if TYPE_CHECKING:
    from loomgrad_dynamo.segments import Segment

_MOST_SAMPLES = 8
_BYTE = np.dtype(np.uint8)


class Symbol(NamedTuple):
    number: int


class Variant(NamedTuple):
    exported: Exported
    borrower: Borrower
    constants: list[torch.Tensor]


class Variants:
    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._known: dict[Hashable, list[Variant]] = defaultdict(list)
        self._samples: dict[Hashable, list[list[int]]] = defaultdict(list)

    def find(self, forms: Sequence[Any]) -> tuple[Variant, list[Scalar], list[int]]:
        """The variant for a `Box`, `Layout` or integer for each input, and what `bind` gives."""
        sizes: dict[Hashable, int] = {}
        pairs = zip(self._segment.inputs, forms, strict=True)
        pattern = tuple(_abstract(node, form, sizes) for node, form in pairs)
        values, samples = [*sizes.values()], self._samples[pattern]
        samples[:] = [*samples[1 - _MOST_SAMPLES :], values]
        for variant in reversed(self._known[pattern]):
            if (bound := variant.exported.bind(values)) is not None:
                return variant, *bound
        with collecting_seldom():
            exported = self._export(pattern, samples)
        bound = exported.bind(values)
        assert bound is not None
        self._known[pattern].append(variant := self._compile(exported, bound[0]))
        return variant, *bound

    def _export(self, pattern: Sequence[Any], samples: list[list[int]]) -> Exported:
        segment, given, wholes = self._segment, {}, {}
        with Exporter() as exporter:
            symbols = [exporter.size(each[-1], each) for each in zip(*samples, strict=True)]
            for node, form in zip(segment.inputs, pattern, strict=True):
                given[node] = form = _with_symbols(form, symbols)
                if isinstance(form, Box | Layout):
                    shape = form.grid if isinstance(form, Box) else (form.span,)
                    whole = exporter.input(
                        shape, FROM_TORCH[value_of(node).dtype], segment.device_name
                    )
                    wholes[node] = form, whole.clone()
                    given[node] = form.read(whole) if 0 not in shape else whole.reshape(form.shape)
            get = segment.lowered(given)
            results: list[Tensor] = [*map(get, segment.results)]
            stored = []
            for node, result, order in zip(segment.results, results, segment.orders, strict=True):
                with at_line_of(node):
                    stored.append(result.permute(order))
            for write, target in segment.writes.items():
                form, whole = wholes[target]
                form.write(whole, get(write))
                stored.append(whole)
            numbers = [*map(get, segment.numbers), *[n for each in results for n in each.shape]]
            return exporter.finish(stored, numbers)

    def _compile(self, exported: Exported, scalars: list[Scalar]) -> Variant:
        segment = self._segment
        slots = [x for x in segment.inputs if isinstance(value_of(x), torch.Tensor)]
        donated = dict(enumerate(map(slots.index, segment.writes.values()), len(segment.results)))
        outputs, inputs, variables = exported[:3]
        executable = compile(outputs, inputs, variables=variables, donated=donated)
        released = [at for at, node in enumerate(slots) if node in segment.released]
        arrays = [each.to_array((each.nbytes,), _BYTE) for each in exported.constants]
        constants = [torch.from_numpy(each).to(segment.device) for each in arrays]
        return Variant(exported, Borrower(executable, scalars, released), constants)


def _abstract(node: Node, form: Any, sizes: dict[Hashable, int]) -> Any:
    """`form`, with a `Symbol` for each size that may change. `sizes` gets their values."""

    def named(value: int, traced: Any, *where: Hashable) -> Any:
        if not isinstance(traced, torch.SymInt) or traced.node.expr.is_number or value < 2:
            return value
        sizes[key := (traced.node.expr, value, *where)] = value
        return Symbol([*sizes].index(key))

    if not isinstance(form, Box):
        return named(form, value_of(node)) if type(form) is int else form
    traced = value_of(node).shape
    shape = tuple(map(named, form.shape, traced))
    grid = [
        shape[axis] if size == form.shape[axis] else named(size, traced[axis], "of a larger one")
        for axis, size in zip(form.axes, form.grid, strict=False)
    ]
    return form._replace(shape=shape, grid=(*grid, form.grid[-1]))


def _with_symbols(form: Any, symbols: list[Any]) -> Any:
    if isinstance(form, Box):
        shape, grid = ((*[_with_symbols(x, symbols) for x in each],) for each in form[:3:2])
        return form._replace(shape=shape, grid=grid)
    return symbols[form.number] if isinstance(form, Symbol) else form
