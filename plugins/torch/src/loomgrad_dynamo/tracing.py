"""From Dynamo's graph to ATen graphs of the forward and the backward pass, by AOTAutograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from loomgrad.extend import VIZ, collecting_seldom
from loomgrad_aten.complex_numbers import ON_COMPLEX
from loomgrad_aten.decompositions import decompositions, foreign_decompositions
from loomgrad_aten.lines import LineKeeper
from loomgrad_aten.operators.attention import scaled_dot_product_attention
from loomgrad_aten.table import aten
from loomgrad_dynamo.foreach import foreach_decompositions
from loomgrad_dynamo.nodes import loomgrad_device
from loomgrad_dynamo.partitioning import partition
from loomgrad_dynamo.program import Program

_Key = torch._C.DispatchKey
_is_tracing = ContextVar("is_tracing", default=False)


def backend(
    graph: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Any = None
) -> Callable[..., Any]:
    """Each `mode` gives the same code: kernels need no tuning, and always launch as graphs."""
    if options:
        raise ValueError(f"the loomgrad backend takes no options, but got {options}")
    if any(isinstance(each, torch.Tensor) and each.device.type == "loom" for each in inputs):
        # That device is lazy, and compiles by itself.
        return (lambda *given: LineKeeper(graph).run(*given)) if VIZ.value else graph.forward
    forward = functools.partial(_compile, saved=(saved := list[int]()))
    known = decompositions() | foreign_decompositions() | ON_COMPLEX
    compiler = aot_autograd(
        fw_compiler=forward,
        bw_compiler=_compile_backward,
        decompositions=known | foreach_decompositions(),
        partition_fn=functools.partial(partition, saved),
        keep_inference_input_mutations=True,
    )
    token = _is_tracing.set(True)
    has_onednn = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)  # or an LSTM is traced as a call of that library
    try:
        with collecting_seldom():
            return compiler(graph, inputs)
    finally:
        torch._C._set_mkldnn_enabled(has_onednn)
        _is_tracing.reset(token)


def _compile(graph: GraphModule, _: Any, saved: Sequence[int]) -> Program:
    return Program(graph, saved)


def _compile_backward(graph: GraphModule, _: Any) -> Program:
    given = graph.graph.find_nodes(op="placeholder")
    return Program(graph, released=[x for x in given if not x.name.startswith("primals")])


def _attention(query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Only tracing calls this, and other backends' tracing goes on to PyTorch's own kernel."""
    if _is_tracing.get() and loomgrad_device(query.device):
        found = scaled_dot_product_attention(query, *args, **kwargs)
        if found is not NotImplemented:
            return found
    return _ATTENTION._op_dk(_Key.CompositeImplicitAutograd, query, *args, **kwargs)


_ATTENTION = aten.scaled_dot_product_attention.default
for _key in (_Key.CompositeImplicitAutograd, _Key.Autograd):
    _ATTENTION.py_impl(_key)(_attention)
