"""A partial backend: an accelerator that has only products and convolutions. NumPy plays it.

Its package would name this module under the entry-point group `loomgrad.backends`, as NPU.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from loomgrad.backend import Allocator, DeviceInfo, Node, Subgraph, Target, Value, dtypes, hookimpl

API_VERSION = 2
Array: TypeAlias = np.ndarray[Any, Any]


class Memory(Allocator):
    def allocate(self, nbytes: int) -> Array:
        return np.empty(nbytes, np.uint8)

    def free(self, handle: Array) -> None:
        """NumPy frees it."""

    def copy_in(self, handle: Array, data: memoryview) -> None:
        handle[: data.nbytes] = data

    def copy_out(self, data: memoryview, handle: Array) -> None:
        data[:] = handle[: data.nbytes].data


def dot(a: Array, b: Array, axes: tuple[int, ...], dtype: object) -> Array:
    """Sums `a * b`, which broadcast, over `axes`."""
    rank = max(a.ndim, b.ndim)
    own = [[axis for axis, size in enumerate(x.shape, rank - x.ndim) if size > 1] for x in (a, b)]
    kept = sorted({*own[0], *own[1]} - {*axes})
    return np.asarray(np.einsum(a.squeeze(), own[0], b.squeeze(), own[1], kept, optimize=True))


def convolution(x: Array, weight: Array, sliding: Any, groups: int, dtype: object) -> Array:
    padded = np.pad(x, [(0, 0), (0, 0), *sliding.padding])
    windows = np.lib.stride_tricks.sliding_window_view(padded, sliding.size, (2, 3))
    strided = windows[:, :, :: sliding.stride[0], :: sliding.stride[1]]
    return np.asarray(np.einsum("nchwij,ocij->nohw", strided, weight, optimize=True))


LIBRARY: dict[str, Callable[..., Array]] = {"dot": dot, "convolution": convolution}


@hookimpl
def loomgrad_devices() -> list[DeviceInfo]:
    return [DeviceInfo("an accelerator for products and convolutions", simulated=True)]


@hookimpl
def loomgrad_target() -> Target:
    return Target("npu", native_dtypes=frozenset(dtypes.all))  # what its memory can hold


@hookimpl
def loomgrad_allocator() -> Allocator:
    return Memory()


@hookimpl
def loomgrad_fallback() -> str:
    return "CPU"


@hookimpl
def loomgrad_supports(node: Node) -> bool:
    if any(each.dtype != dtypes.float32 for each in (*node.operands, node.result)):
        return False
    if node.name == "convolution":
        sliding = node.attributes["sliding"]
        is_padded = min(map(min, sliding.padding)) >= 0  # and not cropped
        return node.attributes["groups"] == 1 and sliding.dilation == (1, 1) and is_padded
    return node.name == "dot"


@hookimpl
def loomgrad_compile(subgraph: Subgraph) -> Callable[..., None]:
    def array(handle: Array, value: Value) -> Array:
        return np.ndarray(value.shape, value.dtype.numpy, handle)

    def run(result: Array, *inputs: Array) -> None:
        known = dict(zip(subgraph.inputs, map(array, inputs, subgraph.inputs), strict=True))
        for node in subgraph.nodes:
            operands = [known[x] if x in known else np.float32(x.constant) for x in node.operands]
            found = LIBRARY[node.name](*operands, **node.attributes)
            known[node.result] = found.reshape(node.result.shape)
        array(result, subgraph.result)[...] = known[subgraph.result]

    return run
