"""The function transforms `vmap`, `jvp` and `checkpoint`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from loomgrad.ops.batching import Batch
from loomgrad.ops.checkpoints import checkpointed
from loomgrad.ops.loops import LoopBuilder
from loomgrad.tensor import Tensor
from loomgrad.tensor.composites import undeferred
from loomgrad.tensor.loop_tracing import traced_once
from loomgrad.tensor.loops import common_device, common_length, results_from
from loomgrad.tensor.storage.versions import StorageVersion
from loomgrad.tensor.trees import filled, leaves_of, mapped, spread
from loomgrad.uop.graph import UOp


def _tensors_in(tree: Any, name: str) -> dict[str, Tensor]:
    return {path: x for path, x in leaves_of(tree, name).items() if isinstance(x, Tensor)}


def _floats_in(tree: Any, name: str) -> dict[str, Tensor]:
    return {path: x for path, x in _tensors_in(tree, name).items() if x.dtype.part.is_float}


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that gives what `f` would for each index of an axis, stacked, but all at once.

    `in_axes` is that axis, or None for an argument that all calls share, or has the structure of
    the positional arguments. `out_axes` likewise says where the results get the axis.

    >>> vmap(lambda x, y: x.dot(y), (0, None))(Tensor([[1, 2], [3, 4]]), Tensor([1, 10])).tolist()
    [21, 43]
    """

    @functools.wraps(f, updated=())
    def batched(*args: Any, **options: Any) -> Any:
        axes, given = spread(in_axes, args, "args"), _tensors_in(args, "args")
        stacks = {at: _moved(x, axes[at], 0) for at, x in given.items() if axes[at] is not None}
        if not stacks:
            raise ValueError("vmap needs a tensor among the positional arguments, with an axis")
        loop = LoopBuilder(common_length(stacks, "vmap"), common_device(stacks.values(), "vmap"))
        rows = {
            path: (loop.row(x._as_stored()._node), x.requires_grad) for path, x in stacks.items()
        }
        with traced_once(loop, "vmap"):
            examples = {path: stacks[path]._of(*each) for path, each in rows.items()}
            result = f(*filled(args, "args", examples), **options)
            found = _tensors_in(result, "result")
            nodes = {path: each._as_stored()._node for path, each in found.items()}
        batch = Batch(loop.length, loop.sequences, loop.outer)
        stacked = {path: batch.of(node) for path, node in nodes.items()}
        results, places = results_from(stacked, found), spread(out_axes, result, "result")
        for path, each in results.items():
            if places[path] is None and nodes[path] in batch:
                raise ValueError(f"{path} differs between examples, so it needs one of out_axes")
            results[path] = found[path] if places[path] is None else _moved(each, 0, places[path])
        return filled(result, "result", results)

    return batched


def _moved(x: Tensor, axis: int, place: int) -> Tensor:
    if not x.ndim:
        raise ValueError("vmap cannot map over a scalar: give None for its axis")
    order = [each for each in range(x.ndim) if each != x._axis(axis)]
    order.insert(x._axis(place), x._axis(axis))
    return x if order == sorted(order) else x.permute(order)


def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`f(*primals)`, and its derivative in the direction of `tangents`: a Jacobian-vector product.

    >>> value, tangent = jvp(lambda x: x * x, [Tensor([3.0])], [Tensor([0.5])])
    >>> value.tolist(), tangent.tolist()
    ([9.0], [3.0])
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes a tuple of primals, and one of their tangents")
    points, directions = _floats_in(primals, ""), _tensors_in(tangents, "")
    if {at: x.shape for at, x in points.items()} != {at: x.shape for at, x in directions.items()}:
        raise ValueError("jvp needs a tangent for each float among the primals, of the same shape")
    points = {path: x._of(x._as_stored()._node, x.requires_grad) for path, x in points.items()}
    result = f(*filled(primals, "", points))
    values = _floats_in(result, "")
    # The VJP is linear in its cotangents, and its own VJP is its transpose.
    cotangents = {path: x.zeros_like(requires_grad=False) for path, x in values.items()}
    pulled = _pulled_back(values, cotangents, points)
    pushed = _pulled_back(pulled, directions, cotangents)
    return result, mapped(result, "", lambda path, _: pushed.get(path))


def _pulled_back(
    values: dict[str, Tensor], cotangents: dict[str, Tensor], inputs: dict[str, Tensor]
) -> dict[str, Tensor]:
    if not values:
        return {path: each.zeros_like() for path, each in inputs.items()}
    duals = {path: x.conj() if x.dtype.is_complex else x for path, x in cotangents.items()}
    first, *others = ((each * duals[path]).real.sum() for path, each in values.items())
    return dict(zip(inputs, sum(others, first).gradient(*inputs.values()), strict=True))


def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """A function like `f`, whose intermediates are computed again for its gradient, not kept.

    `f` itself runs once, so its random draws are the same and its writes are made once.

    >>> x = Tensor([3.0])
    >>> checkpoint(lambda x: x * x * x)(x).sum().gradient(x)[0].tolist()
    [27.0]
    """

    @functools.wraps(f, updated=())
    def recomputing(*args: Any, **options: Any) -> Any:
        with undeferred():
            result = f(*args, **options)
        found = {
            at: (x._as_stored()._node, x.requires_grad, type(x))
            for at, x in _floats_in(result, "").items()
        }
        result = filled(result, "", dict.fromkeys(found, 0))  # so that only others hold them
        own = {path: each for path, each in found.items() if not _is_kept(each[0])}
        nodes = checkpointed([node for node, *_ in own.values()], _is_kept) if own else []
        found |= {path: (node, *own[path][1:]) for path, node in zip(own, nodes, strict=True)}
        return filled(result, "", {path: _tensor_for(*each) for path, each in found.items()})

    return recomputing


def _is_kept(node: UOp) -> bool:
    """Whether it is computed already, or is the value of a tensor that the program still has."""
    if not isinstance(node, StorageVersion):
        return False
    return node.buffer is not None or not node.src or _owner(node.receiver) is not None


def _owner(impl: Any) -> Any:
    return impl and impl.owner and impl.owner()


def _tensor_for(node: UOp, requires_grad: bool | None, kind: type[Tensor]) -> Any:
    holder = _owner(node.holder) if isinstance(node, StorageVersion) else None
    return kind._of(node, requires_grad) if holder is None else holder
