"""Kernels in loomgrad's tile language, as PyTorch operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from loomgrad import Tensor, tile
from loomgrad_aten.dtypes import FROM_TORCH, TO_TORCH
from loomgrad_aten.table import Out, lowers

_library = torch.library.Library("loomgrad", "FRAGMENT")
_library.define("tile_kernel(Tensor[] given, str call) -> Tensor[]")
_library.define(
    "tile_kernel_backward(Tensor[] given, str call, Tensor[] results, Tensor[] gs, int[] wanted)"
    " -> Tensor[]"
)
_ours: Any = torch.ops.loomgrad


class _Call(NamedTuple):
    kernel: tile.Kernel
    arguments: tile.Arguments
    outputs: Any
    """What the kernel's function returns for these shapes and dtypes."""


_calls: dict[str, _Call] = {}


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def as_operator(kernel: tile.Kernel) -> Callable[..., Any]:
    """`kernel` as a function of PyTorch's tensors, with its gradient.

    It runs eagerly, on the device "loom", and under `torch.compile`, where our backend fuses it.
    """

    def marked(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return Tensor
        if isinstance(x, torch.SymInt | torch.SymFloat):
            return int(x) if isinstance(x, torch.SymInt) else float(x)
        return x

    @functools.wraps(kernel.function)
    def operator(*args: Any, **kwargs: Any) -> Any:
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        types = [(tuple(map(int, each.shape)), FROM_TORCH[each.dtype]) for each in given]
        arguments = tile.Arguments.of(args, kwargs, marked)
        outputs = arguments.call(kernel.outputs, [tile.Input(at, *x) for at, x in enumerate(types)])
        # Other backends keep graphs on disk by this name, so it says what the results are.
        _calls[name := f"{id(kernel)} {arguments} {outputs}"] = _Call(kernel, arguments, outputs)
        results = _ours.tile_kernel(given, name)
        return results[0] if isinstance(outputs, tile.Output) else tuple(results)

    return torch.compiler.allow_in_graph(operator)  # type: ignore[no-any-return]


@lowers(_ours.tile_kernel.default)
def _forward(_: Out | None, given: Sequence[Tensor], name: str) -> list[Tensor]:
    return _listed(_calls[name].arguments.call(_calls[name].kernel, given))


@lowers(_ours.tile_kernel_backward.default)
def _backward(
    _: Out | None, given: Sequence[Tensor], name: str, results: Any, gs: Any, wanted: list[int]
) -> list[Tensor]:
    call, seeds = _calls[name], iter(gs)
    if call.kernel.vjp is None:
        raise RuntimeError(f"{call.kernel.function.__name__} has no gradient: see `register_vjp`")
    gs = tuple(next(seeds) if each.dtype.is_float else None for each in results)
    is_single = isinstance(call.outputs, tile.Output)
    first = (gs[0], results[0]) if is_single else (gs, tuple(results))
    found = _listed(call.arguments.call(call.kernel.vjp, given, *first))
    return [
        given[at].zeros_like() if found[at] is None else found[at].cast(given[at].dtype)
        for at in wanted
    ]


def _eagerly(rule: Callable[..., list[Tensor]], *args: Any) -> list[torch.Tensor]:
    def shared(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return Tensor.from_dlpack(x.detach())
        return [*map(shared, x)] if isinstance(x, list) else x

    results = [each.clone() for each in rule(None, *map(shared, args))]
    Tensor.realize(*results)
    return [*map(torch.from_dlpack, results)]  # type: ignore[attr-defined]


@torch.library.register_fake("loomgrad::tile_kernel", lib=_library)  # type: ignore[untyped-decorator]
def _results(given: list[torch.Tensor], name: str) -> list[torch.Tensor]:
    outputs = _listed(_calls[name].outputs)
    return [given[0].new_empty(each.shape, dtype=TO_TORCH[each.dtype]) for each in outputs]


@torch.library.register_fake("loomgrad::tile_kernel_backward", lib=_library)  # type: ignore[untyped-decorator]
def _gradients(given: list[torch.Tensor], *rest: Any) -> list[torch.Tensor]:
    return [given[at].new_empty(given[at].shape) for at in rest[-1]]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[0], *output)
    ctx.count, ctx.call = len(inputs[0]), inputs[1]


def _differentiate(ctx: Any, gs: list[torch.Tensor]) -> Any:
    saved, needs = list(ctx.saved_tensors), ctx.needs_input_grad[0]
    given, results = saved[: ctx.count], saved[ctx.count :]
    gs = [g for g, result in zip(gs, results, strict=True) if result.is_floating_point()]
    wanted = [at for at, is_needed in enumerate(needs) if is_needed]
    found = iter(_ours.tile_kernel_backward(given, ctx.call, results, gs, wanted))
    return [next(found) if is_needed else None for is_needed in needs], None


torch.library.register_autograd(
    "loomgrad::tile_kernel", _differentiate, setup_context=_save, lib=_library
)
for _key in ("CPU", "CUDA"):
    _library.impl("tile_kernel", functools.partial(_eagerly, _forward), _key)
    _library.impl("tile_kernel_backward", functools.partial(_eagerly, _backward), _key)
