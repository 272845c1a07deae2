"""Splits a training graph into its passes, by PyTorch's min-cut, which is told what fuses here."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any
from unittest import mock

import torch
from torch._functorch import partitioners
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from loomgrad_aten.table import aten
from loomgrad_dynamo.nodes import is_number, value_of

# The partitioner knows nothing of these, since Inductor decomposes them.
_CHEAP = """
    _unsafe_view constant_pad_nd detach masked_fill new_ones nll_loss_backward repeat
    select_scatter slice_scatter split_with_sizes transpose tril unbind
""".split()
_FUSED = """
    _softmax _softmax_backward_data native_layer_norm native_layer_norm_backward nll_loss_forward
""".split()
_POOL_BACKWARD = aten.max_pool2d_with_indices_backward.default


@functools.cache
def _operator_kinds() -> Any:
    kinds = partitioners.get_default_op_list()
    cheap, fused = ([getattr(aten, name) for name in names] for names in (_CHEAP, _FUSED))
    fused.append(torch.ops.loomgrad.attention_backward)  # so that a mask is made again, not saved
    return dataclasses.replace(
        kinds,
        fusible_ops=kinds.fusible_ops.union(cheap, fused),
        recomputable_ops=kinds.recomputable_ops.union(cheap),
        view_ops=kinds.view_ops.union([aten.detach, aten.transpose, aten._unsafe_view]),
    )


def partition(saved: list[int], joint: GraphModule, inputs: Any, **options: Any) -> Any:
    """Lists the forward outputs that only the backward pass sees, and so may have any layout."""
    _narrow_pool_indices(joint)
    with mock.patch.object(partitioners, "get_default_op_list", return_value=_operator_kinds()):
        forward, backward = partitioners.min_cut_rematerialization_partition(
            joint, inputs, **options
        )
    _remake_positions(forward, backward)
    if not any("as_strided" in str(node.target) for node in backward.graph.nodes):
        count = len(forward.graph.output_node().args[0])  # type: ignore[arg-type]
        saved += range(options["num_fwd_outputs"], count)
    return forward, backward


def _narrow_pool_indices(joint: GraphModule) -> None:
    """Passes max pooling's int64 indices through a narrow dtype, which the cut then saves."""
    for node in joint.graph.find_nodes(op="call_function", target=_POOL_BACKWARD):
        indices, plane = node.args[-1], value_of(node.args[1]).shape[-2:]
        kind = torch.int16 if statically_known_true(plane[0] * plane[1] < 2**15) else torch.int32
        for dtype in (kind, torch.int64):
            with joint.graph.inserting_after(indices):
                cast = joint.graph.call_function(
                    aten._to_copy.default, (indices,), {"dtype": dtype}
                )
            with value_of(indices).fake_mode:
                cast.meta = indices.meta | {"val": value_of(indices).to(dtype)}
            indices = cast
        node.update_arg(len(node.args) - 1, indices)


def _remake_positions(forward: GraphModule, backward: GraphModule) -> None:
    """Has the backward pass work out saved positions again, so that it sees a mask to be causal."""
    given = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    first = next(node for node in backward.graph.nodes if node.op != "placeholder")
    copies: dict[Node, Node] = {}
    for node in forward.graph.nodes:
        if isinstance(value := value_of(node), torch.SymInt) and node.name in given:
            copies[node] = given[node.name]
        elif _makes_positions(node, value) and all(x in copies for x in node.all_input_nodes):
            with backward.graph.inserting_before(first):
                copies[node] = backward.graph.node_copy(node, copies.__getitem__)
            if node.name in given:
                given[node.name].replace_all_uses_with(copies[node])
    for node in reversed(copies.values()):
        if not node.users and node.op != "placeholder":
            backward.graph.erase_node(node)
    backward.recompile()


def _makes_positions(node: Node, value: Any) -> bool:
    if node.op != "call_function" or not isinstance(value, torch.Tensor):
        return is_number(node)
    kinds = _operator_kinds()
    return kinds.is_recomputable(node) and not (value.is_floating_point() or kinds.is_random(node))
