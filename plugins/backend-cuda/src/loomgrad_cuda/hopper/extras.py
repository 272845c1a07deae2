"""A wgmma kernel's `Signature.extra`, and its values at a launch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from loomgrad.backend import Formulas, Signature, Size, UOp, pickled_as


@pickled_as("CUDA tensor map")
class TensorMap(NamedTuple):
    """A view of a buffer, innermost axis first, and the box that one copy steps through.

    `start` and `strides` are in bytes, and the innermost stride is left out.
    """

    buffer: UOp
    start: Size
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]


class View(NamedTuple):
    """A `TensorMap` at one launch, of any buffer."""

    start: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]


@pickled_as("CUDA extras")
class Extras(NamedTuple):
    """What a wgmma kernel takes after its buffers and scalars. The host works both out."""

    sizes: tuple[UOp, ...]
    maps: tuple[TensorMap, ...]

    @property
    def numbers(self) -> list[Size]:
        views = ((each.start, *each.sizes, *each.strides) for each in self.maps)
        return [*self.sizes, *itertools.chain(*views)]

    def at(self, numbers: Sequence[int]) -> tuple[Sequence[int], list[View]]:
        """The sizes and the maps, given the values of `numbers`."""
        first, views = len(self.sizes), []
        for _, _, sizes, _, box, steps in self.maps:
            middle, end = first + 1 + len(sizes), first + 2 * len(sizes)
            axes = tuple(numbers[first + 1 : middle]), tuple(numbers[middle:end])
            views.append(View(numbers[first], *axes, box, steps))
            first = end
        return numbers[: len(self.sizes)], views


def formulas_for(signature: Signature) -> Formulas:
    """Gives the `numbers` of its extras from a launch's scalars."""
    slots = {variable: slot for slot, variable in enumerate(signature.variables)}
    return Formulas(signature.extra.numbers, slots)
