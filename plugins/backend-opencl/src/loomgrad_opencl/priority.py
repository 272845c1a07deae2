"""Whether OpenCL could be the default device, told without loading a driver.

Listing devices loads every installed driver, and PoCL brings an LLVM and starts threads.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

# Each is above WebGPU on the same GPU (50 and 40), and below a vendor's own backend (90 or more).
DISCRETE, INTEGRATED = 60, 45

_ROOT = Path("/")
_GPU_NODES = ("dri/renderD*", "nvidiactl", "dxg", "mali0", "kgsl-3d0")


def may_have_gpu() -> bool:
    """Apple has deprecated its OpenCL, and Windows lists its drivers only in the registry."""
    if sys.platform in ("darwin", "win32"):
        return sys.platform == "win32"
    has_node = any(any((_ROOT / "dev").glob(each)) for each in _GPU_NODES)
    return has_node and any("pocl" not in name for name in _drivers())


def _drivers() -> Iterator[str]:
    """The names of the files in which the ICD loader looks for drivers."""
    places = [Path(root, "etc/OpenCL/vendors") for root in (_ROOT, sys.base_prefix)]
    if chosen := os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH"):
        places = [Path(chosen)]
        if not os.path.isdir(chosen):
            yield places[0].name
    yield from (each.name for place in places for each in place.glob("*.icd"))
    yield from filter(None, os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep))
