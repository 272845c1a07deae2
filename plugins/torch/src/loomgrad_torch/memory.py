"""The operators that make, view, resize and copy tensors, with which a device begins."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from loomgrad_aten.dtypes import widened
from loomgrad_aten.layouts import Layout, dense_strides
from loomgrad_aten.table import Operator, aten
from loomgrad_torch.storage import (
    NAME,
    ON_THE_CPU,
    download,
    is_loom,
    new_storage,
    new_tensor,
    read,
    upload,
    write,
)

F = TypeVar("F", bound=Callable[..., Any])

KERNELS: dict[Operator, Callable[..., Any]] = {
    op: functools.partial(op.redispatch, ON_THE_CPU)
    for op in (
        *(aten.as_strided.default, aten.view.default, aten._reshape_alias.default),
        *(aten.unfold.default, aten.view_as_real.default, aten.view_as_complex.default),
        aten.is_set_to.default,
    )
}


def kernel(*operators: Operator) -> Callable[[F], F]:
    def register(function: F) -> F:
        KERNELS.update(dict.fromkeys(operators, function))
        return function

    return register


def check_device(device: torch.device | None) -> None:
    if device is not None and device.type == NAME and device.index:
        raise RuntimeError(f"there is no {device}: LOOM_DEVICE chooses the one {NAME} device")


def _like(template: torch.Tensor) -> torch.Tensor:
    return new_tensor(template.shape, template.stride(), template.dtype)


@kernel(aten.empty.memory_format)
def _empty(shape: Sequence[int], *, device: Any = None, **options: Any) -> torch.Tensor:
    check_device(device)
    return _like(torch.empty(shape, device="meta", **options))


@kernel(aten.empty_strided.default)
def _empty_strided(*layout: Sequence[int], device: Any = None, **options: Any) -> torch.Tensor:
    check_device(device)
    return _like(torch.empty_strided(*layout, device="meta", **options))


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """The numbers in its memory, whatever its lazy conjugation and negation."""
    plain = tensor.detach()
    torch._C._set_conj(plain, False)
    torch._C._set_neg(plain, False)
    return torch.view_as_real(plain) if plain.is_complex() else plain


def _is_plain(tensor: torch.Tensor) -> bool:
    return not (tensor.is_complex() or tensor.is_neg())


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    if _is_plain(tensor):
        return download(tensor)
    found = download(_real(tensor))
    found = torch.view_as_complex(found) if tensor.is_complex() else found
    found = found.conj_physical() if tensor.is_conj() else found
    return -found if tensor.is_neg() else found


def check_writable(tensor: torch.Tensor) -> None:
    if any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a"
            " single memory location. Please clone() the tensor before performing the operation."
        )


@kernel(aten.copy_.default)
def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not is_loom(target):
        return target.copy_(to_host(source))
    if target.numel():
        check_writable(target)
    source.expand(target.shape)  # which raises if it does not fit
    if is_loom(source) and _is_plain(source) and _is_plain(target):
        write(target, read(source))
        return target
    if is_loom(source) and target.is_complex() and not (source.is_neg() or target.is_neg()):
        value = widened(read(_real(source)))
        value = value.view_as_complex() if source.is_complex() else value.complex(0)
        value = value.conj() if source.is_conj() != target.is_conj() else value
        write(_real(target), value.view_as_real())
        return target
    host = (to_host(source) if is_loom(source) else source).to("cpu", target.dtype)
    host = host.conj() if target.is_conj() else host
    host = (-host if target.is_neg() else host).resolve_conj().resolve_neg()
    write(_real(target), upload(_real(host)))
    return target


@kernel(aten._to_copy.default)
def _to_copy(tensor: torch.Tensor, **options: Any) -> Any:
    """A copy to the CPU that does not block would ask for pinned memory."""
    whole = torch._C.DispatchKey.CompositeExplicitAutograd
    return aten._to_copy.default._op_dk(whole, tensor, **options | {"non_blocking": False})


@kernel(aten._copy_from.default)
def _copy_from(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> Any:
    return copy(target, source)


@kernel(aten._local_scalar_dense.default)
def _item(tensor: torch.Tensor) -> Any:
    return to_host(tensor).item()


@kernel(aten.equal.default)
def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@kernel(aten.set_.source_Storage_storage_offset)
def _set(tensor: torch.Tensor, storage: Any, offset: int, shape: Any, strides: Any = ()) -> Any:
    """A storage that is too small is replaced by a larger copy."""
    strides = strides or dense_strides(shape, range(len(shape)))
    span = Layout(tuple(shape), tuple(strides)).span
    if span and (nbytes := (offset + span) * tensor.itemsize) > storage.nbytes():
        old, storage = _bytes_of(storage), new_storage(nbytes)
        _bytes_of(storage)[: len(old)] = old
    where = storage, offset, shape, strides
    return aten.set_.source_Storage_storage_offset.redispatch(ON_THE_CPU, tensor, *where)


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    found: torch.Tensor = _set_whole(new_tensor((0,), (1,), torch.uint8), storage)
    return found


@kernel(aten.set_.source_Storage)
def _set_whole(tensor: torch.Tensor, storage: Any) -> Any:
    return _set(tensor, storage, 0, (storage.nbytes() // tensor.itemsize,))


@kernel(aten.set_.source_Tensor)
def _set_as(tensor: torch.Tensor, other: torch.Tensor) -> Any:
    offset = int(other.storage_offset())
    return _set(tensor, other.untyped_storage(), offset, other.shape, other.stride())


@kernel(aten.set_.default)
def _set_nothing(tensor: torch.Tensor) -> Any:
    return _set_whole(tensor, new_storage(0))


@kernel(aten.resize_.default)
def resize(tensor: torch.Tensor, shape: Sequence[int], *, memory_format: Any = None) -> Any:
    if tuple(shape) == tensor.shape and memory_format is None:
        return tensor
    strides = torch.empty(shape, device="meta", memory_format=memory_format).stride()
    return _set(tensor, tensor.untyped_storage(), int(tensor.storage_offset()), shape, strides)


@kernel(aten.record_stream.default)
def _record_stream(*_: Any) -> None:
    """The device has one stream."""
