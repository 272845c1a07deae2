"""What a device in C++ gives through its allocator and its hooks, and one in Python cannot.

PyTorch would otherwise raise an internal error for these, or follow a storage's address.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from loomgrad_torch import module
from loomgrad_torch.storage import NAME, is_loom, new_storage

_PINNED = "_loom_is_pinned"
_Storage: Any = torch.UntypedStorage


def apply_patches(library: Any) -> None:
    _patch_storages()
    _patch_accelerator()
    library.impl("_pin_memory", _pin_memory, "CPU")
    library.impl("is_pinned", _is_pinned, "CPU")
    ForkingPickler.register(torch.Tensor, _reduce)
    ForkingPickler.register(torch.nn.Parameter, _reduce)
    torch.Generator = Generator  # type: ignore[misc]


def _names_ours(device: Any) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type == NAME


def _new_storage(cls: Any, *args: Any, **kwargs: Any) -> Any:
    """Loading and `deepcopy` make storages."""
    if not _names_ours(device := kwargs.get("device")):
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    if not args or isinstance(args[0], int):
        return new_storage(args[0] if args else 0)
    return _Storage(*args).to(device=device)


def _byteswap(storage: Any, itemsize: int) -> None:
    (host := storage.cpu())._byteswap(itemsize)
    storage.copy_(host)


def _refuse(*_: Any) -> Any:
    raise NotImplementedError(f"a storage on the {NAME} device has no memory for this to use")


def _patch_storages() -> None:
    def patch(name: str, ours: Callable[..., Any]) -> None:
        theirs = getattr(_Storage, name)

        def method(storage: Any, *args: Any, **kwargs: Any) -> Any:
            return (ours if storage.device.type == NAME else theirs)(storage, *args, **kwargs)

        setattr(_Storage, name, method)

    _Storage.__new__ = staticmethod(_new_storage)
    patch("new", lambda _: new_storage(0))
    patch("_byteswap", _byteswap)
    patch("resize_", _refuse)
    item = _Storage.__getitem__
    patch("__getitem__", lambda x, at: _refuse() if isinstance(at, slice) else item(x, at))


def _patch_accelerator() -> None:
    """`torch.accelerator` looks these up at each call."""
    for name, function in {
        "synchronizeDevice": module.synchronize,
        "isAllocatorInitialized": module.is_initialized,
        "emptyCache": module.empty_cache,
        "emptyHostCache": module.empty_cache,
        "getDeviceStats": module.memory_stats,
        "resetPeakStats": module.reset_peak_memory_stats,
        "resetAccumulatedStats": lambda _: None,  # none are kept
        "getMemoryInfo": module.mem_get_info,
    }.items():
        setattr(torch._C, f"_accelerator_{name}", function)


def _pin_memory(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    """All memory is copied to the device alike, so pinning is only a copy and a mark."""
    setattr((pinned := tensor.clone()).untyped_storage(), _PINNED, True)
    return pinned


def _is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
    return hasattr(tensor.untyped_storage(), _PINNED)


def _reduce(tensor: torch.Tensor) -> Any:
    """Another process gets a copy, since it cannot share the device's memory."""
    return (pickle.loads, (pickle.dumps(tensor),)) if is_loom(tensor) else reduce_tensor(tensor)


_Generator: Any = torch.Generator


class _OnLoom(_Generator):  # type: ignore[misc]
    """One of the CPU's, which seeds each draw on the device."""

    @property
    def device(self) -> torch.device:
        return torch.device(NAME, 0)

    def __reduce__(self) -> Any:
        return type(self), (), super().__reduce__()[2]


class _GeneratorType(type(_Generator)):  # type: ignore[misc]
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Generator:
            return super().__call__(*args, **kwargs)
        is_ours = any(map(_names_ours, (*args, *kwargs.values())))
        return _OnLoom() if is_ours else _Generator(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return bool(type.__instancecheck__(_Generator if cls is Generator else cls, instance))


class Generator(_Generator, metaclass=_GeneratorType):  # type: ignore[misc]
    """Stands for `torch.Generator`, and makes one of those for any other device."""
