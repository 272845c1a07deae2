"""How each vendor's threads exchange a word within a subgroup.

cl_khr_subgroup_shuffle alone is not enough: it lets the size of a subgroup change from one kernel
to the next. Each entry also has something that fixes the size.
"""

from __future__ import annotations

from typing import NamedTuple


class Shuffle(NamedTuple):
    extensions: tuple[str, ...]
    """All that a device must have."""
    most_threads: int
    """In a subgroup. A probe finds whether this chip has fewer."""
    body: str
    """Of a function that returns the `x` of the thread whose lane is this one's XOR `mask`."""
    pragmas: tuple[str, ...] = ()
    """The extensions that a kernel must enable."""
    attribute: str = ""
    """Of a kernel."""


# The member mask names only threads that exist, since a workgroup's last warp may be partial.
_PTX = """\
uint count = min((uint)get_local_size(0) - ((uint)get_local_id(0) & ~31u), 32u);
  uint members = 0xffffffffu >> (32 - count), partner;
  __asm__ volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, %3;"
                   : "=r"(partner) : "r"(x), "r"(mask), "r"(members));
  return partner;"""
# It takes a lane's address in bytes, and stays within 32 lanes on a wave of either size.
_AMD = "return __builtin_amdgcn_ds_bpermute((((uint)get_local_id(0) ^ mask) & 63) * 4, x);"
_KHRONOS = "return sub_group_shuffle_xor(x, mask);"
_QCOM = "return qcom_sub_group_shuffle_xor(x, mask, CLK_SUB_GROUP_SHUFFLE_WIDTH_WAVE_SIZE_QCOM, x);"
_ADRENO = "cl_khr_subgroups", "cl_qcom_reqd_sub_group_size"
_HALF_WAVE = '__attribute__((qcom_reqd_sub_group_size("half")))'

SHUFFLES = {
    "nvidia": Shuffle(("cl_nv_compiler_options",), 32, _PTX),
    "amd": Shuffle(("cl_amd_device_attribute_query",), 32, _AMD),
    "intel": Shuffle(
        ("cl_intel_subgroups", "cl_intel_required_subgroup_size"),
        16,  # the one size that all of Intel's GPUs have
        "return intel_sub_group_shuffle_xor(x, mask);",
        ("cl_intel_subgroups",),
        "__attribute__((intel_reqd_sub_group_size(16)))",
    ),
    "adreno": Shuffle((*_ADRENO, "cl_khr_subgroup_shuffle"), 64, _KHRONOS, _ADRENO, _HALF_WAVE),
    "older adreno": Shuffle(
        (*_ADRENO, "cl_qcom_subgroup_shuffle"),
        64,
        _QCOM,
        (*_ADRENO, "cl_qcom_subgroup_shuffle"),
        _HALF_WAVE,
    ),
    # A warp has 4, 8 or 16 threads, by the chip's architecture.
    "mali": Shuffle(
        ("cl_arm_core_id", "cl_khr_subgroups", "cl_khr_subgroup_shuffle"),
        16,
        _KHRONOS,
        ("cl_khr_subgroups",),
    ),
}
