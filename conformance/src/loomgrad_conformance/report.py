"""What a run found, as text and as JSON."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

FORMAT_VERSION = 2  # format 1 has no `inputs`, `rerun` or `inputs_file`
_INPUTS_SHOWN, _VALUES_SHOWN = 8, 6

Status: TypeAlias = Literal["passed", "failed", "known failure", "unsupported"]
_STATUSES: tuple[Status, ...] = get_args(Status)


@dataclass(frozen=True)
class Subject:
    """The device under test, and what it declares."""

    device: str
    description: str
    simulated: bool
    arch: str
    computes: bool
    native_dtypes: list[str]
    emulated_dtypes: list[str]
    matrix_units: list[str]

    def __str__(self) -> str:
        return f"{self.device} ({self.description}), {'' if self.simulated else 'not '}simulated"


@dataclass(frozen=True)
class Outcome:
    """`templates` has an entry for each kernel that was first built for this case."""

    id: str
    status: Status
    detail: str = ""
    seconds: float = 0.0
    templates: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    inputs: dict[str, NDArray[Any]] = field(default_factory=dict, compare=False)
    rerun: str = ""

    def explain(self, most_lines: int | None = None) -> str:
        """The case, its values, its inputs, how to run it again and its kernels' source."""
        lines = "\n".join(self.sources).splitlines()
        if most_lines is not None and len(lines) > most_lines:
            rest = f"... {len(lines) - most_lines} more lines: see --verbose or --report"
            lines = [*lines[:most_lines], rest] if most_lines else []
        inputs = [f"{name}: {_in_brief(values)}" for name, values in self.inputs.items()]
        if (more := len(inputs) - _INPUTS_SHOWN) > 0:
            inputs[_INPUTS_SHOWN:] = [f"... {more} more inputs: see --report"]
        rerun = [f"to run it again: {self.rerun}"] if self.rerun else []
        return "\n".join([f"{self.status.upper()} {self.id}", self.detail, *inputs, *rerun, *lines])


def _in_brief(values: NDArray[Any]) -> str:
    first = [*map(str, values.flat[:_VALUES_SHOWN]), *["..."] * (values.size > _VALUES_SHOWN)]
    return f"{values.dtype} of shape {values.shape}: [{', '.join(first)}]"


def _as_json(outcome: Outcome) -> dict[str, object]:
    inputs = [
        {"key": f"{outcome.id}/{name}", "dtype": str(values.dtype), "shape": values.shape}
        for name, values in outcome.inputs.items()
    ]
    return asdict(replace(outcome, inputs={})) | {"inputs": inputs}


@dataclass(frozen=True)
class Report:
    subject: Subject
    quick: bool
    patterns: list[str]
    outcomes: list[Outcome]
    seconds: float

    def having(self, status: Status) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status == status]

    @property
    def passed(self) -> bool:
        """Whether something passed, and nothing failed but known failures."""
        return bool(self.having("passed")) and not self.having("failed")

    @property
    def templates(self) -> Counter[str]:
        """How many kernels each template built."""
        return Counter(name for outcome in self.outcomes for name in outcome.templates)

    def summary(self) -> str:
        tiers: dict[str, Counter[Status]] = {}
        for outcome in self.outcomes:
            tiers.setdefault(outcome.id.partition("/")[0], Counter())[outcome.status] += 1
        tiers["total"] = sum(tiers.values(), Counter())
        lines = [f"{'tier':10}" + "".join(f"{status:>15}" for status in _STATUSES)]
        for tier, counts in tiers.items():
            lines.append(f"{tier:10}" + "".join(f"{counts[status]:15}" for status in _STATUSES))
        used = ", ".join(f"{name} ({count})" for name, count in self.templates.most_common())
        scope = "quick" if self.quick else "full"
        scope += f" suite, only {' '.join(self.patterns)}" if self.patterns else " suite"
        verdict = "PASSED" if self.passed else "FAILED"
        verdict += "" if self.having("passed") else " (no case passed)"
        lines += [f"templates: {used or 'none'}"]
        lines += [f"{verdict}: {self.subject}; {scope}; {self.seconds:.0f} s"]
        return "\n".join(lines)

    def to_json(self, inputs_file: str | None = None) -> str:
        head = {"version": FORMAT_VERSION, "passed": self.passed, "templates": self.templates}
        tail = {"outcomes": list(map(_as_json, self.outcomes)), "inputs_file": inputs_file}
        return json.dumps(head | asdict(replace(self, outcomes=[])) | tail, indent=1) + "\n"

    def write(self, path: Path) -> Path | None:
        """Returns the file beside it that has the failures' inputs, if there are any."""
        arrays: dict[str, Any] = {
            # NumPy's format cannot name bfloat16 or an fp8, and float32 holds them exactly.
            f"{outcome.id}/{name}": x if x.dtype.isbuiltin != 2 else x.astype(np.float32)
            for outcome in self.outcomes
            for name, x in outcome.inputs.items()
        }
        inputs = path.with_name(f"{path.stem}.inputs.npz") if arrays else None
        path.write_text(self.to_json(inputs.name if inputs else None), encoding="utf-8")
        if inputs:
            np.savez_compressed(inputs, version=FORMAT_VERSION, **arrays)
        return inputs
