"""Measures a device's ceilings, and each kind of kernel as a share of the one that bounds it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from loomgrad import Device
from loomgrad.extend import LoomError
from loomgrad_conformance.bench.advice import advise
from loomgrad_conformance.bench.arithmetic import arithmetic_ceilings
from loomgrad_conformance.bench.bandwidth import bandwidths, buffer_size
from loomgrad_conformance.bench.kernels import measure
from loomgrad_conformance.bench.launches import launch_ceiling, launch_latency
from loomgrad_conformance.bench.results import Ceiling, Measurement, Results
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
    if fallback := Device.default.fallback:
        raise LoomError(f"{subject.device} is a partial backend, whose kernels run on {fallback}")
    offered = list(workloads(target))
    for pattern in patterns:
        if not any(pattern in each.kind for each in offered):
            kinds = ", ".join(each.kind for each in offered)
            raise LoomError(f"no kind of kernel matches {pattern!r}: there are {kinds}")
    try:
        watch("launches")
        latency = launch_latency(timer)
        timer = Timer(seconds, latency.round_trip)
        watch("bandwidth")
        buffer_bytes, found = bandwidths(buffer_size(timer), timer)
        watch("arithmetic")
        found += [*arithmetic_ceilings(buffer_bytes, timer), launch_ceiling(latency)]
        ceilings, kernels = {each.name: each for each in found}, []
        for workload in offered:
            if not patterns or any(pattern in workload.kind for pattern in patterns):
                watch(workload.kind)
                kernels.append(measure(workload, ceilings, buffer_bytes, timer))
        if beaten := {
            ceilings[x.ceiling].unit for x in kernels if x.ceiling and (x.share or 0) > 1
        }:
            watch("the ceilings that were beaten")  # the machine may have been busier then
            again = bandwidths(buffer_bytes, timer)[1] if "bytes" in beaten else []
            again += arithmetic_ceilings(buffer_bytes, timer) if "FLOP" in beaten else []
            ceilings, kernels = raised(ceilings, kernels, again)
    except WrongResultError as error:
        raise LoomError(f"cannot measure a ceiling: {error}. Run `loomgrad conformance`") from None
    advice = [] if subject.simulated else advise(target, kernels, latency)
    spent = round(time.perf_counter() - start, 1)
    return Results(subject, buffer_bytes, [*ceilings.values()], latency, kernels, advice, spent)


def raised(
    ceilings: dict[str, Ceiling], kernels: list[Measurement], again: list[Ceiling]
) -> tuple[dict[str, Ceiling], list[Measurement]]:
    """The higher of each ceiling's two measurements, and the kernels as shares of those."""
    higher = ceilings | {each.name: each for each in again if each.rate > ceilings[each.name].rate}
    return higher, [
        replace(x, share=x.share * ceilings[x.ceiling].rate / higher[x.ceiling].rate)
        if x.share and x.ceiling
        else x
        for x in kernels
    ]
