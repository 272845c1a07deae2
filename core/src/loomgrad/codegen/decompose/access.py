"""Finds the vector loads and stores whose lanes are evenly spaced."""

from __future__ import annotations

from loomgrad.uop.args import Span
from loomgrad.uop.graph import FALSE, UOp
from loomgrad.uop.linear import Linear
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.pattern import PatternMatcher, UPat
from loomgrad.uop.shapes import upper

access_rules = PatternMatcher()


@access_rules.rule(UPat(Ops.STORE, name="access"))
def drop_closed_store(access: UOp) -> UOp | None:
    """A store whose gate is always false does nothing."""
    return UOp.sink() if access.src[2] is FALSE else None


@access_rules.rule(UPat((Ops.LOAD, Ops.STORE), name="access"))
def find_span(access: UOp) -> UOp | None:
    """An offset of `start + lane * stride` is a Span from the scalar `start`.

    If only the gate or the value is a vector, the stride is 0.
    """
    memory, offset, *rest = access.src
    shape = next((source.shape for source in access.src[1:] if source.shape), None)
    if access.arg is not None or shape is None:
        return None
    form = Linear.of(offset)
    if any(atom.shape and atom.op is not Ops.IOTA for atom in form.terms):
        return None
    start = Linear({atom: f for atom, f in form.terms.items() if not atom.shape}, form.constant)
    stride = sum(factor for atom, factor in form.terms.items() if atom.shape)
    count = upper(shape[0])
    span = Span(count, stride, stride == 1 and _is_multiple(start, count))
    return access.replace(src=(memory, start.node(), *rest), arg=span)


def is_aligned(access: UOp) -> bool:
    """Whether it reads one element, or one aligned vector under one gate."""
    if access.src[2].shape:
        return False
    found = find_span(access)
    return not access.src[1].shape or (found is not None and bool(found.arg.aligned))


def _is_multiple(form: Linear, count: int) -> bool:
    """Modulo `count`, f * (x & c - 1) is f * x for a power of two c if `count` divides f * c."""
    for atom, factor in form.terms.items():
        if factor % count and atom.op is Ops.AND and atom.src[1].op is Ops.CONST:
            base = atom.src[1].arg + 1
            if base > 0 and base.bit_count() == 1 and factor * base % count == 0:
                return _is_multiple(Linear.of(form.node() + (atom.src[0] - atom) * factor), count)
    return form.common_factor() % count == 0
