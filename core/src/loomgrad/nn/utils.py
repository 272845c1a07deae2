"""Tools for a training loop."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable

from loomgrad.dtype import accumulator_of, dtypes
from loomgrad.nn.optim.optimizer import moved
from loomgrad.tensor import Tensor
from loomgrad.tensor.checks import require
from loomgrad.tensor.partitions import over_processes
from loomgrad.tensor.ties import without_ties

__all__ = ["clip_grad_norm_"]


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scales the gradients down until their joint norm is at most `max_norm`. Gives what it was.

    With `error_if_nonfinite`, reading what depends on an infinite or NaN norm is a `ValueError`.

    >>> w = Tensor([3.0, 4.0], requires_grad=True)
    >>> _ = (w * w).sum().backward()
    >>> clip_grad_norm_([w], 5.0).item(), w.grad.round().tolist()
    (10.0, [3.0, 4.0])
    """
    if not (max_norm >= 0 and (order := float(norm_type)) > 0):
        raise ValueError(
            f"max_norm must be 0 or more and norm_type positive, not {max_norm} and {norm_type}"
        )
    given = without_ties([parameters] if isinstance(parameters, Tensor) else parameters)
    found = {each: g for each in given if (g := each.grad) is not None and 0 not in g.shape}
    if not (gradients := list(found.values())):
        return Tensor(0.0)
    device = gradients[0].device
    dtype = max(dtypes.float32, *[accumulator_of(each.dtype) for each in gradients])
    sizes = {each: gradient.detach().cast(dtype).abs() for each, gradient in found.items()}
    if order == math.inf:
        peaks = {each: moved(x.max(), device, dtype) for each, x in sizes.items()}
        norm = functools.reduce(Tensor.maximum, over_processes(Tensor.max, peaks))
    else:
        sums = {each: moved((x**order).sum(), device, dtype) for each, x in sizes.items()}
        norm = functools.reduce(operator.add, over_processes(Tensor.sum, sums)) ** (1 / order)
    if error_if_nonfinite:
        norm = require(norm, norm.isfinite(), "the norm of the gradients is infinite or NaN")
    factor = (max_norm / (norm + 1e-6)).minimum(1).contiguous()
    for each in gradients:
        each.assign((each * moved(factor, each.device, dtype)).cast(each.dtype))
    factor._bring_along(norm._impl.storage)  # or reading it later would run the model again
    return norm
