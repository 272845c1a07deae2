"""The calling convention of compiled functions: their symbols and scalar arguments."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Sequence

from loomgrad.codegen.decompose.narrow import bits_of
from loomgrad.dtype import Scalar, dtypes
from loomgrad.plugin.programs import Signature

_WORD_FORMATS = {dtypes.float32: "f4x", dtypes.float64: "d", dtypes.uint64: "Q"}  # or else "q"


def entry_name(name: str) -> str:
    """A function's symbol. Its name may be a user's text, or that of something built in."""
    return "loom_" + re.sub(r"\W", "_", name, flags=re.ASCII)


def scalar_packer(signature: Signature) -> Callable[[Sequence[Scalar]], bytes]:
    """Packs a launch's scalars, each at the start of a little-endian 64-bit word."""
    types = [variable.dtype for variable in signature.variables]
    pack = struct.Struct("<" + "".join(_WORD_FORMATS.get(dtype, "q") for dtype in types)).pack
    if not any(dtype.is_narrow_float for dtype in types):
        return lambda scalars: pack(*scalars)
    return lambda scalars: pack(
        *(bits_of(x, t) if t.is_narrow_float else x for x, t in zip(scalars, types, strict=True))
    )
