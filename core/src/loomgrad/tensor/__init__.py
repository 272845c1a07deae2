"""`Tensor`, assembled from one module for each topic. Each builds on those before it."""

from loomgrad.tensor.network import NetworkOps


class Tensor(NetworkOps):
    """A lazy array. Operations build a graph, which runs when a value is needed.

    `data` is a scalar, a nested list, bytes or a NumPy array, of which a snapshot is taken.

    >>> (Tensor([[1, 2], [3, 4]]) * 2).sum(1).tolist()
    [6, 14]
    """


__all__ = ["Tensor"]
