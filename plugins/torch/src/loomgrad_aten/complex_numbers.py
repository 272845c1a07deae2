"""The complex arithmetic that rotary embeddings use, on views of real and imaginary parts.

These are decompositions, and give `NotImplemented` for real operands.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from loomgrad_aten.table import Operator, aten


def _is_complex(x: Any) -> bool:
    return x.is_complex() if isinstance(x, torch.Tensor) else isinstance(x, complex)


def _parts(x: Any) -> tuple[Any, Any]:
    if not _is_complex(x):
        return x, 0
    if not isinstance(x, torch.Tensor):
        return x.real, x.imag
    real, imaginary = torch.view_as_real(x.conj() if x.is_conj() else x).unbind(-1)
    return real, -imaginary if x.is_conj() else imaginary


def _joined(real: torch.Tensor, imaginary: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _polar(length: torch.Tensor, angle: torch.Tensor) -> torch.Tensor:
    return _joined(length * angle.cos(), length * angle.sin())


def _mul(x: Any, y: Any) -> Any:
    if not (_is_complex(x) or _is_complex(y)):
        return NotImplemented
    (a, b), (c, d), dtype = _parts(x), _parts(y), torch.result_type(x, y).to_real()
    return _joined((a * c - b * d).to(dtype), (a * d + b * c).to(dtype))


def _abs(x: torch.Tensor) -> Any:
    return torch.hypot(*_parts(x)) if x.is_complex() else NotImplemented


def _sgn(x: torch.Tensor) -> Any:
    if not x.is_complex():
        return NotImplemented
    length = _abs(x)
    return _joined(*[torch.where(length == 0, 0, part / length) for part in _parts(x)])


def _clone(x: torch.Tensor, memory_format: Any = None) -> Any:
    """PyTorch resolves a conjugate by this."""
    is_kept = memory_format in (None, torch.preserve_format) and x.is_contiguous()
    is_dense = is_kept or memory_format == torch.contiguous_format
    return _joined(*_parts(x)) if x.is_complex() and is_dense else NotImplemented


ON_COMPLEX: dict[Operator, Callable[..., Any]] = {
    aten.complex.default: _joined,
    aten.polar.default: _polar,
    aten.abs.default: _abs,
    aten.sgn.default: _sgn,
    aten.mul.Tensor: _mul,
    aten.mul.Scalar: _mul,
    aten.clone.default: _clone,
}
