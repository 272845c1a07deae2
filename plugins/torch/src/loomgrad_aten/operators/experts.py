"""The grouped products of a mixture of experts, which reach `grouped_dot`.

They are operators of our own, since `_grouped_mm`'s meta kernel takes only aligned bfloat16.
"""

from __future__ import annotations

from typing import Any

import torch

from loomgrad import Tensor, ops
from loomgrad.extend import call_operation
from loomgrad_aten.decompositions import decomposes, decomposes_foreign
from loomgrad_aten.operators.gradients import vjp
from loomgrad_aten.table import Out, aten, lowers

_library = torch.library.Library("loomgrad", "FRAGMENT")
_library.define("grouped_dot(Tensor x, Tensor matrices, Tensor ends) -> Tensor")
_library.define("grouped_outer(Tensor x, Tensor y, Tensor ends) -> Tensor")
_ours: Any = torch.ops.loomgrad


@torch.library.register_fake("loomgrad::grouped_dot", lib=_library)  # type: ignore[untyped-decorator]
def _rows(x: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    torch._check(x.size(1) == matrices.size(1), lambda: "contraction dimensions must match")
    torch._check(ends.size(0) == matrices.size(0), lambda: "offs must have an end for each matrix")
    return x.new_empty((x.size(0), matrices.size(2)))


@torch.library.register_fake("loomgrad::grouped_outer", lib=_library)  # type: ignore[untyped-decorator]
def _matrices(x: torch.Tensor, y: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    torch._check(x.size(0) == y.size(0), lambda: "contraction dimensions must match")
    return x.new_empty((ends.size(0), x.size(1), y.size(1)))


@lowers(_ours.grouped_dot)
def _grouped_dot(out: Out, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    sizes = ends - ends[:-1].pad((1, 0))
    found: Tensor = call_operation(ops.grouped_dot, x, matrices, sizes)
    return found


@lowers(_ours.grouped_outer)
def _grouped_outer(out: Out, x: Tensor, y: Tensor, ends: Tensor) -> Tensor:
    """`x.T @ y` over each group's rows, which is the gradient of `grouped_dot`'s matrices."""
    matrices = out.full((ends.shape[0], x.shape[1], y.shape[1]), 0)
    return vjp(lambda matrices: _grouped_dot(out, x, matrices, ends), y, matrices)[0]


@decomposes(aten._grouped_mm)
@decomposes_foreign("transformers::grouped_mm_fallback")
def _grouped_mm(a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    ranks = a.ndim, b.ndim
    if bias is not None or out_dtype not in (None, a.dtype):
        raise RuntimeError("a grouped product takes no bias, and gives its operands' dtype")
    if a.dtype != b.dtype or not {2, 3}.issuperset(ranks):
        raise RuntimeError("a grouped product takes 2-d or 3-d operands of one dtype")
    if (offs is None) != (ranks == (3, 3)) or (offs is not None and offs.ndim != 1):
        raise RuntimeError("a grouped product takes 1-d offs if, and only if, an operand is 2-d")
    if offs is None:
        return a.bmm(b)
    if ranks == (2, 2):
        return _ours.grouped_outer(a.mT, b, offs)
    if ranks == (2, 3):
        return _ours.grouped_dot(a, b, offs)
    return _ours.grouped_dot(b.mT, a.mT, offs).mT.contiguous()


@decomposes_foreign("transformers::grouped_mm_fallback_backward")
def _gradients(x: Any, matrices: Any, ends: Any, g: Any) -> tuple[Any, Any]:
    is_transposed = matrices.stride(2) != 1
    outer = _ours.grouped_outer
    of_matrices = outer(g, x, ends).mT if is_transposed else outer(x, g, ends)
    return _ours.grouped_dot(g, matrices.mT, ends), of_matrices
