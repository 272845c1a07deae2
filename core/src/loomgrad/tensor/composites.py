"""Functions of tensors that are one node of a plain graph, and so cost little to call again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

from loomgrad.dtype import DType
from loomgrad.ops.registry import ValueType
from loomgrad.settings import VIZ
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.storage.deferred import Deferred, without_history
from loomgrad.tensor.storage.disk import DiskStorage
from loomgrad.tensor.tracing import Trace, active_trace
from loomgrad.uop import tensors
from loomgrad.uop.args import Named
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops

F = TypeVar("F", bound=Callable[..., Any])
_OPERAND = object()
_defers = ContextVar("defers", default=True)


@contextmanager
def undeferred() -> Iterator[None]:
    """For a block whose nodes must be the compiler's own."""
    token = _defers.set(False)
    try:
        yield
    finally:
        _defers.reset(token)


def composite(function: F, in_recordings: bool = False) -> F:
    """Defers a function that depends on its arguments alone, and gives new float tensors.

    Its first argument is a tensor. A constant node is an operand too, and so may vary. A float
    might vary, so a call with one is not deferred. A recording differentiates at once, and gains
    only `in_recordings` of a function that has no gradient.
    """
    operation = _Composite(function)

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        is_wanted = (trace := active_trace.get()) is None or (
            in_recordings and type(trace) is Trace
        )
        if not (is_wanted and _defers.get() and not VIZ.value and _may_defer(args, options)):
            return function(*args, **options)
        first, given = args[0], [each for each in args if isinstance(each, TensorBase | UOp)]
        operands = tuple([each if type(each) is UOp else each._node for each in given])  # type: ignore[union-attr]
        slots = tuple([_OPERAND if isinstance(each, TensorBase | UOp) else each for each in args])
        form = type(first), slots, *options.items()
        types, is_list, *_ = operation.template(form, _types_of(operands))
        named = Named(operation, (("form", form),), "", len(types))
        node = UOp(Ops.NAMED, types[0][1], operands, named)
        if not is_list:
            return first._derive(node, *given)
        results = [UOp(Ops.RESULT, kind, (node,), at) for at, (_, kind) in enumerate(types) if at]
        made = first._derive(node, *given)
        return [made, *[made._of(each, made.requires_grad) for each in results]]

    return cast(F, call)


def _may_defer(args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    if not isinstance(first := args[0], TensorBase) or not first.dtype.is_float:
        return False
    device = first.device
    for each in args:
        if isinstance(each, TensorBase):
            impl = each._impl
            is_plain = impl.storage.version.device == device and UOp not in map(type, impl.shape)
            if not is_plain or type(impl.storage) is DiskStorage:
                return False
        elif not (each.op is Ops.CONST if type(each) is UOp else _is_fixed(each)):
            return False
    return type(device) is str and all(map(_is_fixed, options.values()))


def _is_fixed(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    return value is None or type(value) in (bool, int, str, DType) or isinstance(value, _Rule)


_Rule = type(_is_fixed)


def _types_of(operands: tuple[UOp, ...]) -> tuple[Any, ...]:
    return tuple([(each.shape, each.dtype, each.device) for each in operands])


class _Template(NamedTuple):
    """What a function gives for all operands of some shapes, dtypes and devices."""

    types: list[ValueType]
    is_list: bool
    operands: tuple[UOp, ...]
    results: UOp


class _Composite(Deferred):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function.__name__.lstrip("_"), self._nodes)
        self._function, self.types = function, self._types
        self.template = functools.lru_cache(maxsize=256)(self._template)

    def _called(self, form: tuple[Any, ...], operands: tuple[UOp, ...]) -> Any:
        kind, slots, *options = form
        given = (each if each.device is None else kind._of(each) for each in operands)
        args = [next(given) if each is _OPERAND else each for each in slots]
        with undeferred():
            return self._function(*args, **dict(options))

    def _nodes(self, *operands: UOp, form: tuple[Any, ...]) -> list[UOp]:
        found = self._called(form, operands)
        return [each._node for each in (found if isinstance(found, list) else [found])]

    def _types(self, *operands: UOp, form: tuple[Any, ...]) -> list[ValueType]:
        return self.template(form, _types_of(operands)).types

    def _template(self, form: tuple[Any, ...], types: tuple[Any, ...]) -> _Template:
        operands = tuple(
            UOp.variable(f"operand{slot}", dtype.min, dtype.max, dtype)
            if device is None
            else tensors.parameter(slot, shape, dtype, device)
            for slot, (shape, dtype, device) in enumerate(types)
        )
        is_list = isinstance(found := self._called(form, operands), list)
        results = without_history([x._node for x in (found if is_list else [found])], {})
        return _Template(
            [(x.shape, x.dtype) for x in results], is_list, operands, UOp.sink(*results)
        )

    def expansion(self, node: UOp) -> list[UOp]:
        *_, operands, results = self.template(node.arg.keywords["form"], _types_of(node.src))
        return list(results.substitute(dict(zip(operands, node.src, strict=True))).src)
