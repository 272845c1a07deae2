"""A device's context and in-order queue, and what a failed command does to them."""

from __future__ import annotations

import atexit
import warnings
from collections import deque
from contextlib import suppress
from types import TracebackType
from typing import Any

import pyopencl as cl

from loomgrad.backend import CompileError, DeviceError, ForkGuard
from loomgrad.extend import OutOfMemoryError
from loomgrad_opencl.target import options_of

_BATCH_COMMANDS = 16  # a driver need not start a command until the queue is flushed
_MOST_PENDING = 4096
_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)

fork_guard = ForkGuard("OpenCL")
# pyopencl warns of any text in the log of a good build, and NVIDIA's always has some.
warnings.filterwarnings("ignore", "Non-empty compiler output", cl.CompilerWarning)


class Queue:
    """Calls to the driver go in a `with` block, which translates their errors.

    After a command has failed, OpenCL promises nothing of its context, and a read may succeed and
    give garbage. So each command's status is checked, and one failure is the end of the device.
    """

    def __init__(self, device: Any) -> None:
        self.device, self._options = device, options_of(device)
        self._failure: tuple[int, str] | None = None
        self._pending: deque[Any] = deque()
        self._count = 0
        with self:
            self.context = cl.Context([device])
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            self.commands = cl.CommandQueue(self.context, device, profiling)
        atexit.register(self._close)

    def __enter__(self) -> None:
        fork_guard.check()
        if self._failure is not None:
            raise _error(*self._failure)

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if isinstance(error, cl.Error):
            raise _error(error.code, f"the OpenCL driver reports: {error}") from error

    def compile(self, text: str) -> bytes:
        with self:
            return bytes(self.build(text).binaries[0])

    def build(self, code: str | bytes) -> Any:
        """A program, from its text or its binary. OpenCL asks for the same options with both."""
        arguments: Any = (code,) if isinstance(code, str) else ([self.device], [code])
        with self:
            try:
                return cl.Program(self.context, *arguments).build(self._options, cache_dir=False)
            except cl.Error as error:
                if error.code in _NO_MEMORY:
                    raise
                raise CompileError(f"the OpenCL driver cannot build a kernel: {error}") from error

    def track(self, event: Any) -> None:
        """Takes the event of a command that was just enqueued."""
        self._pending.append(event)
        self._count += 1
        if not self._count % _BATCH_COMMANDS:
            self.commands.flush()
            if len(self._pending) > _MOST_PENDING:
                self.wait(_MOST_PENDING // 2)

    def wait(self, left: int = 0) -> None:
        """Waits for all but the last `left` commands, and raises if any of them has failed."""
        with self:
            try:
                if len(self._pending) > left:
                    self._pending[-1 - left].wait()
            except cl.Error as error:
                self._lose(error.code)
            while len(self._pending) > left:
                if (status := self._pending[0].command_execution_status) < 0:
                    self._lose(status)
                self._pending.popleft()  # not before, in case of Ctrl-C

    def _lose(self, code: int) -> None:
        with suppress(cl.Error):  # the first failure is the cause of the others
            statuses = (event.command_execution_status for event in self._pending)
            code = next((status for status in statuses if status < 0), code)
        message = (
            f"a command on {self.device.name} failed with"
            f" {cl.status_code.to_string(code, 'status %d')}. The tensors on that device are lost,"
            " and this process cannot use it again"
        )
        self._failure = code, message
        raise _error(code, message)

    def _close(self) -> None:
        """A driver that is unloaded while it compiles or runs a kernel may crash."""
        with suppress(DeviceError):
            self.wait()


def _error(code: int, message: str) -> DeviceError:
    return OutOfMemoryError(message) if code in _NO_MEMORY else DeviceError(message)
