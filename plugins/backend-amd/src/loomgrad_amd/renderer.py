"""Programs as HIP C++. All that they call is in include/kernel.h or built into hipRTC."""

from __future__ import annotations

from loomgrad.backend import CUDAFamilyRenderer, Program, dtypes


class HIPRenderer(CUDAFamilyRenderer):
    type_names = {  # noqa: RUF012 (the base declares it as a Mapping)
        **CUDAFamilyRenderer.type_names,
        dtypes.float16: "_Float16",
        dtypes.bfloat16: "bfloat16",
    }

    def prelude(self, program: Program) -> str:
        return '#include "kernel.h"\n\n'
