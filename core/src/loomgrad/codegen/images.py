"""Has products and convolutions read their operands as images, through the texture cache."""

from __future__ import annotations

from dataclasses import replace

from loomgrad.plugin.kernels import Contraction, Kernel, Reduction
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
        for memory in toposort(_products(kernel))
        if memory.op is Ops.GLOBAL
        and memory.dtype in target.image_dtypes
        and memory.arg.size <= _TEXEL * target.max_image_texels
    ]
    functions = (_marked(x, operands) if isinstance(x, Draft) else x for x in proposal.functions)
    return replace(proposal, functions=tuple(functions))


def _products(kernel: Kernel) -> list[UOp]:
    """A product with one row, or a depthwise convolution, is classified as a reduction."""
    if isinstance(kernel, Contraction):
        return [kernel.a, kernel.b]
    reductions = kernel.reductions if isinstance(kernel, Reduction) else ()
    terms = [each.src[0] for each in reductions if each.arg is Ops.ADD]
    return [each for each in terms if each.op is Ops.MUL and each.src[0] is not each.src[1]]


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
