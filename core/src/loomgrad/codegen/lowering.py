"""Lowers a draft to the instructions that its target has."""

from __future__ import annotations

from loomgrad.codegen.decompose.access import access_rules
from loomgrad.codegen.decompose.functions import function_rules
from loomgrad.codegen.decompose.integers import integer_rules
from loomgrad.codegen.decompose.narrow import emulate, widening_rules
from loomgrad.codegen.limits import within_groups
from loomgrad.codegen.linearize import linearize
from loomgrad.dtype import dtypes
from loomgrad.plugin.programs import Draft, Program, Signature
from loomgrad.plugin.target import Target
from loomgrad.settings import SPEC
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.pattern import PatternMatcher
from loomgrad.uop.rewrite import graph_rewrite
from loomgrad.uop.spec import verify

_lowering_rules = access_rules + integer_rules + widening_rules + function_rules
LOCAL_ALIGNMENT = 64
_MODULAR = (Ops.ADD, Ops.SUB, Ops.MUL, Ops.NEG)


def lower(draft: Draft, target: Target, rules: PatternMatcher | None = None) -> Program:
    """Lowers a draft to a program. `rules` are the backend's own, and run last."""
    draft = within_groups(draft, target.max_groups)
    sink = UOp.sink(*draft.statements).simplify()
    sink = graph_rewrite(sink, _lowering_rules, target, name="lower")
    if any(node.dtype in target.emulated_dtypes for node in sink.toposort()):
        sink = emulate(sink, target)
    if rules is not None:
        sink = graph_rewrite(sink, rules, target, name="the backend's program rewrite")
    instructions = linearize(sink.src)
    if SPEC.value:
        verify(instructions, "program")
    writes = _all(Ops.STORE, instructions) + _all(Ops.PUBLISH, instructions)
    signature = Signature(
        draft.name,
        tuple(sorted(_all(Ops.GLOBAL, instructions), key=lambda memory: memory.arg.slot)),
        tuple(_all(Ops.DEFINE_VAR, instructions)),
        frozenset(each.src[0] for each in writes if each.src[0].op is Ops.GLOBAL),
        draft.groups,
        draft.threads,
        sum(map(aligned_bytes, _all(Ops.LOCAL, instructions))),
        active=draft.active,
    )
    large = {node for node in instructions if not _fits_int32(node)}
    fits = not large or (bool(signature.variables) and large.isdisjoint(_exact(instructions)))
    index_dtype = dtypes.int32 if fits else dtypes.int64
    return Program(signature, tuple(instructions), index_dtype, draft.resident)


def aligned_bytes(memory: UOp) -> int:
    """The bytes that a LOCAL takes, with padding to align the next."""
    return int(-(-memory.arg.size * memory.dtype.itemsize // LOCAL_ALIGNMENT) * LOCAL_ALIGNMENT)


def _all(op: Ops, instructions: list[UOp]) -> list[UOp]:
    return [node for node in instructions if node.op is op]


def _fits_int32(node: UOp) -> bool:
    if node.op is Ops.GLOBAL:
        return bool(node.arg.size <= dtypes.int32.max)
    if node.dtype is not dtypes.index or _reads_data(node):
        return True
    return dtypes.int32.min <= node.vmin and node.vmax <= dtypes.int32.max


def _exact(instructions: list[UOp]) -> set[UOp]:
    """All but the sums and products that only make up offsets, which are right modulo 2³².

    An offset is within its buffer wherever it is used, but with symbolic strides its bounds are
    those of the largest stride times the most steps that the smallest would allow.
    """
    exact: set[UOp] = set()
    for node in reversed(instructions):
        if node.op in (Ops.LOAD, Ops.STORE, Ops.COPY_ASYNC):
            exact.update(node.src[:1], node.src[2:])
        elif node in exact or node.dtype is not dtypes.index or node.op not in _MODULAR:
            exact.update((node, *node.src))
    return exact


def _reads_data(node: UOp) -> bool:
    """An index taken from a tensor may wrap: it is checked in its own dtype before any use."""
    return node.derived(_depends_on_load)


def _depends_on_load(node: UOp) -> bool:
    return node.op is Ops.LOAD or any(map(_reads_data, node.src))
