"""The scheduler's result: a list of steps. Buffers and scalars are named by their slots."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from loomgrad.dtype import Scalar
from loomgrad.pickling import pickled_as
from loomgrad.uop.args import Size, Var

if TYPE_CHECKING:
    from loomgrad.plugin.kernels import Kernel


@pickled_as("allocation")
class Allocation(NamedTuple):
    """A buffer. Its size may depend on the schedule's variables."""

    device: str
    nbytes: Size


@pickled_as("launch")
class Launch(NamedTuple):
    """Runs a kernel. `buffers` and `scalars` line up with its `buffers` and `variables`."""

    kernel: Kernel
    device: str
    buffers: tuple[int, ...]
    scalars: tuple[int, ...]


@pickled_as("copy")
class Copy(NamedTuple):
    """Copies bytes from the second buffer to the first, on one device or between two."""

    buffers: tuple[int, ...]
    nbytes: Size


@pickled_as("invoke")
class Invoke(NamedTuple):
    """Has a plugin's function fill the first buffer from the others, which use `sizes` bytes."""

    name: str
    function: Callable[..., None]
    buffers: tuple[int, ...]
    sizes: tuple[int, ...]


@pickled_as("for loop")
class ForLoop(NamedTuple):
    """Runs a schedule `length` times. `buffers` line up with its inputs, which it writes in place.

    Its variables are those of the outer schedule, then the length and the number of the step.
    """

    body: Schedule
    length: Size
    reverse: bool
    buffers: tuple[int, ...]
    captured: tuple[tuple[int, bool], ...]
    """The inputs that no step changes, and whether each is a constant of the outer schedule too."""


Step: TypeAlias = Launch | Copy | Invoke | ForLoop


@pickled_as("schedule")
@dataclass(frozen=True)
class Schedule:
    """Steps in running order. The first `inputs` buffers are given; the rest are allocated.

    Each temporary has a buffer of its own, until the kernels are built and memory is planned.
    """

    buffers: tuple[Allocation, ...]
    inputs: int
    outputs: tuple[int, ...]
    steps: tuple[Step, ...]
    variables: tuple[Var, ...] = ()
    """Those of the scalars that a run is given."""
    fixed_scalars: tuple[Scalar, ...] = ()
    """The scalars after those, which are the same in every run."""

    def all_launches(self) -> Iterator[Launch]:
        """Its own, and those in its loops."""
        for step in self.steps:
            if isinstance(step, ForLoop):
                yield from step.body.all_launches()
            elif isinstance(step, Launch):
                yield step
