"""Tensors that share their storage, as tied weights do."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.storage.host_data import view_on_host
from loomgrad.tensor.storage.versions import Storage, StorageOrView, View
from loomgrad.uop.shapes import capacity, upper

T = TypeVar("T", bound=TensorBase)


def without_ties(tensors: Iterable[T]) -> list[T]:
    """Deduplicates tied weights: views that overlap, or whose base is listed, become the base.

    A weight that is divided among processes becomes this one's part.
    """
    given = list(dict.fromkeys(each if each._part is None else each._part for each in tensors))
    impls = {tensor._impl for tensor in given}
    kept = [tensor for tensor in given if not any(map(impls.__contains__, _bases(tensor._impl)))]
    siblings: dict[Storage, list[T]] = defaultdict(list)
    for tensor in kept:
        if tensor._impl.storage in _bases(tensor._impl) and tensor.requires_grad is not False:
            siblings[tensor._impl.storage].append(tensor)
    bases = {
        view: base
        for storage, views in siblings.items()
        if len(views) > 1 and _overlap(storage, views)
        for base in [_whole(storage, views[0])]
        for view in views
    }
    listed = dict.fromkeys(bases.get(tensor, tensor) for tensor in kept)
    for tensor in given:
        if tensor not in listed and all(each() is not tensor for each in tensor._impl.storage.ties):
            tensor._impl.storage.ties = [*tensor._impl.storage.ties, weakref.ref(tensor)]
    return list(listed)


def _whole(storage: Storage, view: T) -> T:
    owner: T | None = None if storage.owner is None else storage.owner()
    return view._at(storage) if owner is None else owner


def _bases(impl: StorageOrView) -> Iterator[StorageOrView]:
    """The bases of a view, leaving out those through which it would not be trained."""
    is_frozen = impl.flags.requires_grad is False
    while isinstance(impl, View) and (is_frozen or not impl.detached):
        impl = impl.parent
        if is_frozen or impl.flags.requires_grad is not False:
            yield impl


def _overlap(storage: Storage, views: list[T]) -> bool:
    count = capacity(storage.shape)
    if sum(capacity(view.shape) for view in views) > count:
        return True
    numbers = np.arange(count).reshape(tuple(map(upper, storage.shape)))
    is_reached = np.zeros(count, bool)
    for view in views:
        if is_reached[own := view_on_host(numbers, view._impl.region)].any():
            return True
        is_reached[own] = True
    return False
