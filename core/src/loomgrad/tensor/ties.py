"""Tensors that share their storage, as tied weights do."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from loomgrad.engine.storage import Cell, Place, View
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.host_data import view_on_host
from loomgrad.uop.shapes import capacity, upper

T = TypeVar("T", bound=TensorBase)


def without_ties(tensors: Iterable[T]) -> list[T]:
    """Each weight once: a view gives way to what it views, and views that overlap to their base."""
    given = list(dict.fromkeys(tensors))
    places = {tensor._place for tensor in given}
    kept = [tensor for tensor in given if not any(map(places.__contains__, _bases(tensor._place)))]
    siblings: dict[Cell, list[T]] = defaultdict(list)
    for tensor in kept:
        if tensor._place.cell in _bases(tensor._place) and tensor.requires_grad is not False:
            siblings[tensor._place.cell].append(tensor)
    bases = {
        view: base
        for cell, views in siblings.items()
        if len(views) > 1 and _overlap(cell, views)
        for base in [_whole(cell, views[0])]
        for view in views
    }
    listed = dict.fromkeys(bases.get(tensor, tensor) for tensor in kept)
    for tensor in given:
        if tensor not in listed and all(each() is not tensor for each in tensor._place.cell.ties):
            tensor._place.cell.ties = [*tensor._place.cell.ties, weakref.ref(tensor)]
    return list(listed)


def _whole(cell: Cell, view: T) -> T:
    owner: T | None = None if cell.owner is None else cell.owner()
    return view._at(cell) if owner is None else owner


def _bases(place: Place) -> Iterator[Place]:
    """Those that it views, and by which it would be trained as well."""
    is_frozen = place.flags.requires_grad is False
    while isinstance(place, View) and (is_frozen or not place.detached):
        place = place.parent
        if is_frozen or place.flags.requires_grad is not False:
            yield place


def _overlap(cell: Cell, views: list[T]) -> bool:
    count = capacity(cell.shape)
    if sum(capacity(view.shape) for view in views) > count:
        return True
    numbers = np.arange(count).reshape(tuple(map(upper, cell.shape)))
    is_reached = np.zeros(count, bool)
    for view in views:
        if is_reached[own := view_on_host(numbers, view._place.region)].any():
            return True
        is_reached[own] = True
    return False
