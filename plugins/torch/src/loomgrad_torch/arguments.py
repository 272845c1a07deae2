"""What meta kernels let through: wrong dtypes, and numbers that a dtype cannot hold.

The CPU's own kernel is asked, with stand-ins of a few elements, so the error is PyTorch's.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.fx.node import map_aggregate

from loomgrad_aten.table import Operator, aten

_ASKED = set(
    """
    _log_softmax _softmax addbmm addmm addmv amax amin argmax argmin baddbmm bmm dot fill full_like
    gelu gelu_backward logcumsumexp masked_fill max min mm mv silu
    """.split()
)
"""Like elementwise operators, these take no size, and so accept the stand-ins."""
_WRONG_KIND = re.compile("not implemented for '(Bool|Byte|Char|Short|Int|Long|Float|Double)'")
"""Any other gap is only the CPU's."""


def _stand_in(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    return torch.ones([min(size, 2) for size in x.shape], dtype=x.dtype, device="cpu")


def check_on_cpu(op: Operator, args: Any, kwargs: Any) -> None:
    if torch.Tag.nondeterministic_seeded in op.tags:
        return
    if op is aten.full.default:
        args = [2], *args[1:]
    elif op._opname not in _ASKED and torch.Tag.pointwise not in op.tags:
        return
    options = {name: x for name, x in kwargs.items() if name not in ("device", "pin_memory")}
    try:
        op(*map_aggregate(args, _stand_in), **map_aggregate(options, _stand_in))
    except NotImplementedError as error:
        if _WRONG_KIND.search(str(error)):
            raise
