"""The VJP of `scan`: backpropagation through time, as a scan in the other direction.

It reads its residuals from a second forward scan, which the scheduler merges with the first.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

from loomgrad.dtype import accumulator_of, dtypes
from loomgrad.ops.autodiff import history
from loomgrad.ops.gradients import gradients_of
from loomgrad.ops.loops import LoopBuilder, checked, parameters_of, scan_op
from loomgrad.ops.products import dot, dot_op
from loomgrad.ops.registry import is_call
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import MOVEMENT, Ops
from loomgrad.uop.shapes import broadcast, capacity, left_pad

_COSTLY = frozenset({Ops.NAMED, Ops.RESULT, Ops.REDUCE_AXIS, Ops.SCAN, Ops.CUSTOM})
_LINEAR = MOVEMENT | {Ops.ADD, Ops.NEG, Ops.CAST}


@scan_op.register_vjp
def _vjp(
    gs: Sequence[UOp | None], results: Sequence[UOp], steps: UOp, *operands: UOp, **form: Any
) -> list[UOp | None]:
    body, carries, checks = form["body"], form["carries"], form["checks"]
    first_captured, parameters = carries + form["sequences"], parameters_of(body)
    loop = LoopBuilder(steps.shape[0], steps.device, not form["reverse"])
    given = {at: g for at, g in enumerate(gs[1:]) if g is not None}
    cotangents = {
        at: loop.row(tensors.to_device(given[at], steps.device))
        if at >= carries
        else loop.carry(given[at] if at in given else tensors.full_like(operands[at], 0))
        for at in _reached(body, given, carries)
    }
    found = gradients_of([(body.src[at], g) for at, g in cotangents.items()], parameters.values())
    parts = {slot: found[each] for slot, each in parameters.items() if each in found}

    # The step's gradients are now written over the body's parameters. Those become outer nodes.
    residuals = _residuals(list(parts.values()), carries, first_captured, cotangents.values())
    saving = form | {"body": UOp.sink(*body.src[:carries], *residuals)}
    stacks = scan_op(steps, *operands, **saving)[1 + carries :] if residuals else ()
    values = dict(zip(residuals, map(loop.row, stacks), strict=True))
    for slot, each in parameters.items():
        if slot >= carries:
            values[each] = loop.row(operands[slot]) if slot < first_captured else operands[slot]
    parts = dict(zip(parts, UOp.sink(*parts.values()).substitute(values).src, strict=True))
    loop.outer.update(operands)

    following = {
        each: parts[at] if at in parts else tensors.full_like(each, 0)
        for at, each in cotangents.items()
        if at < carries
    }
    of_rows = {slot: part for slot, part in parts.items() if carries <= slot < first_captured}
    of_captured = {slot: part for slot, part in parts.items() if slot >= first_captured}
    totals = _Totals(loop, list(of_captured.values()), [*following.values(), *of_rows.values()])
    last, stacked = loop.finish(following | totals.following, [*of_rows.values(), *totals.rows])
    gradients = {at: last[each] for at, each in cotangents.items() if at < carries}
    gradients |= zip(of_rows, stacked, strict=False)
    gradients |= zip(of_captured, totals.results(last, stacked[len(of_rows) :]), strict=True)
    flags = results[1 + carries - len(checks) : 1 + carries]
    return [None] + [
        checked(tensors.to_device(gradients[slot], operand.device), flags, checks)
        if slot in gradients
        else None
        for slot, operand in enumerate(operands)
    ]


def _reached(body: UOp, given: Collection[int], carries: int) -> list[int]:
    """The positions of the body's results that get a gradient, directly or from a later step."""
    found, new = set(), set(given)
    while new:
        found |= new
        nodes = history(*[body.src[at] for at in new])
        slots = {node.arg.slot for node in nodes if node.op is Ops.PARAM}
        new = {slot for slot in slots if slot < carries} - found
    return sorted(found)


