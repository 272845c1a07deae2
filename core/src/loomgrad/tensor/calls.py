"""What plugins apply to tensors: named operations, and steps such as collectives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from loomgrad.dtype import DType
from loomgrad.ops import Operation
from loomgrad.tensor import Tensor
from loomgrad.tensor.methods.gradients import TensorRule
from loomgrad.tensor.tracing import active_trace
from loomgrad.uop.args import PluginCall
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops


def call_plugin(
    name: str,
    function: Callable[..., None],
    operands: Sequence[Tensor],
    shape: tuple[int, ...],
    dtype: DType,
    gradient: Callable[..., Sequence[Tensor | None]] | None = None,
) -> Tensor:
    """A tensor that `function(result, *operands)` fills; it gets a `DeviceMemory` for each.

    The function runs once, at once, whether or not the tensor is used. A TinyJit replays every
    call that it recorded, in order. Launches before it may still be running, and later ones must
    see what it wrote. Schedules are cached by `function`, so equal calls should pass equal ones.
    `gradient(g, *operands)` gives a tensor or None for each operand.
    """
    sources = _sources(name, operands, shape)
    node = UOp(Ops.CALL, dtype, sources, PluginCall(name, function, shape, len(operands)))
    result = operands[0]._derive(node, *operands[1:]).realize()
    if (trace := active_trace.get()) is not None:
        trace.last_call = result.detach()
    if gradient is None:
        return result
    return result._with_gradient(lambda g, _, *given: gradient(g, *given), *operands)


def call_asynchronously(
    name: str,
    start: Callable[..., None],
    finish: Callable[..., None],
    operand: Tensor,
    shape: tuple[int, ...],
    gradient: Callable[..., Sequence[Tensor | None]] | None = None,
    is_repeatable: bool = False,
) -> Tensor:
    """A lazy tensor of the operand's dtype, which `start` begins to fill and `finish` completes.

    Both get the same arguments as the function of `call_plugin`, and kernels run between them.
    Calls come in an order that depends only on their names and on the structure of the graph. A
    repeatable one is made again for a much later reader, so that its result need not be kept.
    Equal calls are one, and `gradient(g, result, operand)` gets the sum over all their uses.
    """
    sources, dtype = _sources(name, [operand], shape), operand.dtype
    first = PluginCall(name, start, shape, 1, "start", is_repeatable)
    last = first._replace(name=f"{name}, finished", function=finish, stage="finish")
    node = UOp(Ops.CALL, dtype, (UOp(Ops.CALL, dtype, sources, first),), last)
    if gradient is not None:
        node = UOp(Ops.CUSTOM_GRADIENT, dtype, (node, sources[0]), TensorRule(Tensor, gradient))
    return operand._derive(node)


def _sources(name: str, operands: Sequence[Tensor], shape: tuple[int, ...]) -> tuple[UOp, ...]:
    """The operands, and then any call that a recording must make first."""
    shapes = [each._static_shape(f"pass to {name}") for each in operands]
    if not operands or any(0 in each for each in (shape, *shapes)):
        raise ValueError(f"{name} needs operands and a result with elements, not {shapes}, {shape}")
    if isinstance(devices := operands[0].device, tuple):
        raise ValueError(f"{name} takes tensors on one device, not one sharded over {devices}")
    trace = active_trace.get()
    earlier = [] if trace is None or trace.last_call is None else [trace.last_call._node]
    return *[each._node for each in operands], *earlier


def call_operation(operation: Callable[..., Any], *operands: Tensor, **attributes: Any) -> Any:
    """A named operation of tensors: a tensor, or a tuple of them if it has several results.

    It may also be any other function of nodes that takes symbolic sizes.
    """
    is_symbolic = not isinstance(operation, Operation) or operation.is_symbolic
    nodes = [each._node if is_symbolic else each._fixed_node for each in operands]
    results = operation(*nodes, **attributes)
    if isinstance(results, UOp):
        return operands[0]._derive(results, *operands[1:])
    return tuple(operands[0]._derive(each, *operands[1:]) for each in results)
