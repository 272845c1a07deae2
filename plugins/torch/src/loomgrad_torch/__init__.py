"""Importing this gives PyTorch the device "loom": whichever backend `LOOM_DEVICE` names."""

from loomgrad_aten.errors import FallbackWarning
from loomgrad_torch.registration import register

__all__ = ["FallbackWarning"]

register()
