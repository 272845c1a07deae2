"""A tensor is a storage or a view of one. Each write gives the storage a new version."""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from loomgrad.dtype import DType
from loomgrad.ops.autodiff import carries_gradient
from loomgrad.runtime.shards import AnyBuffer, Shards
from loomgrad.tensor.storage.checks import PendingChecks
from loomgrad.uop import tensors
from loomgrad.uop.args import Devices, Shape, ValueRange
from loomgrad.uop.graph import UOp
from loomgrad.uop.lines import keeps_lines, note_version
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.placement import Placement, placement_of

Origin: TypeAlias = "tuple[weakref.ref[StorageOrView] | None, int | None, list[Origin] | None]"
"""A version's owner, generation and parents. With no generation, any version of that owner.

One with neither owner nor generation is a group of origins that have no parents. Provenances share
it unopened, so that a model's many weights cost little.
"""

clock = itertools.count()
_BUFFER = Ops.BUFFER  # looking up an enum member takes as long as making a version


class StorageVersion(UOp):
    """The value that a storage or view had at one time: an expression, a buffer, or both.

    Unlike other nodes it has an identity, which gradients are taken with respect to, and is
    mutable: once realized it may drop its expression, which frees that for every graph that holds
    it.
    """

    __slots__ = (
        "buffer",
        "checks",
        "companions",
        "depth",
        "generation",
        "impl",
        "is_released",
        "is_stepped",
        "keeps_history",
        "provenance",
        "seen",
        "value_range",
        "wants_buffer",
    )
    buffer: AnyBuffer | None
    checks: PendingChecks | None
    value_range: ValueRange | None
    companions: tuple[weakref.ref[Storage | StorageVersion], ...]
    """Values, or storages with pending writes, that share work with it and are computed with it."""
    impl: weakref.ref[StorageOrView] | None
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
    provenance: list[Origin] | None
    """What it was computed from, once its expression is forgotten."""

    @staticmethod
    def of(expression: UOp) -> StorageVersion:
        version = new_version(expression.dtype, expression.shape, expression.device, (expression,))
        if keeps_lines():
            note_version(version)
        return version

    @staticmethod
    def holding(buffer: AnyBuffer, dtype: DType, shape: Shape) -> StorageVersion:
        version = new_version(dtype, shape, buffer.device, (), buffer)
        if type(buffer) is Shards:
            version.facts[placement_of] = Placement(buffer.sharding.axis)
        return version

    @property
    def holder(self) -> StorageOrView | None:
        """The live storage or view whose value this still is."""
        impl = self.impl and self.impl()
        return impl if impl and impl.storage.generation == self.generation else None

    @property
    def receiver(self) -> StorageOrView | None:
        """The live storage or view that gets this value's gradient."""
        return stands_for(self.impl, self.generation)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a tensor's graph cannot be pickled: pickle the tensor")


def new_version(
    dtype: DType,
    shape: Shape,
    device: Devices | None,
    src: tuple[UOp, ...] = (),
    buffer: AnyBuffer | None = None,
) -> StorageVersion:
    self = object.__new__(StorageVersion)
    self.op, self.dtype, self.src = _BUFFER, dtype, src
    self.shape, self.device, self.facts = shape, device, {}
    self.arg = self.tag = self.impl = self.provenance = self.checks = None
    self.keeps_history = self.wants_buffer = self.seen = False
    self.is_released = self.is_stepped = False
    self.generation, self.depth, self.companions, self.value_range = 0, 0, (), None
    self.buffer = buffer
    return self


class Flags:
    """A tensor's autograd flags. A view shares its base's until it gets its own."""

    __slots__ = ("is_leaf", "requires_grad")

    def __init__(self, requires_grad: bool | None, is_leaf: bool = False) -> None:
        self.requires_grad, self.is_leaf = requires_grad, is_leaf

    @property
    def is_parameter(self) -> bool:
        return self.is_leaf and self.requires_grad is True


class Memo:
    """A cached value that depends on some storages. A change to any sets `value` to None."""

    __slots__ = ("__weakref__", "value")

    def __init__(self, storages: Iterable[Storage] = (), of_values: bool = False) -> None:
        self.value: Any = None
        own = weakref.ref(self)
        for storage in storages:
            if of_values:
                storage.value_watchers = [own, *filter(_holds, storage.value_watchers)]
            else:
                storage.watchers = [own, *filter(_holds, storage.watchers)]


def _holds(reference: weakref.ref[Memo]) -> bool:
    return reference() is not None


def _forget(watchers: Sequence[weakref.ref[Memo]]) -> None:
    for reference in watchers:
        if (memo := reference()) is not None:
            memo.value = None


