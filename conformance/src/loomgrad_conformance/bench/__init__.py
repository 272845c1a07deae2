"""Measures a device's ceilings, and each kind of kernel as a share of the one that bounds it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from loomgrad import Device
from loomgrad.extend import LoomError
from loomgrad_conformance.bench.advice import advise
from loomgrad_conformance.bench.arithmetic import arithmetic_ceilings
from loomgrad_conformance.bench.bandwidth import bandwidths
from loomgrad_conformance.bench.kernels import measure
from loomgrad_conformance.bench.launches import launch_ceiling, launch_latency
from loomgrad_conformance.bench.results import Results
from loomgrad_conformance.bench.timing import Timer
from loomgrad_conformance.bench.workloads import workloads
from loomgrad_conformance.compare import WrongResultError
from loomgrad_conformance.report import Subject


def run_bench(
    subject: Subject, patterns: Sequence[str], seconds: float, watch: Callable[[str], object]
) -> Results:
    """On the default device. `watch` hears what is about to be measured."""
    target, timer, start = Device.default.target, Timer(seconds), time.perf_counter()
    if not target.computes:
        raise LoomError(f"{subject.device} computes nothing, so it has no speed to measure")
    offered = list(workloads(target))
    for pattern in patterns:
        if not any(pattern in each.kind for each in offered):
            kinds = ", ".join(each.kind for each in offered)
            raise LoomError(f"no kind of kernel matches {pattern!r}: there are {kinds}")
    try:
        watch("launches")
        latency = launch_latency(timer)
        watch("bandwidth")
        buffer_bytes, ceilings = bandwidths(timer)
        watch("arithmetic")
        ceilings += [*arithmetic_ceilings(timer), launch_ceiling(latency)]
    except WrongResultError as error:
        raise LoomError(f"cannot measure a ceiling: {error}. Run `loomgrad conformance`") from None
    by_name, kernels = {each.name: each for each in ceilings}, []
    for workload in offered:
        if not patterns or any(pattern in workload.kind for pattern in patterns):
            watch(workload.kind)
            kernels.append(measure(workload, by_name, buffer_bytes, timer))
    advice = [] if subject.simulated else advise(target, kernels, latency)
    spent = round(time.perf_counter() - start, 1)
    return Results(subject, buffer_bytes, ceilings, latency, kernels, advice, spent)
