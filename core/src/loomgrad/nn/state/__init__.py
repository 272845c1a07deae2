"""A model's tensors by name, and the files that hold them."""

from loomgrad.nn.gguf import ggml_data_to_tensor, gguf_load
from loomgrad.nn.state.archives import tar_extract, zip_extract
from loomgrad.nn.state.checkpoints import torch_load
from loomgrad.nn.state.dicts import (
    adapt_state_dict,
    get_parameters,
    get_state_dict,
    load_state_dict,
)
from loomgrad.nn.state.safe import safe_load, safe_load_metadata, safe_save
from loomgrad.nn.state.sources import TensorIO

__all__ = [
    "TensorIO",
    "adapt_state_dict",
    "get_parameters",
    "get_state_dict",
    "ggml_data_to_tensor",
    "gguf_load",
    "load_state_dict",
    "safe_load",
    "safe_load_metadata",
    "safe_save",
    "tar_extract",
    "torch_load",
    "zip_extract",
]
