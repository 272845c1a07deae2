"""`compile`: from a graph to an executable."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from loomgrad.kernels import pipeline
from loomgrad.ops.loops import with_bodies
from loomgrad.plugin.steps import Schedule
from loomgrad.runtime.collector import collecting_seldom
from loomgrad.runtime.device import Device, OpenDevice, compiler_lock
from loomgrad.runtime.executable import Executable
from loomgrad.runtime.shards import Sharding
from loomgrad.runtime.stored_results import ResultCache, write
from loomgrad.runtime.subgraphs import delegate_of
from loomgrad.schedule.problem import Problem
from loomgrad.schedule.scheduler import create_schedule
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import sizes_in


def compile(
    graph: UOp | Sequence[UOp],
    inputs: Sequence[UOp],
    *,
    variables: Sequence[UOp] = (),
    donated: Mapping[int, int] | None = None,
    constants: Collection[int] = (),
) -> Executable:
    """Compiles a node, or several, as a function of the `inputs` and the `variables`.

    `donated` maps the position of an output to that of the input whose buffer it is written into.
    The inputs at the positions in `constants` seldom change, so products may prepack them.

    >>> import numpy as np
    >>> from loomgrad import dtypes, ops
    >>> from loomgrad.runtime import Buffer
    >>> x = ops.parameter(0, (3,), dtypes.float32, "CPU")
    >>> (y,) = compile(x * x, [x]).run([Buffer.from_array("CPU", np.float32([1, 2, 3]))])
    >>> y.to_array((3,), np.dtype("float32")).tolist()
    [1.0, 4.0, 9.0]
    """
    outputs = [graph] if isinstance(graph, UOp) else list(graph)
    with collecting_seldom():
        planned = schedule(outputs, inputs, variables, donated or {}, constants)
        is_sharded = any(type(each.device) is tuple for each in (*inputs, *outputs))
        return Executable(planned, list(map(Sharding.of, outputs)) if is_sharded else None)


def schedule(
    outputs: Sequence[UOp],
    inputs: Sequence[UOp],
    variables: Sequence[UOp],
    donated: Mapping[int, int],
    constants: Collection[int] = (),
) -> Schedule:
    """The first half of `compile`, which builds no kernel. It looks on disk first."""
    nodes = toposort([*inputs, *outputs])
    _check_leaves(nodes, inputs, variables)
    _check_positions(outputs, inputs, donated, constants)
    # Opened now, since that takes the engine's lock, which must not come after the compiler's.
    devices = {name: _opened(name) for name in sorted(_devices_in(with_bodies(nodes)))}
    devices |= {x.fallback: Device[x.fallback] for x in devices.values() if x.fallback}
    cache = ResultCache.of([*devices.values()])
    roles = sorted(donated.items()), sorted({*constants})
    entry = cache and cache.entry("schedule", [*inputs], [*variables], [*outputs], roles)
    if entry and isinstance(stored := entry.read(), Schedule):
        return stored

    def is_claimed(node: UOp) -> bool:
        device = devices[str(node.device)]
        return pipeline.is_claimed(node, device.name, device.target, device.hooks)

    problem = Problem(
        UOp.sink(*outputs),
        list(inputs),
        list(variables),
        list(map(donated.get, range(len(outputs)))),
        {inputs[position] for position in constants},
        {name: device.target for name, device in devices.items()},
        is_claimed,
        {name: delegate_of(each) for name, each in devices.items() if each.claims_subgraphs},
    )
    with compiler_lock:
        made = create_schedule(problem)
    write([(entry, made)])
    return made


def _devices_in(nodes: Iterable[UOp]) -> set[str]:
    found = {node.device for node in nodes if node.device is not None}
    return {name for each in found for name in (each if isinstance(each, tuple) else (each,))}


def _opened(name: str) -> OpenDevice:
    if (device := Device[name]).name != name:
        raise ValueError(f"a graph must spell device {name!r} as {device.name!r}")
    return device


def _check_leaves(nodes: list[UOp], inputs: Sequence[UOp], variables: Sequence[UOp]) -> None:
    for given, op, role in (inputs, Ops.PARAM, "inputs"), (variables, Ops.DEFINE_VAR, "variables"):
        if len({each.arg for each in given if each.op is op}) < len(given):
            raise ValueError(f"the {role} must be distinct {op.name} nodes")
    if narrow := [each.arg.name for each in variables if each.dtype.itemsize < 4]:
        raise ValueError(f"variable {narrow[0]} must have 32 bits or more: cast it in the graph")
    known = {*inputs, *variables}
    sizes = [size for node in nodes for size in sizes_in(node)]
    for node in (*nodes, *toposort(sizes)):
        if node.op is Ops.BUFFER:
            raise ValueError("a tensor's own graph cannot be compiled: build one on `parameter`s")
        if node.op is Ops.PARAM and node not in known:
            raise ValueError(f"parameter {node.arg.slot} is not among the inputs")
        if node.op is Ops.DEFINE_VAR and node not in known:
            raise ValueError(f"variable {node.arg.name} is not among the variables")


def _check_positions(
    outputs: Sequence[UOp],
    inputs: Sequence[UOp],
    donated: Mapping[int, int],
    constants: Collection[int],
) -> None:
    taken = [*donated.values(), *set(constants)]
    if not set(donated) <= set(range(len(outputs))) or not set(taken) <= set(range(len(inputs))):
        raise ValueError(f"there are only {len(inputs)} inputs and {len(outputs)} outputs")
    if len(set(taken)) < len(taken):
        raise ValueError("an input can be donated only once, and not if it is a constant")
    for position, output in enumerate(outputs):
        if output.device is None:
            raise ValueError(f"output {position} is on no device: place it with `to_device`")
        home = inputs[donated[position]] if position in donated else output
        if (home.shape, home.dtype, home.device) != (output.shape, output.dtype, output.device):
            raise ValueError(f"output {position} does not fit input {donated[position]}")
