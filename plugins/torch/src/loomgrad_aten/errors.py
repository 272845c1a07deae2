"""What users are told: of an operator that runs in PyTorch, and of an index out of range."""

from __future__ import annotations

import warnings

from loomgrad import getenv

_named: set[str] = set()


class FallbackWarning(UserWarning):
    """An operator that loomgrad lacks runs in PyTorch."""


class OutOfRangeError(IndexError, RuntimeError):
    """PyTorch raises one of these for some operators, and the other for the rest."""


def as_in_pytorch(error: Exception) -> RuntimeError:
    return (OutOfRangeError if isinstance(error, IndexError) else RuntimeError)(*error.args)


def note_fallback(operator: object, reason: str = "") -> None:
    """Names the operator, once. Under `LOOM_TORCH_FALLBACK=0` it is an error."""
    lacked = f"loomgrad lacks {operator}{reason and f' {reason}'}"
    if not getenv("LOOM_TORCH_FALLBACK", 1):
        raise NotImplementedError(f"{lacked}, and LOOM_TORCH_FALLBACK=0 forbids PyTorch to run it")
    if lacked not in _named:
        _named.add(lacked)
        warnings.warn(f"{lacked}, so PyTorch runs it", FallbackWarning, stacklevel=2)
