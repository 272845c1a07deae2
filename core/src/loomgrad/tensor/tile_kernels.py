"""`@tile.kernel`: a function in the tile language, as an operation on tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from loomgrad.ops.tiled import tile_kernel
from loomgrad.tensor import Tensor
from loomgrad.tensor.arguments import checked_device
from loomgrad.tensor.checks import checked
from loomgrad.tile.arrays import Input, Output
from loomgrad.tile.proofs import Traced, finish
from loomgrad.tile.tracing import Trace, is_tracing, tracing
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp

F = TypeVar("F", bound=Callable[..., Any])


class Arguments(NamedTuple):
    """Those of a call. The class stands in for each tensor, which a gradient rule must not hold."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(args: Sequence[Any], kwargs: dict[str, Any], mark: Callable[[Any], Any]) -> Arguments:
        return Arguments(tuple(map(mark, args)), {name: mark(x) for name, x in kwargs.items()})

    def call(self, function: Callable[..., Any], tensors: Iterable[Any], *first: Any) -> Any:
        given = iter(tensors)
        filled = self.of(*self, lambda each: next(given) if each is Tensor else each)
        return function(*first, *filled.args, **filled.kwargs)


class Kernel:
    """Call it with tensors, and with any Python values, each of which is compiled apart."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.vjp: Callable[..., Any] | None = None
        functools.update_wrapper(self, function, updated=())

    def register_vjp(self, rule: F) -> F:
        """`rule(gradient, result, *args, **kwargs)` gives a gradient or None for each tensor.

        With several results, the first two are tuples, and an unused result's gradient is None.
        """
        self.vjp = rule
        return rule

    def outputs(self, *args: Any, **kwargs: Any) -> Any:
        """What the function returns, given an `Input` for each tensor: shapes and dtypes."""
        return self._trace(*args, **kwargs)[0]

    def _trace(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Trace]:
        if is_tracing():
            raise ValueError("a kernel cannot call another, though it can call plain functions")
        with tracing() as trace:
            returned = self.function(*args, **kwargs)
        outputs = returned if isinstance(returned, tuple | list) else [returned]
        if not outputs or not all(isinstance(each, Output) for each in outputs):
            raise TypeError(f"{self._name} must return what `tile.output` gave, not {returned!r}")
        return returned, trace

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if not (given or is_tracing()) or any(isinstance(x.device, tuple) for x in given):
            raise ValueError(f"{self._name} needs at least one tensor, and all on one device")
        shapes = [each._static_shape(f"run {self._name} on") for each in given]
        inputs = [Input(at, shapes[at], each.dtype) for at, each in enumerate(given)]
        call = Arguments.of(
            args, kwargs, lambda each: Tensor if isinstance(each, Tensor) else each
        ).call
        returned, trace = call(self._trace, inputs)
        outputs = [returned] if isinstance(returned, Output) else returned
        results = _results(finish(trace, self._name), given, outputs)
        if self.vjp is not None:
            rule = functools.partial(
                _gradients, functools.partial(call, self.vjp), returned is outputs
            )
            results = [
                each._with_gradient(rule, *given, *results, number=at, count=len(results))
                if each.dtype.is_float
                else each
                for at, each in enumerate(results)
            ]
        return tuple(results) if returned is outputs else results[0]

    @property
    def _name(self) -> str:
        return getattr(self.function, "__name__", "kernel")


def kernel(function: Callable[..., Any]) -> Kernel:
    """Makes an operation of a function that gets an `Input` for each tensor, and gives `Output`s.

    >>> from loomgrad import Tensor, tile
    >>> @tile.kernel
    ... def double(x):
    ...     out = tile.output(x.shape, x.dtype)
    ...     for block in tile.grid(x.shape[0]):
    ...         out[block] = x[block] * 2
    ...     return out
    >>> double(Tensor([1, 2, 3])).tolist()
    [2, 4, 6]
    """
    return Kernel(function)


def _results(traced: Traced, given: Sequence[Tensor], outputs: Sequence[Output]) -> list[Tensor]:
    program, device = traced.program, given[0].device
    for dtype in {each.dtype for each in outputs} | traced.dtypes:
        checked_device(device, dtype)
    operands = [
        each._fixed_node if each.numel() else tensors.full((1,), 0, each.dtype, device)
        for each in given
    ]
    made = tile_kernel(*operands, program=program) if program.results else ()
    nodes = [made] if isinstance(made, UOp) else list(made)
    for at in program.zeroed:  # an epilogue must see each element once
        nodes[at] = tensors.contiguous(nodes[at])

    def result(output: Output) -> Tensor:
        at = traced.results.get(output.number)
        is_stored = at is not None and 0 not in output.shape
        node = nodes[at] if is_stored else tensors.full(output.shape, 0, output.dtype, device)  # type: ignore[index]
        if program.flag is not None:
            node = checked(node, nodes[program.flag], traced.check)
        return given[0]._derive(node, *given[1:])

    return [*map(result, outputs)]


def _gradients(
    rule: Callable[..., Any],
    is_several: bool,
    g: Tensor,
    _: Tensor,
    *values: Tensor,
    number: int,
    count: int,
) -> list[Tensor | None]:
    given, results = values[:-count], values[-count:]
    gs = tuple(g if at == number else None for at in range(count))
    found = rule(given, *((gs, results) if is_several else (g, results[0])))
    parts = [found] if isinstance(found, Tensor) else list(found)
    shapes = [
        each.shape if part is None else part.shape for part, each in zip(parts, given, strict=False)
    ]
    if len(parts) != len(given) or shapes != [each.shape for each in given]:
        raise ValueError(
            "a kernel's VJP must give, for each tensor among its arguments, None or a gradient of"
            f" that shape: {[each.shape for each in given]}"
        )
    return [*parts, *[None] * count]
