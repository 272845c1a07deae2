"""Loads and stores under gates, in every form, width and element size that the target has.

Offsets and gates come from memory, so no compiler can fold them. Near, an access whose gate is
false points at canaries, and a fault gives wrong values. Far, it points outside the memory.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from loomgrad.backend import Builder, DType, Ops, Target, UOp, dtypes, lanes, scratch
from loomgrad_conformance import journal
from loomgrad_conformance.cases import Case
from loomgrad_conformance.compare import compare
from loomgrad_conformance.direct import Function
from loomgrad_conformance.inputs import Random
from loomgrad_conformance.reference.tape import Values

_TRIALS = 8  # of each access in one launch
_REGION = 8  # vectors that a trial owns, of which the first and the last are only ever canaries
_FAR = (-(1 << 30) + (1 << 22), (1 << 30) - (1 << 22), -(1 << 24), 1 << 26)  # in elements
_OPEN, _ASTRAY = 1, 2  # the bits of a lane's flags: its gate, and whether a gather goes far
_STRIDES = {"scalar": 0, "aligned": 1, "asynchronous": 1, "unaligned": 1, "back": -2, "strided": 5}
_BY_SIZE = (
    (dtypes.int8,),
    (dtypes.float16, dtypes.int16),
    (dtypes.float32,),
    (dtypes.int64, dtypes.float64),
)


def cases(target: Target) -> Iterator[Case]:
    has_room = target.local_bytes >= _TRIALS * _REGION * max(target.vector_bytes, 8)
    spaces = ("global", "local") if has_room else ("global",)
    for verb, space, choices in itertools.product(("load", "store"), spaces, _BY_SIZE):
        if (dtype := next(filter(target.supports, choices), None)) is not None:
            gated = _Gated(verb, space, dtype, target)
            for reach in ("near", "far"):
                run = functools.partial(gated.check, reach == "far")
                yield Case(f"runtime/gates/{verb}/{space}/{dtype.name}/{reach}", run)


class _Access(NamedTuple):
    form: str
    width: int
    gate_per_lane: bool

    def steps(self, lane: Any) -> Any:
        """Each lane's distance from the start, for an array or a vector of lanes."""
        if self.form == "gathered":
            return (lane * 3 + 1) % self.width * 2
        return lane * _STRIDES[self.form]


