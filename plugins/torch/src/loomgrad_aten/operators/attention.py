"""`scaled_dot_product_attention` as operators of our own, so that it reaches flash attention whole.

PyTorch would otherwise choose among its kernels, or take it apart, before a backend sees it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from loomgrad import Tensor, UOp, dtypes, ops
from loomgrad.extend import call_operation
from loomgrad_aten.table import Out, lowers

_library = torch.library.Library("loomgrad", "DEF")
_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? bits, bool is_causal,"
    " float? scale, float p"
)
_library.define("dropout_bits(Tensor state, SymInt[] shape, float p) -> Tensor")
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
    if not _fits(query, key, value, attn_mask, is_causal) or not 0 <= dropout_p <= 1:
        return NotImplemented
    if enable_gqa:
        if min(each.ndim for each in operands) < 3:
            return NotImplemented
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    shape, bits = (*batch, query.size(-2), key.size(-2)), None
    if attn_mask is not None:
        attn_mask.expand(shape)  # which raises if it does not fit
    if dropout_p:  # by one of PyTorch's own draws, which its compiler knows not to merge
        state = torch.randint(1 << 31, (3,), dtype=torch.int32, device=query.device)
        bits = _ours.dropout_bits(state, shape, dropout_p)
    spread = (x if x.shape[:-2] == batch else x.expand(*batch, -1, -1) for x in (query, key, value))
    return _ours.attention(*spread, attn_mask, bits, is_causal, scale, dropout_p)[0]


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


def _heads_inside(like: torch.Tensor, width: int) -> torch.Tensor:
    """Room for a result. Heads lie inside positions if they do in `like`, as models expect."""
    *batch, length, _ = like.shape
    if like.ndim != 4 or like.stride(1) >= like.stride(2):
        return like.new_empty((*batch, length, width))
    return like.new_empty((batch[0], length, batch[1], width)).transpose(1, 2).detach()


@torch.library.register_fake("loomgrad::dropout_bits", lib=_library)  # type: ignore[untyped-decorator]
def _bits(state: torch.Tensor, shape: list[Any], p: float) -> torch.Tensor:
    words = (shape[-1] + ops.KEYS_PER_WORD - 1) // ops.KEYS_PER_WORD
    return state.new_empty((*shape[:-1], words), dtype=torch.int16)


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
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[5:]


@once_differentiable
def _backward(ctx: Any, g: torch.Tensor, *_: Any) -> Any:
    saved, for_mask = ctx.saved_tensors, any(ctx.needs_input_grad[3:4])
    found = _ours.attention_backward(g, *saved[:3], for_mask, *saved[3:], *ctx.options)
    return *found, None, None, None, None


torch.library.register_autograd("loomgrad::attention", _backward, setup_context=_save, lib=_library)


def _call(nodes: Sequence[UOp], *options: Any) -> tuple[ops.Operation, list[UOp], dict[str, Any]]:
    is_causal, scale, p = options
    query, key, value, *mask = nodes[:-1] if p else nodes
    given = ops.attention_arguments(query, key, value, mask[0] if mask else None, is_causal, scale)
    if not p:
        return ops.attention, *given
    return ops.dropout_attention, *ops.with_dropout(*given, nodes[-1].bitcast(dtypes.uint16), p)


@lowers(_ours.dropout_bits)
def _dropout_bits(out: Out, state: Tensor, shape: Sequence[int], p: float) -> Any:
    words = [state[at].bitcast(dtypes.uint32) for at in range(3)]
    return call_operation(ops.dropout_bits, state[0].expand(shape), *words, p=p).bitcast(
        dtypes.int16
    )


@lowers(_ours.attention)
def _attention(out: Out, *args: Any) -> Any:
    def attend(*nodes: UOp) -> Any:
        operation, operands, attributes = _call(nodes, *args[5:])
        return operation(*operands, **attributes)

    return call_operation(attend, *[each for each in args[:5] if each is not None])


@lowers(_ours.attention_backward)
def _attention_backward(out: Out, *args: Any) -> list[Tensor | None]:
    def differentiate(g: UOp, *nodes: UOp) -> list[UOp]:
        operation, operands, attributes = _call(nodes[3:], *args[10:])
        assert operation.vjp is not None
        parts: Any = operation.vjp((g, None, None), nodes[:3], *operands, **attributes)
        return [*parts[:3], *[ops.sum_to(x, nodes[6].shape) for x in parts[4:5] if args[4]]]

    given = [each for each in (*args[:4], *args[5:10]) if each is not None]
    return [*call_operation(differentiate, *given), None][:4]
