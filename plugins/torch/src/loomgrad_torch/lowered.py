"""Runs a rule of the table on the device. PyTorch's meta kernel checks the arguments first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.node import map_aggregate

from loomgrad import Device, Tensor
from loomgrad.extend import random_state, set_random_state
from loomgrad_aten.dtypes import FROM_TORCH, TO_TORCH
from loomgrad_aten.errors import as_in_pytorch
from loomgrad_aten.layouts import dense_strides
from loomgrad_aten.table import TABLE, Operator, Out, lower, positional, reads_data
from loomgrad_torch.arguments import check_on_cpu
from loomgrad_torch.fallback import run_on_cpu, tensors_in
from loomgrad_torch.memory import check_device
from loomgrad_torch.storage import compute_pending, is_loom, new_tensor, read, upload, write

_MOST_SIGNATURES = 1 << 15
_results: dict[object, Any] = {}
"""What the meta kernel gave, by the signature of a call."""


def run_lowered(op: Operator, *args: Any, **kwargs: Any) -> Any:
    if reads_data(op, args, kwargs):
        return _run_reading_data(op, args, kwargs)
    if_pointwise = torch.Tag.pointwise in op.tags
    key = op, torch.get_default_dtype(), _signature((*args, *kwargs.items()), if_pointwise)
    if (metas := _results.get(key)) is None:
        if len(_results) > _MOST_SIGNATURES:
            _results.clear()
        metas = _results[key] = _meta_results(op, args, kwargs)
    if metas is NotImplemented:
        return run_on_cpu(op, *args, reason="for these dtypes", **kwargs)
    listed = [metas] if isinstance(metas, torch.Tensor) else metas
    dtypes = [None if each is None else FROM_TORCH[each.dtype] for each in listed]
    generator = kwargs.get("generator")
    try:
        with contextlib.nullcontext() if generator is None else _drawing_from(generator):
            values = lower(op, _values(positional(op, args, kwargs)), dtypes, Device.DEFAULT)
    except (AssertionError, IndexError, ValueError) as error:
        raise as_in_pytorch(error) from None
    results = [*map(_tensor_like, listed, values)]
    return results[0] if listed is not metas else type(metas)(results)


def _signature(x: Any, is_pointwise: bool) -> object:
    """All that the meta kernel's answer depends on. A step size may differ at every call."""
    if isinstance(x, torch.Tensor):
        return x.shape, x.stride(), x.dtype, x.device
    if isinstance(x, list | tuple):
        return (*[_signature(each, is_pointwise) for each in x],)
    is_ignored = (is_pointwise and type(x) is float) or isinstance(x, torch.Generator)
    return type(x), None if is_ignored else x


def _meta_results(op: Operator, args: Any, kwargs: Any) -> Any:
    given = tensors_in((args, kwargs))
    _check_devices(op, args, given)
    check_device(kwargs.get("device"))
    options = {name: x for name, x in kwargs.items() if name not in ("generator", "pin_memory")}
    options |= {"generator": None} if "generator" in kwargs else {}
    if any(each.name == "device" for each in op._schema.arguments):
        options["device"] = torch.device("meta")
    try:
        found = op(*map_aggregate(args, _as_meta), **map_aggregate(options, _as_meta))
    except NotImplementedError as error:
        if "Meta" not in str(error):
            raise
        return NotImplemented  # this version of PyTorch has no meta kernel for it
    except (AssertionError, ValueError) as error:  # as meta kernels in Python raise
        raise RuntimeError(f"{op}: {error}") from None
    check_on_cpu(op, args, kwargs)  # second, since its messages would give the stand-ins' sizes
    is_held = all(each.dtype in FROM_TORCH for each in given + tensors_in(found))
    is_real = not any(isinstance(each, complex) for each in (*args, *kwargs.values()))
    return found if is_held and is_real else NotImplemented


def _check_devices(op: Operator, args: Any, given: list[torch.Tensor]) -> None:
    """A 0-d tensor may be on the CPU, and so may Python's indices."""
    names = [each.name for each in op._schema.arguments]
    indices = tensors_in(args[1]) if names[1:2] == ["indices"] and isinstance(args[1], list) else []
    for each in given:
        may_differ = each.ndim == 0 or any(each is index for index in indices)
        if not is_loom(each) and not (each.is_cpu and may_differ):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {op} found loom:0"
                f" and {each.device}"
            )


def _as_meta(x: Any) -> Any:
    is_tensor = isinstance(x, torch.Tensor)
    return (
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if is_tensor else x
    )


def _values(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        if is_loom(x):
            return read(x)
        return upload(x) if x.ndim else Tensor(x.item(), dtype=FROM_TORCH[x.dtype])
    return [*map(_values, x)] if isinstance(x, list | tuple) else x


def _tensor_like(meta: torch.Tensor | None, value: Tensor | None) -> torch.Tensor | None:
    if meta is None or value is None:
        return None
    tensor = new_tensor(meta.shape, meta.stride(), meta.dtype)
    if meta.numel():
        assert value.shape == meta.shape, f"a rule gave {value.shape}, not {meta.shape}"
        write(tensor, value)
    return tensor


def _run_reading_data(op: Operator, args: Any, kwargs: Any) -> Any:
    """No meta kernel knows the shapes, so the rule's own results stand."""
    given = tensors_in((args, kwargs))
    if any(each.dtype not in FROM_TORCH for each in given):
        return run_on_cpu(op, *args, reason="for these dtypes", **kwargs)
    _check_devices(op, args, given)
    compute_pending()
    out = Out(FROM_TORCH[given[0].dtype], Device.DEFAULT)
    try:
        found = TABLE[op].lower(out, *_values(positional(op, args, kwargs)))
    except (AssertionError, IndexError, ValueError) as error:
        raise as_in_pytorch(error) from None
    return _contiguous(found) if isinstance(found, Tensor) else (*map(_contiguous, found),)


def _contiguous(value: Tensor) -> torch.Tensor:
    strides = dense_strides(value.shape, range(value.ndim))
    write(tensor := new_tensor(value.shape, strides, TO_TORCH[value.dtype]), value)
    return tensor


@contextlib.contextmanager
def _drawing_from(generator: torch.Generator) -> Iterator[None]:
    """The generator seeds a stream for this one operator, and the device's own stays put."""
    state = random_state()
    Tensor.manual_seed(int(torch.randint(2**32, (), generator=generator, device="cpu")))
    try:
        yield
    finally:
        set_random_state(state)
