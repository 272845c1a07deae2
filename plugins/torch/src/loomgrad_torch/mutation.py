"""In-place and `out=` operators, as their functional twins and a write."""

from __future__ import annotations

from typing import Any

import torch

from loomgrad_aten.table import Operator, aten
from loomgrad_torch.fallback import tensors_in, written_by
from loomgrad_torch.memory import copy, resize

_FILLS = {"fill_", "zero_"}


def _signature(op: Operator) -> list[tuple[str, str]]:
    """Its inputs. An `out` tensor stands for the keywords that describe the result."""
    options = "dtype", "layout", "device", "pin_memory"
    inputs = [x for x in op._schema.arguments if not x.is_out]
    return [(x.name, str(x.type)) for x in inputs if not (x.kwarg_only and x.name in options)]


def functional_twin(op: Operator) -> Operator | None:
    """The overload that returns what `op` writes."""
    name = op._opname
    is_operator = name.startswith("__i") and name.endswith("__")
    plain = f"__{name[3:]}" if is_operator else name if name.endswith("__") else name.rstrip("_")
    writes = [each for each in op._schema.arguments if each.is_write]
    for packet in filter(None, (getattr(aten, x, None) for x in (f"{plain}_functional", plain))):
        for twin in (getattr(packet, each) for each in packet.overloads()):
            schema = twin._schema
            is_alike = _signature(twin) == _signature(op) and len(schema.returns) == len(writes)
            if is_alike and not schema.is_mutable and torch._C._dispatch_has_kernel(twin.name()):
                return twin  # type: ignore[no-any-return]
    return None


def run_through(op: Operator, twin: Operator, *args: Any, **kwargs: Any) -> Any:
    outs = [each.name for each in op._schema.arguments if each.is_out]
    targets = tensors_in([kwargs[name] for name in outs]) or written_by(op, args, kwargs)
    options = {name: each for name, each in kwargs.items() if name not in outs}
    taken = {each.name for each in twin._schema.arguments if each.kwarg_only}
    for name in taken & {"dtype", "device"} if outs else ():
        options[name] = options.get(name) or getattr(targets[0], name)
    if outs:  # a batch norm also writes to its running statistics
        targets += [
            x for x in written_by(op, args, options) if len(twin._schema.returns) > len(outs)
        ]
    for target, result in zip(targets, tensors_in(twin(*args, **options)), strict=True):
        if not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(
                f"result type {result.dtype} can't be cast to the desired output type"
                f" {target.dtype}"
            )
        if outs:
            resize(target, result.shape)
        elif result.shape != target.shape:
            raise RuntimeError(
                f"output with shape {[*target.shape]} doesn't match the broadcast shape"
                f" {[*result.shape]}"
            )
        if op._opname in _FILLS:  # which may write to a broadcast
            once = tuple(slice(None if step else 1) for step in target.stride())
            target, result = target[once], result[once]
        copy(target, result)
    returned = len(op._schema.returns)
    return None if not returned else targets[0] if returned == 1 else tuple(targets[:returned])
