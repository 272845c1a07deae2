"""Layers whose weights stay as a file stores them, and are decoded by the kernels that use them."""

from __future__ import annotations

from typing import Any

from loomgrad import Tensor, nn
from loomgrad.dtype import DTypeLike
from loomgrad.helpers import get_child
from loomgrad.nn.gguf import Packed


class Matrices:
    """A linear layer for each of `count` experts."""

    def __init__(self, count: int, inputs: int, outputs: int, bias: bool) -> None:
        self.weight = Tensor.uniform(count, outputs, inputs, low=-(b := inputs**-0.5), high=b)
        self.bias = Tensor.zeros(count, outputs) if bias else None


class ComputedLayer:
    """Stands in for a layer, whose `weight` it computes from other tensors."""

    bias: Tensor | None

    @property
    def weight(self) -> Tensor:
        raise NotImplementedError


class PackedLinear(ComputedLayer):
    """Stands in for `nn.Linear`. No decoded weight is kept, so each use can fuse its own."""

    def __init__(self, packed: Packed, dtype: DTypeLike, bias: Tensor | None = None) -> None:
        self.packed, self.dtype, self.bias = packed, dtype, bias

    @property
    def weight(self) -> Tensor:
        return self.packed.decode().cast(self.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return x.linear(self.weight.T, self.bias)


class PackedEmbedding(PackedLinear):
    def __call__(self, x: Tensor) -> Tensor:
        rows, stored = self.packed.data[x], self.packed.format
        if stored is not None:
            rows = stored.decode(rows.unflatten(-1, (-1, stored.block_bytes))).flatten(-2)
        return rows.cast(self.dtype)


def is_matrix(model: object, path: str) -> bool:
    """Whether the tensor at `path` is the weight of a layer that can be packed."""
    place, _, name = path.rpartition(".")
    is_weight = bool(place) and name == "weight"
    return is_weight and type(get_child(model, place)) in (nn.Linear, nn.Embedding, Matrices)


def install_packed(model: object, place: str, packed: Packed, dtype: DTypeLike) -> None:
    """Replaces the layer at that path, of a kind that `is_matrix` accepts."""
    if isinstance(old := get_child(model, place), nn.Embedding):
        install(model, place, PackedEmbedding(packed, dtype))
    else:
        install(model, place, PackedLinear(packed, dtype, old.bias))


def install(model: object, place: str, layer: object) -> None:
    above, _, name = place.rpartition(".")
    owner: Any = get_child(model, above) if above else model
    if isinstance(owner, list | dict):
        owner[int(name) if name.isdecimal() and name not in owner else name] = layer  # type: ignore[index]
    else:
        setattr(owner, name, layer)
