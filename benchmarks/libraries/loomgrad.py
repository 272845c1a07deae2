"""loomgrad under TinyJit, with no search."""

from collections.abc import Callable
from importlib import metadata
from typing import Any

from benchmarks.rows import Array
from loomgrad import Device, Tensor, TinyJit


def _segment_sum(x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    rows = x[sources]
    return x.zeros_like().scatter_reduce(0, targets[:, None].expand(rows.shape), rows, "sum")


def _dropout_attention(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    with Tensor.train():
        return q.scaled_dot_product_attention(k, v, dropout_p=0.1).square().sum().gradient(q, k, v)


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
    "histogram": lambda zeros, bins, ones: zeros.scatter_reduce(0, bins, ones, "sum"),
    "segment_sum": _segment_sum,
    "argsort": lambda x: x.argsort(),
    "sort": lambda x: x.sort(),
    "top_50": lambda x: x.topk(50),
    "argmax": lambda x: x.argmax(-1),
    "upsampling_gradient": lambda x, g: x.interpolate(g.shape[2:]).gradient(x, gradient=g),
    "dropout_attention": _dropout_attention,
    "grouped_attention": lambda q, k, v: q.scaled_dot_product_attention(
        k, v, is_causal=True, enable_gqa=True
    ),
    "one_query": lambda q, k, v: q.scaled_dot_product_attention(k, v),
    "normal": lambda x: x.randn_like(),
    "transposed_conv": lambda x, w: x.conv_transpose2d(w, stride=2, padding=1),
    "experts": lambda x, w, chosen: x[:, None] @ w[chosen],
    "cat": lambda first, *others: first.cat(*others, dim=1),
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
