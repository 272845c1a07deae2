"""Named operations: what a graph means, above the primitives that can compute it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

from loomgrad.dtype import DType, dtypes
from loomgrad.pickling import loader, reduction
from loomgrad.plugin.target import Target
from loomgrad.settings import VIZ
from loomgrad.uop import tensors
from loomgrad.uop.args import Named, Shape, Size
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.indexing import Index
from loomgrad.uop.lines import inherit_line
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.placement import Placement
from loomgrad.uop.shapes import open_envs, with_values

F = TypeVar("F", bound=Callable[..., Any])
L = TypeVar("L", bound="type[Loop]")
ValueType: TypeAlias = tuple[Shape, DType]

_NUMBERS = (bool, int, float, tuple)

OPERATIONS: dict[str, Operation] = {}
"""The registry, by name."""


class Operation:
    """Call it with a node for each operand, and with hashable attributes by keyword.

    Its decomposition defines it. Each rule takes the same arguments, and is optional.
    """

    def __init__(self, name: str, decomposition: Callable[..., Any], symbolic: bool = True) -> None:
        self.name, self.decomposition, self.__doc__ = name, decomposition, decomposition.__doc__
        self.types: Callable[..., Sequence[ValueType]] = self._types_of_decomposition
        self.vjp: Callable[..., Sequence[UOp | None]] | None = None
        self.sharding: Callable[..., Placement | None] | None = None
        self.batching: Callable[..., UOp | Sequence[UOp]] | None = None
        self.loop: Loop | None = None
        self.is_symbolic, self.has_gradient = symbolic, True
        self.flops: Callable[..., Size] | None = None
        """What the counters take a kernel that claims it to do, given its operands' shapes."""
        self.is_opaque = False
        """Whether it is a kernel of its own on every device, even under `NOOPT`."""
        self.fixed_sizes: Callable[..., Iterable[Size]] = _no_sizes if symbolic else _all_sizes
        self.kernels: dict[str, Callable[..., Any]] = {}

    def __call__(self, *operands: UOp, **attributes: Any) -> Any:
        """Its result, or a tuple of them if it has several."""
        if open_envs:
            attributes = {name: with_values(each) for name, each in attributes.items()}
        first, *others = self.types(*operands, **attributes)
        if any(isinstance(x, UOp) and x.dtype is dtypes.index for x in attributes.values()):
            raise TypeError(
                f"{self.name} must take a symbolic size as an operand, not an attribute"
            )
        items = tuple(sorted(attributes.items()))
        spelling = repr([value for _, value in items if type(value) in _NUMBERS])
        call = Named(self, items, spelling, 1 + len(others))
        node = UOp(Ops.NAMED, first[1], operands, call)
        if not others:
            return node
        if not first[1].is_float and any(dtype.is_float for _, dtype in others):
            raise TypeError(f"{self.name} must give a float result first, for the gradient's sake")
        return node, *[UOp(Ops.RESULT, kind, (node,), at) for at, (_, kind) in enumerate(others, 1)]

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return reduction("operation", name=self.name)

    def register_types(self, rule: F) -> F:
        """`rule` lists each result's shape and dtype, at less cost than the decomposition."""
        self.types = rule
        return rule

    def register_vjp(self, rule: F) -> F:
        """`rule(gradient, result, *operands, **attributes)` gives a gradient or None per operand.

        With several results, the first two are tuples, and an unused result's gradient is None.
        Without a rule, the decomposition is differentiated.
        """
        self.vjp = rule
        return rule

    def register_sharding(self, rule: F) -> F:
        """`rule` gives a `Placement` by which each device runs it whole, or None to decompose."""
        self.sharding = rule
        return rule

    def register_batching(self, rule: F) -> F:
        """For `vmap`, `rule(batch, node)` gives a call's results with a first axis of examples.

        Without a rule it is decomposed, or if it has a VJP of its own, runs once for each example.
        """
        self.batching = rule
        return rule

    def register_fixed_sizes(self, rule: F) -> F:
        """`rule(*operands)` lists the sizes that must not become symbolic by themselves.

        It also gets the attributes that it takes by keyword only, as `flops` does.
        """
        self.fixed_sizes = rule
        return rule

    def register_kernel(self, backend: str) -> Callable[[F], F]:
        """`rule(kernel, target)` claims it for that backend, as the hook `loomgrad_claim` does."""

        def register(rule: F) -> F:
            self.kernels[backend.upper()] = rule
            return rule

        return register

    def register_loop(self, loop: L) -> L:
        self.loop = loop()
        return loop

    def _types_of_decomposition(self, *operands: UOp, **attributes: Any) -> list[ValueType]:
        return [
            (each.shape, each.dtype)
            for each in _listed(self.decomposition(*operands, **attributes))
        ]

    def decomposed(self, node: UOp) -> list[UOp]:
        """The results of one of its nodes, in terms of primitives and other operations."""
        if (found := node.facts.get(self)) is None:
            parts = _listed(self.decomposition(*node.src, **node.arg.keywords))
            types = list(self.types(*node.src, **node.arg.keywords))
            if (made := [(each.shape, each.dtype) for each in parts]) != types:
                raise TypeError(f"{self.name} decomposes into {made}, but its types are {types}")
            found = node.facts[self] = [tensors.to_device(each, node.device) for each in parts]
        for new in toposort(found, lambda each: each not in node.src) if VIZ.value else ():
            inherit_line(new, node)
        return found


