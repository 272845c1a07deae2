"""The Target of a device, from its limits and extensions."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import pyopencl as cl

from loomgrad.backend import REQUIRED_DTYPES, TRANSCENDENTAL, Ops, Target, dtypes
from loomgrad_opencl.shuffles import SHUFFLES

_FP = cl.device_fp_config
_IEEE_HALF = _FP.DENORM | _FP.INF_NAN | _FP.ROUND_TO_NEAREST
_PART_ALIGNMENT = 1024  # of the offsets that the core gives to `Allocator.part`


@dataclass(frozen=True)
class OpenCLTarget(Target):
    options: tuple[str, ...] = ()
    """Those of the driver's compiler."""
    shuffle: str | None = None
    """Its key in `SHUFFLES`, if it has subgroups."""
    has_half: bool = False
    """Whether it has a `half` type that follows IEEE 754, which cl_khr_fp16 does not promise."""
    has_fma: bool = False
    """Whether `fma` is an instruction. If not, it is a long routine."""
    exact_division: bool = False
    """Whether the driver can round quotients and square roots correctly."""


def extensions_of(device: Any) -> frozenset[str]:
    return frozenset(device.extensions.split())


def version_of(device: Any) -> tuple[int, int]:
    found = re.match(r"OpenCL (\d+)\.(\d+)", device.version)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def is_gpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.GPU)


def is_nvidia(device: Any) -> bool:
    return "cl_nv_compiler_options" in extensions_of(device)


def arch_of(device: Any) -> str:
    """A binary is good only for one model of device, under one version of its driver."""
    parts = device.name, device.version, device.platform.version, device.driver_version
    return "; ".join(part.strip() for part in parts)


def shortcoming_of(device: Any) -> str | None:
    """Why the backend cannot use the device, if it cannot."""
    if version_of(device) < (1, 2):
        return f"has {device.version.strip()}, but 1.2 or later is needed"
    if not (device.available and device.compiler_available):
        return "is not available, or has no compiler"
    if device.profile != "FULL_PROFILE" and "cles_khr_int64" not in extensions_of(device):
        return "has no 64-bit integers"
    return None if device.endian_little else "is big-endian"


def shuffles_of(device: Any) -> list[str]:
    """Those that its extensions allow. A CPU would only emulate one."""
    extensions = extensions_of(device) if is_gpu(device) else frozenset()
    return [name for name, each in SHUFFLES.items() if extensions.issuperset(each.extensions)]


def options_of(device: Any) -> tuple[str, ...]:
    """OpenCL C 1.2 is the default. It is not asked for by name, or PoCL 7 would hide its images."""
    options = ["-w"]
    if any("cl_khr_subgroups" in SHUFFLES[name].pragmas for name in shuffles_of(device)):
        options += [f"-cl-std=CL{max(version_of(device)[0], 2)}.0", "-cl-uniform-work-group-size"]
    if _divides_exactly(device):
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    return tuple(options)


def _divides_exactly(device: Any) -> bool:
    return bool(device.single_fp_config & _FP.CORRECTLY_ROUNDED_DIVIDE_SQRT)


def target_for(device: Any) -> OpenCLTarget:
    """With no subgroups, which only a probe of the device adds."""
    extensions, nvidia = extensions_of(device), is_nvidia(device)
    native = REQUIRED_DTYPES | {dtypes.int64, dtypes.uint64, dtypes.float16}
    if "cl_khr_fp64" in extensions:
        native |= {dtypes.float64}
    # Other GPUs seldom have the registers for more than 256 threads of a large kernel.
    threads = min(
        device.max_work_group_size, device.max_work_item_sizes[0], 1024 if nvidia else 256
    )
    # NVIDIA's driver takes some local memory for itself.
    local_bytes = min(device.local_mem_size - 1024 * nvidia, 64 << 10)
    buffers = min(device.max_parameter_size // 16, 64)  # half of the bytes are left for scalars
    has_images = bool(device.image_support)
    is_mobile = any(each.startswith(("cl_qcom_", "cl_arm_", "cl_img_")) for each in extensions)
    # Intel counts execution units, of which at least eight share a workgroup's local memory.
    units_in_a_core = 8 if is_gpu(device) and device.vendor_id == 0x8086 else 1
    return OpenCLTarget(
        arch_of(device),
        native_dtypes=native,
        emulated_dtypes=frozenset({dtypes.bfloat16, *dtypes.fp8s}),
        native_functions=TRANSCENDENTAL - {Ops.SIGMOID},
        vector_bytes=16,
        vector_registers=32 if is_mobile else 64,
        max_threads=threads,
        # Many drivers count all the threads of a launch in 32 bits.
        max_groups=(2**31 - 1) // (1 if nvidia else threads),
        barriers_order_globals=True,
        local_bytes=local_bytes,
        cores=max(device.max_compute_units // units_in_a_core, 1),
        cache_bytes=local_bytes,
        max_buffers=min(buffers, device.max_read_image_args) if has_images else buffers,
        max_buffer_bytes=device.max_mem_alloc_size // 256 * 256,
        divisible_memory=device.mem_base_addr_align <= 8 * _PART_ALIGNMENT,
        attention_width=128 if local_bytes >= 32 << 10 else 64,
        attention_dropout=True,
        image_dtypes=frozenset(each for each in dtypes.all if has_images and each.itemsize <= 4),
        max_image_texels=min(device.image_max_buffer_size, 2**29 - 1) if has_images else 0,
        options=options_of(device),
        has_half="cl_khr_fp16" in extensions and device.half_fp_config & _IEEE_HALF == _IEEE_HALF,
        has_fma=bool(device.single_fp_config & _FP.FMA),
        exact_division=_divides_exactly(device),
    )
