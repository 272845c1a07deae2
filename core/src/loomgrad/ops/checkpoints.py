"""Activation checkpointing: a graph whose VJP computes its values again, instead of keeping them.

The `body` is closed, as a scan's is: its PARAM of slot n stands for the n-th operand.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from loomgrad.dtype import dtypes
from loomgrad.ops.batching import Batch, batched_body
from loomgrad.ops.gradients import gradients_of
from loomgrad.ops.loops import checked, is_placeholder, parameters_of, without_annotations
from loomgrad.ops.registry import ValueType, operation
from loomgrad.uop import tensors
from loomgrad.uop.args import Check, Param
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import open_envs, same_size


@operation("checkpoint", symbolic=True)
def checkpoint_op(*operands: UOp, body: UOp) -> Sequence[UOp]:
    body = without_annotations(body)
    return body.substitute({x: operands[slot] for slot, x in parameters_of(body).items()}).src


@checkpoint_op.register_types
def _types(*operands: UOp, body: UOp) -> list[ValueType]:
    for slot, each in parameters_of(body).items() if open_envs else ():
        all(map(same_size, each.shape, operands[slot].shape))  # so that they are known to be
    return [(each.shape, each.dtype) for each in body.src]


@operation("recomputed", symbolic=True)
def recomputed(x: UOp, g: UOp, *, slot: int) -> UOp:
    """`x`, for work that the scheduler must not share with the forward pass, or do before `g`."""
    return x


recomputed.register_vjp(lambda of_result, *_, slot: [of_result, None])
recomputed.register_batching(lambda batch, x: recomputed(*map(batch.of, x.src), **x.arg.keywords))


@checkpoint_op.register_vjp
def _vjp(gs: Any, results: Any, *operands: UOp, body: UOp) -> list[UOp | None]:
    given = {at: g for at, g in enumerate([gs] if isinstance(gs, UOp) else gs) if g is not None}
    first, parameters = next(iter(given.values())), parameters_of(body)

    def again(x: UOp, slot: int) -> UOp:
        node: UOp = recomputed(x, tensors.to_device(first, x.device), slot=slot)
        return node

    inputs = {x: again(operands[slot], slot) for slot, x in parameters.items()}
    draws = {x: again(x, -1) for x in body.toposort() if _is_drawn(x)}
    values = body.substitute(inputs | draws).src
    found = gradients_of([(values[at], g) for at, g in given.items()], inputs.values())
    return [
        found.get(inputs[parameters[at]]) if at in parameters else None
        for at in range(len(operands))
    ]


def _is_drawn(node: UOp) -> bool:
    """Whether it is made from nothing at some cost, as dropout's draws are."""
    is_made = node.op is Ops.COPY and node.src[0].device is None
    return is_made and any(each.op is Ops.NAMED for each in node.toposort())


@checkpoint_op.register_batching
def _batched(batch: Batch, node: UOp) -> Any:
    varying = [at for at, each in enumerate(node.src) if each in batch]
    operands = [batch.of(each) if each in batch else each for each in node.src]
    return checkpoint_op(*operands, body=batched_body(batch, node.arg.body, varying))


def checkpointed(roots: Sequence[UOp], is_kept: Callable[[UOp], bool]) -> list[UOp]:
    """Floats equal to `roots`, whose gradients recompute all that is above the kept nodes."""

    def is_inside(node: UOp) -> bool:
        if node.device is None or node.dtype is dtypes.index:
            return True
        return not (is_kept(node) or is_placeholder(node) or node.op is Ops.CALL)

    done: dict[UOp, UOp] = {}
    operands: list[UOp] = []
    flags: dict[UOp, Check] = {}

    def within(node: UOp) -> UOp:
        if node not in done:
            form = Param(len(operands), node.shape, node.device, node.axis)  # type: ignore[arg-type]
            done[node] = UOp(Ops.PARAM, node.dtype, (), form)
            operands.append(node)
        return done[node]

    def sources(node: UOp) -> tuple[UOp, ...]:
        return node.src[:1] if node.op is Ops.CHECK else node.src

    for node in toposort(roots, is_inside, sources):
        new = [*map(within, sources(node))]
        if node.op is Ops.CHECK:
            flags[node.src[1]] = node.arg
        done[node] = new[0] if node.op in (Ops.BUFFER, Ops.CHECK) else node.with_src(*new)
    body = UOp.sink(*map(within, roots))
    if len({each.device for each in (*operands, *roots)}) > 1 or not operands:
        return list(roots)
    found = checkpoint_op(*operands, body=body)
    results = [found] if isinstance(found, UOp) else found
    return [checked(each, list(flags), list(flags.values())) for each in results]
