"""The `TinyJit` decorator."""

from __future__ import annotations

import copy
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from loomgrad.errors import JitError, JitWarning
from loomgrad.pickling import loader, reduction
from loomgrad.plugin.trace import compiler_is_traced, emit
from loomgrad.runtime.collector import collecting_seldom
from loomgrad.runtime.device import engine_lock
from loomgrad.runtime.lru import LruCache
from loomgrad.settings import DYNAMIC, stamp
from loomgrad.tensor.jit.arguments import (
    MISMATCH,
    Arguments,
    call_settings,
    surroundings,
    tensors_in,
)
from loomgrad.tensor.jit.pure import Pure
from loomgrad.tensor.jit.reasons import Description, describe, difference
from loomgrad.tensor.jit.resizing import RESIZED, ResizedArguments
from loomgrad.tensor.storage.size_history import SizeHistory
from loomgrad.tensor.tracing import Hazard, active_trace
from loomgrad.uop.lines import Line, users_line

if TYPE_CHECKING:
    from loomgrad.plugin.kernels import Kernel
    from loomgrad.tensor.jit.variant import Variant

R = TypeVar("R")

_MOST_KEYS = 32
_MOST_VARIANTS = 4
_NEVER_REPEATS = 12  # calls in a row with new arguments
_REPLAYS_PER_RECORDING = 4  # that make up for its cost
_LONGEST_PAUSE = 1024


@dataclass
class _Entry:
    """The recordings for one key, which differ in their captured tensors or Python state."""

    variants: list[Variant] = field(default_factory=list)
    debt: float = 0
    """The recordings that replays have not yet made up for."""
    pause: float = 0
    """The calls to run plainly before recording again."""
    history: SizeHistory | None = None
    """For a key that leaves its sizes out, those that it has come with."""


@dataclass(frozen=True)
class Captured:
    """The recordings of a `TinyJit`."""

    _jit: TinyJit[Any]

    def free_intermediates(self) -> None:
        """Frees the temporaries that they keep. The next replay allocates its own again."""
        with engine_lock:
            self._jit._repeat = self._jit._repeat_stamp = None
            for entry in self._jit._entries.entries.values():
                for variant in entry.variants:
                    variant.recording.executable.free_temporaries()


