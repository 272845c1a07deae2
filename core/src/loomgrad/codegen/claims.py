"""The kernel of a named operation, as the author of a backend or a plugin who claims it sees it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from loomgrad.codegen.point import Point
from loomgrad.dtype import DType
from loomgrad.plugin.kernels import Kernel, Ranges
from loomgrad.uop.args import Named, Shape, Size
from loomgrad.uop.graph import ZERO, UOp, as_index
from loomgrad.uop.indexing import ranges_in
from loomgrad.uop.ranges import extent
from loomgrad.uop.shapes import product


class Array(NamedTuple):
    """An operand or a result: `node` is its element at the index `at`."""

    node: UOp
    at: tuple[UOp, ...]

    @property
    def shape(self) -> Shape:
        return tuple(1 if entry is ZERO else extent(entry) for entry in self.at)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def point(self, offset: Size) -> Point:
        return Point().at(ranges_in(self.at), offset, _inside(self, offset))

    def point_at(self, index: Sequence[UOp], gate: UOp) -> Point:
        """`gate` must be false where the index is out of range."""
        known = {axis: at for axis, at in zip(self.at, index, strict=True) if axis is not ZERO}
        return Point(known, dict.fromkeys(known, gate))


@dataclass(frozen=True)
class NamedKernel(Kernel):
    """Offsets are row-major, and may be vectors. `load` and `store` hold the fused neighbours.

    A result that nothing needs is None. Each element of the others must be stored once.
    """

    call: Named
    operands: tuple[Array, ...]
    results: tuple[Array | None, ...]

    @property
    def name(self) -> str:
        return str(self.call.operation.name)

    @property
    def attributes(self) -> dict[str, Any]:
        return self.call.keywords

    def load(self, operand: int, offset: Size) -> UOp:
        """An operand's element, which is zero out of range."""
        array = self.operands[operand]
        return _inside(array, offset).where(array.point(offset)(array.node), 0)

    def store(self, result: int, offset: Size, value: UOp) -> list[UOp]:
        """The stores of a result's element, for `Builder.store_all`. Out of range, none acts."""
        if (array := self.results[result]) is None:
            return []
        return self.store_at(result, array.point(offset), _inside(array, offset), value)

    def store_at(self, result: int, point: Point, gate: UOp, value: UOp) -> list[UOp]:
        """The same for a point of a result that is needed, where `gate` is true."""
        array = cast(Array, self.results[result])
        further = {each.node for each in self.results[1:] if each is not None}
        saved = {each: further.intersection(each.toposort()) for each in self.stores}
        own = [each for each in self.stores if saved[each] == ({array.node} if result else set())]
        stores = point.knowing(array.node, value.cast(array.dtype)).all(own)
        return [each.with_src(*each.src[:2], each.src[2] & gate, each.src[3]) for each in stores]


def _inside(array: Array, offset: Size) -> UOp:
    return ((as_index(offset) >= 0) & (as_index(offset) < array.size)).simplify()


def named_kernel(ranges: Ranges, stores: tuple[UOp, ...], nodes: list[UOp]) -> NamedKernel:
    """`nodes` are the REDUCEs that `ops.claimed` makes, one for each result that is needed."""
    call, (*operands, _) = nodes[0].arg.claim, nodes[0].src[0].src
    found = {node.arg.result: Array(node, node.src[0].src[-1].src) for node in nodes}
    results = tuple(map(found.get, range(call.results)))
    return NamedKernel(
        ranges, stores, call, tuple(Array(x.src[0], x.src[1:]) for x in operands), results
    )