@dataclass(frozen=True)
class _Gated:
    """One function has all the accesses, and a launch makes the one that `chosen` names."""

    verb: str
    space: str
    dtype: DType
    target: Target

    @property
    def width(self) -> int:
        if self.target.vector_bytes <= 4 and not self.target.has_workgroups:
            return 1  # the core gives it no vectors
        return max(self.target.vector_bytes // self.dtype.itemsize, 1)

    @property
    def accesses(self) -> list[_Access]:
        widths = [1 << power for power in range(1, self.width.bit_length())]
        forms = "aligned", "unaligned", "back", "strided", "gathered"
        vectors = itertools.starmap(_Access, itertools.product(forms, widths, (False, True)))
        found = [_Access("scalar", 1, False), *vectors]
        if self.target.async_copies and (self.verb, self.space) == ("load", "global"):
            sizes = (each for each in (1, *widths) if each * self.dtype.itemsize in (4, 8, 16))
            found += [_Access("asynchronous", each, False) for each in sizes]
        return found

    @functools.cached_property
    def buffers(self) -> tuple[UOp, UOp, UOp, UOp]:
        """The memory, each lane's value, each lane's flags, and the plan.

        The plan has each trial's start, then how far its lanes stray, and last the chosen access.
        """
        count = _TRIALS * self.width
        return (
            scratch(self.dtype, _REGION * count, 0),
            scratch(self.dtype, count, 1),
            scratch(dtypes.uint8, count, 2),
            scratch(dtypes.int32, 2 * _TRIALS + 1, 3),
        )

    @functools.cached_property
    def function(self) -> Function:
        given, values, flags, plan = self.buffers
        threads = 1 << min(self.target.max_threads, _TRIALS).bit_length() - 1
        b = Builder(f"gated_{self.verb}", 1, threads)
        memory = b.local(self.dtype, given.arg.size) if self.space == "local" else given
        chosen = b.read(plan, 2 * _TRIALS)
        with b.loop(_TRIALS // threads) as turn:
            trial = turn * threads + b.thread
            start, jump = (b.read(plan, trial + at).cast(dtypes.index) for at in (0, _TRIALS))
            if memory is not given:
                self._copy_region(b, memory, given, trial)
            for number, access in enumerate(self.accesses):
                with b.when(chosen.eq(number)):
                    lane, first = lanes(access.width), trial * self.width
                    bits = b.read(flags, first + lane if access.gate_per_lane else first)
                    gate = (bits & _OPEN).ne(0)
                    offset = start * self._unit(access) + access.steps(lane)
                    if access.form == "gathered":
                        offset += (bits & _ASTRAY).ne(0).where(jump, 0)
                    if self.verb == "store":
                        b.write(memory, offset, b.read(values, first + lane), gate)
                    elif access.form == "asynchronous":
                        copied = self._copied(b, memory, start * access.width, gate, access.width)
                        b.write(values, first + lane, copied)
                    else:
                        b.write(values, first + lane, b.read(memory, offset, gate))
            if memory is not given and self.verb == "store":
                self._copy_region(b, given, memory, trial)
        return Function(b)

    @staticmethod
    def _unit(access: _Access) -> int:
        """What a start counts, by which the core sees that an access is aligned."""
        return access.width if access.form in ("aligned", "asynchronous") else 1

    def _copy_region(self, b: Builder, target: UOp, source: UOp, trial: UOp) -> None:
        with b.loop(_REGION) as vector:
            at = (trial * _REGION + vector) * self.width + lanes(self.width)
            b.write(target, at, b.read(source, at))

    def _copied(self, b: Builder, memory: UOp, start: UOp, gate: UOp, width: int) -> UOp:
        local, mine = b.local(self.dtype, b.threads * width), b.thread * width
        b.write(local, mine + lanes(width), UOp.const(self.dtype, 1))
        b.effect(Ops.COPY_ASYNC, dtypes.void, memory, start, gate, local, mine, arg=width)
        b.effect(Ops.COPY_COMMIT, dtypes.void)
        b.effect(Ops.COPY_WAIT, dtypes.void, arg=0)
        return b.read(local, mine + lanes(width))

    def check(self, is_far: bool, random: Random) -> None:
        memory, values, flags, plan = self.buffers
        canaries = random.integers(1, 60, memory.arg.size)
        given = random.integers(60, 120, (_TRIALS, self.width))
        for number, access in enumerate(self.accesses):
            journal.note(step=self._describe(access, is_far))
            starts, jumps, gates = self._trials(access, is_far, random)
            bits = np.zeros(given.shape, int)
            bits[:, : access.width] = np.where(gates, _OPEN, _ASTRAY)
            numbers = np.r_[starts // self._unit(access), jumps, number]
            inputs = {memory: canaries, values: given, flags: bits, plan: numbers}
            offsets = starts[:, None] + access.steps(np.arange(access.width))
            if self.verb == "load":
                output, expected, free = values, given.copy(), np.zeros(given.shape, bool)
                found = canaries.take(offsets, mode="clip")
                expected[:, : access.width], free[:, : access.width] = found * gates, ~gates
                closed = "where its gate is false, the load"
            else:
                output, expected, free = memory, canaries.copy(), np.ones(canaries.shape, bool)
                expected[offsets[gates]] = given[:, : access.width][gates]
                free[offsets[gates]] = False
                closed = "where no store's gate is true, the memory"
            got = self.function(inputs, output).astype(np.float64)
            compare(closed, np.where(free, got, expected), expected, dtypes.float64)
            compare(f"where its gate is true, the {self.verb}", got, expected, dtypes.float64)

    def _trials(self, access: _Access, is_far: bool, random: Random) -> tuple[Values, ...]:
        """Each trial's start, how far a gather's closed lanes stray, and each lane's gate."""
        steps, region = access.steps(np.arange(access.width)), _REGION * self.width
        starts = np.arange(_TRIALS) * region + self.width - steps.min()
        starts += random.integers(self.width, size=_TRIALS) | (access.form == "unaligned")
        starts -= starts % self._unit(access)
        gates = np.ones((_TRIALS, access.width), bool)
        gates[1:5] = False  # one trial for each far offset
        jumps = np.zeros(_TRIALS, int)
        if access.gate_per_lane:
            gates[5] = random.permutation(access.width) % 2
            gates[6] = ~gates[5]
        if is_far:
            starts[1:5] += _FAR
            jumps[5:7] = _FAR[:2]
            if access.gate_per_lane and self._unit(access) == 1:  # across each end, as a pad is
                middle = np.sort(steps)[access.width // 2]
                starts[[0, -1]] = -middle, _TRIALS * region - middle
            else:
                starts[[0, -1]] = -1 - steps.max(), _TRIALS * region - steps.min()
            offsets = starts[:, None] + steps
            gates &= (offsets >= 0) & (offsets < _TRIALS * region)
        return starts, jumps, gates

    def _describe(self, access: _Access, is_far: bool) -> str:
        kinds = {
            "scalar": f"a scalar {self.verb}",
            "aligned": f"an aligned vector {self.verb}",
            "unaligned": f"an unaligned vector {self.verb}",
            "asynchronous": "a COPY_ASYNC",
            "gathered": "a gather" if self.verb == "load" else "a scatter",
        }
        kind = kinds.get(access.form) or f"a {self.verb} of stride {_STRIDES[access.form]}"
        gate = "a gate for each lane" if access.gate_per_lane else "a scalar gate"
        where = "far outside the memory" if is_far else "among canaries"
        text = f"{kind} of {access.width} {self.space.upper()} {self.dtype.name} under {gate}"
        is_moved = access.form == "aligned" and not access.gate_per_lane
        hint = " (in a C-family renderer, `move_vector`)" * is_moved
        return f"{text}, which is false at offsets {where}{hint}"