def _residuals(
    roots: Sequence[UOp], carries: int, first_captured: int, cotangents: Collection[UOp]
) -> list[UOp]:
    """The forward values to save at each step: carries, and what is costly to compute again."""
    foreign, varying = set(cotangents), set[UOp]()
    for node in toposort(roots):
        if node.op in (Ops.BUFFER, Ops.CHECK) or not foreign.isdisjoint(node.src):
            foreign.add(node)  # a user's gradient rule may have made these two
        is_given = node.op is Ops.PARAM and node.arg.slot < first_captured
        if is_given or not varying.isdisjoint(node.src):
            varying.add(node)

    def is_saved(node: UOp) -> bool:
        if node.op is Ops.PARAM:
            return bool(node.arg.slot < carries)
        return node.op in _COSTLY and node in varying and node not in foreign

    needed = toposort(roots, sources=lambda node: () if is_saved(node) else node.src)
    return list(filter(is_saved, needed))


class _Totals:
    """Sums values over all steps, as the gradients of captured tensors need.

    A weight's gradient is a product, and an embedding's a scatter. Their operands are stacked, so
    that one GEMM or one scatter after the loop serves all steps. All else is added to a carry.
    """

    def __init__(self, loop: LoopBuilder, roots: Sequence[UOp], others: Sequence[UOp]) -> None:
        self._roots = roots
        varying, computed = loop.varying(roots), loop.varying(others)
        passed: set[UOp] = set()  # the linear ops above what is put off
        later = {node for node in varying if node not in computed and _can_wait(node, varying)}
        for node in varying:
            if node.op in _LINEAR and any(each in later or each in passed for each in node.src):
                passed.add(node)
        terms = toposort(roots, sources=lambda node: node.src if node in passed else ())
        self._later = {node: _operands(node) for node in terms if node in later}
        self.rows = [each for operands in self._later.values() for each in operands]
        self._sums = {
            node: loop.carry(tensors.full(node.shape, 0, accumulator_of(node.dtype), loop.device))
            for node in terms
            if node not in passed and node not in later
        }
        self.following = {
            total: total + tensors.to_device(node, loop.device).cast(total.dtype)
            for node, total in self._sums.items()
        }

    def results(self, last: Mapping[UOp, UOp], stacked: Sequence[UOp]) -> Sequence[UOp]:
        totals = {node: last[total].cast(node.dtype) for node, total in self._sums.items()}
        stacks = iter(stacked)
        for node, operands in self._later.items():
            totals[node] = _of_all_steps(node, [next(stacks) for _ in operands])
        totals = {node: tensors.to_device(total, node.device) for node, total in totals.items()}
        return UOp.sink(*self._roots).substitute(totals).src


def _can_wait(node: UOp, varying: Container[UOp]) -> bool:
    if node.op is Ops.SCATTER:
        base = node.src[0]
        while base.op in (Ops.EXPAND, Ops.COPY):
            base = base.src[0]
        can_store = all(each.dtype is not dtypes.index for each in node.src if each in varying)
        return node.arg is Ops.ADD and base is node.const_like(0) and can_store
    is_outer_product = node.op is Ops.MUL and all(
        capacity(each.shape) < capacity(node.shape) for each in node.src
    )
    is_product = node.dtype.is_float and (is_call(node, dot_op) or is_outer_product)
    return is_product and all(each in varying for each in node.src)


def _operands(node: UOp) -> list[UOp]:
    """Those to stack, of equal rank where they broadcast."""
    values, others = (node.src[1:2], node.src[2:]) if node.op is Ops.SCATTER else ((), node.src)
    rank = len(broadcast(*[each.shape for each in others]))
    return [*values, *[tensors.reshape(each, left_pad(each.shape, rank)) for each in others]]


def _of_all_steps(node: UOp, stacks: Sequence[UOp]) -> UOp:
    if node.op is Ops.SCATTER:
        return tensors.scatter(node.src[0], stacks[0], stacks[1:], Ops.ADD)
    axes = node.arg.keywords["axes"] if node.op is Ops.NAMED else ()
    total = dot(stacks[0], stacks[1], [0, *[axis + 1 for axis in axes]], accumulator_of(node.dtype))
    return tensors.reshape(total, node.shape).cast(node.dtype)
