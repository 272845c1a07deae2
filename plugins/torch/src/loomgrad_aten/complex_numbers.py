"""Complex arithmetic and Fourier transforms, as operators on views of real and imaginary parts.

These are decompositions, and give `NotImplemented` for real operands.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from loomgrad_aten.table import Operator, aten, overloads


def _is_complex(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return any(map(_is_complex, x))
    return x.is_complex() if isinstance(x, torch.Tensor) else isinstance(x, complex)


def _joined(real: torch.Tensor, imaginary: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _pairs(x: torch.Tensor) -> torch.Tensor:
    """A real tensor stays as it is."""
    if not x.is_conj():
        return torch.view_as_real(x) if x.is_complex() else x
    real, imaginary = torch.view_as_real(x.conj()).unbind(-1)
    return torch.stack([real, -imaginary], -1)


def _in_the_core(name: str, *given: Any) -> torch.Tensor:
    """The method of loomgrad's tensors that has this name."""
    dtype = (torch.result_type(*given) if len(given) > 1 else given[0].dtype).to_real()
    device = max(
        (x for x in given if isinstance(x, torch.Tensor)), key=lambda x: not x.is_cpu
    ).device

    def operand(x: Any) -> torch.Tensor:
        if isinstance(x, torch.Tensor):
            return _pairs(x).to(device, dtype)
        parts = (x.real, x.imag) if isinstance(x, complex) else (x,)
        return torch.stack([torch.full((), y, dtype=dtype, device=device) for y in parts]).squeeze()

    found = torch.ops.loomgrad.on_pairs(name, [*map(operand, given)], [*map(_is_complex, given)])
    return found if name in ("abs", "angle") else torch.view_as_complex(found)


def _elementwise(name: str, *given: Any, alpha: Any = 1) -> Any:
    if not any(map(_is_complex, given)):
        return NotImplemented
    x, *others = given[:2]
    alpha = given[2] if len(given) > 2 else alpha
    return _in_the_core(name, x, *[y if alpha == 1 else y * alpha for y in others])


def _sgn(x: torch.Tensor) -> Any:
    if not x.is_complex():
        return NotImplemented
    length = _in_the_core("abs", x)
    return _in_the_core("div", x, torch.where(length == 0, 1, length))


def _linear(op: Operator, *args: Any, **options: Any) -> Any:
    """An operator that is linear in its floats, and so acts on each part alone."""
    dtype = options.get("dtype")
    if not (any(map(_is_complex, args)) if dtype is None else dtype.is_complex):
        return NotImplemented
    options |= {} if dtype is None else {"dtype": dtype.to_real()}

    def part(at: int, x: Any) -> Any:
        if isinstance(x, torch.Tensor) and x.is_complex():
            return _pairs(x)[..., at]
        if isinstance(x, torch.Tensor):
            return torch.zeros_like(x) if at and op is not aten.index.Tensor else x
        return x

    def arguments(at: int) -> Any:
        given = tree_map(functools.partial(part, at), args)
        has_value = op is aten.constant_pad_nd.default and len(args) > 2
        return (*given[:2], (args[2].real, args[2].imag)[at]) if has_value else given

    return _joined(*[op(*arguments(at), **options) for at in (0, 1)])


def _transform(name: str, x: torch.Tensor, sizes: Any, dims: Any, scaling: int) -> torch.Tensor:
    """`scaling` says what ATen divides by: 1, √n or n."""
    if not dims:
        return x.clone()
    norm = ("backward", "ortho", "forward")[2 - scaling if name.startswith("i") else scaling]
    sizes = [*[x.shape[each] for each in dims[: len(dims) - len(sizes)]], *sizes]
    found: torch.Tensor = torch.ops.loomgrad.fft(name, _pairs(x), x.is_complex(), sizes, dims, norm)
    return found if name == "irfftn" else torch.view_as_complex(found)


def _complex_to_complex(x: torch.Tensor, dims: Any, scaling: int, forward: bool) -> torch.Tensor:
    return _transform("fftn" if forward else "ifftn", x, [], dims, scaling)


def _real_to_complex(x: torch.Tensor, dims: Any, scaling: int, onesided: bool) -> torch.Tensor:
    return _transform("rfftn" if onesided else "fftn", x, [], dims, scaling)


def _complex_to_real(x: torch.Tensor, dims: Any, scaling: int, length: int) -> torch.Tensor:
    return _transform("irfftn", x, [length], dims, scaling)


def _clone(x: torch.Tensor, memory_format: Any = None) -> Any:
    """PyTorch resolves a conjugate by this."""
    is_kept = memory_format in (None, torch.preserve_format) and x.is_contiguous()
    is_dense = is_kept or memory_format == torch.contiguous_format
    if not (x.is_complex() and is_dense):
        return NotImplemented
    return torch.view_as_complex(_pairs(x).clone(memory_format=torch.contiguous_format))


ON_COMPLEX: dict[Operator, Callable[..., Any]] = {
    aten.complex.default: _joined,
    aten.polar.default: functools.partial(_in_the_core, "polar"),
    aten.sgn.default: _sgn,
    aten.clone.default: _clone,
    aten._fft_c2c.default: _complex_to_complex,
    aten._fft_r2c.default: _real_to_complex,
    aten._fft_c2r.default: _complex_to_real,
    aten._conj_physical.default: lambda x: x.conj().clone(),
}
for _name in "abs angle exp log neg reciprocal sqrt".split():
    ON_COMPLEX[getattr(aten, _name).default] = functools.partial(_elementwise, _name)
for _name, _overload in itertools.product(("add", "sub", "mul", "div"), ("Tensor", "Scalar")):
    ON_COMPLEX[getattr(getattr(aten, _name), _overload)] = functools.partial(_elementwise, _name)
_LINEAR = "cat constant_pad_nd flip index mean new_zeros slice_scatter sum zero zeros zeros_like"
for _op in overloads(*[getattr(aten, each) for each in _LINEAR.split()]):
    ON_COMPLEX[_op] = functools.partial(_linear, _op)
