"""Two operators of our own, by which complex work reaches the table as real tensors of pairs.

Each names a function that PyTorch and loomgrad both have. PyTorch's gives the result's shape.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from loomgrad import Tensor, fft
from loomgrad_aten.dtypes import widened
from loomgrad_aten.table import Out, lowers

_library = torch.library.Library("loomgrad", "FRAGMENT")
_library.define("on_pairs(str name, Tensor[] given, bool[] are_pairs) -> Tensor")
_library.define("fft(str name, Tensor x, bool is_pairs, SymInt[] s, int[] dim, str norm) -> Tensor")


def _complex(x: torch.Tensor, is_pairs: bool) -> torch.Tensor:
    return torch.view_as_complex(x.clone(memory_format=torch.contiguous_format)) if is_pairs else x


def _pairs(y: torch.Tensor) -> torch.Tensor:
    y = y.resolve_conj().clone(memory_format=torch.contiguous_format)
    return torch.view_as_real(y) if y.is_complex() else y


def _method_in_pytorch(name: str, given: Sequence[torch.Tensor], are_pairs: Sequence[bool]) -> Any:
    return _pairs(getattr(torch, name)(*map(_complex, given, are_pairs)))


def _fft_in_pytorch(name: str, x: torch.Tensor, is_pairs: bool, *options: Any) -> Any:
    return _pairs(getattr(torch.fft, name)(_complex(x, is_pairs), *options))


for _name, _function in (("on_pairs", _method_in_pytorch), ("fft", _fft_in_pytorch)):
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"loomgrad::{_name}", _function, lib=_library)


def _ours(x: Tensor, is_pairs: bool) -> Tensor:
    return widened(x).view_as_complex() if is_pairs else x


def _stored(y: Tensor) -> Tensor:
    return y.view_as_real() if y.is_complex() else y


@lowers(torch.ops.loomgrad.on_pairs.default)
def _on_pairs(out: Out, name: str, given: Sequence[Tensor], are_pairs: Sequence[bool]) -> Tensor:
    first, *others = map(_ours, given, are_pairs)
    return _stored(getattr(first, name)(*others))


@lowers(torch.ops.loomgrad.fft.default)
def _fft(out: Out, name: str, x: Tensor, is_pairs: bool, *options: Any) -> Tensor:
    return _stored(getattr(fft, name)(_ours(x, is_pairs), *options))
