"""Compiles Metal source for the host, and reads a kernel's attributes as Metal would."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

from loomgrad.backend import CompileError, Compiler
from loomgrad_conformance.simulator import ClangCompiler, Dialect

BUFFER_SLOTS = 31
_KERNEL = re.compile(
    r"\[\[kernel, max_total_threads_per_threadgroup\((\d+)\)\]\]\s*void (\w+)\((.*?)\)\s*\{", re.S
)
_PARAMETER = re.compile(r"\s*(.+?) \w+ \[\[(\w+)(?:\((\d+)\))?\]\]")
_GIVEN = {
    "threadgroup": "simulator_local",
    "threadgroup_position_in_grid": "simulator_group",
    "thread_position_in_threadgroup": "simulator_thread",
}
_DIALECT = Dialect(
    (Path(__file__).with_name("metal_stdlib"),),
    kernel_pattern=r"^static void (adapter)\(",
    # The language is C++14.
    flags=("-xc++", "-fsigned-char", "-Wno-unknown-attributes", "-Werror=pre-c++17-compat"),
)


class Kernel(NamedTuple):
    name: str
    most_threads: int
    binary: bytes


@functools.cache
def host_compiler() -> Compiler:
    return ClangCompiler(_DIALECT)


def compile_kernel(text: str, binary: bytes = b"") -> Kernel:
    """`binary` is what this gave for the same text before, if that is known."""
    if not (kernel := _KERNEL.search(text)):
        raise CompileError("the text has no kernel")
    if re.search(r"\blong long\b|\b\d+u?ll\b", text):
        raise CompileError("'long long' is not supported in Metal")
    arguments = []  # the simulator's words are the buffers' addresses and then the scalars
    for parameter in kernel[3].split(","):
        found = _PARAMETER.fullmatch(parameter)
        if not found or (found[2] != "buffer" and found[2] not in _GIVEN):
            raise CompileError(f"{parameter.strip()} has no attribute that the simulator knows")
        type_name, attribute, slot = found.groups()
        if attribute == "buffer" and int(slot) >= BUFFER_SLOTS:
            raise CompileError(f"buffer({slot}) is out of bounds")
        value = _GIVEN.get(attribute) or f"{'&' * ('constant' in type_name)}words[{slot}]"
        arguments.append(f"({type_name})(ulong){value}")
    text = text.replace("[[threadgroup(0)]]", "")  # here that word is a macro
    adapter = f"static void adapter(ulong* words) {{ {kernel[2]}({', '.join(arguments)}); }}"
    binary = binary or host_compiler().compile(f"{text}\n{adapter}")
    return Kernel(kernel[2], int(kernel[1]), binary)
