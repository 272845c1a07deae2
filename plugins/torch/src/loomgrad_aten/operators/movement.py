"""Views, and the operators that only copy and arrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from loomgrad import Tensor
from loomgrad.backend import Ops
from loomgrad_aten.decompositions import decomposes
from loomgrad_aten.dtypes import converted, scalar, widened
from loomgrad_aten.layouts import inverse, storage_order
from loomgrad_aten.operators.indexing import rows, scattered
from loomgrad_aten.operators.reductions import positions
from loomgrad_aten.table import Out, aten, lowers


def along(x: Tensor, dim: int, entry: Any) -> tuple[Any, ...]:
    """An index that has `entry` at this axis."""
    return *[slice(None)] * (dim % x.ndim), entry


@lowers(aten.alias, aten.detach, aten.clone, aten._to_copy, aten.lift_fresh, aten.lift_fresh_copy)
@lowers(torch.ops.prims.convert_element_type)  # which is added after decomposing, for floats
def _same(out: Out, x: Tensor, *_: Any) -> Tensor:
    return x


@lowers(aten.copy)
def _copy(out: Out, x: Tensor, source: Tensor, _: bool) -> Tensor:
    return source.expand(x.shape)


@lowers(aten.view.default, aten._unsafe_view, aten._reshape_alias)
def _view(out: Out, x: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    return x.reshape(tuple(shape))


@lowers(aten.view.dtype)
def _view_dtype(out: Out, x: Tensor, _: object) -> Tensor:
    return x.bitcast(out.dtype)


@lowers(aten.expand)
def _expand(out: Out, x: Tensor, shape: Sequence[int], _: bool) -> Tensor:
    return x.expand(tuple(shape))


@lowers(aten.permute)
def _permute(out: Out, x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permute(tuple(order))


@lowers(aten.transpose, aten.t)
def _transpose(out: Out, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    return x.transpose(first, second)


@lowers(aten.squeeze)
def _squeeze(out: Out, x: Tensor, dims: Any = None) -> Tensor:
    return x.squeeze(dims)


@lowers(aten.unsqueeze)
def _unsqueeze(out: Out, x: Tensor, dim: int) -> Tensor:
    return x.unsqueeze(dim)


@lowers(aten.select)
def _select(out: Out, x: Tensor, dim: int, index: int) -> Tensor:
    return x[along(x, dim, index)]


@lowers(aten.slice)
def _slice(out: Out, x: Tensor, dim: int, *ends: Any) -> Tensor:
    return x[along(x, dim, slice(*ends))]


@lowers(aten.split_with_sizes, aten.split)
def _split(out: Out, x: Tensor, sizes: Any, dim: int) -> Sequence[Tensor]:
    return x.split(sizes, dim)


@lowers(aten.unbind)
def _unbind(out: Out, x: Tensor, dim: int) -> list[Tensor]:
    return [x[along(x, dim, at)] for at in range(x.shape[dim])]


@lowers(aten.unfold)
def _unfold(out: Out, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    return x.unfold(dim, size, step) if x.ndim else x.reshape(1)[:size]


@lowers(aten.diagonal)
def _diagonal(out: Out, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    return x.diagonal(offset, first, second)


@lowers(aten.flip)
def _flip(out: Out, x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.flip(tuple(dims))


@lowers(aten.cat)
def _cat(out: Out, pieces: Sequence[Tensor], dim: int) -> Tensor:
    kept = [converted(each, out.dtype) for each in pieces if each.shape != (0,)]
    return kept[0].cat(*kept[1:], dim=dim) if kept else pieces[0]


@lowers(aten.repeat)
def _repeat(out: Out, x: Tensor, repeats: Sequence[int]) -> Tensor:
    return x.repeat(tuple(repeats))


@lowers(aten.constant_pad_nd)
def _pad(out: Out, x: Tensor, padding: Sequence[int], value: float) -> Tensor:
    return x.pad(tuple(padding), value=scalar(value, x.dtype))


@lowers(aten.tril)
def _tril(out: Out, x: Tensor, diagonal: int) -> Tensor:
    return x.tril(diagonal)


@lowers(aten.triu)
def _triu(out: Out, x: Tensor, diagonal: int) -> Tensor:
    return x.triu(diagonal)


@lowers(aten.slice_scatter)
def _slice_scatter(out: Out, x: Tensor, source: Tensor, dim: int, *ends: Any) -> Tensor:
    """A selection, which fuses where a write would not."""
    (start, _, step), size, count = ends, x.shape[dim], source.shape[dim]
    if step != 1:
        (result := x.clone())[along(x, dim, slice(*ends))] = source
        return result
    if count == size or count == 0:
        return source if count else x
    start = 0 if start is None else max(start + size, 0) if start < 0 else start
    padding = [
        (start, size - start - count) if at == dim % x.ndim else None for at in range(x.ndim)
    ]
    places = positions(x, dim)
    inside = (places >= start) & (places < start + count)
    found: Tensor = inside.where(converted(source, x.dtype).pad(padding), x)
    return found


@lowers(aten.select_scatter)
def _select_scatter(out: Out, x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    inside = positions(x, dim).eq(index + x.shape[dim] if index < 0 else index)
    return inside.where(converted(source, x.dtype).unsqueeze(dim), x)


@lowers(aten.diagonal_scatter)
def _diagonal_scatter(out: Out, x: Tensor, source: Tensor, offset: int, *dims: int) -> Tensor:
    if source.shape != (shape := x.diagonal(offset, *dims).shape):
        raise RuntimeError(f"expected src to have the diagonal's size {shape}, not {source.shape}")
    row, column = (positions(x, each) for each in dims)
    lead = [positions(x, at) for at in range(x.ndim) if at not in [each % x.ndim for each in dims]]
    picked = rows(converted(source, x.dtype), *lead, row.minimum(column)) if source.numel() else x
    return (column - row).eq(offset).where(picked, x)


@lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def _reflection_pad(out: Out, x: Tensor, padding: Sequence[int]) -> Tensor:
    for axis, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        if max(before, after) > (last := x.shape[-axis] - 1):
            raise RuntimeError(f"padding {before, after} must be less than the size {last + 1}")
        places = Tensor.arange(-before, last + 1 + after, device=x.device)
        x = rows(x.transpose(0, -axis), last - (last - places.abs()).abs()).transpose(0, -axis)
    return x


@decomposes(aten.as_strided_scatter)
def _as_strided_scatter(x: Any, source: Any, shape: Any, strides: Any, offset: Any = None) -> Any:
    """A write through one of several inputs that alias is traced as this."""
    flat = x.permute(order := storage_order(x.stride()))
    if not flat.is_contiguous() or x.storage_offset() != 0:
        return NotImplemented
    places = torch.full((), offset or 0, device=x.device)
    for size, stride in zip(shape, strides, strict=True):
        places = places.unsqueeze(-1) + torch.arange(size, device=x.device) * stride
    return flat.flatten().index_put((places,), source).view(flat.shape).permute(inverse(order))


@lowers(aten.replication_pad1d_backward, aten.replication_pad2d_backward)
@lowers(aten.replication_pad3d_backward)
def _replication_pad_backward(out: Out, g: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    g = widened(g)
    for axis, before in enumerate(padding[::2], 1):
        g = g.transpose(0, -axis)
        places = (positions(g, 0).flatten() - before).clamp(0, x.shape[-axis] - 1)
        zeros = Out(g.dtype, g.device).full((x.shape[-axis], *g.shape[1:]), 0)
        g = scattered(zeros, g, [places], Ops.ADD).transpose(0, -axis)
    return g
