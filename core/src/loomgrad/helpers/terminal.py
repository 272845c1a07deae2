"""Timings, progress bars and colours."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from contextlib import ContextDecorator
from typing import TYPE_CHECKING, Any, Self, TypeVar

if TYPE_CHECKING:
    from tqdm import tqdm as progress_bar

T = TypeVar("T")

_COLORS = ("black", "red", "green", "yellow", "blue", "magenta", "cyan", "white")


class Timing(ContextDecorator):
    """Prints how long a block took, then what `on_exit` makes of that in nanoseconds.

    >>> with Timing("nothing: "):
    ...     pass
    nothing: ... ms
    """

    def __init__(
        self, prefix: str = "", on_exit: Callable[[int], str] | None = None, enabled: bool = True
    ) -> None:
        self.prefix, self.on_exit, self.enabled = prefix, on_exit, enabled

    def __enter__(self) -> Self:
        self._start = time.perf_counter_ns()
        return self

    def __exit__(self, *exception: object) -> None:
        self.et = time.perf_counter_ns() - self._start
        if self.enabled:
            extra = self.on_exit(self.et) if self.on_exit else ""
            print(f"{self.prefix}{self.et / 1e6:6.2f} ms{extra}")


class Profiling(ContextDecorator):
    """Profiles a block's Python, and prints the top `frac` of its functions by `sort`.

    `fn` is a file for the full statistics, and `ts` scales the times.
    """

    def __init__(
        self,
        enabled: bool = True,
        sort: str = "cumtime",
        frac: float = 0.2,
        fn: str | os.PathLike[str] | None = None,
        ts: float = 1,
    ) -> None:
        self.enabled, self.sort, self.frac, self.fn, self.ts = enabled, sort, frac, fn, ts

    def __enter__(self) -> Self:
        if self.enabled:
            import cProfile

            self._profile = cProfile.Profile(time.perf_counter_ns, 1e-9 * self.ts)
            self._profile.enable()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.enabled:
            self._profile.disable()
            import pstats

            if self.fn is not None:
                self._profile.dump_stats(os.fspath(self.fn))
            pstats.Stats(self._profile).strip_dirs().sort_stats(self.sort).print_stats(self.frac)


def tqdm(
    iterable: Iterable[T] | None = None,
    desc: str = "",
    disable: bool | None = False,
    unit: str = "it",
    unit_scale: bool = False,
    total: float | None = None,
    rate: float = 100,
    **options: Any,
) -> progress_bar[T]:
    """A progress bar of the tqdm package, redrawn at most `rate` times a second.

    >>> list(tqdm("ab", disable=True))
    ['a', 'b']
    """
    from tqdm import tqdm as progress_bar

    options |= {"disable": disable, "unit": unit, "unit_scale": unit_scale, "total": total}
    bar: Any = progress_bar(iterable, desc, mininterval=1 / rate, **options)
    return bar  # type: ignore[no-any-return]


def trange(n: int, **kw: Any) -> progress_bar[int]:
    """`tqdm(range(n))`."""
    return tqdm(range(n), **kw)


def colored(st: str, color: str | None, background: bool = False) -> str:
    """`st` in a terminal colour, which is bright if its name is in capitals.

    >>> colored("stop", "red")
    '\\x1b[31mstop\\x1b[0m'
    """
    if color is None:
        return st
    if color.lower() not in _COLORS:
        raise ValueError(f"unknown colour {color!r}: expected one of {', '.join(_COLORS)}")
    code = 30 + _COLORS.index(color.lower()) + 10 * background + 60 * color.isupper()
    return f"\x1b[{code}m{st}\x1b[0m"
