"""Runs an operator that the table lacks in PyTorch, on copies on the CPU."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from loomgrad_aten.errors import note_fallback
from loomgrad_aten.table import Operator
from loomgrad_torch.memory import copy, resize, to_host
from loomgrad_torch.storage import NAME, is_loom


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def written_by(op: Operator, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors that a call may write to. Batch norms write to more than their schemas say."""
    named = {
        **{x.name: given for x, given in zip(op._schema.arguments, args, strict=False)},
        **kwargs,
    }
    writes = [x for x in op._schema.arguments if x.is_write or x.name.startswith("running_")]
    return tensors_in([named.get(each.name) for each in writes])


def run_on_cpu(op: Operator, *args: Any, reason: str = "", **kwargs: Any) -> Any:
    note_fallback(op, reason)
    ours = {id(x): x for x in tensors_in((args, kwargs)) if is_loom(x)}
    hosts = {key: torch.empty_like(x, device="cpu").copy_(to_host(x)) for key, x in ours.items()}

    def on_host(x: Any) -> Any:
        is_ours = isinstance(x, torch.device) and x.type == NAME
        return torch.device("cpu") if is_ours else hosts.get(id(x), x)

    found = op(*tree_map(on_host, args), **tree_map(on_host, kwargs))
    for each in filter(is_loom, written_by(op, args, kwargs)):
        copy(resize(each, hosts[id(each)].shape), hosts[id(each)])
    originals = {id(host): ours[key] for key, host in hosts.items()}

    def on_device(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        if x.layout != torch.strided or x.is_quantized:
            raise NotImplementedError(f"the {NAME} device cannot hold the result of {op}")
        return originals[id(x)] if id(x) in originals and op._schema.is_mutable else x.to(NAME)

    return tree_map(on_device, found)
