"""What the nodes of an ATen graph are to us: views, sizes, work of ours, or PyTorch's."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from loomgrad import Device
from loomgrad_aten.dtypes import FROM_TORCH
from loomgrad_aten.errors import note_fallback
from loomgrad_aten.layouts import Layout
from loomgrad_aten.table import TABLE, aten, reads_data

NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)

ON_NUMBERS: dict[Any, Callable[..., Any]] = {
    aten.sym_size.int: lambda x, dim: x.shape[dim],
    aten.sym_numel.default: lambda x: x.numel(),
    torch.sym_float: lambda x: x * 1.0,
    torch.sym_int: math.trunc,
    torch._sym_sqrt: lambda x: x**0.5,  # type: ignore[attr-defined]
    torch.sym_sum: lambda *terms: sum(tree_leaves(terms)),
}
"""Where a function of sizes needs another spelling, to keep loomgrad's own symbolic."""

CONTROL_FLOW = torch.ops.higher_order.cond, torch.ops.higher_order.while_loop
"""PyTorch chooses what runs, and its branches are compiled."""

_IS_VIEW = "loomgrad_is_view"
# These move or describe memory, which is PyTorch's job.
_NO_FALLBACK = {aten._to_copy, aten.copy, aten.copy_, aten.set_, aten._local_scalar_dense}


def value_of(node: Node) -> Any:
    """PyTorch's stand-in for the node's value."""
    return node.meta.get("val")


def hint(size: Any) -> int:
    """A symbolic size's value when the graph was traced."""
    return size if isinstance(size, int) else size.node.hint


def traced_layout(node: Node) -> Layout:
    value = value_of(node)
    shape, strides = (tuple(map(hint, each)) for each in (value.shape, value.stride()))
    return Layout(shape, strides, hint(value.storage_offset()))


def loomgrad_device(device: torch.device) -> str | None:
    """The device that can use this one's memory."""
    if device.type not in ("cpu", "cuda"):
        return None
    gpu = "AMD" if torch.version.hip else "CUDA"
    return Device.canonicalize("CPU" if device.type == "cpu" else f"{gpu}:{device.index}")


def tensors_of(node: Node) -> Iterator[torch.Tensor]:
    """Its operands and its results."""
    values = tree_leaves([value_of(each) for each in (*node.all_input_nodes, node)])
    return (each for each in values if isinstance(each, torch.Tensor))


def is_number(node: Node) -> bool:
    """Whether it is arithmetic on sizes, which whoever needs it works out again."""
    if node.op != "call_function" or not isinstance(value := value_of(node), NUMBERS):
        return False
    is_plain = node.target in ON_NUMBERS or not isinstance(node.target, OpOverload)
    return is_plain and node.target is not operator.getitem and not free_unbacked_symbols(value)


def is_view(node: Node) -> bool:
    """Whether it is a view that the table has, which whoever needs it takes again."""
    if node.target is operator.getitem:
        return is_view(node.args[0])  # type: ignore[arg-type]
    op: Any = node.target
    if (known := node.meta.get(_IS_VIEW)) is None:
        is_alias = op in TABLE and (op.is_view or op is aten._unsafe_view.default)
        known = node.meta[_IS_VIEW] = is_alias and has_plain_values(node)
    return bool(known)


def root_of(node: Node) -> Node:
    while is_view(node):
        node = node.args[0]  # type: ignore[assignment]
    return node


def sources_of(nodes: Iterable[Node], known: Collection[Node] = ()) -> set[Node]:
    """What `nodes` are worked out from: neither views nor sizes, unless they are `known`."""
    found, seen, pending, known = set(), set(), [*nodes], set(known)
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if node not in known and (is_view(node) or is_number(node)):
            pending += node.all_input_nodes
        else:
            found.add(node)
    return found


def has_plain_values(node: Node) -> bool:
    values = [value_of(each) for each in (*node.all_input_nodes, node)]
    floats = [x for x in node.all_input_nodes if isinstance(value_of(x), NUMBERS[1:])]
    return (
        all(_is_plain(each) for each in tensors_of(node))
        and not any(isinstance(each, complex) for each in node.args)
        and not free_unbacked_symbols([x for x in tree_leaves(values) if x is not None])
        and all(map(is_number, floats))
    )


def _is_plain(x: torch.Tensor) -> bool:
    is_special = x.layout != torch.strided or x.is_nested or x.is_neg() or x.is_meta
    return x.dtype in FROM_TORCH and not is_special


def is_lowered(node: Node, device: torch.device) -> bool:
    """Whether the table computes it on this device. A 0-d operand may come from the CPU."""
    if node.target not in TABLE or not has_plain_values(node) or not loomgrad_device(device):
        return False
    if reads_data(node.target, *map_arg((node.args, node.kwargs), value_of)):
        return False
    results = [each for each in tree_leaves(value_of(node)) if each is not None]
    operands = [x for x in tensors_of(node) if x.ndim or not x.is_cpu]
    return all(each.device == device for each in results + operands)


def note_if_lacked(node: Node) -> None:
    """Names a node that PyTorch runs, if that is work on tensors."""
    op: Any = node.target
    results = [each for each in tree_leaves(value_of(node)) if isinstance(each, torch.Tensor)]
    if node.op != "call_function" or op is operator.getitem or not results:
        return
    if op in CONTROL_FLOW:
        return
    if isinstance(op, OpOverload) and (op.is_view or op.overloadpacket in _NO_FALLBACK):
        return
    if op not in TABLE:
        note_fallback(op)
    elif any(each.ndim or not each.is_cpu for each in tensors_of(node)):
        note_fallback(op, "for these arguments")
