"""The trace format: a line of JSON for each record, after a `Header`.

Nodes, kinds, lines and rules are numbered in the order that `Tables` records list them, and come
before any record that names them. Times are in seconds from the start of the trace.
"""

from __future__ import annotations

import hashlib
from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

FORMAT_VERSION = 1

Number: TypeAlias = Annotated[int, Meta(ge=0)]
Seconds: TypeAlias = Annotated[float, Meta(ge=0)]


class Header(Struct):
    format: Literal["loomgrad trace"]
    version: int
    program: str = ""


class Kind(Struct, array_like=True, frozen=True):
    """All of a node but its sources. Their text goes between the pieces of `form`."""

    op: str
    type: str
    arg: str
    form: tuple[str, ...]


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


class Use(Struct):
    """One step of a schedule. All kernels that compute alike have one `kernel` number."""

    what: str
    kernel: Number | None = None
    stores: list[Value] = []
    reads: list[Value] = []
    lines: list[Number] = []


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
    """Work of the compiler. A schedule has `uses`, and a build the fields after those."""

    name: str
    start: Seconds
    seconds: Seconds = 0.0
    error: str | None = None
    passes: list[Pass] = []
    uses: list[Use] = []
    kernel: Number | None = None
    device: str = ""
    kernel_class: str = ""
    template: str = ""
    functions: list[Function] = []
    candidates: list[tuple[str, Seconds]] = []


class Assembly(_Record):
    """`source` is the digest of a function's text."""

    source: str
    text: str


class RuleTotals(_Record):
    """So far, for the rules whose totals have changed: number, tried, fired, seconds."""

    totals: list[tuple[Number, Number, Number, Seconds]]


class Launch(_Record, gc=False):
    """`memory` is the bytes in use, on all devices. The others are those of `Launched`."""

    start: Seconds
    seconds: Seconds
    device: str
    name: str
    kernel: Number | None
    flops: Number
    nbytes: Number
    earlier: Seconds
    memory: int


class Full(_Record):
    """Later launches were left out."""


Record: TypeAlias = Tables | Phase | Assembly | RuleTotals | Launch | Full

encode = msgspec.json.Encoder().encode


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
