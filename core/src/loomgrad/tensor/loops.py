"""`scan`, for nested containers of tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from loomgrad.ops.loops import LoopBuilder
from loomgrad.runtime.device import Device
from loomgrad.tensor import Tensor
from loomgrad.tensor.loop_tracing import traced_once
from loomgrad.tensor.methods.creation import as_shape
from loomgrad.tensor.tracing import exceeds
from loomgrad.tensor.trees import filled, leaves_of
from loomgrad.uop.args import Devices, Size
from loomgrad.uop.graph import UOp
from loomgrad.uop.shapes import same_size, with_nodes


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each row `x` of `xs`. Gives the last carry and all `y`.

    `init`, `xs` and `y` may be tensors, None, or tuples, lists and dicts of those. With no `xs`,
    give a `length`. `reverse` starts from the last row, and keeps each `y` at the place of its `x`.
    `f` is traced once, so the loop compiles once for any length.

    >>> total, sums = scan(lambda total, x: (total + x, total + x), 0, Tensor([1, 2, 3]))
    >>> total.item(), sums.tolist()
    (6, [1, 3, 6])
    """
    given = [*leaves_of(init, "carry").values(), *leaves_of(xs, "xs").values()]
    device = common_device([each for each in given if isinstance(each, Tensor)], "scan")
    first, sequences = _tensors(init, "carry", device), _tensors(xs, "xs", device)
    loop = LoopBuilder(common_length(sequences, "scan", length), device, bool(reverse))
    carries = {path: loop.carry(each._as_stored()._node) for path, each in first.items()}
    values = carries | {path: loop.row(each._as_stored()._node) for path, each in sequences.items()}
    inputs = first | sequences

    with traced_once(loop, "scan"):
        made = {path: each._of(values[path], each.requires_grad) for path, each in inputs.items()}
        result = f(filled(init, "carry", made), filled(xs, "xs", made))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"the function of a scan must return (carry, y), not {result!r}")
        nexts, rows = _tensors(result[0], "carry", device), _tensors(result[1], "y", device)
        _check_carry(first, nexts)
        following = {carries[path]: each._as_stored()._node for path, each in nexts.items()}
        ys = [each._as_stored()._node for each in rows.values()]

    last, stacked = loop.finish(following, ys)
    nodes = {path: last[each] for path, each in carries.items()}
    nodes |= zip(rows, stacked, strict=True)
    results = results_from(nodes, inputs | rows, nexts.values())
    return filled(init, "carry", results), filled(result[1], "y", results)


def _tensors(tree: Any, name: str, device: Devices) -> dict[str, Tensor]:
    leaves = leaves_of(tree, name)
    for path, leaf in leaves.items():
        if not isinstance(leaf, Tensor | bool | int | float | complex):
            raise TypeError(f"a scan takes tensors, but {path} is a {type(leaf).__name__}")
    return {path: x if isinstance(x, Tensor) else Tensor(x, device) for path, x in leaves.items()}


def common_device(given: Iterable[Tensor], name: str) -> Devices:
    first, *others = dict.fromkeys(each.device for each in given) or [Device.canonicalize(None)]
    if others:
        raise RuntimeError(f"a {name}'s arguments are on different devices: {first}, {others[0]}")
    device: Devices = first
    return device


def common_length(sequences: Mapping[str, Tensor], kind: str, length: Any = None) -> Size:
    sizes: dict[str, Size] = {}
    if length is not None:
        sizes["length"] = with_nodes(as_shape((length,)))[0]
    for path, each in sequences.items():
        if not each.ndim:
            raise ValueError(f"{path} is a scalar, and has no rows to scan")
        sizes[f"len({path})"] = each._as_stored()._node.shape[0]
    if not sizes:
        raise ValueError("a scan with no xs needs a length")
    (name, size), *others = sizes.items()
    for other, theirs in others:
        if not same_size(size, theirs) and (exceeds(size, theirs) or exceeds(theirs, size)):
            raise ValueError(
                f"a {kind} needs one length, but {name} is {size} and {other} {theirs}"
            )
    return size


def _check_carry(first: Mapping[str, Tensor], following: Mapping[str, Tensor]) -> None:
    if first.keys() != following.keys():
        raise TypeError(
            f"a scan's carry must keep its structure, but it has {list(first)} before a step,"
            f" and {list(following)} after it"
        )
    for path, before in first.items():
        after = following[path]
        for quality, old, new in (
            ("shape", before.shape, after.shape),
            ("dtype", before.dtype.name, after.dtype.name),
            ("device", before.device, after.device),
        ):
            if old != new:
                raise TypeError(
                    f"a scan's carry must keep its {quality}, but a step changes that of {path}"
                    f" from {old} to {new}"
                )


def results_from(
    nodes: Mapping[str, UOp], sources: Mapping[str, Tensor], others: Iterable[Tensor] = ()
) -> dict[str, Tensor]:
    """Each is complex if the source of its path is."""
    flags = {each.requires_grad for each in (*sources.values(), *others)}
    flag = True if True in flags else None if None in flags else False
    results = {
        path: sources[path]._of(node, flag if node.dtype.is_float or not flag else False)
        for path, node in nodes.items()
    }
    for each in results.values():  # or reading them one by one would run the loop for each
        each._bring_along(*[other._impl.storage for other in results.values()])
    return results
