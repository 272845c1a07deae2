"""What the host knows of a tensor's integers without reading them. It spares checks of indices."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import numpy.typing as npt

from loomgrad.tensor.storage.versions import StorageVersion
from loomgrad.uop.args import ValueRange
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import MOVEMENT, Ops

_DEPTH = 24  # of the graph that is searched
_MOST_SCANNED = 1 << 20  # elements: a huge array seldom serves as an index
_KEEPS_ALL = {Ops.BUFFER, Ops.CHECK, Ops.CONTIGUOUS, Ops.COPY, Ops.DETACH, Ops.SPLIT}
_KEEPS_ALL |= {Ops.PERMUTE, Ops.RESHAPE}


def range_of_array(array: npt.NDArray[Any]) -> ValueRange | None:
    if not 0 < array.size <= _MOST_SCANNED:
        return None
    if array.size > 32:
        return ValueRange(int(array.min()), int(array.max()), True)
    values = array.ravel().tolist()  # NumPy's calls would take longer
    return ValueRange(min(values), max(values), True)


def range_of(node: UOp, unknown: Container[object] = (), depth: int = _DEPTH) -> ValueRange:
    """Storages that are `unknown` may hold other values later, as a replay's inputs do."""
    widest = ValueRange(int(node.dtype.min), int(node.dtype.max))
    if node.device is None:
        return ValueRange(int(node.vmin), int(node.vmax))
    if isinstance(node, StorageVersion):
        if node.holder in unknown:
            return widest
        if node.buffer is not None or not node.src:
            return node.value_range or widest
    if depth <= 0:
        return widest
    if node.op in _KEEPS_ALL:
        return range_of(node.src[0], unknown, depth - 1)
    if node.op is Ops.WHERE or node.op in (Ops.MIN, Ops.MAX):
        (a, b, _), (c, d, _) = (range_of(each, unknown, depth - 4) for each in node.src[-2:])
        low, high = (max if node.op is Ops.MAX else min), (min if node.op is Ops.MIN else max)
        return ValueRange(low(a, c), high(b, d))
    if (
        node.op in MOVEMENT
        or node.op is Ops.GATHER
        or (node.op is Ops.CAST and node.src[0].dtype.is_int)
    ):
        least, most, _ = range_of(node.src[0], unknown, depth - 1)
        if node.op in (Ops.PAD, Ops.GATHER):
            return ValueRange(min(least, 0), max(most, 0))
        return ValueRange(least, most) if widest.low <= least and most <= widest.high else widest
    return widest
