"""The routines that freestanding code calls, built once from Zig's compiler-rt and its musl."""

from __future__ import annotations

import functools
import hashlib
import re
import tempfile
import threading
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from loomgrad.extend import CACHELEVEL, cache_folder
from loomgrad_dsp.target import TARGET
from loomgrad_dsp.toolchain import CLANG, ZIG_FOLDER, zig

_LIBRARY = ZIG_FOLDER / "lib"
# Division and square roots are in the first. The whole of compiler-rt is slow to build.
_COMPILER_RT = "hexagon floor_ceil fmod memcpy memmove trunc".split()
_MUSL = "powf", "powf_data", "exp2f_data", *(
    f"__math_{name}f" for name in ("invalid", "oflow", "uflow", "xflow")
)  # fmt: skip
_MUSL_HEADERS = (
    "musl/arch/hexagon", "musl/arch/generic", "musl/src/include", "musl/src/internal",
    "include/hexagon-linux-musl", "include/generic-musl",
)  # fmt: skip
_lock = threading.Lock()


@functools.cache
def support_digest() -> str:
    recipe = version("ziglang"), CLANG, Path(__file__).read_bytes()
    return hashlib.sha256(repr(recipe).encode()).hexdigest()


def support_object() -> bytes:
    """One relocatable object, from which the linker takes the routines that a kernel uses."""
    with _lock:
        return _stored() if CACHELEVEL.value else _build()


def _stored() -> bytes:
    """The file is the object's SHA-256, and then the object."""
    path = cache_folder() / "dsp-v1" / support_digest()
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == hashlib.sha256(entry[32:]).digest():
            return entry[32:]
    built = _build()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(built).digest() + built)
    return built


@functools.cache
def _build() -> bytes:
    unwanted = rf'_ = @import\("compiler_rt/(?!({"|".join(_COMPILER_RT)})\.)\w+\.zig"\);'
    root = re.sub(unwanted, "{}", (_LIBRARY / "compiler_rt.zig").read_text("utf-8"))
    musl = "".join(f'#include "{name}.c"\n' for name in _MUSL)
    includes = [f"-I{_LIBRARY / 'libc' / each}" for each in (*_MUSL_HEADERS, "musl/src/math")]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "compiler_rt.zig").write_text(root, "utf-8")
        Path(folder, "compiler_rt").symlink_to(_LIBRARY / "compiler_rt")
        zig(
            "build-obj", "compiler_rt.zig", "-target", "hexagon-linux-none", "-mcpu", TARGET.arch,
            "-OReleaseFast", "-fPIC", "-fstrip", "-fno-builtin", "-ffunction-sections",
            "--cache-dir", folder, "--global-cache-dir", folder, folder=folder,
        )  # fmt: skip
        zig(*CLANG, *includes, "-O2", "-w", "-xc", "-c", "-", "-omusl.o", folder=folder, text=musl)
        return zig("ld.lld", "-r", "compiler_rt.o", "musl.o", "-o", "-", folder=folder)
