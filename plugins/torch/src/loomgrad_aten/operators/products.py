"""Matrix products, which become `dot`. A bias is added before a 16-bit result is rounded."""

from __future__ import annotations

import string
from typing import Any

import torch

from loomgrad import Tensor
from loomgrad_aten.decompositions import decomposes
from loomgrad_aten.dtypes import converted, scalar, working
from loomgrad_aten.table import Out, aten, lowers


@lowers(aten.mm, aten.bmm, aten.mv, aten.dot, aten.vdot, aten._int_mm)
def _product(out: Out, a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.dot(b, working(out.dtype))


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def _add_product(out: Out, x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    return _scaled_sum(x, _product(out, a, b), beta, alpha)


@lowers(aten.addbmm)
def _addbmm(out: Out, x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    total = Tensor.einsum("bij,bjk->ik", a, b, dtype=working(out.dtype))
    return _scaled_sum(x, total, beta, alpha)


def _scaled_sum(x: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    """With a `beta` of 0, a NaN in `x` is ignored."""
    product = product if alpha == 1 else product * scalar(alpha, product.dtype)
    x = converted(x, product.dtype)
    return product + (x if beta == 1 else x * scalar(beta, x.dtype)) if beta else product


@decomposes(aten._trilinear)
def _trilinear(*args: Any) -> torch.Tensor:
    """Each of three operands comes with the axes that it lacks, and then come those summed."""
    rank = args[0].ndim + len(args[3])
    axes = [[at for at in range(rank) if at not in {x % rank for x in each}] for each in args[3:7]]
    terms = ["".join(string.ascii_letters[at] for at in each) for each in axes]
    return torch.einsum(f"{','.join(terms[:3])}->{terms[3]}", *args[:3])
