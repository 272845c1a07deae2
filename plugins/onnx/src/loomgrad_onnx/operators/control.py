"""Branches and loops.

A loop becomes a `scan` if one trace of its body stands for every step. Otherwise the host runs it
step by step.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

import loomgrad
from loomgrad import Tensor, TinyJit, dtypes
from loomgrad.extend import Pure
from loomgrad_onnx.registry import implements
from loomgrad_onnx.signature import ValueSpec
from loomgrad_onnx.tracing import GraphBreak, break_graph, is_between_recordings, tracing
from loomgrad_onnx.values import HostValue, Value, from_start, number_of, take, to_tensor


class Body(NamedTuple):
    """A subgraph, bound to the values around it."""

    run: Callable[..., list[Value]]
    outputs: Sequence[ValueSpec]


@implements("If")
def branch(condition: bool, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    return tuple((then_branch if condition else else_branch).run())


@implements("Loop")
def loop(
    limit: int | None = None, condition: HostValue | None = None, *initial: Value, body: Body
) -> tuple[Value, ...]:
    is_counted = condition is None and limit is not None
    going: Value = np.array(True) if condition is None else condition
    specs = body.outputs[1 + len(initial) :]

    def counted_step(*values: Value) -> list[Value]:
        still_going, *results = body.run(values[-1], np.array(True), *values[:-1])
        if not (is_counted or number_of(still_going)):
            raise GraphBreak
        return results

    if limit is not None and limit > 0 and (is_counted or number_of(going)):
        with suppress(GraphBreak):
            last, rows = _scanned(counted_step, initial, None, limit)
            return *last, *rows
    state, steps = list(initial), list[list[Value]]()
    while (limit is None or len(steps) < limit) and (is_counted or number_of(going)):
        going, *results = _step(body, np.array(len(steps), np.int64), going, *state)
        state = results[: len(state)]
        steps.append(results[len(state) :])
    return *state, *(_stacked([step[at] for step in steps], spec) for at, spec in enumerate(specs))


@implements("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> tuple[Value, ...]:
    state: list[Value] = list(inputs[:-num_scan_inputs])
    axes, backwards = (
        each or [0] * num_scan_inputs for each in (scan_input_axes, scan_input_directions)
    )
    sequences = [
        _moved(x.flip(axis) if backward else x, axis, 0)
        for x, axis, backward in zip(inputs[-num_scan_inputs:], axes, backwards, strict=True)
    ]
    length, *others = lengths = [x.shape[0] for x in sequences]
    if any(each != length for each in others):
        raise ValueError(f"the scanned inputs differ in length: {sorted(set(lengths))}")
    specs = body.outputs[len(state) :]
    try:
        if not length:
            raise GraphBreak
        state, rows = _scanned(body.run, state, sequences, length)
    except GraphBreak:
        steps = []
        if length:
            break_graph()
        for time in range(length):
            results = _step(body, *state, *(_row(x, time) for x in sequences))
            state = results[: len(state)]
            steps.append(results[len(state) :])
        rows = [_stacked([step[at] for step in steps], spec) for at, spec in enumerate(specs)]
    axes, backwards = (
        each or [0] * len(specs) for each in (scan_output_axes, scan_output_directions)
    )
    return *state, *(
        _moved(y.flip(0) if backward else y, 0, axis)
        for y, axis, backward in zip(rows, axes, backwards, strict=True)
    )


def _moved(x: Tensor, axis: int, place: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(from_start(place, x.ndim), order.pop(from_start(axis, x.ndim)))
    return x.permute(order)


def _scanned(
    step: Callable[..., list[Value]],
    initial: Sequence[Value],
    sequences: list[Tensor] | None,
    length: int,
) -> tuple[list[Value], list[Tensor]]:
    """The last state and the stacked outputs. With no `sequences`, a step gets its own number."""

    def tensors(values: Sequence[Value]) -> list[Tensor]:
        if any(each is None or isinstance(each, list) for each in values):
            raise GraphBreak
        return list(map(to_tensor, values))

    def traced(carry: list[Tensor], rows: list[Tensor]) -> tuple[Any, Any]:
        results = tensors(step(*carry, *rows))
        if any((a.shape, a.dtype) != (b.shape, b.dtype) for a, b in zip(carry, results)):  # noqa: B905
            raise GraphBreak
        return results[: len(carry)], results[len(carry) :]

    if is_between_recordings():  # the trace that has just broken here tried this
        raise GraphBreak
    with tracing():
        xs = sequences or [Tensor.arange(length, dtype=dtypes.int64)]
        return loomgrad.scan(traced, tensors(initial), xs)


def _row(x: Tensor, at: int) -> Tensor:
    """Its position is data, so that every step of a loop runs the same kernels."""
    return take(x, 0, Tensor(np.array(at, np.int32)))


def _step(body: Body, *values: Value) -> list[Value]:
    """Computes a step, so that the next has the same graph and not a longer one."""
    break_graph()
    results = body.run(*values)
    if tensors := [each for each in results if isinstance(each, Tensor)]:
        Tensor.realize(*tensors)
    return results


def _stacked(steps: list[Value], spec: ValueSpec) -> Tensor:
    if steps:
        return joined(list(map(to_tensor, steps)), 0, new_axis=True)
    shape = [size if isinstance(size, int) else 0 for size in spec.shape or ()]
    return Tensor.zeros(0, *shape, dtype=spec.dtype)


def joined(parts: list[Tensor], axis: int, new_axis: bool) -> Tensor:
    """`cat` or `stack`. Between recordings it goes by pairs, which serves any count of parts."""
    if not is_between_recordings() or len(parts) < 2:
        return (Tensor.stack if new_axis else Tensor.cat)(*parts, dim=axis).clone()
    parts = [each.unsqueeze(axis) for each in parts] if new_axis else parts
    while len(parts) > 1:
        pairs = [_pair(*each, axis=[axis]) for each in zip(parts[::2], parts[1::2], strict=False)]
        parts = pairs + parts[2 * len(pairs) :]
    return parts[0]


@TinyJit
@Pure
def _pair(a: Tensor, b: Tensor, axis: list[int]) -> Tensor:
    """A bare integer that equals a size would be taken for that size."""
    return a.cat(b, dim=axis[0])
