"""The long tail of operators, which PyTorch's own decompositions bring down to the table."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from loomgrad_aten.table import TABLE, Operator, aten, is_composite, overloads

F = TypeVar("F", bound=Callable[..., Any])

_BEYOND_CORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update
    _batch_norm_with_update_functional _fused_dropout _log_softmax _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training as_strided_copy
    batch_norm_backward cauchy dist elu exponential geometric hardtanh leaky_relu linalg_vector_norm
    log_normal narrow_copy native_batch_norm native_group_norm permute_copy tril_indices
    triu_indices unbind_copy upsample_bicubic2d upsample_bilinear2d upsample_trilinear3d view_copy
"""

_own: dict[Operator, Callable[..., Any]] = {}
_foreign: dict[str, Callable[..., Any]] = {}


def decomposes(*operators: Any) -> Callable[[F], F]:
    """Registers a decomposition of our own, which is a function of PyTorch's tensors."""

    def register(function: F) -> F:
        _own.update(dict.fromkeys(overloads(*operators), function))
        return function

    return register


def decomposes_foreign(name: str) -> Callable[[F], F]:
    """As `decomposes`, for an operator that another library defines when it is imported."""

    def register(function: F) -> F:
        _foreign[name] = function
        return function

    return register


def foreign_decompositions() -> dict[Operator, Callable[..., Any]]:
    defined = filter(torch._C._dispatch_has_kernel, _foreign)
    return {torch._library.utils.lookup_op(name): _foreign[name] for name in defined}


@functools.cache
def decompositions() -> dict[Operator, Callable[..., Any]]:
    """A decomposition may give `NotImplemented`, and PyTorch then runs the operator."""
    named = [getattr(aten, name) for name in _BEYOND_CORE.split()]
    known: dict[Any, Any] = {**core_aten_decompositions(), **get_decompositions(named), **_own}
    chosen = {op: each for op, each in known.items() if op not in TABLE and not is_composite(op)}
    return chosen | _of_prims()


def _of_prims() -> dict[Operator, Callable[..., Any]]:
    """Decompositions use `prims`, each of which has its meaning in ATen's operators."""
    found = (getattr(torch._prims, name, None) for name in torch._prims.__all__)
    return {op: op.impl_aten for op in found if hasattr(op, "impl_aten") and op not in TABLE}  # type: ignore[misc,union-attr]


def _saving_nothing_in_evaluation(op: Operator) -> None:
    """As on the CPU. The gradient then reads the running statistics."""
    whole = get_decompositions([op])[op]

    @decomposes(op)
    def batch_norm(*args: Any) -> Any:
        y, *statistics = whole(*args)
        is_saved = args[5] or y.device.type in ("cpu", "cuda")
        return y, *(statistics if is_saved else [y.new_zeros(0) for _ in statistics])


_saving_nothing_in_evaluation(aten.native_batch_norm.default)
_saving_nothing_in_evaluation(aten._native_batch_norm_legit.default)
