"""`scaled_dot_product_attention` as operators of our own, so that it reaches flash attention whole.

PyTorch would otherwise choose among its kernels, or take it apart, before a backend sees it.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from loomgrad import Tensor, UOp, ops
from loomgrad.extend import call_operation
from loomgrad_aten.table import Out, lowers

_library = torch.library.Library("loomgrad", "DEF")
_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale"
_library.define(f"attention({_OPERANDS}) -> (Tensor, Tensor, Tensor)")
_library.define(
    "attention_backward(Tensor g, Tensor result, Tensor row_max, Tensor row_scale,"
    f" bool for_mask, {_OPERANDS}) -> (Tensor, Tensor, Tensor, Tensor?)"
)
_ours: Any = torch.ops.loomgrad


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`NotImplemented` for arguments that are left to PyTorch, which also reports bad ones."""
    operands = query, key, value
    if not _fits(query, key, value, attn_mask, is_causal):
        return NotImplemented
    if enable_gqa:
        if min(each.ndim for each in operands) < 3:
            return NotImplemented
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    if dropout_p:
        return _with_dropout(query, key, value, attn_mask, dropout_p, is_causal, scale)
    batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    if attn_mask is not None:
        attn_mask.expand(*batch, query.size(-2), key.size(-2))  # which raises if it does not fit
    spread = (x if x.shape[:-2] == batch else x.expand(*batch, -1, -1) for x in (query, key, value))
    return _ours.attention(*spread, attn_mask, is_causal, scale)[0]


def _fits(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, is_causal: bool
) -> bool:
    operands = query, key, value
    if any(x.ndim < 2 or x.is_nested or x.dtype != query.dtype or x.numel() == 0 for x in operands):
        return False
    masks = torch.bool, torch.float32, query.dtype
    if mask is not None and (is_causal or mask.dtype not in masks or mask.ndim < 2):
        return False
    is_matched = query.size(-1) == key.size(-1) and key.size(-2) == value.size(-2)
    return query.is_floating_point() and is_matched


def _with_dropout(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, *options: Any
) -> torch.Tensor:
    """Flash attention has no dropout, so this stores the weights."""
    p, is_causal, scale = options
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = (query @ key.mT).to(wide) * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    if mask is None:
        return torch.dropout(scores.softmax(-1).to(query.dtype), p, True) @ value
    is_added = mask.is_floating_point()
    scores = scores + mask if is_added else scores.masked_fill(~mask, -math.inf)
    attends = (mask != -math.inf if is_added else mask).any(-1, keepdim=True)
    weights = scores.where(attends, 0).softmax(-1).where(attends, 0)
    return torch.dropout(weights.to(query.dtype), p, True) @ value


def _heads_inside(like: torch.Tensor, width: int) -> torch.Tensor:
    """Room for a result. Heads lie inside positions if they do in `like`, as models expect."""
    *batch, length, _ = like.shape
    if like.ndim != 4 or like.stride(1) >= like.stride(2):
        return like.new_empty((*batch, length, width))
    return like.new_empty((batch[0], length, batch[1], width)).transpose(1, 2).detach()


@torch.library.register_fake("loomgrad::attention", lib=_library)  # type: ignore[untyped-decorator]
def _results(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any) -> Any:
    wide, rows = torch.promote_types(query.dtype, torch.float32), (*query.shape[:-1], 1)
    statistics = (query.new_empty(rows, dtype=wide) for _ in range(2))
    return _heads_inside(query, value.size(-1)), *statistics


@torch.library.register_fake("loomgrad::attention_backward", lib=_library)  # type: ignore[untyped-decorator]
def _gradients(*args: Any) -> Any:
    for_mask, query, key, value, mask = args[4:9]
    of_mask = mask.new_empty(mask.shape) if for_mask else None
    return *[_heads_inside(each, each.size(-1)) for each in (query, key, value)], of_mask


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[4:]


@once_differentiable
def _backward(ctx: Any, g: torch.Tensor, *_: Any) -> Any:
    saved, for_mask = ctx.saved_tensors, any(ctx.needs_input_grad[3:4])
    return *_ours.attention_backward(g, *saved[:3], for_mask, *saved[3:], *ctx.options), None, None


torch.library.register_autograd("loomgrad::attention", _backward, setup_context=_save, lib=_library)


def _arguments(nodes: tuple[UOp, ...], *options: Any) -> tuple[list[UOp], dict[str, Any]]:
    query, key, value, *mask = nodes
    return ops.attention_arguments(query, key, value, mask[0] if mask else None, *options)


@lowers(_ours.attention)
def _attention(out: Out, *args: Any) -> Any:
    def attend(*nodes: UOp) -> Any:
        operands, attributes = _arguments(nodes, *args[4:])
        return ops.attention(*operands, **attributes)

    return call_operation(attend, *[each for each in args[:4] if each is not None])


@lowers(_ours.attention_backward)
def _attention_backward(out: Out, *args: Any) -> list[Tensor | None]:
    def differentiate(g: UOp, *nodes: UOp) -> list[UOp]:
        operands, attributes = _arguments(nodes[3:], *args[9:])
        assert ops.attention.vjp is not None
        parts: Any = ops.attention.vjp((g, None, None), nodes[:3], *operands, **attributes)
        return [*parts[:3], *[ops.sum_to(x, nodes[-1].shape) for x in parts[4:] if args[4]]]

    given = [each for each in (*args[:4], *args[5:9]) if each is not None]
    return [*call_operation(differentiate, *given), None][:4]
