"""ONNX Runtime's own operators, which its optimiser and its quantisers write."""

from loomgrad_onnx.operators.microsoft import attention, fused, quantized  # noqa: F401
