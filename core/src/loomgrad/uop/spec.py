"""What a well-formed graph is, at each stage of the compiler."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Literal, TypeAlias

from loomgrad.dtype import dtypes
from loomgrad.errors import SpecError
from loomgrad.uop.args import NamedReduction, Shape
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import (
    BINARY,
    COMPARISON,
    ELEMENTWISE,
    MEMORY,
    MOVEMENT,
    TRANSCENDENTAL,
    UNARY,
    Ops,
)
from loomgrad.uop.pattern import PatternMatcher, UPat
from loomgrad.uop.shapes import broadcast, env_of, lower, product, upper
from loomgrad.uop.simplify import bound_value

Stage: TypeAlias = Literal["tensor", "kernel", "program", "new"]

_ROUNDINGS = {Ops.TRUNC, Ops.FLOOR, Ops.ROUND}
_FLOAT_ONLY = TRANSCENDENTAL | _ROUNDINGS | {Ops.RECIP, Ops.SQRT, Ops.FDIV, Ops.LOGADDEXP}
_DIVISIONS = {Ops.IDIV, Ops.MOD, Ops.QUOTIENT, Ops.REMAINDER, Ops.FLOORDIV, Ops.FLOORMOD}
_NEVER_FLOAT = _DIVISIONS | {Ops.AND, Ops.OR, Ops.XOR, Ops.SHL, Ops.SHR}
_COMBINERS = (Ops.ADD, Ops.MUL, Ops.MAX, Ops.MIN, Ops.LOGADDEXP)

_any, _index, _flag = UPat(), UPat(dtype=dtypes.index), UPat(dtype=dtypes.bool)
_memory = UPat(MEMORY)
_values, _memories = PatternMatcher(), PatternMatcher()
_tensors, _kernels, _programs = PatternMatcher(), PatternMatcher(), PatternMatcher()
_passing = PatternMatcher()  # what is gone before any stage's graph is verified


def _node(op: Ops | Iterable[Ops], *src: UPat, more: bool = False) -> UPat:
    return UPat(op, src=src, name="x", allow_any_len=more)


@_values.rule(_node(Ops.SINK, more=True), _node((Ops.DEFINE_VAR, Ops.IOTA)), _node(Ops.CAST, _any))
@_tensors.rule(
    _node((Ops.PARAM, Ops.EMPTY)),
    _node((Ops.CUSTOM, Ops.CALL, Ops.NAMED, Ops.RESULT), more=True),
)
@_memories.rule(_node(Ops.GLOBAL), _node(Ops.RANGE, _index))
@_programs.rule(
    _node((Ops.LOCAL, Ops.PRIVATE, Ops.GROUP_ID, Ops.THREAD_ID, Ops.BARRIER)),
    _node(Ops.END, UPat((Ops.RANGE, Ops.IF))),
    _node((Ops.PREFETCH, Ops.AWAIT), _memory, _index),
    _node(Ops.PUBLISH, _memory, _index, _any),
    _node(Ops.MMA, _any, _any, _any),
    _node(Ops.INTRINSIC, more=True),
    _node(Ops.COPY_ASYNC, UPat(Ops.GLOBAL), _index, _flag, UPat(Ops.LOCAL), _index),
    _node((Ops.COPY_COMMIT, Ops.COPY_WAIT)),
    _node(Ops.LOAD_MATRICES, UPat(Ops.LOCAL), _index),
)
@_passing.rule(
    _node(Ops.BUFFER, more=True),
    _node(Ops.BIND, UPat(Ops.DEFINE_VAR), UPat(Ops.CONST)),
    _node(Ops.CHECK, _any, UPat(dtype=dtypes.uint32)),
    _node((Ops.DETACH, Ops.CUSTOM_GRADIENT, Ops.END), _any, more=True),
    _node(Ops.REDUCE, _any, _index, more=True),  # while its ranges are being split or merged
)
def well_formed(x: UOp) -> bool:
    """Accepts any node that matches the pattern."""
    return True


@_values.rule(_node(Ops.CONST))
def constant_has_its_dtype(x: UOp) -> bool:
    return type(x.arg) is type(dtypes.as_const(0, x.dtype))


@_values.rule(_node(Ops.BITCAST, _any))
def bitcast_keeps_width(x: UOp) -> bool:
    return x.dtype.itemsize == x.src[0].dtype.itemsize


@_values.rule(_node(COMPARISON, _any, _any))
def comparison_is_of_one_dtype(x: UOp) -> bool:
    return x.dtype is dtypes.bool and x.src[0].dtype is x.src[1].dtype


@_values.rule(_node(UNARY, _any), _node(BINARY, _any, _any), _node(Ops.MULACC, _any, _any, _any))
def arithmetic_is_of_one_fitting_dtype(x: UOp) -> bool:
    unfit = _NEVER_FLOAT if x.dtype.is_float else _FLOAT_ONLY
    return x.op not in unfit and all(source.dtype is x.dtype for source in x.src)


@_values.rule(_node(Ops.WHERE, _flag, _any, _any))
def branches_agree(x: UOp) -> bool:
    return x.dtype is x.src[1].dtype is x.src[2].dtype


@_tensors.rule(_node(Ops.RESHAPE, _any))
def reshape_keeps_the_count(x: UOp) -> bool:
    return _agree((product(x.shape),), (product(x.src[0].shape),))


@_tensors.rule(_node(Ops.EXPAND, _any))
def expand_broadcasts(x: UOp) -> bool:
    return _agree(broadcast(x.src[0].shape, x.shape), x.shape)


def _agree(a: Shape, b: Shape) -> bool:
    """Symbols count as their values, since a graph's sizes are reconciled once it is whole."""
    values = (list(map(bound_value, each)) for each in (a, b))
    return a == b or (any(map(env_of, a + b)) and operator.eq(*values))


