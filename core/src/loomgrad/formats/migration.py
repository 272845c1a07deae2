"""Opens the pickles of format 1, which name the classes and modules of loomgrad 0.1.0.

`loomgrad.imports` serves `FORMAT_1_NAMES` under each of those modules' paths.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from loomgrad.dtype import DType
from loomgrad.formats.padded_layouts import Padded, dense_buffer, shape_of_part, with_dense_ends
from loomgrad.plugin import kernels, steps
from loomgrad.runtime.buffer import Buffer
from loomgrad.runtime.executable import Executable
from loomgrad.runtime.shards import AnyBuffer, Sharding, Shards
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.jit.arguments import REPEATED, Identity
from loomgrad.tensor.jit.inputs import TensorGuard
from loomgrad.tensor.jit.outputs import Output
from loomgrad.tensor.jit.recording import Recording
from loomgrad.tensor.jit.shape_guards import ShapeGuards
from loomgrad.tensor.jit.tiny_jit import TinyJit
from loomgrad.tensor.jit.variant import Variant
from loomgrad.tensor.methods.exchange import restore_tensor
from loomgrad.tensor.storage.versions import Flags, Storage, StorageVersion
from loomgrad.tensor.stream import StreamCall
from loomgrad.uop.args import AVERAGE, ROW_MAX, ROW_SUM, WEIGHTED_SUM, Shape
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import along_keys
from loomgrad.uop.shapes import map_sizes


class _Fields:
    """Takes the attributes of an object whose class is gone."""

    def __init__(self, *_: object) -> None:
        pass


class _Allocation:
    """It had a third field, which was None until memory was planned."""

    def __new__(cls, device: str, nbytes: int, _within: None) -> Any:
        return steps.Allocation(device, nbytes)


class _Output(Output):
    def __setstate__(self, state: dict[str, Any]) -> None:
        state["position"] = state.pop("cell")
        vars(self).update(state)
        self.__class__ = Output  # type: ignore[assignment]


class _Jit(TinyJit[Any]):
    def __setstate__(self, state: dict[str, Any]) -> None:
        variants = {
            _key(key): [Variant(_recording(each, key)) for each in recordings]
            for key, recordings in state["_restored"].items()
        }
        self.__class__ = TinyJit  # type: ignore[assignment]
        self.__setstate__(
            {"variants": variants, "is_method": state["_is_method"], "calls": state["cnt"]}
        )


def _node(op: Any, dtype: Any, src: tuple[UOp, ...], arg: Any, tag: Any) -> UOp:
    """Attention's reductions were ops of their own."""
    if isinstance(op, Ops):
        return UOp(op, dtype, src, arg, tag)
    return along_keys(op or (ROW_MAX if arg is Ops.MAX else ROW_SUM), src[-1], *src[:-1])


def _key(part: Any) -> Any:
    if part is TensorBase:
        return REPEATED
    return tuple(map(_key, part)) if type(part) is tuple else part


def _holding(buffer: AnyBuffer, dtype: DType, shape: Shape) -> StorageVersion:
    is_padded = UOp in map(type, shape)
    return StorageVersion.holding(
        dense_buffer(buffer, dtype, shape) if is_padded else buffer, dtype, shape
    )


def _padded_ends(old: Any, key: Any) -> Iterator[Padded]:
    """The inputs and the new outputs whose shapes are symbolic."""
    schedule, arguments = old._replayer, list(_argument_regions(key))
    variables = {each.src[0].replace(tag=at): each for at, each in enumerate(old._binds)}
    inputs = {}
    for locator, position, region, _, device, axis in old._guards:
        if position is not None and position not in inputs:
            region = arguments[locator.source] if region is None else region
            inputs[position] = region is not None and region.toposort()[0], device, axis
    slot = 0
    for whole, device, axis in (inputs[position] for position in sorted(inputs)):
        count = len(device) if isinstance(device, tuple) else 1
        if whole is not False:
            shape = map_sizes(whole.shape, lambda size: size.substitute(variables))  # type: ignore[union-attr]
            shape = shape_of_part(shape, count, axis)
            yield from (Padded(slot + at, whole.dtype, shape) for at in range(count))
        slot += count
    slots = reversed(schedule.outputs)
    shardings = reversed(old._shardings or [None] * len(old._fresh))
    for (dtype, shape), sharding in zip(reversed(old._fresh), shardings, strict=False):
        count, axis, _ = sharding or (1, None, 0)
        yield from (
            Padded(next(slots), dtype, shape_of_part(shape, count, axis)) for _ in range(count)
        )


