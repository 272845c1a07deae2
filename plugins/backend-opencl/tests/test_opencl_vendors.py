"""Mock devices of each vendor: their targets, their rank, and clang's verdict on their kernels."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pyopencl as cl
import pytest

import loomgrad_opencl
from loomgrad import Context, Device, Tensor, dtypes
from loomgrad.backend import DeviceError
from loomgrad.extend import Built, clear_caches, collect_events
from loomgrad_opencl import driver, priority
from loomgrad_opencl.compiler import OpenCLCompiler
from loomgrad_opencl.probes import targets_with_subgroups
from loomgrad_opencl.renderer import OpenCLRenderer
from loomgrad_opencl.target import target_for


def standard_of(target):
    return next((each[8:] for each in target.options if each.startswith("-cl-std=")), "CL1.2")


@pytest.mark.parametrize(
    ("vendor", "size", "standard", "threads", "has_half"),
    [
        ("nvidia", 32, "CL1.2", 1024, False),
        ("amd", 32, "CL1.2", 256, True),
        ("intel", 16, "CL1.2", 256, True),
        ("adreno", 64, "CL3.0", 256, True),
        ("older adreno", 64, "CL2.0", 256, False),
        ("mali", 16, "CL3.0", 256, True),
    ],
)
def test_each_vendor_gets_its_own_shuffle(mock_gpu, vendor, size, standard, threads, has_half):
    (target,) = targets_with_subgroups(mock_gpu(vendor))
    assert (target.shuffle, target.subgroup_size, standard_of(target)) == (vendor, size, standard)
    assert (target.max_threads, target.has_half) == (threads, has_half)
    assert target.supports(dtypes.float64) == (vendor in ("nvidia", "amd"))


def test_no_subgroups_are_tried_where_their_size_may_change(mock_gpu):
    for device in (mock_gpu("unknown"), mock_gpu("intel", type=cl.device_type.CPU)):
        assert not list(targets_with_subgroups(device))
        assert target_for(device).subgroup_size == 1


def test_a_target_keeps_within_the_limits_of_its_device(mock_gpu):
    small = mock_gpu("mali", max_read_image_args=8, mem_base_addr_align=1 << 15)
    target = target_for(small)
    assert (target.max_buffers, target.divisible_memory) == (8, False)
    assert target.max_buffer_bytes == (1 << 30) - 256
    assert target.max_groups * target.max_threads < 2**31
    blind = target_for(mock_gpu("mali", image_support=False, max_read_image_args=0))
    assert (blind.image_dtypes, blind.max_buffers) == (frozenset(), 64)


def test_binaries_are_keyed_by_device_driver_and_options(mock_gpu, monkeypatch):
    changes = [{}, {"name": "other"}, {"driver_version": "2.0"}, {"single_fp_config": 0}]
    compilers = [OpenCLCompiler(target_for(mock_gpu("amd", **each))) for each in changes]
    keys = {each.toolchain for each in compilers}
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-opt-disable")
    assert len(keys | {compilers[0].toolchain}) == 5


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Makes a Linux machine that has these files."""

    def make(*files):
        for each in files:
            (tmp_path / each).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / each).touch()
        return tmp_path

    monkeypatch.setattr(priority, "_ROOT", tmp_path)
    monkeypatch.setattr(priority, "sys", SimpleNamespace(platform="linux", base_prefix=tmp_path))
    for name in ("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES", "OPENCL_VENDOR_PATH"):
        monkeypatch.delenv(name, raising=False)
    return make


@pytest.fixture
def listing(monkeypatch):
    """Lists the backend's devices when each driver has these, or is broken."""

    def platform_of(found):
        def get_devices():
            if found is None:
                raise cl.LogicError("clGetDeviceIDs failed")
            return found

        return SimpleNamespace(get_devices=get_devices)

    def listed(*platforms):
        monkeypatch.setattr(cl, "get_platforms", lambda: list(map(platform_of, platforms)))
        return loomgrad_opencl.loomgrad_devices()

    monkeypatch.setattr(driver, "_usable", driver._usable.__wrapped__)
    return listed


@pytest.mark.parametrize(
    ("files", "ceiling"),
    [
        (["dev/dri/renderD128", "etc/OpenCL/vendors/intel.icd"], 60),
        (["dev/kgsl-3d0", "etc/OpenCL/vendors/pocl.icd", "etc/OpenCL/vendors/adreno.icd"], 60),
        (["dev/dri/renderD128", "etc/OpenCL/vendors/pocl.icd"], 0),
        (["dev/dri/renderD128"], 0),
        (["etc/OpenCL/vendors/nvidia.icd"], 0),
    ],
)
def test_only_a_gpu_with_a_driver_is_worth_a_listing(machine, files, ceiling):
    machine(*files)
    assert loomgrad_opencl.loomgrad_highest_priority() == ceiling


