"""`scan`, for nested containers of tensors."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from loomgrad.ops.loops import LoopBuilder
from loomgrad.runtime.device import Device
from loomgrad.tensor import Tensor
from loomgrad.tensor.loop_tracing import LoopTrace, advanced
from loomgrad.tensor.methods.creation import as_shape
from loomgrad.tensor.methods.random import draw_state
from loomgrad.tensor.tracing import active_trace, exceeds
from loomgrad.uop import tensors
from loomgrad.uop.args import Devices, Size
from loomgrad.uop.graph import UOp
from loomgrad.uop.shapes import same_size, tidy, with_nodes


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
    given = [*_leaves(init, "carry").values(), *_leaves(xs, "xs").values()]
    device = _device_of([each for each in given if isinstance(each, Tensor)])
    first, sequences = _tensors(init, "carry", device), _tensors(xs, "xs", device)
    loop = LoopBuilder(_length_of(sequences, length), device, bool(reverse))
    carries = {path: loop.carry(each._as_stored()._node) for path, each in first.items()}
    values = carries | {path: loop.row(each._as_stored()._node) for path, each in sequences.items()}
    inputs = first | sequences

    trace = LoopTrace(loop, active_trace.get())
    try:
        active_trace.set(trace)
        made = {path: each._of(values[path], each.requires_grad) for path, each in inputs.items()}
        result = f(_filled(init, "carry", made), _filled(xs, "xs", made))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"the function of a scan must return (carry, y), not {result!r}")
        nexts, rows = _tensors(result[0], "carry", device), _tensors(result[1], "y", device)
        _check_carry(first, nexts)
        following = {carries[path]: each._as_stored()._node for path, each in nexts.items()}
        ys = [each._as_stored()._node for each in rows.values()]
    finally:
        active_trace.set(trace.enclosing)
    if trace.host_calls:
        trace.forbid("call `manual_seed`")
    if trace.last_call is not None:
        trace.forbid("call a plugin's function")
    _draw_for_all_steps(trace)

    last, stacked = loop.finish(following, ys)
    nodes = {path: last[each] for path, each in carries.items()}
    nodes |= zip(rows, stacked, strict=True)
    results = _results(nodes, first | rows, [*inputs.values(), *nexts.values(), *rows.values()])
    return _filled(init, "carry", results), _filled(result[1], "y", results)


def _mapped(tree: Any, path: str, change: Callable[[str, Any], Any]) -> Any:
    """`tree` with `change(path, leaf)` for each leaf. A path reads as Python: `xs[0]['mask']`."""
    if isinstance(tree, dict):
        twin = copy.copy(tree)
        for key, value in tree.items():
            twin[key] = _mapped(value, f"{path}[{key!r}]", change)
        return twin
    if isinstance(tree, tuple | list):
        items = [_mapped(each, f"{path}[{at}]", change) for at, each in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(items)
    return None if tree is None else change(path, tree)


def _leaves(tree: Any, name: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    _mapped(tree, name, found.__setitem__)
    return found


def _filled(tree: Any, name: str, leaves: Mapping[str, Tensor]) -> Any:
    return _mapped(tree, name, lambda path, _: leaves[path])


def _tensors(tree: Any, name: str, device: Devices) -> dict[str, Tensor]:
    leaves = _leaves(tree, name)
    for path, leaf in leaves.items():
        if not isinstance(leaf, Tensor | bool | int | float | complex):
            raise TypeError(f"a scan takes tensors, but {path} is a {type(leaf).__name__}")
    return {path: x if isinstance(x, Tensor) else Tensor(x, device) for path, x in leaves.items()}


def _device_of(given: list[Tensor]) -> Devices:
    first, *others = dict.fromkeys(each.device for each in given) or [Device.canonicalize(None)]
    if others:
        raise RuntimeError(f"a scan's init and xs are on different devices: {first}, {others[0]}")
    device: Devices = first
    return device


def _length_of(sequences: Mapping[str, Tensor], length: Any) -> Size:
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
            raise ValueError(f"a scan needs one length, but {name} is {size} and {other} {theirs}")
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


def _draw_for_all_steps(trace: LoopTrace) -> None:
    """Gives each step the random state that it would have in a Python loop, as further rows."""
    loop = trace.loop
    turns = tensors.iota(loop.length)
    turns = tensors.flip(turns, [0]) if loop.reverse and loop.length != 0 else turns
    for device, (state, words) in trace.draws.items():
        start = draw_state(device, tidy(loop.length * words))
        for value, rows in zip(state, advanced(start, turns * words), strict=True):
            loop.sequences[value] = tensors.to_device(
                tensors.expand(rows, turns.shape), value.device
            )


def _results(
    nodes: Mapping[str, UOp], kinds: Mapping[str, Tensor], sources: Iterable[Tensor]
) -> dict[str, Tensor]:
    flags = {each.requires_grad for each in sources}
    flag = True if True in flags else None if None in flags else False
    results = {
        path: kinds[path]._of(node, flag if node.dtype.is_float or not flag else False)
        for path, node in nodes.items()
    }
    for each in results.values():  # or reading them one by one would run the loop for each
        each._bring_along(*[other._impl.storage for other in results.values()])
    return results
