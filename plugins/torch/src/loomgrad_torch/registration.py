"""Makes the device known to PyTorch, and gives each operator its kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from loomgrad_aten.complex_numbers import ON_COMPLEX
from loomgrad_aten.decompositions import decompositions
from loomgrad_aten.operators.attention import scaled_dot_product_attention
from loomgrad_aten.table import TABLE, Operator, aten, has_kernel
from loomgrad_torch import autocast, module, optimizers  # noqa: F401 (which adds its kernels)
from loomgrad_torch.autograd import Engine, Guard
from loomgrad_torch.fallback import run_on_cpu, tensors_in
from loomgrad_torch.layers import CELLS
from loomgrad_torch.lowered import run_lowered
from loomgrad_torch.memory import KERNELS
from loomgrad_torch.mutation import functional_twin, run_through
from loomgrad_torch.patches import apply_patches
from loomgrad_torch.storage import NAME, compute_pending, is_loom

_KEY = "PrivateUse1"
_COMPOSITES = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
# PyTorch's own kernels for these only call the operators that make, view and copy tensors.
_NATIVE = """
    _to_copy _unsafe_view as_strided_scatter clone copy empty_like empty_permuted lift_fresh_copy
    new_empty new_empty_strided resize_as unsafe_split unsafe_split_with_sizes
""".split()
_libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "loomgrad", "_")}


def register() -> None:
    _setup_privateuseone_for_python_backend(NAME, module, device_guard=Guard())
    variable: Any = torch.autograd.Variable
    variable._execution_engine = Engine(variable._execution_engine)
    for op, kernel in _kernels().items():
        _libraries[op.namespace].impl(op, kernel, _KEY)
    _libraries["_"].fallback(run_on_cpu, _KEY)
    for key in (_KEY, f"Autograd{_KEY}"):
        _libraries["aten"].impl("scaled_dot_product_attention", _attention, key)
        _libraries["aten"].impl("_has_compatible_shallow_copy_type", _can_become, key)
        for name, cell in CELLS.items():
            _libraries["aten"].impl(name, cell, key)
    _libraries["_"].fallback(torch.library.fallthrough_kernel, autocast.KEY)
    for op, kernel in autocast.autocast_kernels().items():
        _libraries["aten"].impl(op, kernel, autocast.KEY)
    apply_patches(_libraries["aten"])
    # Each step is then the same graph, which is compiled once.
    register_optimizer_step_post_hook(lambda *_: compute_pending())


def operators() -> Iterator[Operator]:
    """Those of ATen that reach a backend, but for views, which are all `as_strided`."""
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            is_view = op.is_view or torch.Tag.inplace_view in op.tags
            if not is_view and not has_kernel(op, "CompositeImplicitAutograd"):
                yield op


def _kernels() -> dict[Operator, Callable[..., Any]]:
    """What is left has a kernel that calls other operators, or else falls back."""
    found: dict[Operator, Callable[..., Any]] = {}
    listed = [*operators(), *[op for op in TABLE if op.namespace == "loomgrad"]]
    for op in (each for each in listed if each._opname not in (*_NATIVE, *CELLS)):
        if op in TABLE:
            found[op] = functools.partial(run_lowered, op)
        elif op in decompositions() and not (op._schema.is_mutable and functional_twin(op)):
            found[op] = functools.partial(_run_decomposed, op)
        elif has_kernel(op, "CPU") and not has_kernel(op, _COMPOSITES[0]):
            found[op] = functools.partial(run_on_cpu, op)
    for op in (each for each in ON_COMPLEX if each._opname not in _NATIVE):
        found[op] = functools.partial(_run_on_parts, ON_COMPLEX[op], found.get(op))
    for op in (each for each in listed if each._schema.is_mutable):
        if (twin := functional_twin(op)) in found and found[twin].func is not run_on_cpu:  # type: ignore[attr-defined]
            found[op] = functools.partial(run_through, op, twin)
    return found | KERNELS


def _run_on_parts(on_complex: Any, on_real: Any, *args: Any, **kwargs: Any) -> Any:
    found = on_complex(*args, **kwargs)
    return on_real(*args, **kwargs) if found is NotImplemented else found


def _run_decomposed(op: Operator, *args: Any, **kwargs: Any) -> Any:
    if (found := decompositions()[op](*args, **kwargs)) is NotImplemented:
        return run_on_cpu(op, *args, reason="for these arguments", **kwargs)
    if op._schema.is_mutable and any(each.alias_info for each in op._schema.returns):
        return found
    given = {each.untyped_storage() for each in tensors_in((args, kwargs)) if is_loom(each)}
    return tree_map_only(torch.Tensor, lambda x: _own(x, given), found)


def _own(result: torch.Tensor, given: set[torch.UntypedStorage]) -> torch.Tensor:
    """A decomposition may give a view where the operator gives a new tensor."""
    storage = result.untyped_storage()
    return result.clone() if storage in given or storage.nbytes() != result.nbytes else result


def _attention(*args: Any, **kwargs: Any) -> Any:
    found = scaled_dot_product_attention(*args, **kwargs)
    whole = aten.scaled_dot_product_attention.default
    return whole.decompose(*args, **kwargs) if found is NotImplemented else found


def _can_become(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Lets `Module.to` move each parameter in place, which keeps ties and optimizers whole."""
    return all(
        x.layout == torch.strided and not (x.is_meta or x.is_quantized or x.is_nested)
        for x in (tensor, other)
    ) and not any(
        torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python) for x in (tensor, other)
    )
