"""The table from ATen operators to the rules that lower them to tensors.

A rule takes an `Out` and then the operator's arguments, by position and with defaults filled in.
Keywords that only describe the result, such as `dtype`, are left out. PyTorch has already checked
the arguments, and the results are cast to the dtypes that it expects. A rule writes to no
argument, and a size may be symbolic, so it keeps sizes out of `int`, `range` and `float`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket

from loomgrad import Tensor
from loomgrad.backend import DType
from loomgrad_aten.dtypes import converted, scalar

F = TypeVar("F", bound=Callable[..., Any])
Operator: TypeAlias = "OpOverload[..., Any]"
aten: Any = torch.ops.aten

_OF_THE_RESULT = {"dtype", "layout", "device", "pin_memory", "memory_format", "generator"}


class Out(NamedTuple):
    """The dtype and the device of an operator's first result."""

    dtype: DType
    device: str

    def full(self, shape: Sequence[int], value: float) -> Tensor:
        return Tensor.full(tuple(shape), scalar(value, self.dtype), self.device, self.dtype)


class Rule(NamedTuple):
    lower: Callable[..., Any]
    reads_data: Callable[..., bool] | None
    """Whether, for these PyTorch arguments, it reads values to find its results' shapes."""


TABLE: dict[Operator, Rule] = {}


def has_kernel(op: Operator, key: str) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and bool(
        torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


def is_composite(op: Operator) -> bool:
    """Whether PyTorch takes it apart before any backend, or any tracing, sees it."""
    return has_kernel(op, "CompositeImplicitAutograd") and not has_kernel(op, "CPU")


def overloads(*operators: Any) -> Iterator[Operator]:
    """A packet stands for those of its overloads that reach a backend and write to nothing."""
    for each in operators:
        if not isinstance(each, OpOverloadPacket):
            yield each
            continue
        for op in (getattr(each, name) for name in each.overloads()):
            is_dispatched = torch._C._dispatch_has_kernel(op.name())
            is_named = "Dimname" in op.name() or "names" in op.name()
            if is_dispatched and not (is_composite(op) or is_named or op._schema.is_mutable):
                yield op


def lowers(*operators: Any, reads_data: Callable[..., bool] | None = None) -> Callable[[F], F]:
    """Registers the decorated function as the rule of these operators."""

    def register(function: F) -> F:
        TABLE.update(dict.fromkeys(overloads(*operators), Rule(function, reads_data)))
        return function

    return register


def always(*_: object) -> bool:
    return True


@functools.cache
def _parameters(op: Operator) -> list[tuple[int, str, Any]]:
    listed = enumerate(op._schema.arguments)
    kept = [(at, x) for at, x in listed if not (x.kwarg_only and x.name in _OF_THE_RESULT)]
    return [(at, each.name, each.default_value) for at, each in kept]


def positional(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments as the operator's rule takes them."""
    count = len(args)
    return [args[at] if at < count else kwargs.get(name, x) for at, name, x in _parameters(op)]


def reads_data(op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    asked = TABLE[op].reads_data
    return asked is not None and asked(*positional(op, args, kwargs))


def lower(
    op: Operator, arguments: Sequence[Any], dtypes: Sequence[DType | None], device: str
) -> list[Tensor | None]:
    """The operator's results, in these dtypes. One whose dtype is None is not wanted."""
    if (first := next(filter(None, dtypes), None)) is None:
        return [None] * len(dtypes)
    found = TABLE[op].lower(Out(first, device), *arguments)
    pairs = zip([found] if isinstance(found, Tensor) else found, dtypes, strict=True)
    return [None if x is None or dtype is None else converted(x, dtype) for x, dtype in pairs]
