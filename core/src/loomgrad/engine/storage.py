"""Storage has versions. A tensor is a cell or a view of one; a write makes the next version."""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from loomgrad.dtype import DType
from loomgrad.engine.checks import PendingChecks, raise_if_failed
from loomgrad.engine.shards import Shards, Storage
from loomgrad.settings import VIZ
from loomgrad.uop import tensors
from loomgrad.uop.args import Devices, Shape, ValueRange
from loomgrad.uop.lines import note_line
from loomgrad.uop.node import UOp
from loomgrad.uop.op import Ops
from loomgrad.uop.placement import Placement, placement_of

if TYPE_CHECKING:
    from loomgrad.engine.lineage import Origin

clock = itertools.count()
_BUFFER = Ops.BUFFER  # an enum's member takes as long to find as a version to fill in


class Version(UOp):
    """The value that a place had at one time: an expression, a buffer, or both.

    It is the one node with an identity, which gradients are taken by, and the one that changes:
    once computed it may forget its expression, and so free it for every graph that holds it.
    """

    __slots__ = (
        "buffer",
        "checks",
        "companions",
        "depth",
        "generation",
        "is_released",
        "is_stepped",
        "keeps_history",
        "lineage",
        "place",
        "seen",
        "value_range",
        "wants_buffer",
    )
    buffer: Storage | None
    checks: PendingChecks | None
    value_range: ValueRange | None
    companions: tuple[weakref.ref[Cell | Version], ...]
    """Values, or cells with pending writes, that share work with it and are computed when it is."""
    place: weakref.ref[Place] | None
    generation: int
    depth: int
    """How many computed versions in a row, up to this one, have kept their history unasked."""
    keeps_history: bool
    is_released: bool
    is_stepped: bool
    """With both, it is a loss that has no more use for its history, which holds its batch."""
    wants_buffer: bool
    seen: bool
    """Whether it has been computed before, on the way to something else."""
    lineage: list[Origin] | None
    """What it was computed from, once its expression is forgotten."""

    @staticmethod
    def of(expression: UOp) -> Version:
        if VIZ.value:
            note_line(expression)
        return new_version(expression.dtype, expression.shape, expression.device, (expression,))

    @staticmethod
    def holding(buffer: Storage, dtype: DType, shape: Shape) -> Version:
        version = new_version(dtype, shape, buffer.device, (), buffer)
        if type(buffer) is Shards:
            version.facts[placement_of] = Placement(buffer.sharding.axis)
        return version

    @property
    def holder(self) -> Place | None:
        """The live place whose value this still is."""
        place = self.place and self.place()
        return place if place and place.cell.generation == self.generation else None

    @property
    def receiver(self) -> Place | None:
        """The live place that gets this value's gradient."""
        return stands_for(self.place, self.generation)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the value alone."""
        from loomgrad.engine.realize import realize  # which is written in terms of versions

        value = self if self.buffer is not None else Version.of(tensors.detach(self))
        realize([value])
        raise_if_failed(value)
        return Version.holding, (value.buffer, self.dtype, self.shape)


def new_version(
    dtype: DType,
    shape: Shape,
    device: Devices | None,
    src: tuple[UOp, ...] = (),
    buffer: Storage | None = None,
) -> Version:
    self = object.__new__(Version)
    self.op, self.dtype, self.src = _BUFFER, dtype, src
    self.shape, self.device, self.facts = shape, device, {}
    self.arg = self.tag = self.place = self.lineage = self.checks = None
    self.keeps_history = self.wants_buffer = self.seen = False
    self.is_released = self.is_stepped = False
    self.generation, self.depth, self.companions, self.value_range = 0, 0, (), None
    self.buffer = buffer
    return self


class Flags:
    """What gradients need to know of a place. A view shares its base's until it gets its own."""

    __slots__ = ("is_leaf", "requires_grad")

    def __init__(self, requires_grad: bool | None, is_leaf: bool = False) -> None:
        self.requires_grad, self.is_leaf = requires_grad, is_leaf

    def __reduce__(self) -> tuple[Any, ...]:
        return Flags, (self.requires_grad, self.is_leaf)

    @property
    def is_parameter(self) -> bool:
        return self.is_leaf and self.requires_grad is True


class Memo:
    """What was worked out from some cells. A change to any of them sets `value` to None."""

    __slots__ = ("__weakref__", "value")

    def __init__(self, cells: Iterable[Cell] = (), of_values: bool = False) -> None:
        self.value: Any = None
        own = weakref.ref(self)
        for cell in cells:
            if of_values:
                cell.value_watchers = [own, *filter(_holds, cell.value_watchers)]
            else:
                cell.watchers = [own, *filter(_holds, cell.watchers)]


def _holds(reference: weakref.ref[Memo]) -> bool:
    return reference() is not None


def _forget(watchers: Sequence[weakref.ref[Memo]]) -> None:
    for reference in watchers:
        if (memo := reference()) is not None:
            memo.value = None


