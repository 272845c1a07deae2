"""The fused epilogue: the kernel's stores, on the 16 × 64 subtile that a warp has staged."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from loomgrad.backend import (
    TRANSCENDENTAL,
    Builder,
    DType,
    Intrinsic,
    Linear,
    Ops,
    Point,
    UOp,
    as_index,
    dtypes,
    lanes,
    toposort,
    upper,
)
from loomgrad_cuda.hopper.template_slots import VECTOR, TemplateSlots
from loomgrad_cuda.hopper.tma import BOX, SIXTEEN_BIT

_ROWS, _WARP = 16, 32
_MOST_UNROLLED = 100  # instructions
_FREE = (dtypes.index, dtypes.bool, dtypes.void)  # addresses and predicates mostly fold away
# A division branches to a slow path, and so keeps a vector's lanes from overlapping.
_COSTS = dict.fromkeys(TRANSCENDENTAL, 10) | dict.fromkeys([Ops.FDIV, Ops.RECIP, Ops.SQRT], 50)


def staged_node(stores: Sequence[UOp], result: UOp) -> UOp:
    """`result`, or its rounding if that is all that is used: half as much to stage."""
    users = [node for node in toposort(stores) if result in node.src]
    rounds = len(users) == 1 and users[0].op is Ops.CAST and users[0].dtype in SIXTEEN_BIT
    return users[0] if rounds else result


def epilogue_cost(stores: Sequence[UOp], result: UOp) -> tuple[int, int]:
    """Roughly the instructions and the bytes of memory that each element takes."""
    nodes = toposort(stores, lambda node: node is not result)
    each = [node for node in nodes if node.ranges >= result.ranges]
    instructions = sum(_COSTS.get(node.op, 1) for node in each if node.dtype not in _FREE)
    accesses = [node for node in each if node.op in (Ops.LOAD, Ops.STORE)]
    return instructions, sum(access.src[0].dtype.itemsize for access in accesses)


class Epilogue:
    """The tiles have `covered` rows and columns, and `run` columns lie along one range.

    `place` gives the point at a row and at the nth vector of columns of some width.
    """

    def __init__(
        self,
        slots: TemplateSlots,
        stores: Sequence[UOp],
        result: UOp,
        covered: tuple[int, int],
        run: int,
        place: Callable[[UOp, UOp, int], Point],
    ) -> None:
        self._slots, self._stores, self._place = slots, stores, place
        self._staged = staged_node(stores, result)
        self._top = slots.position("down", covered[0] // _ROWS) * _ROWS
        self._across = slots.position("across", covered[1] // BOX)
        self._lane = slots.position("lane", _WARP)
        # A warp's store should fill whole sectors, so a vector of wide elements is shorter.
        widest = max(store.src[0].dtype.itemsize for store in stores)
        self._by_column = False
        self._width = VECTOR if widest <= 2 else VECTOR // 2
        if run % self._width or not self._is_aligned(self._width):
            # Vectors run down the columns, and either they or the threads are contiguous in memory.
            self._width = 1
            self._by_column = self._is_aligned(VECTOR)
        self._vectors = _ROWS * BOX // _WARP // (self._width if self._width > 1 else VECTOR)

    @property
    def dtype(self) -> DType:
        return self._staged.dtype

    def add_full(self) -> None:
        """Fills the `epilogue` slot. A short one is unrolled, so that its loads overlap."""
        b, (instructions, _) = Builder("epilogue"), epilogue_cost(self._stores, self._staged)
        count = self._vectors if instructions <= _MOST_UNROLLED else 2
        with b.loop(self._vectors // count) as nth:
            self._add(b, nth * count, self._points(nth * count, count))
        self._slots.add(b)

    def add_piece(self, pieces: int) -> int:
        """Fills the slots for one piece of an overlapped epilogue: its loads, and its stores.

        Returns how many 32-bit words the loaded values take.
        """
        loading, storing, words = Builder("piece_loads"), Builder("piece"), 0
        count = self._vectors // pieces if pieces else 0
        first = self._slots.position("piece", max(1, pieces)) * count
        nodes = toposort(self._stores, lambda node: node is not self._staged)
        loads = [n for n in nodes if n.op is Ops.LOAD and self._staged not in n.toposort()]
        points = []
        for point in self._points(first, count):
            for load, value in zip(loads, point.all(loads), strict=True):
                if value.shape:
                    length = upper(value.shape[0])
                    at, get = as_index(words), Intrinsic("loaded.get", (length,))
                    loading.effect(
                        Ops.INTRINSIC, dtypes.void, at, value, arg=Intrinsic("loaded.put")
                    )
                    point = point.knowing(
                        load, storing.effect(Ops.INTRINSIC, load.dtype, at, arg=get)
                    )
                    words += -(-length * load.dtype.itemsize // 4)
            points.append(point)
        self._add(storing, first, points)
        self._slots.add(loading)
        self._slots.add(storing)
        return words

    def _points(self, first: UOp, count: int) -> list[Point]:
        """The points of `count` vectors. One that a row ends within is masked out."""
        return [self._at_lane(self._point(first + nth), self._width - 1) for nth in range(count)]

    def _add(self, b: Builder, first: UOp, points: Sequence[Point]) -> None:
        placed = [self._placed(b, point, first + nth) for nth, point in enumerate(points)]
        b.store_all(itertools.chain(*placed))
        if points and points[0].guards != self._point(first).guards:
            with b.loop(len(points)) as nth:
                point = self._point(first + nth)
                starts, ends = (self._at_lane(point, at).inside for at in (0, self._width - 1))
                with b.when(starts & ends.ne(True)):
                    b.store_all(self._placed(b, point, first + nth))

    def _staged_at(self, number: UOp) -> tuple[UOp, UOp]:
        """The row at which one of a thread's vectors starts, and its number in that row."""
        if self._by_column:
            return self._lane.floormod(2) * VECTOR, self._lane.floordiv(2) + number * (_WARP // 2)
        if self._width == 1:
            return number.floordiv(2) * VECTOR, self._lane + number.floormod(2) * _WARP
        in_row = BOX // self._width
        return self._lane.floordiv(in_row) + number * (_WARP // in_row), self._lane.floormod(in_row)

    def _point(self, number: UOp) -> Point:
        (row, nth), width = self._staged_at(number), self._width
        rows = self._top + row + lanes(1 if width > 1 else VECTOR)
        return self._place(rows, self._across * (BOX // width) + nth, width)

    def _placed(self, b: Builder, point: Point, number: UOp) -> list[UOp]:
        along_row = self._width > 1
        name, count = ("read_row", self._width) if along_row else ("read_column", VECTOR)
        read = Intrinsic(f"staging.{name}", (count,))
        value = b.effect(Ops.INTRINSIC, self.dtype, *self._staged_at(number), arg=read)
        return point.knowing(self._staged, value).all(self._stores)

    def _at_lane(self, point: Point, lane: int) -> Point:
        """`point` with one gate for a whole vector along a row: that of one of its lanes."""
        if self._width == 1:
            return point
        chosen = {lanes(self._width): as_index(lane)}
        guards = {axis: each.substitute(chosen).simplify() for axis, each in point.guards.items()}
        return Point(point.known, guards)

    def _is_aligned(self, count: int) -> bool:
        offset = self._point(as_index(0))(self._stores[0].src[1]) - lanes(count)
        return Linear.of(offset.simplify()).common_factor() % count == 0
