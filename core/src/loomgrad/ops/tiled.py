"""`tile_kernel`: a kernel in the tile language, as an operation. It has no decomposition."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

from loomgrad.ops.registry import ValueType, operation
from loomgrad.pickling import pickled_as
from loomgrad.uop.graph import UOp


@pickled_as("tile program")
class TileProgram(NamedTuple):
    """A traced kernel as plain data. `tile.ir` reads and writes its instructions."""

    name: str
    instructions: tuple[tuple[Any, ...], ...]
    results: tuple[ValueType, ...]
    zeroed: tuple[int, ...]
    """The results of which it may not store every element exactly once."""
    flag: int | None
    """The result that gets the code of a bad access, if one is possible."""

    def __repr__(self) -> str:
        return self.name


@operation("tile_kernel")
def tile_kernel(*_: UOp, program: TileProgram) -> NoReturn:
    """The results of `program`, each of which is one of its outputs."""
    raise NotImplementedError(f"the tile kernel {program.name} needs its tensors on one device")


tile_kernel.is_opaque = True


@tile_kernel.register_types
def _types(*_: UOp, program: TileProgram) -> tuple[ValueType, ...]:
    return program.results


@tile_kernel.register_vjp
def _vjp(*_: object, program: TileProgram) -> NoReturn:
    raise RuntimeError(f"the tile kernel {program.name} has no gradient: give it `register_vjp`")
