"""The `function` decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

from loomgrad.tensor import Tensor
from loomgrad.tensor.custom import GradientFunction, with_gradient
from loomgrad.tensor.jit.arguments import map_leaves, tensors_in

F = TypeVar("F", bound=Callable[..., Any])


@overload
def function(fxn: F) -> F: ...
@overload
def function(
    *,
    precompile: bool = False,
    precompile_backward: bool = False,
    allow_implicit: bool = False,
    grad_fxn: GradientFunction | None = None,
) -> Callable[[F], F]: ...
def function(
    fxn: Callable[..., Any] | None = None,
    *,
    precompile: bool = False,
    precompile_backward: bool = False,
    allow_implicit: bool = False,
    grad_fxn: GradientFunction | None = None,
) -> Any:
    """Treats a function of tensors as a unit. By default its body is fused like any other code.

    `precompile` and `precompile_backward` store its results and their gradients, so that all its
    calls share kernels. `grad_fxn(gradient, call)` replaces its gradient: it gives a node or None
    for each tensor argument, and those are `call.src[1:]`. Captured tensors are always allowed.

    >>> @function(grad_fxn=lambda gradient, call: (gradient,))
    ... def straight_through(x):
    ...     return x.round()
    >>> x = Tensor([0.7])
    >>> straight_through(x).sum().gradient(x)[0].tolist()
    [1.0]
    """

    def at_boundary(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        leaf = leaf.contiguous() if precompile else leaf
        return leaf.contiguous_backward() if precompile_backward and leaf.dtype.is_float else leaf

    def decorate(body: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(body)
        def call(*args: Any, **kwargs: Any) -> Any:
            inputs = [] if grad_fxn is None else tensors_in((args, kwargs))
            nodes = [tensor._node for tensor in inputs]
            result = body(*args, **kwargs)
            if grad_fxn is not None:
                if not isinstance(result, Tensor):
                    raise TypeError(f"with grad_fxn, {body.__name__} must return one tensor")
                result = result._derive(with_gradient(result._node, nodes, grad_fxn), *inputs)
            return map_leaves(result, at_boundary) if precompile or precompile_backward else result

        return call

    return decorate if fxn is None else decorate(fxn)
