"""What `torch.nn`'s recurrent layers and `TransformerEncoder` ask of an accelerator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from loomgrad_aten.operators.encoders import encoder_layer
from loomgrad_aten.table import aten
from loomgrad_torch.memory import kernel

_KEPT = "_loom_kept"


def _biased(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    of_input: Any, of_hidden: Any, cell: Any, bias: Any = None, other: Any = None
) -> Any:
    gates = _biased(of_input, bias) + _biased(of_hidden, other)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    of_input: Any, of_hidden: Any, state: Any, bias: Any = None, other: Any = None
) -> Any:
    x, h = _biased(of_input, bias).chunk(3, 1), _biased(of_hidden, other).chunk(3, 1)
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return candidate + (x[1] + h[1]).sigmoid() * (state - candidate), candidate


CELLS: dict[str, Callable[..., Any]] = {
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}
"""Autograd differentiates their parts, so nothing reads the workspace that is their last result."""


# For inference, `TransformerEncoder` makes a nested tensor of a padded batch, which this device
# lacks. The batch stays dense, and carries its mask from layer to layer.


def _with_mask(x: torch.Tensor, kept: torch.Tensor | None) -> torch.Tensor:
    if kept is not None:
        setattr(x, _KEPT, kept)
    return x


@kernel(aten._nested_tensor_from_mask_left_aligned.default)
def _is_left_aligned(_: torch.Tensor, kept: torch.Tensor) -> bool:
    return not (kept[:, 1:] & ~kept[:, :-1]).any()


@kernel(aten._nested_tensor_from_mask.default)
def _nested(x: torch.Tensor, kept: torch.Tensor, _: bool = True) -> torch.Tensor:
    return _with_mask(x.clone(), kept)


@kernel(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(x: torch.Tensor, *args: Any) -> torch.Tensor:
    kept = getattr(x, _KEPT, None)
    return _with_mask(encoder_layer(x, *args, *([] if kept is None else [~kept, 1])), kept)


@kernel(aten.to_padded_tensor.default)
def _padded(x: torch.Tensor, padding: float, _: Any = None) -> torch.Tensor:
    if (kept := getattr(x, _KEPT, None)) is None:
        raise NotImplementedError(
            "the loom device has no strided nested tensors. A TransformerEncoder whose layers have"
            " hooks or a forward of their own needs enable_nested_tensor=False"
        )
    return x.where(kept.unsqueeze(-1), padding)
