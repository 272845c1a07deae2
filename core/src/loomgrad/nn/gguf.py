"""GGUF files, whose quantised tensors can also be kept packed."""

from loomgrad.formats.ggml import Packed, format_of, ggml_data_to_tensor
from loomgrad.formats.gguf import gguf_load, gguf_load_packed

__all__ = ["Packed", "format_of", "ggml_data_to_tensor", "gguf_load", "gguf_load_packed"]
