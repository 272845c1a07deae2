"""Branches and loops."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from loomgrad import Tensor
from loomgrad_onnx.registry import implements
from loomgrad_onnx.signature import ValueSpec
from loomgrad_onnx.values import Value, from_start, take, to_array, to_tensor


class Body(NamedTuple):
    """A subgraph, bound to the values around it."""

    run: Callable[..., list[Value]]
    outputs: Sequence[ValueSpec]


@implements("If")
def branch(condition: bool, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    return tuple((then_branch if condition else else_branch).run())


@implements("Loop")
def loop(
    limit: int | None = None, condition: Value = None, *initial: Value, body: Body
) -> tuple[Value, ...]:
    state, steps = list(initial), list[list[Value]]()
    going: Value = np.array(True) if condition is None else condition
    while (limit is None or len(steps) < limit) and _holds(
        going, ignored=condition is None and limit is not None
    ):
        going, *results = _computed(body.run(np.array(len(steps), np.int64), going, *state))
        state = results[: len(state)]
        steps.append(results[len(state) :])
    specs = body.outputs[1 + len(state) :]
    return *state, *(_stacked([step[at] for step in steps], spec) for at, spec in enumerate(specs))


def _holds(condition: Value, ignored: bool) -> bool:
    return ignored or bool(to_array(condition).item())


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
    scanned = [
        (x.flip(axis) if backward else x, axis)
        for x, axis, backward in zip(inputs[-num_scan_inputs:], axes, backwards, strict=True)
    ]
    if len(lengths := {x.shape[axis] for x, axis in scanned}) > 1:
        raise ValueError(f"the scanned inputs differ in length: {sorted(lengths)}")
    steps = []
    for time in range(lengths.pop()):
        results = _computed(body.run(*state, *(row(x, axis, time) for x, axis in scanned)))
        state = results[: len(state)]
        steps.append(results[len(state) :])
    specs = body.outputs[len(state) :]
    axes, backwards = (
        each or [0] * len(specs) for each in (scan_output_axes, scan_output_directions)
    )
    return *state, *(
        _stacked([step[at] for step in steps][:: -1 if backwards[at] else 1], spec, axes[at])
        for at, spec in enumerate(specs)
    )


def row(x: Tensor, axis: int, at: int) -> Tensor:
    """One slice. Its position is data, so that every step of a loop runs the same kernels."""
    return take(x, axis, Tensor(np.array(at, np.int32)))


def _computed(values: list[Value]) -> list[Value]:
    """Ends a step, so that the next has the same graph and not a longer one."""
    if tensors := [each for each in values if isinstance(each, Tensor)]:
        Tensor.realize(*tensors)
    return values


def _stacked(steps: list[Value], spec: ValueSpec, axis: int = 0) -> Tensor:
    if steps:
        return Tensor.stack(*map(to_tensor, steps), dim=axis)
    shape = [size if isinstance(size, int) else 0 for size in spec.shape or ()]
    shape.insert(from_start(axis, len(shape) + 1), 0)
    return Tensor.zeros(shape, dtype=spec.dtype)
