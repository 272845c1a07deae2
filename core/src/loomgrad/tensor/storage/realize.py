"""Realizes storage versions, without changing the value of any other live tensor."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

from loomgrad.runtime.interrupts import Uninterrupted
from loomgrad.runtime.shards import AnyBuffer
from loomgrad.settings import DEBUG_NANS
from loomgrad.tensor.storage.checks import PendingChecks, pending_checks
from loomgrad.tensor.storage.deferred import deferred_of
from loomgrad.tensor.storage.executables import executable_for, with_executables
from loomgrad.tensor.storage.graph_key import GraphKey, needed_sources
from loomgrad.tensor.storage.nans import refuse_nans
from loomgrad.tensor.storage.provenance import forget_history
from loomgrad.tensor.storage.value_ranges import range_of
from loomgrad.tensor.storage.versions import Storage, StorageOrView, StorageVersion, View
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import MOVEMENT, Ops
from loomgrad.uop.shapes import count_hint

_WORTH_KEEPING = 1 << 30  # the most bytes of an intermediate that is materialized unasked
_SMALL_STORAGE = 1 << 20
_DEEPEST_HISTORY = 8
_buffer_of, _checks_of, _depth_of, _was_seen = map(
    attrgetter, ("buffer", "checks", "depth", "seen")
)


def version_to_realize(impl: StorageOrView) -> StorageVersion:
    """A view's whole storage is computed, unless the view is a small part of a large lazy value."""
    storage = impl.storage
    if (
        isinstance(impl, View)
        and storage.version.buffer is None
        and storage.home is None
        and count_hint(storage.shape) > max(4 * count_hint(impl.shape), _SMALL_STORAGE)
    ):
        impl.kept = impl.read()
        return impl.kept
    return storage.version


def realize(versions: Iterable[StorageVersion]) -> None:
    versions = dict.fromkeys(versions)
    if DEBUG_NANS.value:
        refuse_nans([*versions, *_writes_under(versions)])
    with_executables(_realize, versions)


def _writes_under(versions: Iterable[StorageVersion]) -> list[StorageVersion]:
    nodes = toposort(versions, sources=needed_sources)
    return [
        x
        for each in nodes
        if isinstance(each, StorageVersion)
        for x in _pending_writes_behind(each)
    ]


def _realize(versions: Iterable[StorageVersion]) -> None:
    outputs = [version for version in versions if version.buffer is None]
    if not (asked := len(outputs)):
        return
    key, donated = key_with_writes(outputs)
    executable, scalars = executable_for(key, outputs, donated)
    depth = 1 + max([0, *map(_depth_of, key.inputs)])
    buffers, results = executable.allocate(list(map(_buffer_of, key.inputs)), scalars)
    replaced = [weakref.ref(key.inputs[slot]) for slot in donated.values()]
    _mark_seen(key.passed)
    if key.flags or any(map(_checks_of, key.inputs)):
        _note_checks(key, outputs, results)
    del key  # it must not count as a reader of what is replaced
    if not replaced:
        executable.launch(buffers, scalars)
        _settle(outputs, results, asked, depth)
        return
    with Uninterrupted():
        _settle(outputs, results, asked, depth)
        overwrite(replaced, outputs, lambda: executable.launch(buffers, scalars))


def _note_checks(key: GraphKey, outputs: list[StorageVersion], results: list[AnyBuffer]) -> None:
    """Tells each output which flags, and which inputs that have some, it depends on."""
    stored = dict(zip(key.flags, results[len(results) - len(key.flags) :], strict=True))
    reached: dict[UOp, frozenset[UOp]] = {
        node: frozenset([node]) for node in (*stored, *filter(_checks_of, key.inputs))
    }
    for node in key.numbers:
        for source in needed_sources(node):
            if (found := reached.get(source)) is not None:
                reached[node] = reached[node] | found if node in reached else found

    @functools.cache
    def checks(sources: frozenset[UOp]) -> PendingChecks | None:
        flags = [(stored[flag], key.flags[flag]) for flag in stored if flag in sources]
        return pending_checks(flags, [each for each in sources if isinstance(each, StorageVersion)])

    for output in outputs:
        output.checks = checks(reached.get(output, frozenset()))


