"""HIP C++ to code objects, through hipRTC."""

# mypy: allow-untyped-calls

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
from pathlib import Path

from rocm.bindings import hiprtc
from rocm.bindings.util.paths import get_library_path

from loomgrad.backend import CompileError, Compiler, DeviceError

HEADER = Path(__file__).with_name("include") / "kernel.h"


@functools.cache
def hiprtc_release() -> str:
    """The library's real path, which has its release: hiprtcVersion is the same for them all."""
    try:
        library = ctypes.CDLL(os.fsdecode(get_library_path("hiprtc")))
    except OSError as error:
        raise DeviceError(f"cannot load hipRTC: install ROCm, or set ROCM_PATH ({error})") from None
    address = ctypes.cast(library.hiprtcVersion, ctypes.c_void_p)
    found = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    ctypes.CDLL(None).dladdr(address, found)
    return os.path.realpath(os.fsdecode(found[0] or b""))


class HIPRTCCompiler(Compiler):
    """It is not `parallel`, since ROCm compiles one program at a time in a process."""

    def __init__(self, arch: str) -> None:
        self.arch, self.header = arch, HEADER.read_bytes()
        # Division, square roots and subnormals are IEEE's by default. A product must also be
        # rounded before it is added, and a cast that is out of range must give some number.
        self.options = [
            f"--offload-arch={arch}".encode(), b"-O3", b"-std=c++17", b"-ffp-contract=off",
            b"-fno-strict-float-cast-overflow",
        ]  # fmt: skip
        digest = hashlib.sha256(repr((self.options, self.header)).encode()).hexdigest()
        self._toolchain = f"{hiprtc_release()} {arch} {digest}"

    @property
    def toolchain(self) -> str:
        return self._toolchain

    def compile(self, text: str) -> bytes:
        source = bytearray(text.encode() + b"\0")  # the bindings would keep `bytes` for ever
        headers, names = [self.header], [HEADER.name.encode()]
        _, program = hiprtc.hiprtcCreateProgram(source, b"kernel.hip", 1, headers, names)
        try:
            (status,) = hiprtc.hiprtcCompileProgram(program, len(self.options), self.options)
            if status:
                log = bytearray(hiprtc.hiprtcGetProgramLogSize(program)[1] + 1)
                hiprtc.hiprtcGetProgramLog(program, log)
                cause = log.rstrip(b"\0\n").decode(errors="replace") or status.name
                raise CompileError(f"hipRTC could not compile a kernel for {self.arch}: {cause}")
            binary = bytearray(hiprtc.hiprtcGetCodeSize(program)[1])
            hiprtc.hiprtcGetCode(program, binary)
            return bytes(binary)
        finally:
            hiprtc.hiprtcDestroyProgram(program.createRef())
