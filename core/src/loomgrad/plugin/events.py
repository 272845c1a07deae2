"""What the compiler tells tool plugins about its work. Cached work sends no events."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from loomgrad.plugin.programs import Program, Source
from loomgrad.plugin.steps import Schedule, Step
from loomgrad.plugin.subgraphs import Subgraph
from loomgrad.uop.graph import UOp
from loomgrad.uop.lines import Line, Lines
from loomgrad.uop.rewrite_log import Rewritten

if TYPE_CHECKING:
    from loomgrad.plugin.kernels import Kernel


@dataclass(frozen=True)
class Began:
    """The events up to the matching `Ended` belong to one "schedule", "build" or "compile".

    A build has the `kernel` as it was scheduled, by which `Fused` and `Launched` also name it.
    """

    phase: str
    kernel: Kernel | None = None


@dataclass(frozen=True)
class Ended:
    phase: str
    error: BaseException | None


@dataclass(frozen=True)
class Passed:
    """A graph as it is after the named pass."""

    name: str
    graph: UOp


@dataclass(frozen=True)
class FusionRefused:
    """A value is materialized, or an operation is not fused, for this `reason`."""

    node: UOp
    reason: str


@dataclass(frozen=True)
class BufferRequired:
    """A value is materialized whatever that costs, for this `reason`."""

    node: UOp
    reason: str


@dataclass(frozen=True)
class Delegated:
    """`device` has claimed some subgraphs, and the operations that it `declined` run on `fallback`.

    `copies` are the values that each run moves to or from it.
    """

    device: str
    fallback: str
    claimed: tuple[Subgraph, ...]
    declined: tuple[str, ...]
    copies: tuple[UOp, ...]


@dataclass(frozen=True)
class Fused:
    """A kernel computes the tensor nodes from `reads`, which are in buffers, up to `stored`."""

    kernel: Kernel
    stored: tuple[UOp, ...]
    reads: frozenset[UOp]
    step: Step | None = None
    """The very object that is among its schedule's steps."""


@dataclass(frozen=True)
class Copied:
    """`step`, the very object that is among its schedule's steps, copies bytes for `node`."""

    node: UOp
    step: Step


@dataclass(frozen=True)
class Scheduled:
    """A graph that was not in the schedule cache has been scheduled."""

    graph: UOp
    schedule: Schedule


@dataclass(frozen=True)
class Lowered:
    """One of a template's functions has been lowered to what its target has."""

    program: Program


@dataclass(frozen=True)
class Built:
    """A kernel has been classified, built and rendered."""

    device: str
    kernel: Kernel
    template: str
    sources: tuple[Source, ...]


@dataclass(frozen=True)
class Searched:
    """The autotuner (`BEAM`) has timed a kernel's candidates. `winner` is an index into them."""

    candidates: tuple[Built, ...]
    seconds: tuple[float, ...]
    winner: int


@dataclass(frozen=True)
class Compiled:
    """A source has been compiled, or found in the disk cache.

    It has `assembly` under `VIZ=1` or `DEBUG=7`, if its compiler can give any.
    """

    device: str
    source: Source
    cached: bool
    assembly: str | None = None


@dataclass(frozen=True)
class Recorded:
    """A `TinyJit` has recorded its function. `line` read what has changed, or else made the call.

    `reason` is None the first time. With an `obstacle`, this recording cannot be replayed.
    """

    function: str
    reason: str | None
    line: Line
    obstacle: str | None = None


@dataclass(frozen=True, eq=False)
class Run:
    """One run of an executable, whose launches all have this object."""

    lines: Lines = ()
    """Under `VIZ=1`, those that wrote this run's graph. `position_of` says where a node's is."""
    replayed: str | None = None
    """The name of the `TinyJit` function that it replays."""


@dataclass(frozen=True)
class Launched:
    """A function of `kernel` has run, or with no kernel a copy or a plugin's call.

    Sent only under `VIZ=1`, or `DEBUG=2` and above, where each launch is timed. Of a kernel's
    functions only the last has its counts, and `earlier` is the seconds that the others took.
    """

    device: str
    name: str
    flops: int
    nbytes: int
    seconds: float
    kernel: Kernel | None = None
    earlier: float = 0.0
    step: Step | None = None
    run: Run | None = None


@dataclass(frozen=True)
class Started:
    """A program that runs under `VIZ=1` has imported `Tensor`. It may yet be killed unheard."""


@dataclass(frozen=True)
class Exited:
    """A program that ran under `VIZ=1` is ending, perhaps by an uncaught `error`."""

    error: BaseException | None


Event: TypeAlias = (
    Began | Ended | Passed | Rewritten | FusionRefused | Fused | Scheduled | Lowered | Built
    | Searched | Compiled | Launched | Delegated | BufferRequired | Recorded | Started | Exited
    | Copied
)  # fmt: skip
