"""The cache of executables: a graph of a known structure is not compiled again.

The compiler is imported when it is first needed, which keeps `import loomgrad` quick.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from loomgrad.dtype import Scalar
from loomgrad.runtime.device import engine_lock
from loomgrad.runtime.lru import LruCache
from loomgrad.settings import BEAM, DYNAMIC, VIZ, Context, cached, compilation_key
from loomgrad.tensor.storage.graph_key import GraphKey
from loomgrad.tensor.storage.resizing import Resizing, SizeFree
from loomgrad.uop.graph import UOp

if TYPE_CHECKING:
    from loomgrad.runtime.executable import Executable

T = TypeVar("T")

_EXACT_VARIANTS = 2  # sets of literals that are specialized, before those that differ are arguments
_MANY_LITERALS = 200  # past this many distinct ones, all are arguments, so that kernels repeat
_MOST_RESIZABLE = 4


@dataclass
class _Family:
    """The executables for graphs that differ only in their literals."""

    exact: dict[tuple[object, ...], Executable] = field(default_factory=dict)
    general: Executable | None = None
    varying: Sequence[int] = ()
    """The literals that are launch arguments of `general`."""

    def add(self, literals: tuple[object, ...], varying: Sequence[int], made: Executable) -> None:
        if varying:
            self.general, self.varying = made, varying
            return
        if len(self.exact) > _EXACT_VARIANTS:  # recordings ask for more, and the latest is kept
            self.exact.popitem()
        self.exact[literals] = made


class _NotCompiledError(Exception):
    def __init__(
        self,
        graph: tuple[list[UOp], list[UOp], list[UOp]],
        donated: Mapping[int, int],
        constants: tuple[int, ...],
        add: Callable[[Executable], None],
    ) -> None:
        from loomgrad.runtime.compiler import compile

        outputs, inputs, variables = graph
        options: dict[str, Any] = {
            "variables": variables,
            "donated": donated,
            "constants": constants,
        }
        self.job = functools.partial(compile, outputs, inputs, **options), add, BEAM.value


_families: LruCache[object, _Family] = LruCache(512)
_resizings: LruCache[object, Resizing] = LruCache(256)


def forget_sizes() -> None:
    """Forgets the sizes that graphs have come with, so that the next are compiled as they are."""
    with engine_lock:
        _resizings.entries.clear()


def clear_caches() -> None:
    """Forgets the executables and kernels in memory, so that their events are emitted again."""
    from loomgrad.runtime.kernel_cache import forget_kernels

    with engine_lock:
        _families.entries.clear()
    forget_sizes()
    forget_kernels()


def with_executables(attempt: Callable[..., T], *arguments: Any) -> T:
    """Calls `attempt` under `engine_lock`. It must change nothing before its `executable_for`.

    If that finds none, one is compiled with the lock free, so that other threads' launches go on,
    and `attempt` is called again.
    """
    while True:
        with engine_lock:
            try:
                return attempt(*arguments)
            except _NotCompiledError as missing:
                compile, add, beam = missing.job
        with Context(BEAM=beam):
            made = compile()
        with engine_lock:
            add(made)


def executable_for(
    key: GraphKey,
    outputs: Sequence[UOp],
    donated: Mapping[int, int],
    exact: bool = False,
    constants: tuple[int, ...] = (),
) -> tuple[Executable, list[Scalar]]:
    """The executable for a graph, and its launch arguments. Call it in `with_executables`.

    `exact` asks for one with this graph's own literals built in, as suits a recording.
    """
    options, is_traced = _options()
    found = _find(key, outputs, donated, exact, constants, options)
    return (found[0].written_at(key.lines()), found[1]) if is_traced else found


@cached
def _options() -> tuple[object, bool]:
    return compilation_key(), VIZ.value > 0


def _find(
    key: GraphKey,
    outputs: Sequence[UOp],
    donated: Mapping[int, int],
    exact: bool,
    constants: tuple[int, ...],
    options: object,
) -> tuple[Executable, list[Scalar]]:
    numbers = map(key.numbers.__getitem__, outputs)
    whole = tuple(key.entries), *numbers, *donated.items(), constants, options
    family, literals = _families.get(whole) or _Family(), tuple(key.literals)
    if (executable := family.exact.get(literals)) is not None:
        return executable, key.scalars(())
    varying: Sequence[int] = range(len(literals))
    if len(literals) <= _MANY_LITERALS or len(set(literals)) <= _MANY_LITERALS:
        others = () if exact or len(family.exact) < _EXACT_VARIANTS else family.exact
        varying = [at for at in varying if any(old[at] != literals[at] for old in others)]
    if varying and family.general is not None and set(varying).issubset(family.varying):
        return family.general, key.scalars(family.varying)
    may_resize = not exact and not key.sharded and DYNAMIC.value
    if may_resize and (found := _resized(key, outputs, donated, whole[1:])):
        return found
    varying = varying and sorted({*varying, *family.varying})
    add = functools.partial(_families.put(whole, family).add, literals, varying)
    raise _NotCompiledError(key.graph(outputs, varying), donated, constants, add)


def _resized(
    key: GraphKey, outputs: Sequence[UOp], donated: Mapping[int, int], rest: object
) -> tuple[Executable, list[Scalar]] | None:
    """An executable with symbolic sizes, if this graph has come before with other sizes."""
    free = SizeFree(key)
    known = _resizings.get(whole := (free.structure, rest)) or _resizings.put(whole, Resizing(free))
    if not known.history.wants_symbols(free.sizes):
        return None
    for resizable, executable in known.made:
        if (scalars := resizable.scalars(key, free)) is not None:
            return executable, scalars
    resizable, graph = known.generalize(free, outputs)
    assert resizable.scalars(key, free) is not None

    def add(made: Executable) -> None:
        known.made = [*known.made[1 - _MOST_RESIZABLE :], (resizable, made)]

    raise _NotCompiledError(graph, donated, (), add)
