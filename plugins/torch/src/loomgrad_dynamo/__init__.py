"""The backend of `torch.compile(model, backend="loomgrad")`.

It is apart from `loomgrad_torch`, since a new device would displace CUDA as PyTorch's accelerator.
"""

from loomgrad_dynamo.tracing import backend

__all__ = ["backend"]
