"""The trace format: a line of JSON for each record, after a `Header`.

Nodes, kinds, lines and rules are numbered in the order that `Tables` records list them, and come
before any record that names them. Times are in seconds from the start of the trace.

Format 2 only adds records, and fields with defaults, so the same classes read format 1.
"""

from __future__ import annotations

import hashlib
from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

FORMAT_VERSION = 2

Number: TypeAlias = Annotated[int, Meta(ge=0)]
Seconds: TypeAlias = Annotated[float, Meta(ge=0)]


class Header(Struct):
    format: Literal["loomgrad trace"]
    version: int
    program: str = ""
    started: Annotated[float, Meta(ge=0, le=1e11)] | None = None
    """In seconds since 1970."""


class Kind(Struct, array_like=True, frozen=True):
    """All of a node but its sources. Their text goes between the pieces of `form`.

    A named operation has a `name`, and a tile kernel also the listing of its `tiles`.
    """

    op: str
    type: str
    arg: str
    form: tuple[str, ...]
    name: str = ""
    tiles: str = ""


class Node(Struct, array_like=True, gc=False):
    kind: Number
    sources: tuple[Number, ...]
    line: Number | None


class SourceLine(Struct):
    file: str
    number: int
    function: str
    text: str
    gradient: bool = False


class Rule(Struct):
    name: str
    file: str
    number: int
    doc: str
    source: str


class Step(Struct, array_like=True, gc=False):
    """`rule` replaced `before`, which is what the node `place` had become by then."""

    rule: Number
    place: Number
    before: Number
    after: Number


class Pass(Struct, omit_defaults=True):
    """A graph, and what rules then made of it. An error is blamed on the last step."""

    name: str
    graph: Number
    steps: list[Step] = []
    result: Number | None = None
    error: str | None = None


class Value(Struct):
    """A node that is in a buffer, and why it is."""

    node: Number
    reason: str


class Use(Struct, omit_defaults=True):
    """One step of a schedule. All kernels that compute alike have one `kernel` number."""

    what: str
    kernel: Number | None = None
    stores: list[Value] = []
    reads: list[Value] = []
    lines: list[Number] = []
    operations: list[str] = []
    """The named ones, of which it computes all or a part."""
    depth: Number = 0
    """How many loops it is in."""


class Partition(Struct):
    """The operations that a partial backend claimed, by subgraph, and those that it declined."""

    device: str
    fallback: str
    claimed: list[list[str]]
    declined: list[str]
    copies: list[Value]


class Function(Struct):
    """A hand-written function has no `instructions`."""

    name: str
    groups: int
    threads: int
    source: str
    instructions: str | None


class _Record(Struct, tag=True, omit_defaults=True):
    pass


class Tables(_Record):
    kinds: list[Kind] = []
    nodes: list[Node] = []
    lines: list[SourceLine] = []
    rules: list[Rule] = []


class Phase(_Record):
    """Work of the compiler. A schedule has the fields from `uses`, and a build from `kernel`."""

    name: str
    start: Seconds
    seconds: Seconds = 0.0
    error: str | None = None
    passes: list[Pass] = []
    uses: list[Use] = []
    refusals: list[Value] = []
    """The operations that were not run as they might have been."""
    partitions: list[Partition] = []
    kernel: Number | None = None
    device: str = ""
    kernel_class: str = ""
    template: str = ""
    functions: list[Function] = []
    candidates: list[tuple[str, Seconds]] = []
    winner: Number | None = None


class Assembly(_Record):
    """`source` is the digest of a function's text."""

    source: str
    text: str


class RuleTotals(_Record):
    """So far, for the rules whose totals have changed: number, tried, fired, seconds."""

    totals: list[tuple[Number, Number, Number, Seconds]]


class Place(_Record):
    """A step as some lines of the program wrote it. A cached schedule may have many for each.

    Uses are numbered through all phases. `lines` pairs each of its nodes with that node's line.
    """

    use: Number
    lines: list[tuple[Number, Number]] = []


class Replay(_Record):
    """A `TinyJit` starts a replay."""

    function: str


class Recording(_Record):
    """A `TinyJit` has recorded its function. The fields are those of `Recorded`."""

    time: Seconds
    function: str
    reason: str | None
    line: Number
    obstacle: str | None


class Launch(_Record, gc=False):
    """`memory` is the bytes in use, on all devices. Places and replays are numbered in order.

    The others are those of `Launched`.
    """

    start: Seconds
    seconds: Seconds
    device: str
    name: str
    kernel: Number | None
    flops: Number
    nbytes: Number
    earlier: Seconds
    memory: int
    place: Number | None = None
    replay: Number | None = None


class Full(_Record):
    """Later launches were left out."""


class Crash(_Record):
    """The program ended with this uncaught error."""

    error: str
    traceback: str


Record: TypeAlias = (
    Tables | Phase | Assembly | RuleTotals | Place | Replay | Recording | Launch | Full | Crash
)

encode = msgspec.json.Encoder().encode


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
