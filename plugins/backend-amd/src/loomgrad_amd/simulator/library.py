"""Makes a shared library of a StandIn's methods, and has hip-python load it as libamdhip64."""

# mypy: allow-untyped-calls

from __future__ import annotations

import ctypes
import os
import tempfile
import typing
from collections.abc import Callable
from typing import Any
from unittest import mock

from rocm.bindings import hip

from loomgrad.backend import DeviceError
from loomgrad_amd.simulator.stand_in import VERSION, Int, StandIn
from loomgrad_conformance.simulator import shared_library

_callbacks: list[object] = []  # the library points to them for the life of the process


def _c_function(name: str, count: int) -> str:
    """Every argument and result of these calls travels as one 64-bit word."""
    parameters = ", ".join(f"long a{i}" for i in range(count)) or "void"
    call = f"{name}_callback({', '.join(f'a{i}' for i in range(count))})"
    return f"long (*{name}_callback)({parameters}); long {name}({parameters}) {{ return {call}; }}"


def _callback(stand_in: StandIn, method: Callable[..., int | None], types: list[Any]) -> Any:
    def call(*arguments: int) -> int:
        try:
            return method(*arguments) or 0
        except BaseException as error:  # ctypes would drop it, and return any number
            return stand_in.fail(error)

    c_types = [ctypes.c_uint32 if each is Int else ctypes.c_uint64 for each in types]
    _callbacks.append(callback := ctypes.CFUNCTYPE(ctypes.c_int64, *c_types)(call))
    return callback


def install(stand_in: StandIn) -> None:
    methods = {name: getattr(stand_in, name) for name in dir(stand_in) if name.startswith("hip")}
    types = {
        name: [hint for key, hint in typing.get_type_hints(method).items() if key != "return"]
        for name, method in methods.items()
    }
    text = "\n".join(_c_function(name, len(types[name])) for name in methods)
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(shared_library(text, "-xc"))
        file.flush()
        library = ctypes.CDLL(file.name)
        for name, method in methods.items():
            callback = ctypes.cast(_callback(stand_in, method, types[name]), ctypes.c_void_p)
            ctypes.c_void_p.in_dll(library, f"{name}_callback").value = callback.value
        path = os.fsencode(file.name)
        with mock.patch("rocm.bindings.util.paths.get_library_path", return_value=path):
            try:
                is_ours = hip.hipRuntimeGetVersion()[1] == VERSION
            except RuntimeError:
                is_ours = False
    if not is_ours:
        raise DeviceError("AMD can be simulated only in a process that has not yet tried HIP")
