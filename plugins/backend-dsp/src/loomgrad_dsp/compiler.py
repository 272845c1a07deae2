"""Kernel text to a flat, position-independent block of Hexagon code."""

from __future__ import annotations

import hashlib
import tempfile
from functools import cached_property
from pathlib import Path

from loomgrad.backend import Compiler
from loomgrad_dsp.support import support_digest, support_object
from loomgrad_dsp.toolchain import CLANG, zig

_HEADER = Path(__file__).with_name("include") / "kernel.h"
_LAYOUT = Path(__file__).with_name("kernel.ld")
# These passes polish scalar code, and took over half of the time to compile.
_PASSES_OFF = """
    hexagon-bit=0 hexagon-cext=0 hexagon-commgep=0 hexagon-eif=0 hexagon-extract=0
    hexagon-gen-pred=0 hexagon-insert=0 hexagon-instsimplify=0 hexagon-loop-resched=0
    hexagon-vector-combine=0 rdf-opt=0 disable-hcp disable-hexagon-amodeopt disable-hsdr
""".split()
_COMPILE = (
    *CLANG, "-mhvx", "-mhvx-length=128b", "-xc++", "-std=c++17", "-fno-exceptions", "-w",
    # Or 32 bytes are split among scalar registers, which is slow and has given wrong results.
    "-mllvm=-hexagon-hvx-widen=32",
    "-fno-builtin",  # or LLVM calls routines that are not linked, as exp2f for a power of 2
    "-O1", "-fno-unroll-loops", *(f"-mllvm=-{each}" for each in _PASSES_OFF),
)  # fmt: skip
_LINK = "ld.lld", "-pie", "--gc-sections", "--oformat=binary", "--threads=1"


class HexagonCompiler(Compiler):
    parallel = True

    @cached_property
    def toolchain(self) -> str:
        recipe = _COMPILE, _LINK, _HEADER.read_bytes(), _LAYOUT.read_bytes(), support_digest()
        return f"hexagon {hashlib.sha256(repr(recipe).encode()).hexdigest()}"

    def compile(self, text: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            zig(*_COMPILE, f"-I{_HEADER.parent}", "-c", "-", "-okernel.o", folder=folder, text=text)
            Path(folder, "support.o").write_bytes(support_object())
            return zig(*_LINK, "-T", _LAYOUT, "kernel.o", "support.o", "-o", "-", folder=folder)

    def assembly(self, text: str) -> str:
        return zig(*_COMPILE, f"-I{_HEADER.parent}", "-S", "-", "-o-", text=text).decode()
