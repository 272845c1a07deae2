"""Runs one model under one backend. Each pair needs a process of its own."""

from __future__ import annotations

import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.end_to_end.measure import CACHES
from benchmarks.measure import SPIN_SECONDS
from benchmarks.pytorch.models import ROWS, built
from benchmarks.report import OURS
from benchmarks.rows import Array

BACKENDS: dict[str, dict[str, Any]] = {
    OURS: {"backend": "loomgrad"},
    "default": {},
    "reduce-overhead": {"mode": "reduce-overhead"},
}
_TURN_SECONDS = 0.2
_steps: list[Callable[[], Any]] = []


class Start(NamedTuple):
    seconds: float
    """Of the first call, with every cache cold."""
    peak_bytes: int
    values: Array
    """What the backends must agree on: some outputs, or the norms of the gradients."""


def start(name: str, backend: str, device: str, small: bool, folder: Path) -> Start:
    for cache in CACHES:
        os.environ[cache] = str(folder / name / backend / cache)
    os.environ["LOOM_TORCH_FALLBACK"] = "0"
    import torch

    row, is_gpu = ROWS[name], device != "CPU"
    model, inputs = built(row, device, small)
    if is_gpu and not row.trains:
        model = model.bfloat16()
        inputs = {k: x.bfloat16() if x.is_floating_point() else x for k, x in inputs.items()}
    compiled = torch.compile(model, **BACKENDS[backend])

    def step() -> Any:
        model.zero_grad()
        autocast = torch.autocast(device.lower(), torch.bfloat16, is_gpu and row.trains)
        with torch.set_grad_enabled(row.trains), autocast:
            result = compiled(**inputs)[0]
        if row.trains:
            result.backward()
        if is_gpu:
            torch.cuda.synchronize()
        return result

    _steps.append(step)
    begun = time.perf_counter()
    step()
    seconds = time.perf_counter() - begun
    step()
    peak = _peak_on_gpu(step, backend) if is_gpu else _peak_on_cpu(step)
    values = step().flatten()[:: 101 if not row.trains else 1]
    if row.trains:
        values = torch.stack([x.grad.norm() for x in model.parameters() if x.grad is not None])
    model.zero_grad()
    torch.cuda.empty_cache()  # for the other processes
    return Start(seconds, peak, values.detach().float().cpu().numpy())


def _peak_on_gpu(step: Callable[[], Any], backend: str) -> int:
    """A CUDA graph's memory stays reserved for it, and does not count as allocated."""
    import torch

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    step()
    is_reserved = backend == "reduce-overhead"
    return (torch.cuda.max_memory_reserved if is_reserved else torch.cuda.max_memory_allocated)()


def _peak_on_cpu(step: Callable[[], Any]) -> int:
    """The whole process's, which only Linux can reset."""
    Path("/proc/self/clear_refs").write_text("5")
    step()
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def take_turn() -> float:
    """The median seconds of a step."""
    import torch

    time.sleep(SPIN_SECONDS)
    times = list[float]()
    while sum(times) < _TURN_SECONDS or (torch.cuda.is_initialized() and len(times) < 5):
        begun = time.perf_counter()
        _steps[0]()
        times.append(time.perf_counter() - begun)
    torch.cuda.empty_cache()
    return statistics.median(times)