@pytest.mark.parametrize("place", ["elsewhere", "elsewhere/nvidia.icd"])
def test_drivers_may_be_elsewhere(machine, monkeypatch, place):
    root = machine("dev/nvidiactl", "elsewhere/nvidia.icd")
    monkeypatch.setenv("OCL_ICD_VENDORS", str(root / place))
    assert loomgrad_opencl.loomgrad_highest_priority() == 60


def test_the_search_for_a_default_loads_no_driver_that_cannot_win(tmp_path):
    program = """if True:
        import sys
        from loomgrad import Device
        assert Device.DEFAULT != "CL"
        assert "loomgrad_opencl" in sys.modules and "pyopencl" not in sys.modules"""
    (tmp_path / "pocl.icd").touch()
    environment = {k: v for k, v in os.environ.items() if k != "LOOM_DEVICE"}
    environment |= {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_gpus_come_first_and_a_cpu_is_only_on_request(machine, listing, mock_gpu):
    machine("dev/dri/renderD128", "etc/OpenCL/vendors/intel.icd")
    cpu, old = mock_gpu("unknown", type=cl.device_type.CPU), mock_gpu("amd", version="OpenCL 1.1 ")
    found = listing([cpu], None, [old, mock_gpu("intel")], [mock_gpu("nvidia")])
    ranks = [(each.description.split(",")[0], each.priority) for each in found]
    assert ranks == [("nvidia", 60), ("intel", 45), ("unknown", None)]


def test_it_says_why_there_is_no_device(listing, mock_gpu):
    with pytest.raises(DeviceError, match="no OpenCL driver has a device"):
        listing(None, [])
    with pytest.raises(DeviceError, match=r"amd has OpenCL 1\.1.*; mali has no 64-bit integers"):
        listing([mock_gpu("amd", version="OpenCL 1.1"), mock_gpu("mali", profile="EMBEDDED")])


def test_only_compiling_needs_the_device(listing, mock_gpu, monkeypatch):
    monkeypatch.setattr(driver, "_queues", {})
    listing([mock_gpu("intel")])
    with pytest.raises(DeviceError, match=r"only for a device that is present, and mali.* is not"):
        OpenCLCompiler(target_for(mock_gpu("mali"))).compile("")


# What Qualcomm's compiler has built in, and clang has not.
QUALCOMM = """
#define CLK_SUB_GROUP_SHUFFLE_WIDTH_WAVE_SIZE_QCOM 2
#define qcom_reqd_sub_group_size(size) used
uint qcom_sub_group_shuffle_xor(uint value, uint mask, int width, uint otherwise);
"""
SPIR = "--target=spir64", "-fsyntax-only"
NVPTX = "--target=nvptx64-nvidia-nvcl", "-march=sm_80", "-S"
AMDGCN = "--target=amdgcn-amd-amdhsa", "-mcpu=gfx1100", "-nogpulib", "-S"


@pytest.mark.parametrize(
    ("vendor", "flags", "instruction"),
    [
        ("nvidia", NVPTX, "shfl.sync.bfly.b32"),
        ("amd", AMDGCN, "ds_bpermute_b32"),
        ("intel", (*SPIR, "-include", "opencl-c.h"), ""),
        *((vendor, SPIR, "") for vendor in ("adreno", "older adreno", "mali")),
    ],
)
def test_clang_compiles_each_vendors_kernels(
    clang, mock_gpu, monkeypatch, vendor, flags, instruction
):
    (target,) = targets_with_subgroups(mock_gpu(vendor))
    monkeypatch.setattr(Device["NULL"], "target", replace(target, computes=False))
    monkeypatch.setattr(Device["NULL"], "renderer", OpenCLRenderer(target))
    clear_caches()
    with Context(DEVICE="NULL", IMAGE=1), collect_events() as events:
        x = Tensor.empty(64, 256, dtype=dtypes.half).realize()
        Tensor.realize((x @ x[0]).sqrt() / 3, x.cast(dtypes.int64).sum(1))
    clear_caches()
    texts = [each.text for event in events if isinstance(event, Built) for each in event.sources]
    assert all(word in "".join(texts) for word in ("read_imageui", "to_half", "as_uint2"))
    for text in texts:
        command = *clang, "-x", "cl", f"-cl-std={standard_of(target)}", *flags, "-o-", "-"
        text = QUALCOMM * ("adreno" in vendor) + text
        done = subprocess.run(command, input=text, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        assert "exchange(" in text and instruction in done.stdout
