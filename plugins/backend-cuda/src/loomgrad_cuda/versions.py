"""Matches the bindings and NVRTC to the driver, which runs nothing from a later major version."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata

from cuda import bindings
from cuda.bindings import nvrtc

from loomgrad.backend import DeviceError

_OLDEST_DRIVER = 12, 3  # the first whose graphs have edge data
_NVRTC_12_FILES = "libnvrtc.so.12", "nvrtc64_120_0.dll"


def match_driver(version: int) -> None:
    """`version` is from cuDriverGetVersion. Raises DeviceError if that driver cannot be used."""
    major, minor = version // 1000, version % 1000 // 10
    too_old = f"the NVIDIA driver is too old: it has CUDA {major}.{minor}"
    if (major, minor) < _OLDEST_DRIVER:
        raise DeviceError(f"{too_old}, but 12.3 or later is needed")
    if major > 12:
        return
    if not bindings.__version__.startswith("12."):
        newer = f"cuda-bindings {bindings.__version__}"
    elif (compiler := _load_nvrtc_12()) != 12:
        newer = f"NVRTC {compiler}"
    else:
        return
    raise DeviceError(
        f"{too_old}, but CUDA 13 (driver release 580) is needed for {newer}. Update it, or run"
        " pip install './plugins/backend-cuda[cu12]' in a clone of loomgrad"
    )


def _load_nvrtc_12() -> int:
    """The major version in use: the bindings take a library that is loaded, or else the newest."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("nvidia-cuda-nvrtc-cu12") or ():
            if file.name in _NVRTC_12_FILES:
                ctypes.CDLL(str(file.locate()))
    return int(nvrtc.nvrtcVersion()[1])
