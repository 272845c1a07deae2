"""A model's tensors by name, and the files that hold them."""

from loomgrad.formats.archives import tar_extract, zip_extract
from loomgrad.formats.ggml import ggml_data_to_tensor
from loomgrad.formats.gguf import gguf_load
from loomgrad.formats.safetensors import safe_load, safe_load_metadata, safe_save
from loomgrad.formats.sources import TensorIO
from loomgrad.formats.torch_checkpoints import torch_load
from loomgrad.nn.checkpoints import load_checkpoint, save_checkpoint
from loomgrad.nn.state_dicts import (
    adapt_state_dict,
    get_parameters,
    get_state_dict,
    load_state_dict,
)

__all__ = [
    "TensorIO",
    "adapt_state_dict",
    "get_parameters",
    "get_state_dict",
    "ggml_data_to_tensor",
    "gguf_load",
    "load_checkpoint",
    "load_state_dict",
    "safe_load",
    "safe_load_metadata",
    "safe_save",
    "save_checkpoint",
    "tar_extract",
    "torch_load",
    "zip_extract",
]
