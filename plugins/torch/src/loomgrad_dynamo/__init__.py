"""The backend of `torch.compile(model, backend="loomgrad")`.

It is apart from `loomgrad_torch`, since a new device would displace CUDA as PyTorch's accelerator.
"""

from loomgrad_aten.operators.tile_kernels import as_operator
from loomgrad_dynamo.tracing import backend

__all__ = ["as_operator", "backend"]
