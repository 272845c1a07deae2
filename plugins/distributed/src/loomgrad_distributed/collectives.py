"""The collectives. Each runs when it is called, so every rank meets them in its program's order.

Their gradients are those of the sum of all the ranks' losses.
"""

from __future__ import annotations

import functools
import math
from typing import Literal

from loomgrad import Tensor, dtypes
from loomgrad.dtype import DType
from loomgrad.extend import Pure, call_plugin
from loomgrad_distributed.steps import Collective, Kind
from loomgrad_distributed.world import job


def all_reduce(x: Tensor, op: Literal["sum", "mean", "max", "min"] = "sum") -> Tensor:
    """On every rank, what `op` over the first axis gives for the stack of all the ranks' `x`."""
    action = _action("all_reduce", x, op=op)
    if op in ("max", "min"):  # MPI and NCCL may each drop a NaN
        stack = _exchange("all_gather", action, x)
        return stack.max(0) if op == "max" else stack.min(0)
    return _reduce("all_reduce", action, x, op)


def reduce_scatter(x: Tensor, op: Literal["sum", "mean"] = "sum", axis: int = 0) -> Tensor:
    """This rank's part of `all_reduce(x, op)`, when that is cut evenly along `axis`."""
    action, size = _action("reduce_scatter", x, op=op), job().ranks.size
    axis = _from_start(axis, x)
    if x.shape[axis] % size:
        raise ValueError(f"axis {axis} of shape {x.shape} cannot be divided among {size} ranks")
    parts = x.unflatten(axis, (size, x.shape[axis] // size))
    order = axis, *range(axis), *range(axis + 1, parts.ndim)
    return _reduce("reduce_scatter", f"{action} on axis {axis}", parts.permute(order), op)


def all_gather(x: Tensor, axis: int = 0) -> Tensor:
    """All the ranks' `x`, joined along `axis` in their order. Scalars make a vector."""
    action = _action("all_gather", x)
    axis = _from_start(axis, x := x if x.ndim else x[None])
    stack = _exchange("all_gather", f"{action} on axis {axis}", x)
    order = *range(1, axis + 1), 0, *range(axis + 1, stack.ndim)
    return stack.permute(order).flatten(axis, axis + 1)


def broadcast(x: Tensor, root: int = 0) -> Tensor:
    """The `x` of rank `root`. The others pass a tensor of the same shape and dtype."""
    if root not in range(size := job().ranks.size):
        raise ValueError(f"the root must be a rank from 0 to {size - 1}, not {root}")
    return _exchange("broadcast", _action("broadcast", x, root=root), x, int(root))


def barrier() -> None:
    """Waits until every rank has called it."""
    meet("calls barrier")


def term_dtype(dtype: DType) -> DType:
    """What a sum's terms travel as: MPI and NCCL have no narrower dtypes in common."""
    return dtype if dtype.itemsize >= 4 else dtypes.float32 if dtype.is_float else dtypes.int32


def _action(kind: Kind, x: Tensor, **options: object) -> str:
    if not isinstance(x, Tensor):
        raise TypeError(f"{kind} takes a Tensor, not {type(x).__name__}")
    if not all(isinstance(size, int) for size in x.shape):
        raise ValueError(f"{kind} needs a fixed shape, not {x.shape}")
    given = "".join(f", {name}={value}" for name, value in options.items())
    return f"calls {kind}({x.dtype.name}{list(x.shape)}{given})"


def _from_start(axis: int, x: Tensor) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise IndexError(f"axis {axis} is out of range for shape {x.shape}")
    return axis % x.ndim


def meet(action: str) -> None:
    """A step in which the ranks only agree."""
    token = Tensor.zeros(1, dtype=dtypes.int32)
    step = Collective("all_reduce", action, token.dtype)
    call_plugin("barrier", step, [token], (1,), token.dtype)


def _reduce(kind: Kind, action: str, x: Tensor, op: str) -> Tensor:
    if op not in ("sum", "mean"):
        raise ValueError(f"{kind} has no op {op!r}")
    dtype = (x[None].sum(0) if op == "sum" else x[None].mean(0)).dtype
    total = _exchange(kind, action, x.cast(term_dtype(dtype)))
    return (total if op == "sum" else total / job().ranks.size).cast(dtype)


def _exchange(kind: Kind, action: str, x: Tensor, root: int = 0) -> Tensor:
    """A gather adds a first axis, with an entry for each rank, and a scatter takes one away."""
    shapes = {"all_gather": (job().ranks.size, *x.shape), "reduce_scatter": x.shape[1:]}
    shape = tuple(map(int, shapes.get(kind, x.shape)))
    if not math.prod(shape):
        meet(action)
        return x.reshape(shape)
    step = Collective(kind, action, x.dtype, root)
    gradient = functools.partial(_gradient, step, _count(1))
    is_constant = x.requires_grad is False or not x.dtype.is_float
    return call_plugin(kind, step, [x], shape, x.dtype, None if is_constant else gradient)


@Pure  # only differences within one pass matter, so a replay need not count
def _count(more: int) -> int:
    job().exchanges += more
    return job().exchanges


def _gradient(step: Collective, number: int, g: Tensor, *_: Tensor) -> list[Tensor]:
    # Its age tells it from a like collective, which another rank's backward pass may reach first.
    age = _count(0) - number
    action = f"differentiates what {step.action}, {age} collectives ago"
    if step.kind == "reduce_scatter":
        return [_exchange("all_gather", action, g)]
    kind: Kind = "reduce_scatter" if step.kind == "all_gather" else "all_reduce"
    total = _reduce(kind, action, g, "sum")
    is_unused = step.kind == "broadcast" and job().ranks.rank != step.root
    return [total.zeros_like() if is_unused else total]
