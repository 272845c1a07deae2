"""The oracle: Tensor's methods, run eagerly by NumPy with every float held in float64.

A case is written once, as a function, and is called with tensors and with these arrays.
"""

from loomgrad_conformance.reference.network import Array

__all__ = ["Array"]
