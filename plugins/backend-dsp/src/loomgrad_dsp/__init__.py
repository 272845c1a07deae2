"""The DSP backend: C++ for Hexagon with HVX. It has no driver, and runs only under QEMU.

Looking for devices imports this module everywhere, so each hook imports only what it needs.
"""

from __future__ import annotations

from typing import NoReturn

from loomgrad.backend import Compiler, DeviceError, Renderer, Target, hookimpl

API_VERSION = 2


def _no_driver() -> NoReturn:
    raise DeviceError(
        "the DSP backend has no driver for Hexagon hardware, and runs only under QEMU:"
        ' pass --simulate, or first call loomgrad.extend.simulate("DSP")'
    )


@hookimpl
def loomgrad_devices() -> NoReturn:
    _no_driver()


@hookimpl
def loomgrad_target() -> Target:
    from loomgrad_dsp.target import TARGET

    return TARGET


@hookimpl
def loomgrad_renderer() -> Renderer:
    from loomgrad_dsp.renderer import HexagonRenderer

    return HexagonRenderer()


@hookimpl
def loomgrad_compiler() -> Compiler:
    from loomgrad_dsp.compiler import HexagonCompiler

    return HexagonCompiler()


@hookimpl
def loomgrad_allocator() -> NoReturn:
    _no_driver()


@hookimpl
def loomgrad_runtime() -> NoReturn:
    _no_driver()


@hookimpl
def loomgrad_simulator() -> object:
    from loomgrad_dsp.simulator import Simulator

    return Simulator()
