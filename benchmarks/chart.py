"""Draws the benchmarks' results as one chart, with a panel for each device.

Run `python -m benchmarks.chart FILE.json ... --output chart.svg`, on files that `--json` wrote.
"""

from __future__ import annotations

import argparse
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import OURS
from benchmarks.rows import ROWS

# Not the quantised rows, whose peer's speed depends on how its program was built.
_MODELS = {
    "gpt2": "GPT-2 training step",
    "resnet": "ResNet-18 training step",
    "decode": "decoding a token",
    "minilm": "MiniLM from ONNX",
}
_TITLES = _MODELS | {name: row.title.replace("`", "") for name, row in ROWS.items()}
_UNITS = {"kernels": "milliseconds", "models": "seconds"}
_AHEAD, _BEHIND, _INK = "#2a7ab9", "#d9822b", "#24292f"
_STYLE: Any = {"svg.hashsalt": "loomgrad", "font.size": 9, "text.color": _INK}


@dataclass
class Panel:
    """`ratios` are the fastest peer's time over ours, by row."""

    hardware: str
    ratios: dict[str, float] = field(default_factory=dict)


def add_results(path: Path, panels: dict[str, Panel]) -> None:
    summary = json.loads(path.read_text("utf-8"))
    if not isinstance(summary, dict) or summary.get("version") != 1 or "kind" not in summary:
        raise ValueError("it is not version 1 of what the benchmarks' --json writes")
    panel = panels.setdefault(summary["device"], Panel(summary["hardware"]))
    for row, results in summary["results"].items():
        times = {name: each[_UNITS[summary["kind"]]] for name, each in results.items()}
        ours = times.pop(OURS, None)
        if row in panel.ratios:
            raise ValueError(f"an earlier file has {row} on {summary['device']} too")
        if row in _TITLES and ours and any(times.values()):
            panel.ratios[row] = min(filter(None, times.values())) / ours


def _draw_panel(axes: Axes, panel: Panel, places: dict[str, float], powers: range) -> None:
    for row, ratio in panel.ratios.items():
        power = math.log2(ratio)
        axes.barh(places[row], power, height=0.7, color=_AHEAD if ratio >= 1 else _BEHIND)
        axes.text(max(power, 0) + 0.05, places[row], f"{ratio:.2f}×", va="center")
    axes.axvline(0, color=_INK, linewidth=0.8)
    axes.set_xticks(powers, [f"{2.0**power:g}×" for power in powers])
    axes.set_xlim(powers[0], powers[-1] + 0.4)
    axes.set_title(panel.hardware, fontsize=9, loc="left")
    axes.grid(axis="x", color="#e4e7eb")
    axes.set_axisbelow(True)
    axes.tick_params(length=0)
    axes.set_frame_on(False)


def draw(panels: list[Panel]) -> Figure:
    rows = [row for row in _TITLES if any(row in panel.ratios for panel in panels)]
    places = {row: at + 0.7 * (row in ROWS) for at, row in enumerate(rows)}  # a gap after models
    logs = [math.log2(ratio) for panel in panels for ratio in panel.ratios.values()]
    powers = range(math.floor(min(*logs, -1)), math.ceil(max(*logs, 1)) + 1)
    figure = Figure((2 + 3.4 * len(panels), 1 + 0.24 * len(rows)), layout="constrained")
    (all_axes,) = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    for axes, panel in zip(all_axes, panels, strict=True):
        _draw_panel(axes, panel, places, powers)
    all_axes[0].set_yticks(list(places.values()), [_TITLES[row] for row in rows])
    all_axes[0].set_ylim(max(places.values()) + 0.7, min(places.values()) - 0.7)
    figure.suptitle("loomgrad's speed over the fastest peer's on each row", fontweight="bold")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", metavar="FILE.json")
    parser.add_argument("--output", type=Path, required=True, help="an .svg or .png file")
    arguments = parser.parse_args()
    panels: dict[str, Panel] = {}
    for path in arguments.results:
        try:
            add_results(path, panels)
        except (OSError, ValueError) as error:
            parser.error(f"cannot use {path}: {error}")
    if not any(panel.ratios for panel in panels.values()):
        parser.error("no row has times for both loomgrad and a peer")
    with rc_context(_STYLE):
        draw(list(panels.values())).savefig(arguments.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
