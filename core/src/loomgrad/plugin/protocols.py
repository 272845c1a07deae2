"""The objects that a backend's hooks return. A method with a body is optional."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from loomgrad.dtype import Scalar
from loomgrad.errors import DeviceError

if TYPE_CHECKING:
    from loomgrad.plugin.programs import Program, Signature


@dataclass(frozen=True)
class DeviceInfo:
    """One piece of hardware.

    With no device asked for, the highest `priority` is used: 10 for a CPU, 100 for a discrete GPU,
    None for never. `partitions` says how many indices, from its own on, name this hardware.
    """

    description: str
    priority: int | None = None
    simulated: bool = False
    partitions: int = 1


class Renderer(ABC):
    @abstractmethod
    def render(self, program: Program) -> str:
        """The text of one function, named as its signature says."""


class Compiler(ABC):
    @property
    @abstractmethod
    def toolchain(self) -> str:
        """Names all that decides the binary besides the text; the disk cache is keyed by it."""

    parallel: bool = False
    """Whether `compile` gains from being called in several threads at once."""

    @abstractmethod
    def compile(self, text: str) -> bytes:
        """Raises CompileError with the compiler's message if it cannot."""

    def assembly(self, text: str) -> str | None:
        """What `text` compiles to, in a form for people, if the toolchain has one."""
        return None


class Allocator(ABC):
    """Memory on one device. Handles are the backend's own; the core caches freed ones.

    Every call takes effect after the launches made before it.
    """

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A handle to memory aligned for any vector. Raises MemoryError if there is none."""

    @abstractmethod
    def free(self, handle: Any) -> None: ...

    def reuse(self, handle: Any) -> None:  # noqa: B027 (few allocators know what memory holds)
        """Called when cached memory goes to a new tensor, so its contents no longer matter.

        It may be called from any thread, and must not raise or wait.
        """

    @abstractmethod
    def copy_in(self, handle: Any, data: memoryview) -> None:
        """Writes bytes at the start of the memory. `data` may change once this returns."""

    @abstractmethod
    def copy_out(self, data: memoryview, handle: Any) -> None:
        """Fills `data` from the start of the memory, and waits for that."""

    def copy(self, target: Any, source: Any, nbytes: int) -> None:
        """Copies within this device."""
        staged = memoryview(bytearray(nbytes))
        self.copy_out(staged, source)
        self.copy_in(target, staged)

    def copy_from_peer(self, target: Any, peer: Allocator, source: Any, nbytes: int) -> bool:
        """Copies from another device of this backend, after the launches made on both.

        Returns False to have the bytes go through the host.
        """
        return False

    def part(self, handle: Any, offset: int, nbytes: int) -> Any:
        """A handle, never freed, to some of the memory. The offset is a multiple of 1,024."""
        raise NotImplementedError

    def export(self, handle: Any) -> tuple[int, int, int] | None:
        """The memory's DLPack device type, device id and address, if others can use it."""
        return None

    def adopt(self, address: int, nbytes: int) -> Any:
        """A handle to memory that someone else owns, or None if it cannot be used in place."""
        return None

    def borrow(self, address: int, nbytes: int) -> Any:
        """`adopt`, with no wait for the owner's writes, since `Runtime.on_stream` orders them."""
        return self.adopt(address, nbytes)


class Call(NamedTuple):
    """A launch whose buffers and scalars are named by their slots."""

    function: Any
    buffers: tuple[int, ...]
    scalars: tuple[int, ...]


class Graph(ABC):
    """Calls that are launched as one."""

    @abstractmethod
    def replay(self, buffers: Mapping[int, Any], scalars: Mapping[int, Scalar]) -> None:
        """Launches the calls. The arguments have the slots that changed; at first, all slots."""


class Runtime(ABC):
    """Runs functions on one device, in the order of their launches."""

    loads_in_parallel: bool = False
    """Whether `load` gains from being called in several threads at once, because it compiles."""

    @abstractmethod
    def load(self, binary: bytes, signature: Signature) -> Any:
        """A handle to the function, which stays loaded while the handle lives."""

    def most_threads(self, function: Any) -> int | None:
        """The largest workgroup that a loaded function's registers allow; None for any.

        If its signature has more threads, the core builds its kernel again for that many.
        """
        return None

    @abstractmethod
    def launch(self, function: Any, buffers: Sequence[Any], scalars: Sequence[Scalar]) -> None:
        """Starts the function. Index variables are passed as 64-bit integers."""

    def synchronize(self) -> None:  # noqa: B027 (a runtime that waits in `launch` needs none)
        """Waits for all launches."""

    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the device spends on what `work` launches."""
        self.synchronize()
        start = time.perf_counter()
        work()
        self.synchronize()
        return time.perf_counter() - start

    def on_stream(self, stream: Any) -> AbstractContextManager[None]:
        """Puts a block's launches in order with another library's stream, without waiting.

        They follow what is on `stream` at the block's start, and precede what comes after its end.
        """
        raise DeviceError("this device has no streams")

    def graph(self, calls: Sequence[Call]) -> Graph | None:
        """Prepares calls for replay, or returns None to have them launched one by one."""
        return None
