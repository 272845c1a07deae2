"""CUDA C++ to machine code, through NVRTC."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from loomgrad.backend import CompileError, Compiler

INCLUDE = Path(__file__).with_name("include")


class NVRTCCompiler(Compiler):
    parallel = True

    def __init__(self, arch: str) -> None:
        self.arch = arch
        self.headers = {path.name.encode(): path.read_bytes() for path in sorted(INCLUDE.iterdir())}
        # Division, square roots and subnormals are IEEE's by default. A product must also be
        # rounded before it is added, or x * s - max(x * s) would not be 0 at the maximum.
        self.options = [f"--gpu-architecture={arch}".encode(), b"--std=c++17", b"--fmad=false"]
        _, major, minor = nvrtc.nvrtcVersion()
        digest = hashlib.sha256(repr((self.options, self.headers)).encode()).hexdigest()
        self._toolchain = f"NVRTC {major}.{minor} {arch} {digest}"

    @property
    def toolchain(self) -> str:
        return self._toolchain

    def compile(self, text: str) -> bytes:
        return self._output(text, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)

    def assembly(self, text: str) -> str:
        return self._output(text, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0").decode()

    def _output(self, text: str, size_of: Callable[..., Any], read: Callable[..., Any]) -> bytes:
        names, headers = list(self.headers), list(self.headers.values())
        _, program = nvrtc.nvrtcCreateProgram(
            text.encode(), b"kernel.cu", len(names), headers, names
        )
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(self.options), self.options)
            if status:
                log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
                nvrtc.nvrtcGetProgramLog(program, log)
                cause = log.rstrip(b"\0\n").decode(errors="replace") or status.name
                raise CompileError(f"NVRTC could not compile a kernel for {self.arch}: {cause}")
            output = bytearray(size_of(program)[1])
            read(program, output)
            return bytes(output)
        finally:
            nvrtc.nvrtcDestroyProgram(program)
