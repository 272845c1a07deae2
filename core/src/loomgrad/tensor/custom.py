"""Turns users' functions of nodes into custom kernels and VJP rules."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from loomgrad.dtype import DType, dtypes
from loomgrad.uop.args import CustomKernel, KernelInfo, Memory
from loomgrad.uop.graph import TRUE, ZERO, UOp, toposort
from loomgrad.uop.opcodes import ALU, ELEMENTWISE, Ops
from loomgrad.uop.pattern import PatternMatcher, UPat
from loomgrad.uop.ranges import load, store
from loomgrad.uop.rewrite import graph_rewrite
from loomgrad.uop.shape_env import ShapeEnv

GradientFunction: TypeAlias = Callable[[UOp, UOp], "Sequence[UOp | None] | UOp"]

_STATEMENTS = frozenset({Ops.SINK, Ops.END, Ops.STORE})
_ALLOWED = ELEMENTWISE | _STATEMENTS | {Ops.CONST, Ops.RANGE, Ops.GLOBAL, Ops.LOAD}
_accesses = PatternMatcher()


def placeholder(slot: int, shape: tuple[int, ...], dtype: DType) -> UOp:
    """The node that stands for a tensor in a custom kernel's function."""
    memory = UOp(Ops.GLOBAL, dtype, (), Memory(slot, math.prod(shape)))
    return UOp(Ops.RESHAPE, dtype, (memory,), shape)


@_accesses.rule(UPat(Ops.GATHER, name="node"))
def load_element(node: UOp) -> UOp:
    """An index for each axis is a load, gated so that it stays inside the tensor."""
    tensor, *indices = node.src
    if tensor.op is not Ops.RESHAPE or len(indices) != len(tensor.shape):
        raise IndexError(f"a kernel must index shape {tensor.shape} on every axis at once")
    offset, inside = ZERO, TRUE
    for index, size in zip(indices, tensor.shape, strict=True):
        if not index.dtype.is_int:
            raise IndexError(f"a kernel's index must be an integer, not {index.dtype.name}")
        wide = index if index.dtype is dtypes.index else index.cast(max(index.dtype, dtypes.int32))
        offset, inside = offset * size + index.cast(dtypes.index), inside & (wide >= 0)
        inside &= wide < min(int(size), wide.dtype.max)  # type: ignore[arg-type]
    return load(tensor.src[0], offset, inside)


@_accesses.rule(UPat(Ops.STORE, src=(UPat(Ops.LOAD, name="element"), UPat.var("value"))))
def store_element(element: UOp, value: UOp) -> UOp:
    """A store goes where that load would read."""
    memory, offset, gate = element.src
    return store(memory, offset, value.cast(memory.dtype), gate)


def kernels_of(body: UOp) -> list[CustomKernel]:
    """A kernel for each tensor that `body` writes, with the statements that write it."""
    if not isinstance(body, UOp) or body.op not in _STATEMENTS:
        raise TypeError(f"a kernel's function must return its stores in a sink, not {body!r}")
    body = graph_rewrite(body if body.op is Ops.SINK else body.sink(), _accesses)
    symbols = {
        x: x.tag for x in body.toposort() if x.op is Ops.BIND and isinstance(x.tag, ShapeEnv)
    }
    body = body.substitute({x: x.const_like(env.fixed(x)) for x, env in symbols.items()})
    for node in body.toposort():
        _check(node)
    name = re.sub(r"[^A-Za-z0-9]", "_", (body.arg or KernelInfo()).name)
    written = {node.src[0] for node in body.toposort() if node.op is Ops.STORE}
    kernels = []
    for memory in sorted(written, key=lambda memory: memory.arg.slot):
        part = _writing(body, memory).replace(arg=KernelInfo(f"custom_{name}"))
        if (written - {memory}).intersection(part.toposort()):
            raise NotImplementedError(
                "a custom kernel cannot compute one of its outputs from another: use two kernels"
            )
        kernels.append(CustomKernel(part, memory.arg.slot))
    return kernels


def _check(node: UOp) -> None:
    if node.op not in _ALLOWED:
        raise TypeError(f"a custom kernel cannot hold {node.op.name}: index its tensors")
    operands = node.src[1:] if node.op is Ops.WHERE else node.src
    if node.op in ALU and len(kinds := {source.dtype.name for source in operands}) > 1:
        raise TypeError(f"{node.op.name} in a kernel mixes {' and '.join(sorted(kinds))}: cast one")


def _writing(body: UOp, memory: UOp) -> UOp:
    """`body` without its stores to other tensors."""
    stores = [node for node in toposort([body]) if node.op is Ops.STORE]
    return body.substitute({node: UOp.sink() for node in stores if node.src[0] is not memory})


class _NodeRule(NamedTuple):
    """A user's VJP function, with its result checked."""

    function: GradientFunction

    def __call__(self, g: UOp, call: UOp) -> list[UOp | None]:
        found, inputs = self.function(g, call), call.src[1:]
        parts = [found] if isinstance(found, UOp) else list(found)
        if len(parts) != len(inputs):
            raise ValueError(f"grad_fxn gave {len(parts)} gradients for {len(inputs)} tensors")
        pairs = zip(parts, inputs, strict=True)
        return [None if part is None else part.cast(source.dtype) for part, source in pairs]


def with_gradient(value: UOp, inputs: Sequence[UOp], function: GradientFunction) -> UOp:
    return UOp(Ops.CUSTOM_GRADIENT, value.dtype, (value, *inputs), _NodeRule(function))
