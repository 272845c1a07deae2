"""tinygrad 0.14's import path for the GGUF loader."""

from loomgrad.nn.state import ggml_data_to_tensor, gguf_load

__all__ = ["ggml_data_to_tensor", "gguf_load"]
