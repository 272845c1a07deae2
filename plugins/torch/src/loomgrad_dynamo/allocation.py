"""Memory for results and temporaries, from PyTorch's own allocators."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch

_LARGE = 1 << 20


def allocate(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes >= _LARGE:
        # As NumPy does: faults on small pages take several times as long as the writes.
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise(start, tensor.data_ptr() + tensor.nbytes - start, mmap.MADV_HUGEPAGE)
    return tensor


if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
