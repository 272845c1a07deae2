"""The emulator's process, the memory that it shares with this one, and requests to it."""

from __future__ import annotations

import enum
import itertools
import math
import mmap
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from typing import NoReturn

from loomgrad.backend import DeviceError, ForkGuard
from loomgrad_dsp.toolchain import CLANG, zig

MEMORY_BYTES = 2 << 30  # half of what 32-bit addresses reach
_STACK_BYTES = 64 << 20
_DEFAULT_TIMEOUT = "240"  # under the conformance suite's, so that its report names the kernel


class Request(enum.IntEnum):
    """As in `server.c`."""

    NOTHING, SHARE, LOAD, UNLOAD, RUN = range(5)


def find_qemu() -> str:
    if sys.platform != "linux" or (path := shutil.which("qemu-hexagon")) is None:
        raise DeviceError(
            "the DSP simulator needs Linux, and qemu-hexagon on PATH: apt install qemu-user"
        )
    return path


def _timeout() -> float:
    text = os.environ.get("LOOM_DSP_TIMEOUT") or _DEFAULT_TIMEOUT
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e9:
        raise DeviceError(f"LOOM_DSP_TIMEOUT={text} is not valid: expected seconds, above 0")
    return seconds


def _server() -> bytes:
    source = Path(__file__).with_name("server.c")
    with tempfile.TemporaryDirectory() as folder:
        zig(*CLANG, "-O1", "-ffreestanding", "-c", source, "-oserver.o", folder=folder)
        return zig("ld.lld", "server.o", "-o", "-", folder=folder)


def _lifeline_for(process: int, watched: int) -> None:
    """Has Linux send `process` a SIGKILL when the pipe's other end closes, even in a kernel.

    A parent-death signal would not do: it comes when the thread that started the process ends.
    """
    import fcntl

    fcntl.fcntl(watched, fcntl.F_SETOWN, process)
    fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)


class Emulator:
    """One `qemu-hexagon`, which does one request at a time. Once it fails, every use raises."""

    def __init__(self) -> None:
        import resource

        _timeout()  # a bad one is refused before anything starts
        self._failure: str | None = None
        self._doing: str | None = None  # describes the request that has no reply yet
        self._numbers = itertools.cycle(range(1 << 10))
        self._forks = ForkGuard("the DSP simulator")
        self._forks.arm()
        memory_file, program = os.memfd_create("loomgrad-dsp"), os.memfd_create("server")
        os.ftruncate(memory_file, MEMORY_BYTES)
        os.write(program, _server())
        self.memory = mmap.mmap(memory_file, MEMORY_BYTES)
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115 (the emulator's for life)
        watched, held = os.pipe()
        self.process = subprocess.Popen(
            [find_qemu(), "-s", str(_STACK_BYTES), f"/proc/self/fd/{program}"],
            stdin=theirs.fileno(),
            stdout=self._complaints,
            stderr=self._complaints,
            pass_fds=(memory_file, program, watched),
            start_new_session=True,  # out of the reach of Ctrl-C
        )
        resource.prlimit(self.process.pid, resource.RLIMIT_CORE, (0, 0))
        _lifeline_for(self.process.pid, watched)
        self._cut_lifeline = weakref.finalize(self, os.close, held)
        self._cut_lifeline.atexit = False  # later exit handlers may still read tensors
        os.register_at_fork(after_in_child=self._cut_lifeline)
        for descriptor in (memory_file, program, watched, theirs.detach()):
            os.close(descriptor)
        self.base = self.ask("starting", Request.SHARE, MEMORY_BYTES, memory_file)
        """Where kernels see the start of `memory`."""
        if not self.base:
            self._doing = "starting"
            self._fail("could not map its memory")

    def ask(self, doing: str, request: Request, *words: int) -> int:
        """Waits for the reply. `doing` describes the request, for an error."""
        self._check()
        self._socket.settimeout(seconds := _timeout())
        self._doing, number = doing, next(self._numbers)
        try:
            self._socket.send(struct.pack(f"<{2 + len(words)}I", number, request, *words))
            while reply := self._socket.recv(8):
                answered, value = struct.unpack("<2I", reply)
                if answered == number:  # any other is to a request that Ctrl-C left open
                    self._doing = None
                    return int(value)
        except TimeoutError:
            self._fail(f"was stopped with SIGKILL after {seconds:g} s (LOOM_DSP_TIMEOUT)")
        except ConnectionError:
            pass
        self._ended()

    def wait(self) -> None:
        """Only after Ctrl-C can a request still be under way."""
        self._check()
        if self._doing is not None:
            self.ask(self._doing, Request.NOTHING)

    def discard(self, start: int, end: int) -> None:
        """Gives the whole pages of a part of `memory` back to the system."""
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end and not self._forks.is_forked:
            self.memory.madvise(mmap.MADV_REMOVE, start, end - start)

    def _check(self) -> None:
        self._forks.check()
        if self._failure is not None:
            raise DeviceError(self._failure)

    def _ended(self) -> NoReturn:
        status = self.process.wait()
        names = {-each.value: each.name for each in signal.Signals}
        self._fail(f"died of {names[status]}" if status in names else f"ended with status {status}")

    def _fail(self, how: str) -> NoReturn:
        self.process.kill()
        self.process.wait()
        self._complaints.seek(0)
        said = self._complaints.read(1000).decode(errors="replace").strip()
        self._failure = (
            f"the DSP's emulator {how} while {self._doing}, and its tensors are lost"
            + f": {said}" * bool(said)
        )
        raise DeviceError(self._failure)
