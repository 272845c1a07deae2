"""Kernel text to a shared library for the host, through clang."""

from __future__ import annotations

import hashlib
import platform
import re
import shutil
import subprocess
import tempfile
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from loomgrad.backend import CompileError, Compiler, DeviceError

_HEADER = Path(__file__).with_name("simulator.h")
_MACHINE = Path(__file__).with_name("machine.c")
# Most kernels under test run for less time than optimising them would take.
_KERNEL_FLAGS = (
    "-O0", "-std=c++17", "-nostdinc", "-fPIC", "-fno-exceptions", "-ffp-contract=off",
    "-fno-math-errno", "-fno-strict-aliasing", "-fno-strict-float-cast-overflow",
)  # fmt: skip


class Dialect(NamedTuple):
    """How a backend's text compiles on the host."""

    headers: tuple[Path, ...]
    """The files that kernels include by name."""
    kernel_pattern: str
    """A multiline regular expression whose first group is the name of the text's function."""
    flags: tuple[str, ...] = ("-xc++",)


def find_clang() -> tuple[str, str]:
    """The command for Zig's clang, which is linked statically and so starts in a third of the time.

    Starting is most of the time that a kernel takes.
    """
    if (package := find_spec("ziglang")) is None or package.origin is None:
        raise DeviceError("the simulator needs a package: pip install ziglang")
    if shutil.which("cc") is None:
        raise DeviceError("the simulator needs a C compiler, and cc is not on PATH")
    return str(Path(package.origin).with_name("zig")), "clang"


def _run(*command: str | Path, text: str = "") -> None:
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    if done.returncode:
        raise CompileError(f"could not compile for the simulator: {done.stderr}")


def shared_library(text: str, *flags: str) -> bytes:
    """For C that uses the system's headers and libraries."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        _run("cc", *flags, f"-I{_HEADER.parent}", "-fPIC", "-", "-shared", "-o", library, text=text)
        return library.read_bytes()


def compile_machine() -> bytes:
    return shared_library(_MACHINE.read_text(), "-xc", "-O2", "-Wl,--no-as-needed", "-lm")


class ClangCompiler(Compiler):
    parallel = True

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.flags = (*dialect.flags, *_KERNEL_FLAGS)
        self._headers = {path.name: path.read_text() for path in dialect.headers}
        contents = repr((self.flags, dialect.kernel_pattern, self._headers, _HEADER.read_text()))
        self._digest = hashlib.sha256(contents.encode()).hexdigest()

    @cached_property
    def toolchain(self) -> str:
        return f"simulator {version('ziglang')} {platform.machine()} {self._digest}"

    def compile(self, text: str) -> bytes:
        if not (kernel := re.search(self.dialect.kernel_pattern, text, re.MULTILINE)):
            raise CompileError(f"no kernel in the text matches {self.dialect.kernel_pattern}")
        call = f"simulator_call({kernel[1]}, words);"
        entry = f'extern "C" void simulator_entry(long long* words) {{ {call} }}'
        with tempfile.TemporaryDirectory() as folder:  # together, so that they find only each other
            for name, header in self._headers.items():
                Path(folder, name).write_text(header)
            code, library = Path(folder, "code.o"), Path(folder, "library.so")
            clang = *find_clang(), *self.flags, f"-I{folder}", f"-I{_HEADER.parent}"
            _run(*clang, "-c", "-", "-o", code, text=f"{text}\n{entry}\n")
            _run("ld", "-shared", code, "-o", library)
            return library.read_bytes()
