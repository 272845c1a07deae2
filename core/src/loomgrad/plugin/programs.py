"""The results of code generation: drafts, programs, sources and their signatures."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from loomgrad.dtype import DType
from loomgrad.pickling import pickled_as
from loomgrad.uop.graph import UOp

if TYPE_CHECKING:
    from loomgrad.plugin.kernels import Kernel


@pickled_as("signature")
@dataclass(frozen=True)
class Signature:
    """All that a runtime must know to launch a compiled function.

    The function takes `buffers` (GLOBAL nodes) and then `variables` (DEFINE_VAR nodes), and runs
    as `groups` workgroups of `threads` threads. `extra` is its backend's own.
    """

    name: str
    buffers: tuple[UOp, ...]
    variables: tuple[UOp, ...]
    written: frozenset[UOp]
    groups: int = 1
    threads: int = 1
    local_bytes: int = 0
    extra: Any = None

    @property
    def prepares(self) -> bool:
        """Whether it fills prepacked scratch memory, and so need not run at each launch."""
        return any(memory.arg.constant for memory in self.written)


class Scratch(NamedTuple):
    nbytes: int
    prepacked: bool


def scratch_of(kernel: Kernel, signatures: Iterable[Signature]) -> dict[int, Scratch]:
    """By slot, the memory that a kernel's functions take besides its own buffers."""
    own, found = {memory.arg.slot for memory in kernel.buffers}, dict[int, Scratch]()
    for memory in (each for signature in signatures for each in signature.buffers):
        slot, size, prepacked = memory.arg
        if slot not in own:
            need = Scratch(size * memory.dtype.itemsize, prepacked)
            found[slot] = max(need, found.get(slot, need))
    return found


@dataclass(frozen=True)
class Draft:
    """A function as a template leaves it: statements whose expressions are not lowered yet."""

    name: str
    statements: tuple[UOp, ...]
    groups: int
    threads: int


@dataclass(frozen=True)
class Program:
    """A function as a list of instructions, each after its sources.

    RANGE and IF open a block that END closes. A node is listed again if it is needed after its
    block has closed. `index_dtype` is an integer that holds every index in the program.
    """

    signature: Signature
    instructions: tuple[UOp, ...]
    index_dtype: DType


@pickled_as("source")
@dataclass(frozen=True)
class Source:
    """A function as text for a backend's compiler."""

    signature: Signature
    text: str


@dataclass(frozen=True)
class Proposal:
    """One way to run a kernel: these functions in order.

    A GLOBAL that the kernel itself does not have is scratch memory, shared by the functions.
    """

    template: str
    functions: tuple[Draft | Source, ...]
