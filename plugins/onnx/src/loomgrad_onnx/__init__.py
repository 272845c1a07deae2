"""Runs ONNX models on loomgrad."""

from loomgrad_onnx.runner import OnnxRunner
from loomgrad_onnx.signature import ValueSpec

__all__ = ["OnnxRunner", "ValueSpec"]
