"""A GPU's queue of command buffers, and what is lost when one of them fails."""

from __future__ import annotations

import atexit
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

from loomgrad.extend import DeviceError, OutOfMemoryError

if TYPE_CHECKING:
    from loomgrad_metal.driver import Driver

_BATCH_COMMANDS = 32  # enough to hide the cost of a commit, and few enough to start the GPU soon
_MOST_PENDING = 32  # a Metal queue blocks at 64


class _Failure(NamedTuple):
    batches: range
    """The batch that failed, and those queued behind it, which may have read its results."""
    kind: type[DeviceError]
    message: str


class Queue:
    """Gathers commands into batches, which are numbered from 1 and run in that order."""

    def __init__(self, driver: Driver, gpu: Any) -> None:
        self.driver, self.gpu = driver, gpu
        self.batch = 1
        """The number of the batch that the next command joins."""
        self.seconds = 0.0
        """The time that the GPU spent on the batches that have been waited for."""
        self.failures: list[_Failure] = []
        self.ran_out_of_memory = False
        self._unreported: _Failure | None = None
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
        """Waits until that batch has run or failed."""
        self.driver.forks.check()
        if batch == self.batch:
            self.commit()
        while self._pending and self._pending[0][0] <= batch:
            with self.driver.autorelease_pool():
                self._finish_oldest()

    def synchronize(self) -> None:
        """Waits for all batches, and raises for a failure that nothing has raised for yet."""
        self.wait_for(self.batch)
        failure, self._unreported = self._unreported, None
        if failure is not None:
            raise failure.kind(failure.message)

    def check_written_by(self, batch: int) -> None:
        """Raises, each time, if what that batch wrote is known to be lost."""
        for failure in self.failures:
            if batch in failure.batches:
                if self._unreported is failure:
                    self._unreported = None
                raise failure.kind(
                    f"{failure.message}. The tensors that the GPU was writing then are lost:"
                    " make them again, and reset any TinyJit that was running"
                )

    def _finish_oldest(self) -> None:
        batch, commands = self._pending[0]
        commands.waitUntilCompleted()
        if (error := commands.error()) is None:
            self.seconds += commands.GPUEndTime() - commands.GPUStartTime()
        else:
            self._record_failure(batch, error)
        self._pending.popleft()  # not before, in case of Ctrl-C
        if error is not None:
            self.commit()  # so that no further command joins a batch that is lost

    def _record_failure(self, batch: int, error: Any) -> None:
        exhausted = error.code() == self.driver.metal.MTLCommandBufferErrorOutOfMemory
        failure = _Failure(
            range(batch, self.batch + (self._commands is not None)),
            OutOfMemoryError if exhausted else DeviceError,
            f"Metal reports: {error.localizedDescription()}",
        )
        self.failures.append(failure)
        self._unreported = self._unreported or failure
        self.ran_out_of_memory |= exhausted
