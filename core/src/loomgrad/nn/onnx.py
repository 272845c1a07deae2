"""tinygrad's path to the ONNX runner, which is a plugin."""

try:
    from loomgrad_onnx import OnnxRunner
except ModuleNotFoundError as error:
    if error.name != "loomgrad_onnx":
        raise
    raise ModuleNotFoundError(
        "running ONNX models needs a plugin: pip install loomgrad-onnx", name=error.name
    ) from None

__all__ = ["OnnxRunner"]
