"""tinygrad's path to the ONNX runner, which is a plugin."""

from loomgrad.errors import install_hint

try:
    from loomgrad_onnx import OnnxRunner
except ModuleNotFoundError as error:
    if error.name != "loomgrad_onnx":
        raise
    raise ModuleNotFoundError(
        f"running ONNX models needs a plugin: {install_hint('plugins/onnx')}", name=error.name
    ) from None

__all__ = ["OnnxRunner"]
