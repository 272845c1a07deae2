"""Scores, and the Markdown table."""

from __future__ import annotations

import statistics

from benchmarks.measure import Plan, Result
from benchmarks.rows import FLOATS, ROWS

OURS = "loomgrad"
TITLES = {
    OURS: "loomgrad",
    "eager": "PyTorch",
    "compile": "torch.compile",
    "jax": "JAX",
    "numpy": "NumPy",
    "mma_sync": "Triton, FlashAttention",
}

Results = dict[str, dict[str, Result]]  # by row, then by library


def ratio(row: dict[str, Result]) -> float | None:
    """The fastest peer's time over ours: above 1, loomgrad is the fastest."""
    times = {name: result.milliseconds for name, result in row.items() if result.milliseconds}
    ours = times.pop(OURS, None)
    return min(times.values()) / ours if ours and times else None


def score(results: Results) -> float | None:
    """The geometric mean of the ratios, if every row has one."""
    ratios = [value for row in results.values() if (value := ratio(row))]
    return statistics.geometric_mean(ratios) if len(ratios) == len(results) else None


def table(results: Results, plan: Plan, hardware: str) -> str:
    libraries = [name for name in TITLES if any(name in row for row in results.values())]
    versions = {
        TITLES[name]: result.version
        for row in results.values()
        for name, result in row.items()
        if result.version and name != "compile"
    }
    cells = [["Row", "Sizes", *(TITLES[name] for name in libraries), "Fastest peer / ours"]]
    cells.append(["---", "---", *["---:"] * (len(libraries) + 1)])
    for name, row in results.items():
        sizes = "×".join(map(str, ROWS[name].sizes(plan.device, plan.seed)))
        times = [_cell(row.get(library)) for library in libraries]
        cells.append([ROWS[name].title, sizes, *times, f"{at:.2f}" if (at := ratio(row)) else ""])
    lines = [
        f"{hardware}; {FLOATS[plan.device]}; median milliseconds"
        + ("" if plan.seed is None else f"; sizes from seed {plan.seed}")
        + ".",
        ", ".join(f"{title} {version}" for title, version in versions.items()) + ".",
        "",
        *(f"| {' | '.join(line)} |" for line in cells),
        "",
        f"Score: {total:.2f}" if (total := score(results)) else "No score: a row has no ratio.",
    ]
    lines += [
        f"- {TITLES[library]} failed `{name}`: {result.failure}"
        for name, row in results.items()
        for library, result in row.items()
        if result.failure
    ]
    return "\n".join(lines)


def _cell(result: Result | None) -> str:
    if result is None:
        return ""
    return "failed" if result.milliseconds is None else f"{result.milliseconds:.4g}"
