"""The HIP runtime: whether it works, its errors, and each GPU's stream."""

# mypy: allow-untyped-calls

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rocm.bindings import hip

from loomgrad.backend import DeviceError, DeviceInfo, ForkGuard, Target
from loomgrad_amd.target import target_for

_OLDEST_RUNTIME = 6, 3
_forks = ForkGuard("HIP")


def check(result: tuple[Any, ...]) -> Any:
    """What a HIP call gave, after its status."""
    if status := result[0]:
        cause = f"{hip.hipGetErrorString(status)[1]} ({status.name})"
        hip.hipGetLastError()  # or another library would take it for its own
        if status == hip.hipError_t.hipErrorOutOfMemory:
            raise MemoryError(cause)
        raise DeviceError(f"the HIP runtime reports: {cause}")
    return result[-1]


@functools.cache
def _start() -> None:
    try:
        version = divmod(check(hip.hipRuntimeGetVersion()) // 100_000, 100)
    except DeviceError:
        raise
    except RuntimeError as error:  # the first call loads the library
        raise DeviceError(f"cannot load HIP: install ROCm, or set ROCM_PATH ({error})") from None
    if version < _OLDEST_RUNTIME:
        raise DeviceError(f"HIP {version[0]}.{version[1]} is too old: 6.3 or later is needed")
    check(hip.hipInit(0))
    _forks.arm()


def devices() -> list[DeviceInfo]:
    _forks.check()
    _start()
    return [_describe(index) for index in range(check(hip.hipGetDeviceCount()))]


def _describe(index: int) -> DeviceInfo:
    gpu = check(hip.hipGetDeviceProperties(index))
    description = f"{gpu.name}, {gpu.gcnArchName}, {gpu.totalGlobalMem / 2**30:.0f} GiB"
    # ROCm lists the graphics built into a processor, even those that it cannot compute on.
    return DeviceInfo(description, None if gpu.integrated else 90)


def target_of(index: int) -> Target:
    gpu = check(hip.hipGetDeviceProperties(index))
    return target_for(gpu.gcnArchName, gpu.warpSize, gpu.multiProcessorCount, gpu.sharedMemPerBlock)


class Context:
    """A GPU, and the one stream that we use on it."""

    def __init__(self, index: int) -> None:
        self.index = index
        with self.current():
            # It keeps its order with the default stream, where others use the memory we share.
            self.stream = check(hip.hipStreamCreate())

    @contextmanager
    def current(self) -> Iterator[None]:
        """HIP calls go in this block, which leaves the thread's own choice of GPU as it was."""
        _forks.check()
        if (previous := check(hip.hipGetDevice())) == self.index:
            yield
            return
        check(hip.hipSetDevice(self.index))
        try:
            yield
        finally:
            hip.hipSetDevice(previous)

    def synchronize(self) -> None:
        with self.current():
            check(hip.hipStreamSynchronize(self.stream))

    def wait_stream(self, stream: Any, other: Context, other_stream: Any) -> None:
        """Makes `stream`, of this GPU, wait for all that is now queued on one of `other`'s.

        The host does not wait.
        """
        with other.current():
            event = check(hip.hipEventCreate())
            try:
                check(hip.hipEventRecord(event, other_stream))
                with self.current():
                    check(hip.hipStreamWaitEvent(stream, event, 0))
            finally:
                hip.hipEventDestroy(event)

    def release_with(self, owner: object, destroy: Callable[[Any], object], handle: Any) -> None:
        """Destroys `handle` once `owner` is gone, and the launches that use it have run."""
        weakref.finalize(owner, self._release, destroy, handle).atexit = False

    def _release(self, destroy: Callable[[Any], object], handle: Any) -> None:
        if not _forks.is_forked:
            with self.current():
                hip.hipStreamSynchronize(self.stream)
                destroy(handle)


@functools.cache
def context_of(index: int) -> Context:
    return Context(index)
