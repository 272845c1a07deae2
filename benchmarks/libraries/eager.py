"""PyTorch, one operation at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.rows import Array


def loss(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (functional.gelu(x @ a, approximate="tanh") @ b).square().mean()


def _gradients(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(loss(x, a.requires_grad_(), b.requires_grad_()), (a, b))


def dropout_loss(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1).square().sum()


def _dropout_attention(*given: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return torch.autograd.grad(dropout_loss(*[each.requires_grad_() for each in given]), given)


def _upsampling_gradient(x: torch.Tensor, g: torch.Tensor) -> Any:
    return torch.ops.aten.upsample_bilinear2d_backward(g, g.shape[2:], x.shape, False)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "matmul": lambda a, b: a @ b,
    "linear": lambda x, w, b: functional.gelu(functional.linear(x, w, b), approximate="tanh"),
    "matvec": lambda x, w: functional.linear(x, w),
    "conv": lambda x, w: functional.conv2d(x, w, padding=1).relu(),
    "attention": lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
    "softmax": lambda x: x.softmax(-1),
    "layernorm": lambda x, y, g: functional.layer_norm(x + y, g.shape, g),
    "pointwise": lambda x, y: functional.silu(x) * y + x.tanh(),
    "column_sum": lambda x: x.sum(0),
    "gather": lambda table, indices: functional.embedding(indices, table),
    "cumsum": lambda x: x.cumsum(0, dtype=torch.int32),
    "gradients": _gradients,
    "histogram": lambda zeros, bins, ones: zeros.index_add(0, bins, ones),
    "segment_sum": lambda x, sources, targets: torch.zeros_like(x).index_add_(
        0, targets, x[sources]
    ),
    "argsort": lambda x: x.argsort(stable=True),
    "sort": lambda x: x.sort(),
    "top_50": lambda x: x.topk(50),
    "argmax": lambda x: x.argmax(-1),
    "upsampling_gradient": _upsampling_gradient,
    "dropout_attention": _dropout_attention,
    "grouped_attention": lambda q, k, v: functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, enable_gqa=True
    ),
    "one_query": lambda q, k, v: functional.scaled_dot_product_attention(q, k, v),
    "normal": lambda x: torch.randn_like(x),
    "transposed_conv": lambda x, w: functional.conv_transpose2d(x, w, stride=2, padding=1),
    "experts": lambda x, w, chosen: x[:, None] @ w[chosen],
    "cat": lambda *parts: torch.cat(parts, 1),
}


def upload(array: Array, device: str) -> torch.Tensor:
    # from_numpy does not know bfloat16. The copy is aligned as PyTorch's own tensors are.
    raw = torch.from_numpy(array.view(np.uint8)).to(device.lower(), copy=True)
    return raw.view(getattr(torch, array.dtype.name))


def prepare(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def wait(result: object, device: str) -> None:
    if device == "CUDA":
        torch.cuda.synchronize()


def download(tensor: torch.Tensor) -> Array:
    return tensor.double().numpy(force=True)


def version() -> str:
    return str(torch.__version__)