@loader("jit")
class TinyJit(Generic[R]):
    """Makes a function of tensors replay its kernels. Each call gives what the function would.

    For each set of shapes, dtypes and Python arguments, the first call runs the function, the
    second records it, and later ones replay. It is recorded again when Python state that it read
    has changed. If it cannot be replayed, it is run at each call, and a `JitWarning` says why.

    >>> from loomgrad import Tensor
    >>> double = TinyJit(lambda x: x * 2)
    >>> [double(Tensor([n])).item() for n in range(4)]
    [0, 2, 4, 6]
    """

    def __init__(
        self,
        fxn: Callable[..., R] | None = None,
        captured: None = None,
        prune: bool = False,
        optimize: bool = False,
    ) -> None:
        self.fxn = fxn
        self._attribute = f"_jit_{id(self)}"
        self._is_method = self._has_warned = False
        self._owner: int | None = None  # tells a method's object from a shallow copy of it
        if fxn is not None:
            functools.update_wrapper(self, fxn, updated=())
        self.reset()

    def reset(self) -> None:
        """Forgets the recordings."""
        self.cnt = self._new_keys = 0
        self._entries: LruCache[Hashable, _Entry] = LruCache(_MOST_KEYS)
        self._latest: Variant | None = None
        self._repeat: Callable[[Sequence[Any]], Any] | None = None  # of the latest
        self._repeat_stamp: object = None  # of the settings under which that was last tried
        self._described: Description | None = None  # the call that was last recorded, if traced

    @property
    def jit_cache(self) -> list[Kernel]:
        """The kernels of the recording that ran last."""
        return [] if self._latest is None else self._latest.recording.executable.kernels

    @property
    def captured(self) -> Captured | None:
        """None until it has recorded."""
        has_recorded = any(each.variants for each in self._entries.entries.values())
        return Captured(self) if has_recorded else None

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = f"_{owner.__name__}_{name}_jit"

    def __get__(self, instance: object, owner: type | None = None) -> TinyJit[R]:
        """Each object gets its own recordings of a method, which go when it does."""
        if instance is None or self.fxn is None:
            return self
        own: dict[Any, TinyJit[R]] = vars(instance)
        if (bound := own.get(self._attribute)) is None or bound._owner != id(instance):
            # One that was copied or unpickled with its object has no guards on that object.
            bound = own[self._attribute] = TinyJit()
            bound.fxn, bound._owner = self.fxn.__get__(instance, owner), id(instance)
            bound._is_method = True
        return bound

    def __deepcopy__(self, memo: dict[int, Any]) -> TinyJit[R]:
        """A copy makes its own recordings."""
        twin: TinyJit[R] = TinyJit(None if self._is_method else copy.deepcopy(self.fxn, memo))
        twin._is_method = self._is_method
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """Keeps the recordings that hold now and their tensors, but not the function."""
        entries = self._entries.entries
        frozen = {key: [each.frozen() for each in entry.variants] for key, entry in entries.items()}
        kept = {key: found for key, each in frozen.items() if (found := list(filter(None, each)))}
        if not kept and not self._is_method:
            raise JitError(
                "a TinyJit can be pickled only once it has recorded for the present Python state,"
                " so call it twice; and only if it keeps state by `assign`, not by `self.h = ...`"
            )
        state = {"variants": kept, "is_method": self._is_method, "calls": self.cnt}
        return *reduction("jit"), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._is_method, self.cnt = state["is_method"], state["calls"]
        for key, variants in state["variants"].items():
            self._entries.put(key, _Entry(variants))
            for variant in variants:
                variant.recording.executable.mark_as_replay("an unpickled function")

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        repeat = self._repeat  # read once, since another thread may drop it
        if repeat is not None and not kwargs and active_trace.get() is None:
            result: R = repeat(args)
            if result is not MISMATCH:
                self.cnt += 1
                return result
        if self.fxn is None and not self.cnt and len(args) == 1 and callable(args[0]):
            return TinyJit(*args)  # type: ignore[return-value]  # written as @TinyJit(...)
        self.cnt += 1
        if active_trace.get() is not None or (self.fxn and not call_settings()[0]):
            return self._body()(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        key = arguments.key, surroundings()
        with engine_lock:
            entry = self._entries.get(key)
        if entry is not None and (result := self._replay(entry, arguments)) is not MISMATCH:
            return result
        may_resize = DYNAMIC.value and not (entry and entry.variants)
        if may_resize and (result := self._call_resized(args, kwargs, key)) is not MISMATCH:
            return result
        if entry is None:
            return self._first_call(key, arguments)
        self._new_keys = 0
        if entry.pause <= 0:
            return self._record(entry, arguments)
        if entry.pause < math.inf:
            failure = entry.variants[0].failure if entry.variants else None
            self._warn(failure or Hazard("depends on state that keeps changing", users_line()))
        entry.pause -= 1
        return self._run(arguments)

    def expect(self, *args: Any, **kwargs: Any) -> None:
        """Says that calls like this one will repeat, so that even the first of them is recorded."""
        key = Arguments(args, kwargs).key, surroundings()
        with engine_lock:
            if self._entries.get(key) is None:
                self._entries.put(key, _Entry())

    def _replay(self, entry: _Entry, arguments: Arguments) -> Any:
        for variant in entry.variants:
            if (result := variant.replay(arguments)) is not MISMATCH:
                self._new_keys, entry.debt = 0, max(entry.debt - 1 / _REPLAYS_PER_RECORDING, 0)
                if variant is not self._latest:
                    self._latest, self._repeat, self._repeat_stamp = variant, None, None
                elif self._repeat_stamp != stamp() and not entry.debt:
                    self._repeat, self._repeat_stamp = variant.repeater(arguments), stamp()
                return result
        return MISMATCH

    def _call_resized(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], exact_key: Hashable
    ) -> Any:
        """Serves a call by a recording with symbolic sizes, if others have had other sizes."""
        arguments = ResizedArguments(args, kwargs)
        if not (arguments.sizes and arguments.is_resizable):
            return MISMATCH
        with engine_lock:
            key = RESIZED, arguments.key, surroundings()
            entry = self._entries.get(key) or self._entries.put(key, _Entry())
            entry.history = entry.history or SizeHistory(arguments.sizes, arguments.offsets)
            is_wanted = entry.history.wants_symbols(arguments.sizes) or self.fxn is None
        if not is_wanted:
            if not entry.variants:
                return MISMATCH
            with engine_lock:
                own = self._entries.get(exact_key) or self._entries.put(exact_key, _Entry())
            exact = Arguments(args, kwargs)
            return MISMATCH if own.pause > 0 else self._record(own, exact)
        if (result := self._replay(entry, arguments)) is not MISMATCH or self.fxn is None:
            return result
        if entry.pause <= 0:
            return self._record(entry, arguments)
        entry.pause -= 1
        return MISMATCH

    def _first_call(self, key: Hashable, arguments: Arguments) -> R:
        with collecting_seldom():
            result = self._run(arguments)
        with engine_lock:
            self._entries.put(key, _Entry())
        self._new_keys += 1
        if self._new_keys == _NEVER_REPEATS:
            action = "gets shapes or Python arguments that never repeat (pass numbers as tensors)"
            self._warn(Hazard(action, users_line()))
        return result

    def _run(self, arguments: Arguments) -> R:
        result = self._body()(*arguments.args, **arguments.kwargs)
        if found := tensors_in(result):
            found[0].realize(*found[1:])
        return result

    def _record(self, entry: _Entry, arguments: Arguments) -> R:
        with engine_lock:  # a fork waits for it, or the child would find the import locked
            from loomgrad.tensor.jit.variant import record  # which loads the compiler

        result: R
        last = entry.variants[0] if entry.variants else None
        cause = self._cause_of_recording(last, arguments) if compiler_is_traced() else None
        with collecting_seldom():
            result, outcome = record(self._body(), arguments, entry.history, last)
        if cause is not None:
            from loomgrad.plugin.events import Recorded  # late, to keep the import quick

            obstacle = f"it {outcome.action}" if isinstance(outcome, Hazard) else None
            emit(Recorded(self._name, cause[0], cause[1] or users_line(), obstacle))
        entry.debt += 1
        if isinstance(outcome, Hazard):
            entry.pause = math.inf
            self._warn(outcome)
            return result
        if entry.debt > _MOST_VARIANTS - 1:
            entry.pause = min(4 ** (entry.debt - _MOST_VARIANTS + 2), _LONGEST_PAUSE)
            entry.debt = min(entry.debt, 2 * _MOST_VARIANTS)
        if outcome is not None:
            outcome.recording.executable.mark_as_replay(self._name)
            self._repeat = self._repeat_stamp = None
            self._latest, entry.variants = outcome, [outcome, *entry.variants[: _MOST_VARIANTS - 1]]
        return result

    def _cause_of_recording(
        self, last: Variant | None, arguments: Arguments
    ) -> tuple[str | None, Line | None]:
        """`last` is the newest recording for such arguments, and has just refused them."""
        before, self._described = self._described, describe(arguments)
        if last is not None:
            return last.miss or (last.recording.miss, None)
        if before is not None:
            return difference(before, self._described), None
        return None if self._latest is None else "its arguments or settings are new", None

    @property
    def _name(self) -> str:
        return getattr(self.fxn, "__name__", type(self.fxn).__name__)

    def _warn(self, hazard: Hazard) -> None:
        if not (self._has_warned or isinstance(self.fxn, Pure)):
            self._has_warned = True
            fact = f"TinyJit runs {self._name} at each call instead of replaying it"
            message = f"{fact}: it {hazard.action}"
            warnings.warn_explicit(message, JitWarning, *hazard.line[:2])

    def _body(self) -> Callable[..., R]:
        if self.fxn is None:
            raise JitError(
                "this TinyJit was unpickled without its function, so it can only replay: call it"
                " outside other TinyJits, with the shapes, dtypes and settings that it recorded"
            )
        return self.fxn
