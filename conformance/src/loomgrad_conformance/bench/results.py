"""What a benchmark found, as text and as JSON."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from loomgrad_conformance.report import Subject

FORMAT_VERSION = 1
SIMULATED = "SIMULATED: these are the host's times, and are meaningless for the device's speed"

Unit: TypeAlias = Literal["bytes", "FLOP", "launches"]
_SHOWN_AS = {"bytes": (1e9, "GB/s"), "FLOP": (1e9, "GFLOP/s"), "launches": (1e6, "launches/us")}
_BEYOND_CACHES = 128 << 20
_NOISE = 1.1


@dataclass(frozen=True)
class Ceiling:
    """The most `unit`s in a second that any hand-built `probe` reached."""

    name: str
    unit: Unit
    rate: float
    probe: str


@dataclass(frozen=True)
class Latency:
    """In seconds, for a kernel that does next to nothing."""

    round_trip: float
    """To launch it and wait for it."""
    queued: float
    """For each of many launches."""
    in_graph: float | None
    """For each of a graph's calls, if the runtime has graphs."""


@dataclass(frozen=True)
class Measurement:
    """A kind of kernel. One with an `error` has no time and no share."""

    kind: str
    shapes: str
    templates: list[str] = field(default_factory=list)
    seconds: float | None = None
    ceiling: str | None = None
    share: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class Advice:
    """`change` is a field of `Target`, or `Runtime.graph`."""

    change: str
    kinds: list[str]
    reason: str


@dataclass(frozen=True)
class Results:
    subject: Subject
    buffer_bytes: int
    """The size of the buffers on which bandwidth was measured."""
    ceilings: list[Ceiling]
    latency: Latency
    kernels: list[Measurement]
    advice: list[Advice]
    seconds: float

    @property
    def passed(self) -> bool:
        return not any(each.error for each in self.kernels)

    def summary(self) -> str:
        warning = [SIMULATED] * self.subject.simulated
        parts = (
            [f"{self.subject}; {self.seconds:.0f} s", *warning],
            self._ceiling_lines(),
            self._kernel_lines(),
            warning or self._advice_lines(),
        )
        return "\n\n".join(map("\n".join, parts))

    def _ceiling_lines(self) -> list[str]:
        lines = [f"{'ceiling':24}{'rate':>10}{'':15}best probe"]
        lines += [f"{x.name:24}{_rate(x.rate, x.unit)}{x.probe}" for x in self.ceilings]
        size = f"bandwidth is on buffers of {self.buffer_bytes / 2**20:g} MiB"
        lines += [size + ", which a cache may hold" * (self.buffer_bytes < _BEYOND_CACHES)]
        latency = self.latency
        times = {"waited for": latency.round_trip, "queued": latency.queued}
        times |= {} if latency.in_graph is None else {"in a graph": latency.in_graph}
        listed = ", ".join(f"{seconds * 1e6:.2f} us {how}" for how, seconds in times.items())
        return [*lines, f"a launch takes {listed}"]

    def _kernel_lines(self) -> list[str]:
        ceilings = {each.name: each for each in self.ceilings}
        width = max(map(len, ceilings)) + 2
        lines = [f"{'kernel':24}{'rate':>10}{'':15}share  {'of':{width}}template"]
        for each in self.kernels:
            templates = ", ".join(each.templates)
            if each.share is None or each.ceiling is None:
                lines += [f"{each.kind:24}FAILED at {each.shapes}  {templates}", f"{each.error}"]
            else:
                ceiling = ceilings[each.ceiling]
                rate = _rate(each.share * ceiling.rate, ceiling.unit)
                share = f"{each.share:5.{int(each.share < 0.1)}%}"
                lines += [f"{each.kind:24}{rate}{share}  {ceiling.name:{width}}{templates}"]
        if any((each.share or 0) > _NOISE for each in self.kernels):
            lines += [
                "over 100%: timings varied, or a template has what the Target does not declare"
            ]
        return lines

    def _advice_lines(self) -> list[str]:
        lines = [
            f"{'then' if number else 'next'}: {each.change}, for {', '.join(each.kinds)}"
            f"\n      {each.reason}"
            for number, each in enumerate(self.advice)
        ]
        return lines or ["next: no Target field that is still at its default would help"]

    def to_json(self) -> str:
        head = {"version": FORMAT_VERSION, "passed": self.passed}
        return json.dumps(head | asdict(self), indent=1) + "\n"


def _rate(rate: float, unit: Unit) -> str:
    scale, name = _SHOWN_AS[unit]
    digits = np.format_float_positional(rate / scale, 3, fractional=False, trim="-")
    return f"{digits:>10} {name:14}"
