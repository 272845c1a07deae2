"""The drivers' devices, and the one queue of each."""

from __future__ import annotations

import functools
from contextlib import suppress
from typing import Any

import pyopencl as cl

from loomgrad.backend import DeviceError, DeviceInfo
from loomgrad_opencl.priority import DISCRETE, INTEGRATED, may_have_gpu
from loomgrad_opencl.queue import Queue, fork_guard
from loomgrad_opencl.target import arch_of, is_gpu, shortcoming_of

_queues: dict[int, Queue] = {}


def _rank(device: Any) -> int:
    if not is_gpu(device):
        return 0
    return INTEGRATED if device.host_unified_memory else DISCRETE


def _listed() -> list[Any]:
    platforms, found = [], []
    with suppress(cl.Error):  # which is how the loader says that there is no driver
        platforms = cl.get_platforms()
    for platform in platforms:
        with suppress(cl.Error):  # a broken driver must not hide the others
            found += platform.get_devices()
    return found


@functools.cache
def _usable() -> list[Any]:
    """The best first."""
    fork_guard.arm()
    reasons = {device: shortcoming_of(device) for device in _listed()}
    if not reasons:
        raise DeviceError(
            "no OpenCL driver has a device: install the GPU's driver, or PoCL for the CPU"
            " (on Debian: apt install pocl-opencl-icd)"
        )
    if all(reasons.values()):
        raise DeviceError("; ".join(f"{each.name} {reason}" for each, reason in reasons.items()))
    return sorted((each for each in reasons if not reasons[each]), key=_rank, reverse=True)


def devices() -> list[DeviceInfo]:
    fork_guard.check()
    return [
        DeviceInfo(
            f"{each.name.strip()}, {each.platform.name}, driver {each.driver_version}",
            _rank(each) if is_gpu(each) and may_have_gpu() else None,
        )
        for each in _usable()
    ]


def queue_of(index: int) -> Queue:
    if index not in _queues:
        _queues[index] = Queue(_usable()[index])
    return _queues[index]


def queue_for(arch: str) -> Queue:
    """That of a device which compiles for `arch`. An open one spares another GPU a context."""
    for index in [*_queues, *range(len(_usable()))]:
        if arch_of(_usable()[index]) == arch:
            return queue_of(index)
    raise DeviceError(f"OpenCL compiles only for a device that is present, and {arch} is not")
