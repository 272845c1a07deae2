"""loomgrad under TinyJit, with no search."""

from collections.abc import Callable
from importlib import metadata
from typing import Any

from benchmarks.rows import Array
from loomgrad import Device, Tensor, TinyJit

OPERATIONS: dict[str, Callable[..., Any]] = {
    "matmul": lambda a, b: a @ b,
    "linear": lambda x, w, b: (x @ w.T + b).gelu(),
    "matvec": lambda x, w: x @ w.T,
    "conv": lambda x, w: x.conv2d(w, padding=1).relu(),
    "attention": lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True),
    "softmax": lambda x: x.softmax(-1),
    "layernorm": lambda x, y, g: (x + y).layernorm() * g,
    "pointwise": lambda x, y: x.silu() * y + x.tanh(),
    "column_sum": lambda x: x.sum(0),
    "gather": lambda table, indices: table[indices],
    "cumsum": lambda x: x.cumsum(0),
    "gradients": lambda x, a, b: ((x @ a).gelu() @ b).square().mean().gradient(a, b),
}


def upload(array: Array, device: str) -> Tensor:
    return Tensor(array, device=device).realize()


def prepare(function: Callable[..., Any]) -> Callable[..., Any]:
    return TinyJit(function)


def wait(result: object, device: str) -> None:
    Device[device].synchronize()


def download(tensor: Tensor) -> Array:
    return tensor.numpy()


def version() -> str:
    return metadata.version("loomgrad")
