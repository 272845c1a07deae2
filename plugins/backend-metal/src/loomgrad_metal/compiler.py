"""Inlines the header into a kernel's source. The runtime compiles that on the device."""

from __future__ import annotations

import hashlib
from pathlib import Path

from loomgrad.backend import Compiler
from loomgrad_metal.renderer import INCLUDE


class MetalCompiler(Compiler):
    def __init__(self) -> None:
        self.header = (Path(__file__).with_name("include") / "kernel.h").read_text()
        self._toolchain = f"Metal source {hashlib.sha256(self.header.encode()).hexdigest()}"

    @property
    def toolchain(self) -> str:
        return self._toolchain

    def compile(self, text: str) -> bytes:
        """Errors keep the line numbers of `text`."""
        return text.replace(INCLUDE, f"{self.header}#line 2\n", 1).encode()
