"""The decorator."""

from __future__ import annotations

import copy
import functools
import pickle
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from loomgrad import settings
from loomgrad.device import Device, engine_lock
from loomgrad.dtype import dtypes
from loomgrad.engine.recent import Recent
from loomgrad.errors import JitError
from loomgrad.jit.arguments import Arguments, tensors_in
from loomgrad.plugin.hooks import API_VERSION
from loomgrad.tensor.tracing import active_trace

if TYPE_CHECKING:
    from loomgrad.jit.recording import Recording
    from loomgrad.jit.shortcut import Shortcut
    from loomgrad.records.kernels import Kernel

R = TypeVar("R")

FORMAT_VERSION = 1  # of pickles, which also hold nodes and so depend on API_VERSION
_KEYED = (settings.TRAINING, settings.DEFAULT_FLOAT, *settings.COMPILATION)
_MOST_KEYS = 32
_MOST_VARIANTS = 4  # recordings of one key, which differ in their captured tensors


class TinyJit(Generic[R]):
    """Makes a function of tensors replay its kernels.

    For each set of shapes, dtypes and Python arguments, the first call runs the function, the
    second records it, and later ones replay. Tensors that it uses are read at their current
    values, and its writes, gradients and random draws happen again. Other Python state is frozen.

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
        self._is_method = False
        self._owner: int | None = None  # tells a method's object from a shallow copy of it
        if fxn is not None:
            functools.update_wrapper(self, fxn, updated=())
        self.reset()

    def reset(self) -> None:
        """Forgets the recordings."""
        self.cnt = 0
        self._recordings: Recent[Hashable, list[Recording]] = Recent(_MOST_KEYS)
        self._latest: Recording | None = None
        self._shortcut: Shortcut | None = None  # of the latest

    @property
    def jit_cache(self) -> list[Kernel]:
        """The kernels of the recording that ran last."""
        return [] if self._latest is None else self._latest.kernels

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = f"_{owner.__name__}_{name}_jit"

    def __get__(self, instance: object, owner: type | None = None) -> TinyJit[R]:
        """Each object gets its own recordings of a method, which go when it does."""
        if instance is None or self.fxn is None:
            return self
        own: dict[Any, TinyJit[R]] = vars(instance)
        if (bound := own.get(self._attribute)) is None or bound._owner not in (None, id(instance)):
            bound = own[self._attribute] = TinyJit()
        if bound.fxn is None:
            bound.fxn, bound._owner = self.fxn.__get__(instance, owner), id(instance)
            bound._is_method = True
        return bound

    def __deepcopy__(self, memo: dict[int, Any]) -> TinyJit[R]:
        """A copy makes its own recordings."""
        twin: TinyJit[R] = TinyJit(None if self._is_method else copy.deepcopy(self.fxn, memo))
        twin._is_method = self._is_method
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """Keeps the recordings and the tensors that they use, but not the function."""
        entries = {key: each for key, each in self._recordings.entries.items() if each}
        if not entries and not self._is_method:
            raise JitError("a TinyJit can be pickled only once it has recorded: call it twice")
        state = {"_restored": entries, "_is_method": self._is_method, "cnt": self.cnt}
        return _unpickled, (FORMAT_VERSION, API_VERSION), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._recordings.entries.update(state.pop("_restored"))
        vars(self).update(state)

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        shortcut = self._shortcut  # read once, since another thread may drop it
        if shortcut is not None and not kwargs and active_trace.get() is None:
            result: R = shortcut.replay(args)
            if result is not None:
                self.cnt += 1
                return result
        if self.fxn is None and not self.cnt and len(args) == 1 and callable(args[0]):
            return TinyJit(*args)  # type: ignore[return-value]  # written as @TinyJit(...)
        self.cnt += 1
        if active_trace.get() is not None or (self.fxn and not settings.JIT.value):
            return self._body()(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        key = arguments.key, _surroundings()
        with engine_lock:
            recordings = self._recordings.get(key)
        self._shortcut = None
        if recordings is None:
            result = self._body()(*args, **kwargs)
            if found := tensors_in(result):
                found[0].realize(*found[1:])
            with engine_lock:
                self._recordings.put(key, [])
            return result
        for recording in tuple(recordings):
            if (cells := recording.match(arguments)) is not None:
                if recording is self._latest:  # one that a lazy argument missed still holds
                    holds = shortcut is not None and shortcut.stamp == settings.stamp()
                    self._shortcut = shortcut if holds else recording.shortcut(cells, arguments)
                self._latest, result = recording, recording.replay(cells, arguments)
                return result
        from loomgrad.jit.recording import record  # which loads the compiler

        recording, result = record(self._body(), arguments)
        self._latest, recordings[:] = recording, [recording, *recordings[: _MOST_VARIANTS - 1]]
        return result

    def _body(self) -> Callable[..., R]:
        if self.fxn is None:
            raise JitError(
                "this TinyJit was unpickled without its function, so it can only replay: call it"
                " outside other TinyJits, with the shapes, dtypes and settings that it recorded"
            )
        return self.fxn


def _unpickled(*versions: int) -> TinyJit[Any]:
    if versions != (FORMAT_VERSION, API_VERSION):
        raise pickle.UnpicklingError(
            f"this TinyJit was pickled in format {versions}, and this loomgrad reads"
            f" {FORMAT_VERSION, API_VERSION}: record it again"
        )
    return TinyJit()


def _surroundings() -> tuple[object, ...]:
    """The settings that change what a function computes."""
    return Device.canonicalize(None), dtypes.default_int, *settings.values_of(_KEYED)
