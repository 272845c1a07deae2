"""GGUF files, whose quantised tensors can also be kept packed."""

from loomgrad.formats.ggml import Packed, ggml_data_to_tensor
from loomgrad.formats.gguf import gguf_load, gguf_load_packed

__all__ = ["Packed", "ggml_data_to_tensor", "gguf_load", "gguf_load_packed"]
