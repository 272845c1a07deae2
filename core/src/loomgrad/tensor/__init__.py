"""`Tensor`, assembled from one module for each topic. Each builds on those before it."""

from loomgrad.tensor.compiler import CompilerFacing


class Tensor(CompilerFacing):
    """A lazy array. Operations build a graph, which runs when a value is needed.

    `data` is a scalar, a nested list, bytes or a NumPy array, of which a snapshot is taken; or a
    `Path`, which gives the file as a tensor of bytes on disk.

    >>> (Tensor([[1, 2], [3, 4]]) * 2).sum(1).tolist()
    [6, 14]
    """


__all__ = ["Tensor"]
