"""What the scheduler makes of a graph. Buffers and scalars are named by their slots."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from loomgrad.records.kernels import Kernel


class Allocation(NamedTuple):
    """A buffer of its own, or the bytes at an offset `within` an earlier slot."""

    device: str
    nbytes: int
    within: tuple[int, int] | None = None


class Launch(NamedTuple):
    """Runs a kernel. `buffers` and `scalars` line up with its `buffers` and `variables`."""

    kernel: Kernel
    device: str
    buffers: tuple[int, ...]
    scalars: tuple[int, ...]


class Copy(NamedTuple):
    """Copies bytes from the second buffer to the first, on one device or between two."""

    buffers: tuple[int, ...]
    nbytes: int


class Invoke(NamedTuple):
    """Has a plugin's function fill the first buffer from the others, which use `sizes` bytes."""

    name: str
    function: Callable[..., None]
    buffers: tuple[int, ...]
    sizes: tuple[int, ...]


Step: TypeAlias = Launch | Copy | Invoke


@dataclass(frozen=True)
class Schedule:
    """Steps in running order. The first `inputs` buffers are given; the rest are allocated.

    Each temporary has a buffer of its own, until the kernels are built and memory is planned.
    """

    buffers: tuple[Allocation, ...]
    inputs: int
    outputs: tuple[int, ...]
    steps: tuple[Step, ...]