def _no_sizes(*_: UOp) -> Shape:
    return ()


def _all_sizes(*operands: UOp) -> Shape:
    return tuple(size for each in operands for size in each.shape)


def operation(name: str, symbolic: bool = False) -> Callable[[Callable[..., Any]], Operation]:
    """Registers the decorated function as the decomposition of a new operation, and gives that.

    `symbolic` says that its rules take symbolic sizes. Otherwise it is compiled for each shape.
    """

    def register(decomposition: Callable[..., Any]) -> Operation:
        known = OPERATIONS.get(name)
        if known and (home := known.decomposition.__module__) != decomposition.__module__:
            raise ValueError(f"{home} has already registered an operation named {name!r}")
        OPERATIONS[name] = Operation(name, decomposition, symbolic)
        return OPERATIONS[name]

    return register


@loader("operation")
def _registered(name: str) -> Operation:
    if name not in OPERATIONS:
        raise LookupError(f"no operation is named {name!r}: import the plugin that registers it")
    return OPERATIONS[name]


def _listed(results: UOp | Sequence[UOp]) -> list[UOp]:
    return [results] if isinstance(results, UOp) else list(results)


def is_call(node: UOp, *operations: Operation) -> bool:
    return node.op is Ops.NAMED and node.arg.operation in operations


def results_of(node: UOp) -> Any:
    """What the call that made a NAMED node gave."""
    return node.arg.operation(*node.src, **node.arg.keywords)


def loop_of(node: UOp) -> Loop:
    """How a NAMED node that the scheduler has not decomposed is computed."""
    loop: Loop = node.tag or node.arg.operation.loop
    return loop


class Read(NamedTuple):
    """Where a loop reads an operand, and about how many times in all."""

    at: Index
    times: int
    is_factor: bool = True
    """Whether a kernel stages it in tiles, so that only a short prologue may be fused into it."""
    reuse: float = math.inf
    """How many products each of its elements enters."""


class Loop:
    """How an operation is computed inside a fused kernel, between its prologues and its epilogue.

    `index` is that of an element of the first result, and `loop` has a range for each of `sizes`.
    """

    writes_rows: ClassVar[bool] = False
    """Whether its kernels need the result's last axis to be contiguous."""
    takes_any_epilogue: ClassVar[bool] = True
    """If not, an epilogue may permute the result, but not reshape it."""

    def refusal(self, node: UOp, target: Target) -> str | None:
        """Why `node` must be decomposed on this target, if it must."""
        return None

    def materialized(self, node: UOp) -> Sequence[UOp]:
        """The operands that must be read from buffers of their own."""
        return ()

    def sizes(self, node: UOp) -> Shape:
        raise NotImplementedError

    def reads(self, node: UOp, index: Index, loop: Index) -> list[Read]:
        raise NotImplementedError

    def result_index(self, node: UOp, number: int, index: Index) -> Index:
        """Where a further result is stored."""
        raise NotImplementedError

    def elements(self, node: UOp, operands: list[UOp], index: Index, loop: Index) -> list[UOp]:
        """Each result as a kernel's expression, given those of the operands where they are read."""
        raise NotImplementedError
