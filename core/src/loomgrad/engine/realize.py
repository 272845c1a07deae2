"""Computes versions, and keeps every other live tensor's value as it was."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

from loomgrad.device import engine_lock
from loomgrad.engine.checks import PendingChecks, pending_checks
from loomgrad.engine.interrupts import Uninterrupted
from loomgrad.engine.lineage import forget_history
from loomgrad.engine.outline import Outline, needed_sources
from loomgrad.engine.plans import plan
from loomgrad.engine.shards import Sharding, Storage, allocate_run
from loomgrad.engine.storage import Cell, Place, Version, View
from loomgrad.engine.value_ranges import range_of
from loomgrad.uop.node import UOp, toposort
from loomgrad.uop.op import MOVEMENT, Ops
from loomgrad.uop.shapes import capacity

_WORTH_KEEPING = 1 << 30  # the most bytes that are stored unasked
_SMALL_CELL = 1 << 20
_DEEPEST_HISTORY = 8
_buffer_of, _checks_of, _depth_of, _was_seen = map(
    attrgetter, ("buffer", "checks", "depth", "seen")
)


def version_to_realize(place: Place) -> Version:
    """A view's whole cell is computed, unless the view is a small part of a large lazy value."""
    cell = place.cell
    if (
        isinstance(place, View)
        and cell.version.buffer is None
        and cell.home is None
        and capacity(cell.shape) > max(4 * capacity(place.shape), _SMALL_CELL)
    ):
        place.kept = place.read()
        return place.kept
    return cell.version


def realize(versions: Iterable[Version]) -> None:
    with engine_lock:
        outputs = [version for version in dict.fromkeys(versions) if version.buffer is None]
        if not outputs:
            return
        asked = len(outputs)
        outline, into = outline_with_writes(outputs)
        executable, scalars = plan(outline, outputs, into)
        given = list(map(_buffer_of, outline.inputs))
        depth = 1 + max([0, *map(_depth_of, outline.inputs)])
        shardings = map(Sharding.of, outputs) if outline.sharded else None
        buffers, results = allocate_run(executable.allocate, given, executable.outputs, shardings)
        replaced = [weakref.ref(outline.inputs[slot]) for slot in into if slot is not None]
        _mark_seen(outline.passed)
        if outline.flags or any(map(_checks_of, outline.inputs)):
            _note_checks(outline, outputs, results)
        del outline  # it must not count as a reader of what is replaced
        if not replaced:
            executable.run(buffers, scalars)
            _settle(outputs, results, asked, depth)
            return
        with Uninterrupted():
            _settle(outputs, results, asked, depth)
            overwrite(replaced, outputs, lambda: executable.run(buffers, scalars))


def _note_checks(outline: Outline, outputs: list[Version], results: list[Storage]) -> None:
    """Tells each output which flags, and which inputs that have some, it depends on."""
    stored = dict(zip(outline.flags, results[len(results) - len(outline.flags) :], strict=True))
    reached: dict[UOp, frozenset[UOp]] = {
        node: frozenset([node]) for node in (*stored, *filter(_checks_of, outline.inputs))
    }
    for node in outline.numbers:
        for source in needed_sources(node):
            if (found := reached.get(source)) is not None:
                reached[node] = reached[node] | found if node in reached else found

    @functools.cache
    def checks(sources: frozenset[UOp]) -> PendingChecks | None:
        flags = [(stored[flag], outline.flags[flag]) for flag in stored if flag in sources]
        return pending_checks(flags, [each for each in sources if isinstance(each, Version)])

    for output in outputs:
        output.checks = checks(reached.get(output, frozenset()))


def outline_with_writes(outputs: list[Version]) -> tuple[Outline, list[int | None]]:
    """Extends `outputs` with what should be computed along with them, and last with the flags.

    Also says, for each, which input's buffer it must be written into.
    """
    outline, listed, checked = Outline(), set(outputs), 0
    outline.add(outputs)
    while checked < len(outline.passed):
        passed = outline.passed[checked]
        writes = passed.generation or passed.companions
        for written in _pending_writes_behind(passed) if writes else ():
            if written not in listed:
                listed.add(written)
                outputs.append(written)
                outline.add([written])
        checked += 1
    if any(map(_was_seen, outline.passed)):
        outputs += [version for version in _met_again(outputs) if version not in listed]
    if outline.flags:
        outputs += outline.add_flags()
    homes = list(map(_home_to_overwrite, outputs))
    if homes.count(None) == len(homes):
        return outline, [None] * len(homes)
    outline.add(home for home in homes if home is not None)
    slots = {version: slot for slot, version in enumerate(outline.inputs)}
    return outline, [None if home is None else slots[home] for home in homes]


def _pending_writes_behind(version: Version) -> Iterator[Version]:
    """If `version` is a pending write, its cell's last one, so that none is done twice."""
    cell = version.place and version.place()
    if (
        isinstance(cell, Cell)
        and cell.home is not None
        and version.generation > cell.home.generation
    ):
        yield cell.version
    for reference in version.companions:
        value = companion.version if isinstance(companion := reference(), Cell) else companion
        if value is not None and value.buffer is None:
            yield value


def _home_to_overwrite(version: Version) -> Version | None:
    cell = version.holder
    return cell.home if isinstance(cell, Cell) and (cell.partly_written or cell.exported) else None


def _met_again(outputs: list[Version]) -> list[Version]:
    """Values that are being computed a second time. Keeping them stops lazy chains from growing."""
    again, asked = [], set(outputs)

    def sources(node: UOp) -> tuple[UOp, ...]:
        if not isinstance(node, Version):
            return node.src[:1] if node.op is Ops.CUSTOM_GRADIENT else node.src
        if node.buffer is not None or (node.seen and node in asked):
            return ()
        if node.seen and _is_worth_keeping(node):
            again.append(node)
            return ()
        return node.src

    toposort(outputs, sources=sources)
    return again


def _is_worth_keeping(version: Version) -> bool:
    """Views, copies and constants are not: they cost nothing to make again."""
    work = version.src[0]
    while work.op in MOVEMENT or work.op is Ops.DETACH:
        work = work.src[0]
    if work.op is Ops.BUFFER or (work.op is Ops.COPY and not work.src[0].src):
        return False
    count = capacity(version.shape)
    return count <= 2 * capacity(work.shape) and count * version.dtype.itemsize <= _WORTH_KEEPING


def _mark_seen(versions: list[Version]) -> None:
    for version in versions:
        version.seen = True


def _settle(outputs: list[Version], buffers: list[Storage], asked: int, depth: int) -> None:
    """Values that were stored unasked keep their history, since a gradient may yet need it."""
    finished = []
    for position, (version, buffer) in enumerate(zip(outputs, buffers, strict=True)):
        if version.dtype.is_int and 0 not in version.shape:
            version.value_range = range_of(version)
        version.buffer = buffer
        if isinstance(cell := version.holder, Cell):
            cell.home, cell.partly_written = None, False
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
    replaced: Sequence[weakref.ref[Version]],
    results: Sequence[Version],
    run: Callable[[], None],
    fatal: type[BaseException] = BaseException,
) -> None:
    """Runs writes in place. Each replaced version that can still be read gets a copy first.

    With no room for the copies, the old versions are lost; after a `fatal` error, the results.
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


def _lose(versions: Iterable[Version]) -> None:
    """Makes reading these an error, rather than a wrong answer."""
    for version in versions:
        version.buffer, version.src = None, ()