@_tensors.rule(_node(Ops.PERMUTE, _any))
def permute_names_each_axis(x: UOp) -> bool:
    return sorted(x.arg) == list(range(len(x.src[0].shape)))


@_tensors.rule(_node(Ops.SHRINK, _any))
def slices_start_inside(x: UOp) -> bool:
    return len(x.arg) == len(x.src[0].shape) and all(
        lower(part.size) <= 0 or (0 <= upper(part.start) and lower(part.start) < upper(size))
        for part, size in zip(x.arg, x.src[0].shape, strict=True)
    )


@_tensors.rule(_node(MOVEMENT | {Ops.COPY, Ops.SPLIT, Ops.CONTIGUOUS}, _any))
@_programs.rule(_node(Ops.SUBGROUP_XOR, _any), _node(Ops.SHUFFLE, _any, _any))
def keeps_its_dtype(x: UOp) -> bool:
    return x.dtype is x.src[0].dtype


@_tensors.rule(_node((Ops.REDUCE_AXIS, Ops.SCAN), _any))
def axes_exist(x: UOp) -> bool:
    return x.arg.op in _COMBINERS and all(0 <= axis < len(x.shape) for axis in x.arg.axes)


@_tensors.rule(_node(Ops.GATHER, _any, _any, more=True))
def gather_has_integer_indices(x: UOp) -> bool:
    return all(index.dtype.is_int for index in x.src[1:])


@_tensors.rule(_node(Ops.SCATTER, _any, _any, _any, more=True))
def scatter_has_integer_indices(x: UOp) -> bool:
    return x.src[1].dtype is x.dtype and all(index.dtype.is_int for index in x.src[2:])


@_tensors.rule(_node(Ops.UPDATE, _any, _any, _any))
def value_fills_the_region(x: UOp) -> bool:
    return x.src[2].dtype is x.dtype and x.src[1].shape == x.src[2].shape


@_memories.rule(_node(Ops.LOAD, _memory, _index, _flag))
@_memories.rule(_node(Ops.STORE, _memory, _index, _flag, _any))
def access_has_the_dtype_of_its_memory(x: UOp) -> bool:
    return x.src[0].dtype is (x if x.op is Ops.LOAD else x.src[3]).dtype


@_kernels.rule(_node((Ops.REDUCE, Ops.PREFIX), _any, more=True))
def reduces_over_ranges(x: UOp) -> bool:
    is_named = isinstance(x.arg, NamedReduction) and x.src[0].op is Ops.SINK
    return (is_named or x.arg in _COMBINERS) and all(each.op is Ops.RANGE for each in x.src[1:])


@_programs.rule(_node(Ops.IF, _flag))
def condition_is_a_scalar(x: UOp) -> bool:
    return not x.src[0].shape


@_programs.rule(UPat((Ops.IDIV, Ops.MOD, Ops.FLOORDIV, Ops.FLOORMOD)))
def division_is_lowered() -> bool:
    return False


_SPECS = {
    "tensor": _tensors + _values,
    "kernel": _kernels + _memories + _values,
    "program": _programs + _memories + _values,
    "new": _passing + _values + _memories + _tensors + _kernels + _programs,
}
_JUDGED_BY_TYPES = ELEMENTWISE | {Ops.CONST}
_sound_types: set[tuple[object, ...]] = set()


def verify(nodes: Iterable[UOp], stage: Stage) -> None:
    """Raises SpecError at the first node that its stage does not allow."""
    for node in nodes:
        _verify(node, stage)


def _verify(node: UOp, stage: Stage = "new") -> None:
    """A new node may be of any stage."""
    types = stage, node.op, node.dtype, type(node.arg), *[source.dtype for source in node.src]
    if types in _sound_types:
        return
    found = _SPECS[stage].first_match(node)
    if not (found and found[1]):
        broken = found[0].name.replace("_", " ") if found else "no such node is allowed"
        operands = ", ".join(f"{source.dtype.name}{list(source.shape)}" for source in node.src)
        raise SpecError(f"bad {stage} node ({broken}): {node.op} of {operands}, {node.arg}", node)
    if node.op in _JUDGED_BY_TYPES:
        _sound_types.add(types)


UOp.verify_new = _verify