class Storage:
    """What a tensor and its views share: the current version, and any pending write."""

    __slots__ = (
        "__weakref__",
        "_region",
        "exported",
        "flags",
        "generation",
        "home",
        "losses",
        "owner",
        "ties",
        "value_watchers",
        "version",
        "watchers",
        "writes_in_place",
    )  # fmt: skip
    is_detached = False

    def __init__(self, version: StorageVersion, requires_grad: bool | None = None) -> None:
        self.version, self.generation = version, 0
        version.impl, version.keeps_history = weakref.ref(self), requires_grad is True
        self.flags = Flags(requires_grad)
        self.owner: weakref.ref[Any] | None = None
        self.home: StorageVersion | None = None
        """While a write is pending, the last computed version, whose buffer it can take."""
        self.writes_in_place = False
        """Whether the pending write goes into the buffer of `home`, as one to a part must."""
        self.losses: Sequence[weakref.ref[StorageVersion]] = ()
        """Those whose gradients it has received since it was last written."""
        self.ties: Sequence[weakref.ref[Any]] = ()
        """Views that a list of weights has left out, which must move with their base."""
        self.exported = False
        self._region: UOp | None = None
        self.watchers: Sequence[weakref.ref[Memo]] = ()
        """They hold while its tensors keep their storage, views and flags."""
        self.value_watchers: Sequence[weakref.ref[Memo]] = ()
        """They hold while it also keeps its version."""

    @property
    def storage(self) -> Storage:
        return self

    @property
    def dtype(self) -> DType:
        return self.version.dtype

    @property
    def shape(self) -> Shape:
        return self.version.shape

    @property
    def region(self) -> UOp:
        """The elements that it covers, as movement ops over an EMPTY."""
        if self._region is None:
            self._region = tensors.empty(self.version.shape, self.version.dtype)
        return self._region

    def read(self) -> StorageVersion:
        return self.version

    def write(self, region: UOp, value: UOp) -> None:
        """Queues a write, under `engine_lock`. It has history if a non-leaf needs gradients."""
        old, whole = self.version, region is self.region
        new = tensors.expand(value, old.shape) if whole else tensors.update(old, region, value)
        placed = tensors.split(new, old.axis)
        is_cut = self.flags.is_leaf and carries_gradient(placed)
        self.advance(StorageVersion.of(tensors.detach(placed) if is_cut else placed))
        self.version.keeps_history = self.flags.requires_grad is True and not self.flags.is_leaf
        self.home = old if old.buffer is not None else self.home
        self.writes_in_place = new.op in (Ops.UPDATE, Ops.SCATTER)

    def note_rearranged(self) -> None:
        """Invalidates memos. Call it when a tensor of it changes storage, flags or dtype."""
        if watchers := [*self.watchers, *self.value_watchers]:
            self.watchers = self.value_watchers = ()
            _forget(watchers)

    def advance(self, version: StorageVersion) -> None:
        if watchers := self.value_watchers:
            self.value_watchers = ()
            _forget(watchers)
        self.generation += 1
        self.version, version.impl, version.generation = (
            version,
            weakref.ref(self),
            self.generation,
        )


class View:
    """Movement ops over a storage or another view. Reading it gives the current value."""

    __slots__ = (
        "__weakref__",
        "_version",
        "detached",
        "flags",
        "is_detached",
        "kept",
        "owner",
        "parent",
        "region",
        "storage",
    )  # fmt: skip

    def __init__(self, parent: StorageOrView, region: UOp, detached: bool = False) -> None:
        self.parent, self.region, self.detached = parent, region, detached
        self.storage: Storage = parent.storage
        self.is_detached: bool = detached or parent.is_detached
        """Whether no gradient passes from it to its storage."""
        self.flags: Flags = Flags(False) if detached else parent.flags
        self.owner: weakref.ref[Any] | None = None
        self.kept: StorageVersion | None = None
        """Its value, if that was computed without the rest of the storage."""
        # Held weakly, or an idle view would count as a reader of the old value at each write.
        self._version: weakref.ref[StorageVersion] | None = None

    @property
    def shape(self) -> Shape:
        return self.region.shape

    def forget(self) -> None:
        """Drops cached versions, so that the next read starts from the storage."""
        impl: StorageOrView = self
        while isinstance(impl, View):
            impl._version, impl = None, impl.parent

    def read(self) -> StorageVersion:
        stale: list[View] = []
        impl: StorageOrView = self
        while isinstance(impl, View):
            known = None if impl._version is None else impl._version()
            if known is not None and known.generation == self.storage.generation:
                version = known
                break
            stale.append(impl)
            impl = impl.parent
        else:
            version = impl.read()
        for view in reversed(stale):
            value = tensors.view_of(version, view.region, view.parent.region)
            version = StorageVersion.of(tensors.detach(value) if view.detached else value)
            version.impl, version.generation = weakref.ref(view), self.storage.generation
            version.keeps_history = view.flags.requires_grad is True
            view._version, view.kept = weakref.ref(version), None
        return version


StorageOrView: TypeAlias = Storage | View


def stands_for(
    impl: weakref.ref[StorageOrView] | None, generation: int | None
) -> StorageOrView | None:
    """What gets this value's gradient, if it is alive. A parameter gets its older values' too."""
    live = impl and impl()
    if live and (generation in (live.storage.generation, None) or live.flags.is_parameter):
        return live
    return None


def retype(dtypes: Mapping[Storage, DType]) -> None:
    """Casts these storages in place, so that their views follow."""
    # Views are many and short-lived, so they are searched for here rather than listed when made.
    any_viewed = any(storage._region is not None for storage in dtypes)
    views = [each for each in gc.get_objects() if type(each) is View] if any_viewed else []
    for storage, dtype in dtypes.items():
        storage.advance(StorageVersion.of(tensors.detach(storage.version).cast(dtype)))
        storage.home, storage.writes_in_place, storage._region = None, False, None
        storage.note_rearranged()
    for view in views:
        if view.storage in dtypes:
            view.region = tensors.view_of(view.storage.region, view.region)
