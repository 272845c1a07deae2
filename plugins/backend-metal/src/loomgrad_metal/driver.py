"""The Mac's GPUs, and the queue of command buffers on each."""

from __future__ import annotations

import atexit
from collections import deque
from typing import Any

from loomgrad.backend import DeviceError, DeviceInfo, ForkGuard, Target
from loomgrad_metal.target import target_for

_BATCH_COMMANDS = 32  # enough to hide the cost of a commit, and few enough to start the GPU soon
_MOST_PENDING = 32  # a Metal queue blocks at 64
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


class Queue:
    """Gathers commands into batches, which are numbered from 1 and run in that order."""

    def __init__(self, driver: Driver, gpu: Any) -> None:
        self.driver, self.gpu = driver, gpu
        self.batch = 1
        """The number of the batch that the next command joins."""
        self.seconds = 0.0
        """The time that the GPU spent on the batches that have been waited for."""
        self._queue = gpu.newCommandQueue()
        self._commands: Any = None
        self._encoder: Any = None
        self._kind, self._count = "", 0
        self._pending: deque[tuple[int, Any]] = deque()
        atexit.register(self._close)

    def encoder(self, kind: str) -> Any:
        """The "compute" or "blit" encoder for one more command, which `batch` then numbers."""
        self.driver.forks.check()
        if self._count >= _BATCH_COMMANDS:
            self.commit()
        if kind != self._kind:
            with self.driver.autorelease_pool():
                self._end_encoding()
                if self._commands is None:
                    self._commands = self._queue.commandBuffer()
                self._encoder = getattr(self._commands, f"{kind}CommandEncoder")()
            self._kind = kind
        self._count += 1
        return self._encoder

    def _end_encoding(self) -> None:
        encoder, self._encoder, self._kind = self._encoder, None, ""
        if encoder is not None:
            encoder.endEncoding()

    def _close(self) -> None:
        """Metal aborts if an encoder is released while it is open."""
        if not self.driver.forks.is_forked:
            self._end_encoding()

    def commit(self) -> None:
        """Starts the batch that is being gathered."""
        if self._commands is None:
            return
        with self.driver.autorelease_pool():
            self._end_encoding()
            try:
                self._commands.commit()
            finally:  # after Ctrl-C too, since Metal aborts on a second commit
                batch, commands = self.batch, self._commands
                self._commands, self._count, self.batch = None, 0, batch + 1
                self._pending.append((batch, commands))
        if len(self._pending) > _MOST_PENDING:
            self.wait_for(self._pending[0][0])

    def wait_for(self, batch: int) -> None:
        """Waits until that batch has run, and raises if it or an earlier one failed."""
        self.driver.forks.check()
        if batch == self.batch:
            self.commit()
        while self._pending and self._pending[0][0] <= batch:
            with self.driver.autorelease_pool():
                self._finish_oldest()

    def _finish_oldest(self) -> None:
        commands = self._pending[0][1]
        commands.waitUntilCompleted()
        self._pending.popleft()  # not before, in case the wait is interrupted
        if (error := commands.error()) is not None:
            raise DeviceError(f"Metal reports: {error.localizedDescription()}")
        self.seconds += commands.GPUEndTime() - commands.GPUStartTime()
