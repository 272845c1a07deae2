"""Tidies a tensor graph before it is cut into kernels. The context collects values to store."""

from __future__ import annotations

from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import ELEMENTWISE, MOVEMENT, Ops
from loomgrad.uop.pattern import PatternMatcher, UPat
from loomgrad.uop.scalar import identity_of
from loomgrad.uop.shapes import upper, with_size

prepare_rules = PatternMatcher()


def holder(node: UOp) -> UOp:
    """The value whose buffer is also that of `node`: a reshape does not move elements."""
    while node.op is Ops.RESHAPE and all(
        isinstance(size, int) for size in node.shape + node.src[0].shape
    ):
        node = node.src[0]
    return node


@prepare_rules.rule(UPat(Ops.CONTIGUOUS, name="node"))
def note_contiguous(ctx: set[UOp], node: UOp) -> UOp:
    """CONTIGUOUS has the value of its source, and asks that it be stored."""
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
    """One value for each row of a broadcast base is a comparison with the row's positions."""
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
    if node.src[0].op is not node.op:
        return None
    move = tensors.reshape if node.op is Ops.RESHAPE else tensors.expand
    return move(node.src[0].src[0], node.shape)


@prepare_rules.rule(UPat(Ops.PERMUTE, src=(UPat(Ops.PERMUTE, name="first"),), name="second"))
def join_permutes(first: UOp, second: UOp) -> UOp:
    """Two permutations are one."""
    return tensors.permute(first.src[0], [first.arg[axis] for axis in second.arg])


@prepare_rules.rule(UPat(Ops.CAST, src=(UPat(Ops.CAST, name="widened"),), name="node"))
def undo_widening(node: UOp, widened: UOp) -> UOp | None:
    """A narrow float survives a trip through a wider one."""
    return widened.src[0] if is_widening(widened) and widened.src[0].dtype is node.dtype else None


def is_widening(node: UOp) -> bool:
    if node.op is not Ops.CAST:
        return False
    source = node.src[0].dtype
    return source.itemsize < node.dtype.itemsize and source.kind == node.dtype.kind


def is_transfer(node: UOp) -> bool:
    return node.op is Ops.COPY and node.src[0].device is not None


def is_free(node: UOp) -> bool:
    """Whether storing `node` could only be worse than storing what it is made from."""
    return node.op in MOVEMENT or node.op is Ops.COPY or node.device is None or is_widening(node)
