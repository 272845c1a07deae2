"""The decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from loomgrad import settings
from loomgrad.dtype import dtypes
from loomgrad.engine.recent import Recent
from loomgrad.jit.arguments import Arguments, map_leaves
from loomgrad.jit.recording import Recording, record
from loomgrad.records.kernels import Kernel
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.tracing import active_trace

R = TypeVar("R")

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
        if fxn is not None:
            functools.update_wrapper(self, fxn, updated=())
        self.reset()

    def reset(self) -> None:
        """Forgets the recordings."""
        self.cnt = 0
        self._recordings: Recent[Hashable, list[Recording]] = Recent(_MOST_KEYS)
        self._latest: Recording | None = None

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
        if self._attribute not in own:
            own[self._attribute] = TinyJit(self.fxn.__get__(instance, owner))
        return own[self._attribute]

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        if self.fxn is None:  # written as @TinyJit(...)
            return TinyJit(*args)  # type: ignore[return-value]
        self.cnt += 1
        if not settings.JIT.value or active_trace.get() is not None:
            return self.fxn(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        key = arguments.key, _surroundings()
        recordings = self._recordings.get(key)
        if recordings is None:
            first = self.fxn(*args, **kwargs)
            _realize_all(first)
            self._recordings.put(key, [])
            return first
        result: R
        for recording in recordings:
            if (cells := recording.match(arguments.tensors)) is not None:
                self._latest, result = recording, recording.replay(cells, arguments)
                return result
        self._latest, result = record(self.fxn, arguments)
        recordings[:] = [self._latest, *recordings[: _MOST_VARIANTS - 1]]
        return result


def _realize_all(result: object) -> None:
    found: list[Any] = []
    map_leaves(result, lambda leaf: found.append(leaf) if isinstance(leaf, TensorBase) else None)
    if found:
        found[0].realize(*found[1:])


def _surroundings() -> tuple[object, ...]:
    """The settings that change what a function computes."""
    defaults = settings.DEVICE.value, settings.DEFAULT_FLOAT.value, dtypes.default_int
    return settings.TRAINING.value, *defaults, *settings.compilation_key()