class Cell:
    """The storage of a tensor that is not a view."""

    __slots__ = (
        "__weakref__", "_region", "exported", "flags", "generation", "home", "losses", "owner",
        "partly_written", "ties", "value_watchers", "version", "watchers",
    )  # fmt: skip
    is_detached = False

    def __init__(self, version: Version, requires_grad: bool | None = None) -> None:
        self.version, self.generation = version, 0
        version.place, version.keeps_history = weakref.ref(self), requires_grad is True
        self.flags = Flags(requires_grad)
        self.owner: weakref.ref[Any] | None = None
        self.home: Version | None = None
        """While a write is pending, the last computed version, whose buffer it can take."""
        self.partly_written = False
        self.losses: Sequence[weakref.ref[Version]] = ()
        """Those whose gradients it has received since it was last written."""
        self.ties: Sequence[weakref.ref[Any]] = ()
        """Views that a list of weights has left out, which must move with their base."""
        self.exported = False
        self._region: UOp | None = None
        self.watchers: Sequence[weakref.ref[Memo]] = ()
        """They hold while its tensors keep their places and flags."""
        self.value_watchers: Sequence[weakref.ref[Memo]] = ()
        """They hold while it also keeps its version."""

    def __reduce__(self) -> tuple[Any, ...]:
        flags = Flags(
            self.flags.requires_grad, self.flags.is_leaf or bool(self.flags.requires_grad)
        )
        return Cell, (self.version,), (None, {"flags": flags})

    @property
    def cell(self) -> Cell:
        return self

    @property
    def dtype(self) -> DType:
        return self.version.dtype

    @property
    def shape(self) -> Shape:
        return self.version.shape

    @property
    def region(self) -> UOp:
        """The elements that this place covers, as movement ops over an EMPTY."""
        if self._region is None:
            self._region = tensors.empty(self.version.shape, self.version.dtype)
        return self._region

    def read(self) -> Version:
        return self.version

    def write(self, region: UOp, value: UOp) -> None:
        """Queues a write, under `engine_lock`. It has history if a non-leaf needs gradients."""
        old, whole = self.version, region is self.region
        new = tensors.expand(value, old.shape) if whole else tensors.update(old, region, value)
        placed = tensors.split(new, old.axis)
        self.advance(Version.of(tensors.detach(placed) if self.flags.is_leaf else placed))
        self.version.keeps_history = self.flags.requires_grad is True and not self.flags.is_leaf
        self.home = old if old.buffer is not None else self.home
        self.partly_written = new.op in (Ops.UPDATE, Ops.SCATTER)

    def note_rearranged(self) -> None:
        """Call it when one of its tensors gets another place, other flags or another dtype."""
        if watchers := [*self.watchers, *self.value_watchers]:
            self.watchers = self.value_watchers = ()
            _forget(watchers)

    def advance(self, version: Version) -> None:
        if watchers := self.value_watchers:
            self.value_watchers = ()
            _forget(watchers)
        self.generation += 1
        self.version, version.place, version.generation = (
            version,
            weakref.ref(self),
            self.generation,
        )


class View:
    """Movement ops over another place. It has that place's current value, whenever it is read."""

    __slots__ = (
        "__weakref__", "_version", "cell", "detached", "flags", "is_detached", "kept", "owner",
        "parent", "region",
    )  # fmt: skip

    def __init__(self, parent: Place, region: UOp, detached: bool = False) -> None:
        self.parent, self.region, self.detached = parent, region, detached
        self.cell: Cell = parent.cell
        self.is_detached: bool = detached or parent.is_detached
        """Whether no gradient passes from it to its cell."""
        self.flags: Flags = Flags(False) if detached else parent.flags
        self.owner: weakref.ref[Any] | None = None
        self.kept: Version | None = None
        """Its value, if that was computed without the rest of the cell."""
        # Held weakly, or an idle view would count as a reader of the old value at each write.
        self._version: weakref.ref[Version] | None = None

    @property
    def shape(self) -> Shape:
        return self.region.shape

    def forget(self) -> None:
        """Has the next read start from the cell."""
        place: Place = self
        while isinstance(place, View):
            place._version, place = None, place.parent

    def read(self) -> Version:
        stale: list[View] = []
        place: Place = self
        while isinstance(place, View):
            known = None if place._version is None else place._version()
            if known is not None and known.generation == self.cell.generation:
                version = known
                break
            stale.append(place)
            place = place.parent
        else:
            version = place.read()
        for view in reversed(stale):
            value = tensors.view_of(version, view.region, view.parent.region)
            version = Version.of(tensors.detach(value) if view.detached else value)
            version.place, version.generation = weakref.ref(view), self.cell.generation
            version.keeps_history = view.flags.requires_grad is True
            view._version, view.kept = weakref.ref(version), None
        return version


Place: TypeAlias = Cell | View


def stands_for(place: weakref.ref[Place] | None, generation: int | None) -> Place | None:
    """The live place that gets this value's gradient. A parameter's older values count as it."""
    live = place and place()
    if live and (generation in (live.cell.generation, None) or live.flags.is_parameter):
        return live
    return None


def retype(dtypes: Mapping[Cell, DType]) -> None:
    """Casts these cells in place, so that their views follow."""
    # Views are many and short-lived, so they are searched for here rather than listed when made.
    any_viewed = any(cell._region is not None for cell in dtypes)
    views = [each for each in gc.get_objects() if type(each) is View] if any_viewed else []
    for cell, dtype in dtypes.items():
        cell.advance(Version.of(tensors.detach(cell.version).cast(dtype)))
        cell.home, cell.partly_written, cell._region = None, False, None
        cell.note_rearranged()
    for view in views:
        if view.cell in dtypes:
            view.region = tensors.view_of(view.cell.region, view.region)
