"""`torch.autocast("loom")`, with the policies that PyTorch has for CUDA."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from loomgrad_aten.table import Operator, aten, has_kernel
from loomgrad_torch.storage import NAME, is_loom

KEY = "AutocastPrivateUse1"
_KEYS = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, KEY))

_NARROW = """
    _convolution _thnn_fused_gru_cell _thnn_fused_lstm_cell addbmm addmm addmv addr baddbmm bmm
    chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu
    rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_FLOAT32 = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d acos asin binary_cross_entropy
    binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity cumprod
    cumsum dist erfinv exp expm1 frobenius_norm group_norm hinge_embedding_loss huber_loss kl_div
    l1_loss layer_norm linalg_matrix_norm linalg_vector_norm log log10 log1p log2 log_softmax
    logsumexp margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    native_layer_norm nll_loss nll_loss2d norm nuclear_norm pdist poisson_nll_loss pow prod
    reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softmax softplus sum tan
    triplet_margin_loss upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""
_WIDEST = (
    "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"
)


def _is_eligible(x: Any) -> bool:
    return torch.is_tensor(x) and is_loom(x) and x.is_floating_point() and x.dtype != torch.float64


def _narrow(_: Any) -> torch.dtype:
    return torch.get_autocast_dtype(NAME)


def _float32(_: Any) -> torch.dtype:
    return torch.float32


def _widest(arguments: Any) -> torch.dtype:
    dtypes = [each.dtype for each in tree_leaves(arguments) if _is_eligible(each)]
    return functools.reduce(torch.promote_types, dtypes, _narrow(arguments))


def _run(op: Operator, policy: Callable[[Any], torch.dtype], *args: Any, **kwargs: Any) -> Any:
    """Casts need no cache, since equal ones are one node of the lazy graph."""
    dtype = policy((args, kwargs))
    with torch._C._ExcludeDispatchKeyGuard(_KEYS):
        args, kwargs = tree_map(lambda x: x.to(dtype) if _is_eligible(x) else x, (args, kwargs))
        return op(*args, **kwargs)


def autocast_kernels() -> dict[Operator, Callable[..., Any]]:
    return {
        op: functools.partial(_run, op, policy)
        for names, policy in ((_NARROW, _narrow), (_FLOAT32, _float32), (_WIDEST, _widest))
        for packet in (getattr(aten, name) for name in names.split())
        for op in (getattr(packet, each) for each in packet.overloads())
        if has_kernel(op, "AutocastCUDA")
    }
