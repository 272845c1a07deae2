"""JAX under jax.jit."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.rows import Array


def _attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    result = jax.nn.dot_product_attention(
        q, k, v, is_causal=True, implementation="xla" if jax.default_backend() == "cpu" else "cudnn"
    )
    return result.swapaxes(1, 2)


def _layernorm(x: jax.Array, y: jax.Array, g: jax.Array) -> jax.Array:
    return jax.nn.standardize((x + y).astype(np.float32), epsilon=1e-5).astype(g.dtype) * g


def _loss(x: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return jax.numpy.square(jax.nn.gelu(x @ a) @ b).mean()


OPERATIONS: dict[str, Callable[..., Any]] = {
    "matmul": lambda a, b: a @ b,
    "linear": lambda x, w, b: jax.nn.gelu(x @ w.T + b),
    "matvec": lambda x, w: x @ w.T,
    "conv": lambda x, w: jax.nn.relu(jax.lax.conv(x, w, (1, 1), "SAME")),
    "attention": _attention,
    "softmax": jax.nn.softmax,
    "layernorm": _layernorm,
    "pointwise": lambda x, y: jax.nn.silu(x) * y + jax.numpy.tanh(x),
    "column_sum": lambda x: x.sum(0),
    "gather": lambda table, indices: table[indices],
    "cumsum": lambda x: x.cumsum(),
    "gradients": jax.grad(_loss, argnums=(1, 2)),
}


def upload(array: Array, device: str) -> Any:
    return jax.device_put(array, jax.devices(device.lower())[0])


def prepare(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function)


def wait(result: Any, device: str) -> None:
    (result[0] if isinstance(result, tuple) else result).block_until_ready()


def download(tensor: jax.Array) -> Array:
    return np.asarray(tensor)


def version() -> str:
    return jax.__version__
