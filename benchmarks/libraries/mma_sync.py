"""The peers that use `mma.sync` alone: a Triton product, and PyTorch's FlashAttention-2."""

import os

import torch
import triton
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.libraries import eager
from benchmarks.libraries.eager import download, prepare, upload, version, wait

__all__ = ["OPERATIONS", "download", "prepare", "upload", "version", "wait"]

os.environ["DISABLE_MMA_V3"] = "1"
_CONFIGS = [
    triton.Config({"height": 128, "width": width, "depth": 64}, num_warps=warps, num_stages=3)
    for width, warps in ((128, 4), (128, 8), (256, 8))
]


@triton.autotune(_CONFIGS, key=["m", "n", "k"])
@triton.jit
def _product(
    a, b, out, m: tl.constexpr, n: tl.constexpr, k: tl.constexpr,
    height: tl.constexpr, width: tl.constexpr, depth: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    columns = tl.program_id(1) * width + tl.arange(0, width)[None, :]
    total = tl.zeros((height, width), tl.float32)
    for first in range(0, k, depth):
        at = first + tl.arange(0, depth)
        left = tl.load(a + rows * k + at[None, :], (rows < m) & (at[None, :] < k), 0)
        right = tl.load(b + at[:, None] * n + columns, (columns < n) & (at[:, None] < k), 0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    _product[lambda x: (-(-m // x["height"]), -(-n // x["width"]))](a, b, out, m, n, k)
    return out


def _attention(*operands: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return eager.OPERATIONS["attention"](*operands)


OPERATIONS = {"matmul": _matmul, "attention": _attention}
