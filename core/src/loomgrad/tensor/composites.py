"""Functions of tensors that are one node of a plain graph, and so cost little to call again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple, TypeVar, cast

from loomgrad.dtype import DType
from loomgrad.ops.registry import ValueType
from loomgrad.settings import scoped
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.storage.deferred import Deferred, without_history
from loomgrad.tensor.storage.disk import disk_path
from loomgrad.tensor.tracing import Trace, active_trace
from loomgrad.uop import tensors
from loomgrad.uop.args import Named
from loomgrad.uop.graph import UOp
from loomgrad.uop.lines import keeps_lines
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import result_types

F = TypeVar("F", bound=Callable[..., Any])
_OPERAND = object()
_FIXED = frozenset({type(None), bool, int, str, DType, FunctionType})
_defers = ContextVar("defers", default=True)


def undeferred() -> AbstractContextManager[None]:
    """For a block whose nodes must be the compiler's own."""
    return scoped(_defers, False)


def composite(function: F) -> F:
    """Defers a function that depends on its arguments alone, and gives a new float tensor.

    Its first argument is a tensor. A constant node is an operand too, and so may vary. A float
    might vary, so a call with one is not deferred. Nor is one in a recording, which would have
    to expand it at once for its gradient.
    """
    operation = _Composite(function)

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        nodes = operation.nodes(args, options) if active_trace.get() is None else None
        return function(*args, **options) if nodes is None else args[0]._derive(nodes[0], *args)

    return cast(F, call)


def update_rule(function: Callable[..., list[Any]]) -> Callable[..., list[UOp]]:
    """As `composite`, for a function that lists tensors with no gradient. It gives their nodes."""
    operation = _Composite(function)
    operation.has_gradient = False

    def call(*args: Any, **options: Any) -> list[UOp]:
        is_wanted = (trace := active_trace.get()) is None or type(trace) is Trace
        nodes = operation.nodes(args, options) if is_wanted else None
        return nodes or [each._node for each in function(*args, **options)]

    return call


def _is_fixed(value: object) -> bool:
    return all(map(_is_fixed, value)) if isinstance(value, tuple) else type(value) in _FIXED


def _types_of(operands: tuple[UOp, ...]) -> tuple[Any, ...]:
    return tuple([(each.shape, each.dtype, each.device) for each in operands])


class _Template(NamedTuple):
    """What a function gives for all operands of some shapes, dtypes and devices."""

    types: list[ValueType]
    operands: tuple[UOp, ...]
    results: UOp


class _Composite(Deferred):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function.__name__.lstrip("_"), self._nodes)
        self._function, self.types = function, self._types
        self.template = functools.lru_cache(maxsize=256)(self._template)

    def nodes(self, args: tuple[Any, ...], options: dict[str, Any]) -> list[UOp] | None:
        """The results of a call, if it can be deferred."""
        first = args[0] if args else None
        if not (isinstance(first, TensorBase) and first.dtype.is_float and _defers.get()):
            return None
        if keeps_lines() or type(device := first.device) is not str or disk_path(device):
            return None
        operands, slots = [], list(args)
        for at, each in enumerate(args):
            if isinstance(each, TensorBase):
                if each._impl.storage.version.device != device:
                    return None
                each = each._node
            elif type(each) is not UOp or each.op is not Ops.CONST:
                if not _is_fixed(each):
                    return None
                continue
            if UOp in map(type, each.shape):
                return None
            operands.append(each)
            slots[at] = _OPERAND
        if not all(map(_is_fixed, options.values())):
            return None
        form = type(first), tuple(slots), *options.items()
        (_, kind), *others = types = self._types(*operands, form=form)
        named = Named(self, (("form", form),), "", len(types))
        node = UOp(Ops.NAMED, kind, tuple(operands), named)
        node.facts[result_types] = types
        return [node, *[UOp(Ops.RESULT, x, (node,), at) for at, (_, x) in enumerate(others, 1)]]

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
        results = without_history(self._nodes(*operands, form=form), {})
        return _Template([(x.shape, x.dtype) for x in results], operands, UOp.sink(*results))

    def expansion(self, node: UOp) -> list[UOp]:
        _, operands, results = self.template(node.arg.keywords["form"], _types_of(node.src))
        return list(results.substitute(dict(zip(operands, node.src, strict=True))).src)
