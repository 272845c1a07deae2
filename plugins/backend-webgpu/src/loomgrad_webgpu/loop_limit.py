"""Refuses the work that a driver with a limit on loops would cut short in silence.

A size that was made symbolic has a bound far above its values. If only such a bound is past the
limit, the shader's comments give lower ceilings for its scalars, which each launch checks.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from loomgrad.backend import DeviceError, Scalar, UOp, size_hint, upper

_ADVICE = "before it silently stops: use a newer Mesa (26 has no such limit) or another device"


def ceiling_lines(
    name: str, loops: Sequence[Sequence[UOp]], variables: Sequence[UOp], limit: int | None
) -> list[str]:
    """`loops` is that of `Statements`."""
    lowered: dict[UOp, UOp] = {}
    while limit is not None and (iterations := _iterations(loops, lowered)) > limit:
        highs = {x: upper(lowered.get(x, x)) for x in variables if x.arg.hint is not None}
        if not (loose := [x for x, high in highs.items() if high > size_hint(x)]):
            raise DeviceError(
                f"a thread of kernel {name} may loop {iterations:,} times, but this WebGPU"
                f" driver allows {limit:,} {_ADVICE}"
            )
        for x in loose:
            lowered[x] = x.replace(arg=x.arg._replace(high=max(highs[x] * 3 // 4, size_hint(x))))
    return [f"// scalar {variables.index(x)} is at most {upper(y)}" for x, y in lowered.items()]


def _iterations(loops: Sequence[Sequence[UOp]], lowered: dict[UOp, UOp]) -> int:
    return sum(math.prod(max(upper(x.substitute(lowered)), 0) for x in each) for each in loops)


def ceilings_in(shader: str) -> dict[int, int]:
    found = re.findall(r"^// scalar (\d+) is at most (\d+)$", shader, re.MULTILINE)
    return {int(slot): int(most) for slot, most in found}


def check_ceilings(name: str, ceilings: dict[int, int], scalars: Sequence[Scalar]) -> None:
    for slot, most in ceilings.items():
        if scalars[slot] > most:
            raise DeviceError(
                f"kernel {name} has a size of {scalars[slot]:,}, but past {most:,} a thread may"
                f" loop more often than this WebGPU driver allows {_ADVICE}"
            )
