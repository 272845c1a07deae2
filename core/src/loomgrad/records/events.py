"""What the compiler tells tool plugins about its work."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from loomgrad.records.kernels import Kernel
from loomgrad.records.programs import Source
from loomgrad.records.steps import Schedule
from loomgrad.uop.node import UOp


@dataclass(frozen=True)
class FusionRefused:
    """A value gets a buffer of its own."""

    node: UOp
    reason: str


@dataclass(frozen=True)
class Scheduled:
    """A graph that was not in the schedule cache has been scheduled."""

    graph: UOp
    schedule: Schedule


@dataclass(frozen=True)
class Built:
    """A kernel that was not in the program cache has been classified, built and rendered."""

    device: str
    kernel: Kernel
    template: str
    sources: tuple[Source, ...]


@dataclass(frozen=True)
class Compiled:
    """A source has been compiled, or found in the disk cache."""

    device: str
    source: Source
    cached: bool


@dataclass(frozen=True)
class Launched:
    """A function has run. Sent only at `DEBUG=2` and above, where each launch is timed."""

    device: str
    name: str
    flops: int
    nbytes: int
    seconds: float


Event: TypeAlias = FusionRefused | Scheduled | Built | Compiled | Launched
