"""PyTorch's ATen operators in terms of loomgrad's, for `torch.compile` and for the device."""

from loomgrad_aten.operators import (  # noqa: F401 (each adds its rules to the table)
    attention,
    convolution,
    creation,
    encoders,
    experts,
    indexing,
    losses,
    movement,
    normalization,
    pointwise,
    pooling,
    products,
    random,
    reductions,
)
