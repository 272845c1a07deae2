"""The operators, by topic. Importing a module registers its functions."""

from loomgrad_onnx.operators import (  # noqa: F401
    casts,
    control,
    convolution,
    creation,
    detection,
    elementwise,
    indexing,
    microsoft,
    network,
    products,
    quantization,
    recurrent,
    reductions,
    resizing,
    sampling,
    sequences,
    shapes,
    signals,
)
