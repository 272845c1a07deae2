"""Has products and convolutions read their operands as images, through the texture cache."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from loomgrad.dtype import dtypes
from loomgrad.plugin.kernels import Contraction, Kernel, Map, Reduction
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import Target
from loomgrad.settings import IMAGE
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import Ops

_TEXEL = 4


def through_images(proposal: Proposal, kernel: Kernel, target: Target) -> Proposal:
    if not (target.image_dtypes and IMAGE.value):
        return proposal
    operands = [
        memory
        for memory in _buffers_of(*_products(kernel))
        if memory.dtype in target.image_dtypes
        and memory.arg.size <= _TEXEL * target.max_image_texels
    ]
    functions = (_marked(x, operands) if isinstance(x, Draft) else x for x in proposal.functions)
    return replace(proposal, functions=tuple(functions))


def _products(kernel: Kernel) -> list[UOp]:
    """A product with one row, or a wide depthwise convolution, is classified as a reduction."""
    if isinstance(kernel, Contraction):
        return [kernel.a, kernel.b]
    if isinstance(kernel, Map):
        return _unrolled_products(kernel)
    reductions = kernel.reductions if isinstance(kernel, Reduction) else ()
    terms = [each.src[0] for each in reductions if each.arg is Ops.ADD]
    return [each for each in terms if each.op is Ops.MUL and each.src[0] is not each.src[1]]


def _unrolled_products(kernel: Map) -> list[UOp]:
    """A short sum, as of a 3×3 depthwise convolution, is many products of the same operands."""
    sums = (each for each in kernel.nodes if each.op is Ops.ADD and each.dtype is not dtypes.index)
    alike: dict[frozenset[UOp], set[UOp]] = defaultdict(set)
    for term in (x for each in sums for x in each.src if x.op is Ops.MUL):
        a, b = map(_buffers_of, term.src)
        if a and b and a.isdisjoint(b):
            alike[a | b].add(term)
    return [term for terms in alike.values() if len(terms) > 2 for term in terms]


def _buffers_of(*values: UOp) -> frozenset[UOp]:
    return frozenset(node for node in toposort(values) if node.op is Ops.GLOBAL)


def _marked(draft: Draft, operands: list[UOp]) -> Draft:
    """Only what the function does nothing with but load can be an image."""
    others = (node for node in toposort(draft.statements) if node.op is not Ops.LOAD)
    taken = {x.arg.slot for node in others for x in node.src if x.op is Ops.GLOBAL}
    images = {
        memory: memory.replace(arg=memory.arg._replace(kind="image"))
        for memory in operands
        if memory.arg.slot not in taken
    }
    return replace(draft, statements=UOp.sink(*draft.statements).substitute(images).src)
