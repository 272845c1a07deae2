"""`Tensor`: a sibling mixin for each topic, over the storage and history of `TensorBase`."""

from loomgrad.dtype import dtypes
from loomgrad.plugin.trace import tell_of_start
from loomgrad.tensor.complex_tensors import OnPairs, refuse_the_rest
from loomgrad.tensor.methods.arithmetic import Arithmetic
from loomgrad.tensor.methods.arranging import Arranging
from loomgrad.tensor.methods.casts import Casts
from loomgrad.tensor.methods.complex_numbers import ComplexNumbers
from loomgrad.tensor.methods.creation import Creation
from loomgrad.tensor.methods.elementwise import Elementwise
from loomgrad.tensor.methods.evaluation import Evaluation
from loomgrad.tensor.methods.exchange import Exchange
from loomgrad.tensor.methods.functions import Functions
from loomgrad.tensor.methods.gradients import Gradients
from loomgrad.tensor.methods.hashing import Hashing
from loomgrad.tensor.methods.indexing import Indexing
from loomgrad.tensor.methods.linalg import LinearAlgebra
from loomgrad.tensor.methods.losses import Losses
from loomgrad.tensor.methods.movement import Movement
from loomgrad.tensor.methods.network import Network
from loomgrad.tensor.methods.pooling import Pooling
from loomgrad.tensor.methods.random import Random
from loomgrad.tensor.methods.reductions import Reductions
from loomgrad.tensor.methods.sampling import Sampling
from loomgrad.tensor.methods.special import SpecialFunctions
from loomgrad.tensor.methods.statistics import Statistics


class Tensor(
    Arithmetic, Arranging, Casts, Creation, Elementwise, Evaluation, Exchange, Functions, Gradients,
    Hashing, Indexing, LinearAlgebra, Losses, Movement, Network, Pooling, Random, Reductions,
    ComplexNumbers, Sampling, SpecialFunctions, Statistics,
):  # fmt: skip
    """A lazy array. Operations build a graph, which runs when a value is needed.

    `data` is a scalar, a nested list, bytes or another library's array, of which a snapshot is
    taken; or a `Path`, which gives the file as a tensor of bytes on disk.

    >>> (Tensor([[1, 2], [3, 4]]) * 2).sum(1).tolist()
    [6, 14]
    """


class ComplexTensor(OnPairs, Tensor):
    """The class that a tensor has if its dtype is complex, so that real ones pay nothing."""


refuse_the_rest(ComplexTensor, Tensor)
tell_of_start()

__all__ = ["ComplexTensor", "Tensor", "dtypes"]
