"""A model's tensors by name, and the files that hold them."""

from loomgrad.nn.state.dicts import get_parameters, get_state_dict, load_state_dict

__all__ = ["get_parameters", "get_state_dict", "load_state_dict"]
