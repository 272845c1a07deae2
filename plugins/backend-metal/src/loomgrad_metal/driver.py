"""The Mac's GPUs."""

from __future__ import annotations

from typing import Any

from loomgrad.backend import DeviceInfo, ForkGuard, Target
from loomgrad_metal.queue import Queue
from loomgrad_metal.target import target_for

_CORES = {"Ultra": 64, "Max": 32, "Pro": 16}  # roughly, since Metal does not tell


class Driver:
    """Takes PyObjC's `Metal` and `objc` modules.

    What Metal autoreleases outside an `autorelease_pool` block lives as long as the thread.
    """

    def __init__(self, metal: Any, objc: Any) -> None:
        self.metal, self.autorelease_pool = metal, objc.autorelease_pool
        self.forks = ForkGuard("Metal")
        self.forks.arm()
        self._gpus = list(metal.MTLCopyAllDevices())
        self._queues: dict[int, Queue] = {}

    def _is_apple_silicon(self, gpu: Any) -> bool:
        return bool(gpu.supportsFamily_(self.metal.MTLGPUFamilyApple7))

    def devices(self) -> list[DeviceInfo]:
        """Shared buffers are slow on other GPUs, so those are never the default."""
        self.forks.check()
        return [
            DeviceInfo(
                f"{gpu.name()}, {gpu.recommendedMaxWorkingSetSize() / 2**30:.0f} GiB",
                50 if self._is_apple_silicon(gpu) else None,
            )
            for gpu in self._gpus
        ]

    def target_of(self, index: int) -> Target:
        gpu = self._gpus[index]
        return target_for(
            self._is_apple_silicon(gpu),
            cores=_CORES.get(str(gpu.name()).rpartition(" ")[2], 8),
            max_threads=gpu.maxThreadsPerThreadgroup().width,
            shared_bytes=gpu.maxThreadgroupMemoryLength(),
            max_buffer_bytes=gpu.maxBufferLength(),
        )

    def queue_of(self, index: int) -> Queue:
        if index not in self._queues:
            self._queues[index] = Queue(self, self._gpus[index])
        return self._queues[index]
