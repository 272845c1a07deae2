"""The results of code generation: drafts, programs, sources and their signatures."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from loomgrad.dtype import DType, Scalar
from loomgrad.pickling import pickled_as
from loomgrad.uop.args import Size
from loomgrad.uop.formulas import Formulas
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.shapes import tidy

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
    active: UOp | None = None
    """How many of the workgroups have work, if that depends on the variables."""

    def groups_for(self, scalars: Sequence[Scalar]) -> int:
        """How many workgroups a launch needs. Any more, up to `groups`, do nothing."""
        return self.groups if self.active is None else max(int(self._active(scalars)[0]), 1)

    @cached_property
    def _active(self) -> Formulas:
        slots = {variable: slot for slot, variable in enumerate(self.variables)}
        return Formulas([] if self.active is None else [self.active], slots)

    @property
    def prepares(self) -> bool:
        """Whether it fills prepacked scratch memory, and so need not run at each launch."""
        return any(memory.arg.constant for memory in self.written)


class Scratch(NamedTuple):
    nbytes: int
    """At the most."""
    prepacked: bool
    used: Size
    """The bytes that one launch needs."""


def scratch_of(kernel: Kernel, signatures: Iterable[Signature]) -> dict[int, Scratch]:
    """By slot, the memory that a kernel's functions take besides its own buffers."""
    own, found = {memory.arg.slot for memory in kernel.buffers}, dict[int, Scratch]()
    for memory in (each for signature in signatures for each in signature.buffers):
        slot, size, prepacked, used, *_ = memory.arg
        if slot not in own:
            nbytes, itemsize = size * memory.dtype.itemsize, memory.dtype.itemsize
            need = Scratch(nbytes, prepacked, nbytes if used is None else tidy(used * itemsize))
            other = found.get(slot, need)
            both = need.used if need == other else as_index(need.used).maximum(other.used)
            found[slot] = Scratch(max(nbytes, other.nbytes), prepacked, tidy(both))
    return found


@dataclass(frozen=True)
class Draft:
    """A function as a template leaves it: statements whose expressions are not lowered yet."""

    name: str
    statements: tuple[UOp, ...]
    groups: int
    threads: int
    active: UOp | None = None
    resident: int = 1
    """How many workgroups a core should have at once, for which a compiler may ration registers."""


@dataclass(frozen=True)
class Program:
    """A function as a list of instructions, each after its sources.

    RANGE and IF open a block that END closes. A node is listed again if it is needed after its
    block has closed. `index_dtype` is an integer that holds every index in the program, though
    the offset of an access whose gate is false may wrap.
    """

    signature: Signature
    instructions: tuple[UOp, ...]
    index_dtype: DType
    resident: int = 1
    """Its draft's."""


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
