"""OpenCL C to a device's own binary. The compiler is part of the device's driver."""

from __future__ import annotations

import os

from loomgrad.backend import Compiler
from loomgrad_opencl.driver import queue_for
from loomgrad_opencl.target import OpenCLTarget


class OpenCLCompiler(Compiler):
    """The target names the device and its driver, so only `compile` needs them to be present."""

    parallel = True

    def __init__(self, target: OpenCLTarget) -> None:
        self.target = target

    @property
    def toolchain(self) -> str:
        forced = os.environ.get("PYOPENCL_BUILD_OPTIONS", "")
        return " ".join([self.target.arch, *self.target.options, forced])

    def compile(self, text: str) -> bytes:
        return queue_for(self.target.arch).compile(text)
