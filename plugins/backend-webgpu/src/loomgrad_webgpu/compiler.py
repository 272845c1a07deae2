"""WebGPU has no binaries: a shader stays text until the driver loads it."""

from __future__ import annotations

import hashlib
from pathlib import Path

from loomgrad.backend import Compiler


class WGSLCompiler(Compiler):
    """Completes a kernel with the functions that it may call."""

    def __init__(self) -> None:
        self._library = Path(__file__).with_name("library.wgsl").read_bytes()
        self._toolchain = f"WGSL {hashlib.sha256(self._library).hexdigest()}"

    @property
    def toolchain(self) -> str:
        return self._toolchain

    def compile(self, text: str) -> bytes:
        return text.encode() + b"\n" + self._library