def _argument_regions(key: Any) -> Iterator[UOp | None]:
    """For each tensor in a key, its region, unless it is all of a storage of a fixed shape."""
    if type(key) is tuple and len(key) == 5 and isinstance(key[1], DType) and type(key[4]) is tuple:
        yield key[0] if isinstance(key[0], UOp) else None
    elif type(key) is tuple:
        for part in key:
            yield from _argument_regions(part)


def _recording(old: Any, key: Any) -> Recording:
    margins = old._margins
    ends = [each for each in _padded_ends(old, key) if UOp in map(type, each.shape)]
    slots = {x: at for x, at in zip(old._binds, old._bind_slots, strict=True) if at is not None}
    schedule = with_dense_ends(old._replayer, ends, slots)
    return Recording(
        executable=Executable(schedule, old._shardings).resident(),
        guards=old._guards,
        pinned=old._pinned,
        changing=(),
        literals=[version.buffer for version in old._constants],
        index_ranges=(),
        scalars=old._scalars,
        binds=old._binds,
        bind_slots=old._bind_slots,
        host_calls=[StreamCall(call.func(), call.args) for call in old._host_calls],
        host_sizes=[()] * len(old._host_calls),
        stages=(),
        shape_guards=ShapeGuards([each >= 0 for each in margins._doubtful], margins._binds),
        written=old._written,
        fresh=[(dtype, shape, None) for dtype, shape in old._fresh],
        sources=old._lineages.sources,
        checks=(),
        template=old._template,
        grads_set=old._effects[0],
        repointed=old._effects[1],
    )


def optimizer_state(old: dict[str, Any]) -> dict[str, Any]:
    """The attributes of an optimizer whose pickle has no version."""
    if "optimizers" in old:  # a group, which now computes these two
        return {name: each for name, each in old.items() if name not in ("params", "buffers")}
    count = len(old["params"])
    order = list(range(count + len(old["buffers"])))
    added = {"_order": order, "_first_slots": [count, *order], "version": None, "slots": None}
    return added | {"remainders": {}} | ({"powers": {}} if "b1_t" in old else {}) | old


def _check_version(*versions: int) -> None:
    if set(versions) != {1}:
        raise pickle.UnpicklingError(f"no release of loomgrad wrote format {versions}")


def _tensor(version: int, *fields: Any) -> TensorBase:
    _check_version(version)
    return restore_tensor(*fields)


def _jit(*versions: int) -> TinyJit[Any]:
    _check_version(*versions)
    return _Jit()


FORMAT_1_NAMES: dict[str, Any] = {
    "UOp": _node,
    "Ops": SimpleNamespace(
        **Ops.__members__, AVERAGE=AVERAGE, WEIGHTED=WEIGHTED_SUM, STATISTIC=None
    ),
    "Buffer": Buffer,
    "Shards": Shards,
    "Sharding": Sharding,
    "Cell": Storage,
    "Flags": Flags,
    "Version": SimpleNamespace(holding=_holding),
    "_restore": _tensor,
    **{name: getattr(kernels, name) for name in ("Custom", "Kernel", "Scatter")},
    "Bundle": kernels.HorizontalFusion,
    **{name: getattr(steps, name) for name in ("Copy", "Invoke", "Launch", "Schedule")},
    "Allocation": _Allocation,
    "_restore_replayer": lambda _nodes, schedule: schedule,
    **dict.fromkeys(("Dependence", "Lineages", "Margins", "Recording"), _Fields),
    "_Guard": TensorGuard,
    "_Identity": Identity,
    "Result": _Output,
    "_draw_words": lambda: "draw",
    "_seed_stream": lambda: "restart",
    "_unpickled": _jit,
}
