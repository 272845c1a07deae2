"""What a compiled optimizer is traced into: operators on lists of tensors, and a multiply-add."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from loomgrad_aten.decompositions import decomposes_foreign
from loomgrad_aten.table import Operator, aten, overloads

_ONE_BY_ONE = torch._C.DispatchKey.CompositeExplicitAutograd


@functools.cache
def foreach_decompositions() -> dict[Operator, Callable[..., Any]]:
    """PyTorch's own loops over the lists. The scheduler joins the small updates again."""
    names = (each.removeprefix("aten::") for each in torch._C._dispatch_get_all_op_names())
    packets = {name.partition(".")[0] for name in names if name.startswith("_foreach_")}
    found = overloads(*[getattr(aten, name) for name in sorted(packets)])
    return {op: functools.partial(op._op_dk, _ONE_BY_ONE) for op in found}


@decomposes_foreign("prims::fma")
def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    return a * b + c
