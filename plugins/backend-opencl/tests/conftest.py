import os
from types import SimpleNamespace

import pyopencl
import pytest

from loomgrad import Context, Device
from loomgrad.backend import DeviceError
from loomgrad_conformance.simulator import find_clang

# On PoCL the time goes into compiling: these have it compile each kernel once, and plainly.
os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
os.environ.setdefault("POCL_MAX_PTHREAD_COUNT", "1")

HEADERS = "/usr/share/pocl/include"
FP = pyopencl.device_fp_config
IEEE = FP.DENORM | FP.INF_NAN | FP.ROUND_TO_NEAREST
SUBGROUPS = "cl_khr_subgroups cl_khr_subgroup_shuffle"
MOBILE = {"host_unified_memory": True, "local_mem_size": 32 << 10, "single_fp_config": FP.INF_NAN}
GPUS = {
    "nvidia": {"extensions": "cl_khr_fp64 cl_nv_compiler_options", "local_mem_size": 48 << 10},
    "amd": {
        "extensions": "cl_khr_fp16 cl_khr_fp64 cl_khr_subgroups cl_amd_device_attribute_query",
        "version": "OpenCL 2.0 ",
    },
    "intel": {
        "extensions": f"cl_khr_fp16 {SUBGROUPS} cl_intel_subgroups cl_intel_required_subgroup_size",
        "vendor_id": 0x8086,
        "host_unified_memory": True,
    },
    "adreno": {"extensions": f"cl_khr_fp16 {SUBGROUPS} cl_qcom_reqd_sub_group_size", **MOBILE},
    "older adreno": {
        "extensions": "cl_khr_fp16 cl_khr_subgroups cl_qcom_reqd_sub_group_size"
        " cl_qcom_subgroup_shuffle",
        "version": "OpenCL 2.0 Adreno(TM) 640",
        "half_fp_config": FP.INF_NAN | FP.ROUND_TO_NEAREST,
        **MOBILE,
    },
    "mali": {"extensions": f"cl_khr_fp16 {SUBGROUPS} cl_arm_core_id", **MOBILE},
    "unknown": {"extensions": SUBGROUPS},
}


class MockDevice(SimpleNamespace):
    __hash__ = object.__hash__


def _needs(find):
    try:
        return find()
    except DeviceError as error:
        required = os.environ.get("LOOM_REQUIRE_ALL_BACKENDS") == "1"
        (pytest.fail if required else pytest.skip)(str(error))


@pytest.fixture
def opencl():
    """The device, which is the default during the test."""
    device = _needs(lambda: Device["CL"])
    with Context(DEVICE="CL"):
        yield device


@pytest.fixture
def clang():
    """Zig's clang comes without the header of OpenCL C's types, but PoCL has it."""

    def find():
        if not os.path.exists(f"{HEADERS}/opencl-c-base.h"):
            raise DeviceError(f"{HEADERS} is missing: apt install pocl-opencl-icd")
        return *find_clang(), f"-I{HEADERS}"

    return _needs(find)


@pytest.fixture
def mock_gpu():
    """Makes what pyopencl would tell of a vendor's GPU."""

    def make(vendor, **changes):
        common = {
            "name": vendor,
            "type": pyopencl.device_type.GPU,
            "vendor_id": 0,
            "version": "OpenCL 3.0 mock",
            "driver_version": "1.0",
            "platform": SimpleNamespace(name="Mock", version="OpenCL 3.0"),
            "profile": "FULL_PROFILE",
            "available": True,
            "compiler_available": True,
            "endian_little": True,
            "host_unified_memory": False,
            "max_work_group_size": 1024,
            "max_work_item_sizes": [1024, 1024, 64],
            "max_compute_units": 96,
            "max_parameter_size": 1024,
            "local_mem_size": 64 << 10,
            "max_mem_alloc_size": (1 << 30) - 1,
            "mem_base_addr_align": 1024,
            "image_support": True,
            "image_max_buffer_size": 1 << 27,
            "max_read_image_args": 128,
            "half_fp_config": IEEE,
            "single_fp_config": IEEE | FP.FMA | FP.CORRECTLY_ROUNDED_DIVIDE_SQRT,
        }
        return MockDevice(**common | GPUS[vendor] | changes)

    return make
