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
        self.arch, self.options = target.arch, ["-w"]
        if target.standard:  # 1.2 is not asked for by name, or PoCL 7 would hide its images
            self.options += [f"-cl-std={target.standard}", "-cl-uniform-work-group-size"]
        if target.exact_division:
            self.options.append("-cl-fp32-correctly-rounded-divide-sqrt")

    @property
    def toolchain(self) -> str:
        return " ".join([self.arch, *self.options, os.environ.get("PYOPENCL_BUILD_OPTIONS", "")])

    def compile(self, text: str) -> bytes:
        queue = queue_for(self.arch)
        with queue:
            return bytes(queue.build(text, self.options).binaries[0])
