"""The driver: whether it works, its errors, and each GPU's context and stream."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from loomgrad.backend import DeviceError, DeviceInfo, ForkGuard, Target
from loomgrad_cuda.target import as_older, target_for
from loomgrad_cuda.versions import match_driver

_OLDEST_CAPABILITY = (7, 5)
fork_guard = ForkGuard("CUDA")


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call gave, after its status."""
    if status := result[0]:
        cause = f"{(cu.cuGetErrorString(status)[1] or b'unknown error').decode()} ({status.name})"
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError(cause)
        raise DeviceError(f"the CUDA driver reports: {cause}")
    return result[-1]


def devices() -> list[DeviceInfo]:
    fork_guard.check()
    return _devices()


@functools.cache
def _devices() -> list[DeviceInfo]:
    match_driver(check(cu.cuDriverGetVersion()))
    check(cu.cuInit(0))
    fork_guard.arm()
    return [_describe(index) for index in range(check(cu.cuDeviceGetCount()))]


def _describe(index: int) -> DeviceInfo:
    device, (major, minor) = check(cu.cuDeviceGet(index)), _capability(index)
    name = check(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
    gibibytes = check(cu.cuDeviceTotalMem(device)) / 2**30
    priority = 100 if (major, minor) >= _OLDEST_CAPABILITY else None
    return DeviceInfo(f"{name}, sm_{major}{minor}, {gibibytes:.0f} GiB", priority)


def _attribute(index: int, name: str) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cu.cuDeviceGetAttribute(attribute, check(cu.cuDeviceGet(index)))))


def _capability(index: int) -> tuple[int, int]:
    major, minor = (_attribute(index, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return major, minor


def target_of(index: int) -> Target:
    if (capability := _capability(index)) < _OLDEST_CAPABILITY:
        raise DeviceError(
            f"GPU {index} has compute capability {capability[0]}.{capability[1]},"
            " but 7.5 or later is needed"
        )
    shared_bytes = _attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    target = target_for(capability, _attribute(index, "MULTIPROCESSOR_COUNT"), shared_bytes)
    return as_older(target, capability, os.environ.get("LOOM_CUDA_ARCH", ""))


class Context:
    """A GPU's primary context, which other libraries share, and the one stream that we use.

    Driver calls go in a `with` block, which leaves the thread's own context as it was.
    """

    def __init__(self, index: int) -> None:
        self.index, self.device = index, check(cu.cuDeviceGet(index))
        # Programmatic dependent launch: see await_earlier_kernels in include/ptx.cuh.
        self.has_dependent_launch = _capability(index) >= (9, 0)
        self.handle = check(cu.cuDevicePrimaryCtxRetain(self.device))
        with self:
            # It keeps its order with the default stream, where others use the memory we share.
            self.stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_DEFAULT))

    def __enter__(self) -> None:
        fork_guard.check()
        check(cu.cuCtxPushCurrent(self.handle))

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def synchronize(self) -> None:
        with self:
            check(cu.cuStreamSynchronize(self.stream))

    def wait_stream(self, stream: Any, other: Context, other_stream: Any) -> None:
        """Makes `stream`, of this GPU, wait for all that is now queued on one of `other`'s.

        The host does not wait.
        """
        with other:
            event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            try:
                check(cu.cuEventRecord(event, other_stream))
                with self:
                    check(cu.cuStreamWaitEvent(stream, event, 0))
            finally:
                cu.cuEventDestroy(event)

    def release_with(self, owner: object, destroy: Callable[[Any], object], handle: Any) -> None:
        """Destroys `handle` once `owner` is gone."""
        weakref.finalize(owner, self._release, destroy, handle).atexit = False

    def _release(self, destroy: Callable[[Any], object], handle: Any) -> None:
        if not fork_guard.is_forked:
            with self:
                destroy(handle)


@functools.cache
def context_of(index: int) -> Context:
    return Context(index)
