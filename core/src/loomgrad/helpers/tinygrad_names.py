"""The further helpers that programs for tinygrad import."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from typing import Any, TypeVar

from loomgrad.runtime.disk_cache import kernel_folder
from loomgrad.settings import DEBUG

T = TypeVar("T")

CI = bool(os.environ.get("CI"))
OSX = sys.platform == "darwin"


def round_up(num: int, amt: int) -> int:
    """The least multiple of `amt` that is not under `num`.

    >>> round_up(5, 4)
    8
    """
    return (num + amt - 1) // amt * amt


def argfix(*x: Any) -> tuple[Any, ...]:
    """Arguments that came one by one, or as one sequence.

    >>> argfix(1, 2), argfix([1, 2])
    ((1, 2), (1, 2))
    """
    if not (x and isinstance(x[0], tuple | list)):
        return x
    if len(x) > 1:
        raise ValueError(f"give one sequence or separate values, not {x}")
    return tuple(x[0])


def dedup(x: Iterable[T]) -> list[T]:
    """The first of each set of equal items, in order.

    >>> dedup([2, 1, 2])
    [2, 1]
    """
    return list(dict.fromkeys(x))


def temp(x: str) -> str:
    """The path of that name in the folder for temporary files."""
    return os.path.join(tempfile.gettempdir(), x)


def diskcache_clear() -> None:
    """Deletes the compiled kernels and schedules on disk. Downloads are kept."""
    shutil.rmtree(kernel_folder(), ignore_errors=True)  # another process may be writing there


def profile_marker(name: str, color: str = "gray") -> None:
    """Prints `name` among the kernels' timings, where `DEBUG` shows those."""
    if DEBUG >= 2:
        print(f"--- {name}")
