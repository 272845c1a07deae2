"""Canonicalizes a tensor graph before fusion. The context collects values to materialize."""

from __future__ import annotations

import operator

from loomgrad.ops.products import as_dot, dot_op, is_gemm
from loomgrad.ops.registry import is_call, loop_of
from loomgrad.schedule.problem import Problem
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import ELEMENTWISE, MOVEMENT, Ops
from loomgrad.uop.pattern import PatternMatcher, UPat
from loomgrad.uop.rewrite import graph_rewrite
from loomgrad.uop.scalar import identity_of
from loomgrad.uop.shapes import broadcast, upper, with_size
from loomgrad.uop.tensors import is_widening

prepare_rules = PatternMatcher()


def prepare(problem: Problem) -> None:
    devices = [output.device for output in problem.graph.src]
    rewritten = graph_rewrite(problem.graph, prepare_rules, problem.materialized, name="prepare")
    problem.graph = UOp.sink(*map(tensors.to_device, rewritten.src, devices))


def separate_outputs(problem: Problem) -> None:
    outputs: dict[UOp, None] = {}
    for number, value in enumerate(map(holder, problem.graph.src)):
        if value.op is Ops.PARAM or value in outputs:  # the tag keeps this no-op distinct
            value = UOp(Ops.RESHAPE, value.dtype, (value,), value.shape, tag=number)
        outputs[value] = None
    problem.graph = UOp.sink(*outputs)


def holder(node: UOp) -> UOp:
    """The value whose buffer is also that of `node`: a reshape does not move elements."""
    while node.op is Ops.RESHAPE:
        node = node.src[0]
    return node


@prepare_rules.rule(UPat(Ops.CONTIGUOUS, name="node"))
def note_contiguous(ctx: set[UOp], node: UOp) -> UOp:
    """CONTIGUOUS has the value of its source, and marks it to be materialized."""
    ctx.add(holder(node.src[0]))
    return node.src[0]


@prepare_rules.rule(UPat((Ops.REDUCE_AXIS, Ops.PAD, Ops.GATHER), name="node"))
def compute_from_nothing(node: UOp) -> UOp | None:
    """Reducing no elements gives the identity; padding or gathering none gives zeros."""
    if 0 not in node.src[0].shape:
        return None
    reduces = node.op is Ops.REDUCE_AXIS
    return tensors.full_like(node, identity_of(node.arg.op, node.dtype) if reduces else 0)


@prepare_rules.rule(UPat((Ops.UPDATE, Ops.SCATTER), name="node"))
def write_nothing(node: UOp) -> UOp | None:
    """A write of no elements changes nothing."""
    return tensors.to_device(node.src[0], node.device) if 0 in node.src[1].shape else None


@prepare_rules.rule(UPat(Ops.SCATTER, src=(UPat(Ops.EXPAND),), allow_any_len=True, name="node"))
def select_instead_of_scattering(node: UOp) -> UOp | None:
    """A scatter of one value per row into a broadcast base is a select on a one-hot mask."""
    base, values, *picks = node.src
    if not len(picks) == len(base.shape) == len(values.shape):
        return None
    own = [tensors.positions(base.shape, axis) for axis in range(len(picks))]
    picked = [axis for axis, pick in enumerate(picks) if pick is not own[axis]]
    if len(picked) != 1 or values.shape != with_size(base.shape, picked[0], 1):
        return None
    pick, position = picks[picked[0]], own[picked[0]]
    if upper(base.shape[picked[0]]) > pick.dtype.max:
        return None
    written = values if node.arg is None else base.alu(node.arg, values)
    return pick.eq(position.cast(pick.dtype)).where(written, base)


@prepare_rules.rule(UPat(ELEMENTWISE, name="node"))
def expand_last(node: UOp) -> UOp | None:
    """f(expand(x), y) is expand(f(x, y)), which does the work once."""
    if all(source.op is not Ops.EXPAND for source in node.src):
        return None
    sources = [source.src[0] if source.op is Ops.EXPAND else source for source in node.src]
    return tensors.expand(node.with_src(*sources), node.shape)


@prepare_rules.rule(UPat((Ops.RESHAPE, Ops.EXPAND), name="node"))
def join_moves(node: UOp) -> UOp | None:
    """Of two reshapes, or two expands, only the last matters."""
    if node.src[0].op is not node.op or node.tag or node.src[0].tag:
        return None
    move = tensors.reshape if node.op is Ops.RESHAPE else tensors.expand
    return move(node.src[0].src[0], node.shape)


@prepare_rules.rule(UPat(Ops.PERMUTE, src=(UPat(Ops.PERMUTE, name="first"),), name="second"))
def join_permutes(first: UOp, second: UOp) -> UOp:
    """Two permutations are one."""
    return tensors.permute(first.src[0], [first.arg[axis] for axis in second.arg])


@prepare_rules.rule(UPat(Ops.CAST, src=(UPat(Ops.CAST, name="widened"),), name="node"))
def undo_widening(node: UOp, widened: UOp) -> UOp | None:
    """Widening a float and casting it back does nothing."""
    return widened.src[0] if is_widening(widened) and widened.src[0].dtype is node.dtype else None


@prepare_rules.rule(UPat(Ops.RESHAPE, name="node"))
def drop_idle_reshape(node: UOp) -> UOp | None:
    """A reshape to the same shape does nothing, unless its tag keeps two values apart."""
    return node.src[0] if node.shape == node.src[0].shape and not node.tag else None


@prepare_rules.rule(UPat(Ops.REDUCE_AXIS, name="total"))
def name_product(total: UOp) -> UOp | None:
    """Σ a·b·c is c · dot(a, b) for a constant c. Applied only if the dot is a GEMM."""
    found = as_dot(total)
    return (
        found.scaled
        if found and is_call(found.product, dot_op) and is_gemm(found.product)
        else None
    )


@prepare_rules.rule(UPat(Ops.NAMED, name="node"))
def keep_only_gemms(node: UOp) -> UOp | None:
    """Drops broadcasts and widening casts of a dot's operands; decomposes it if it is no GEMM."""
    if not is_call(node, dot_op) or node.tag:
        return None
    bare = [tensors.as_stored(x.src[0] if x.op is Ops.EXPAND else x) for x in node.src]
    shapes = (broadcast(a.shape, b.shape) for a, b in (bare, node.src))
    if bare != list(node.src) and operator.eq(*shapes):
        return node.with_src(*bare)
    return None if is_gemm(node) else dot_op.decomposed(node)[0]


@prepare_rules.rule(UPat(Ops.NAMED, name="node"))
def note_materialized(ctx: set[UOp], node: UOp) -> None:
    """Marks the operands that a named operation's loop needs materialized."""
    ctx.update(map(holder, loop_of(node).materialized(node)))


def is_transfer(node: UOp) -> bool:
    return node.op is Ops.COPY and node.src[0].device is not None


def is_free(node: UOp) -> bool:
    """Whether `node` costs nothing to rematerialize, so that its source is stored instead."""
    return node.op in MOVEMENT or node.op is Ops.COPY or node.device is None or is_widening(node)