def key_with_writes(outputs: list[StorageVersion]) -> tuple[GraphKey, dict[int, int]]:
    """Adds pending writes, reused intermediates and flags to `outputs`, and gives their key.

    Also gives the `donated` of `compile`: the inputs whose buffers they must be written into.
    """
    key, listed, checked = GraphKey(), set(outputs), 0
    key.add(outputs)
    while checked < len(key.passed):
        passed = key.passed[checked]
        writes = passed.generation or passed.companions
        for written in _pending_writes_behind(passed) if writes else ():
            if written not in listed:
                listed.add(written)
                outputs.append(written)
                key.add([written])
        checked += 1
    if any(map(_was_seen, key.passed)):
        outputs += [version for version in _met_again(outputs) if version not in listed]
    if key.flags:
        outputs += key.add_flags()
    homes = list(map(_home_to_overwrite, outputs))
    if homes.count(None) == len(homes):
        return key, {}
    key.add(home for home in homes if home is not None)
    slots = {version: slot for slot, version in enumerate(key.inputs)}
    return key, {at: slots[home] for at, home in enumerate(homes) if home is not None}


def _pending_writes_behind(version: StorageVersion) -> Iterator[StorageVersion]:
    """What to realize with `version`: its storage's last pending write, and its companions."""
    storage = version.impl and version.impl()
    if (
        isinstance(storage, Storage)
        and storage.home is not None
        and version.generation > storage.home.generation
    ):
        yield storage.version
    for reference in version.companions:
        value = companion.version if isinstance(companion := reference(), Storage) else companion
        if value is not None and value.buffer is None:
            yield value


def _home_to_overwrite(version: StorageVersion) -> StorageVersion | None:
    storage = version.holder
    return (
        storage.home
        if isinstance(storage, Storage) and (storage.writes_in_place or storage.exported)
        else None
    )


def _met_again(outputs: list[StorageVersion]) -> list[StorageVersion]:
    """Intermediates needed a second time. Materializing them stops lazy chains from growing."""
    again, asked = [], set(outputs)

    def sources(node: UOp) -> tuple[UOp, ...]:
        if not isinstance(node, StorageVersion):
            if operation := deferred_of(node):
                return tuple(operation.reads(node))
            return node.src[:1] if node.op is Ops.CUSTOM_GRADIENT else node.src
        if node.buffer is not None or (node.seen and node in asked):
            return ()
        if node.seen and _is_worth_keeping(node):
            again.append(node)
            return ()
        return node.src

    toposort(outputs, sources=sources)
    return again


def _is_worth_keeping(version: StorageVersion) -> bool:
    """Whether to materialize it. Views, copies and constants are free to rematerialize."""
    work = version.src[0]
    while work.op in MOVEMENT or work.op is Ops.DETACH:
        work = work.src[0]
    if work.op is Ops.BUFFER or (work.op is Ops.COPY and not work.src[0].src):
        return False
    if (work.src[0] if work.op is Ops.CUSTOM_GRADIENT else work).op is Ops.CALL:
        return False  # a sharded weight, gathered
    count = count_hint(version.shape)
    return count <= 2 * count_hint(work.shape) and count * version.dtype.itemsize <= _WORTH_KEEPING


def _mark_seen(versions: list[StorageVersion]) -> None:
    for version in versions:
        version.seen = True


def _settle(
    outputs: list[StorageVersion], buffers: list[AnyBuffer], asked: int, depth: int
) -> None:
    """Gives outputs their buffers and drops their history, unless a gradient may yet need it."""
    finished = []
    for position, (version, buffer) in enumerate(zip(outputs, buffers, strict=True)):
        if version.dtype.is_int and 0 not in version.shape:
            version.value_range = range_of(version)
        version.buffer = buffer
        if isinstance(storage := version.holder, Storage):
            storage.home, storage.writes_in_place = None, False
        unasked = position >= asked and not version.generation and version.dtype.is_float
        if (
            unasked
            and not (version.is_released and version.is_stepped)
            and depth <= _DEEPEST_HISTORY
        ):
            version.depth = depth
        elif not version.keeps_history:
            finished.append(version)
    forget_history(finished)


def overwrite(
    replaced: Sequence[weakref.ref[StorageVersion]],
    results: Sequence[StorageVersion],
    run: Callable[[], None],
    fatal: type[BaseException] = BaseException,
) -> None:
    """Runs writes in place. Each replaced version that can still be read gets a copy first.

    If the copies run out of memory, the old versions are invalidated; after a `fatal` error, the
    results are.
    """
    old = [version for reference in replaced if (version := reference()) is not None]
    try:
        while old:
            old[-1].buffer = old[-1].buffer and old[-1].buffer.clone()
            old.pop()
    finally:
        _lose(old)
        try:
            run()
        except fatal:
            _lose(results)
            raise


def _lose(versions: Iterable[StorageVersion]) -> None:
    """Invalidates these versions, so that reading them is an error and not a wrong answer."""
    for version in versions:
        version.buffer, version.src = None, ()
