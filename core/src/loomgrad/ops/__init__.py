"""Operations as functions on nodes, which every front end calls, and their gradients.

This is experimental: it may change from one release to the next.
"""

from loomgrad.ops import checkpoints as _checkpoints  # noqa: F401 (it registers operations)
from loomgrad.ops import linalg
from loomgrad.ops import loop_gradients as _loop_gradients  # noqa: F401 (it registers a VJP)
from loomgrad.ops import tiled as _tiled  # noqa: F401 (a pickle may name its operation)
from loomgrad.ops.attention_dropout import (
    KEYS_PER_WORD,
    dropout_attention,
    dropout_bits,
    with_dropout,
)
from loomgrad.ops.attentions import attention, attention_arguments, scaled_dot_product_attention
from loomgrad.ops.convolutions import Sliding, convolution, transposed_convolution
from loomgrad.ops.flash import argument
from loomgrad.ops.fourier import fft
from loomgrad.ops.gradients import gradient
from loomgrad.ops.grouped import grouped_dot
from loomgrad.ops.normalization import batch_norm, layer_norm, log_softmax, softmax
from loomgrad.ops.products import dot, matmul
from loomgrad.ops.registry import OPERATIONS, Operation, operation
from loomgrad.ops.resampling import cubic, resample
from loomgrad.ops.sorting import argsort
from loomgrad.uop.tensors import (
    concatenate,
    expand,
    flip,
    full,
    gather,
    iota,
    pad_or_crop,
    parameter,
    permute,
    reduce,
    reshape,
    scan,
    scatter,
    sum_to,
    to_device,
    transpose,
)

__all__ = [
    "KEYS_PER_WORD", "OPERATIONS", "Operation", "Sliding", "argsort", "argument", "attention",
    "attention_arguments", "batch_norm", "concatenate", "convolution", "cubic", "dot",
    "dropout_attention", "dropout_bits", "expand", "fft", "flip", "full", "gather", "gradient",
    "grouped_dot", "iota", "layer_norm", "linalg", "log_softmax", "matmul", "operation",
    "pad_or_crop", "parameter", "permute", "reduce", "resample", "reshape",
    "scaled_dot_product_attention", "scan", "scatter", "softmax", "sum_to", "to_device",
    "transpose", "transposed_convolution", "with_dropout",
]  # fmt: skip
