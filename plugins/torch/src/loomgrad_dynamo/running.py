"""Runs a compiled segment in PyTorch's own memory, and on its current stream."""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
import struct
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from loomgrad.backend import Scalar
from loomgrad.runtime import Stage
from loomgrad_aten.errors import OutOfRangeError
from loomgrad_aten.layouts import Box, Layout, dense_strides
from loomgrad_dynamo.allocation import allocate
from loomgrad_dynamo.nodes import value_of
from loomgrad_dynamo.variants import Variant, Variants

if TYPE_CHECKING:
    from loomgrad_dynamo.segments import Segment, Values

_GPU_ALIGNMENT = 16
_MOST_PLANS = 256
_address_of, _shape_of, _strides_of = torch.Tensor.data_ptr, torch.Tensor.size, torch.Tensor.stride


class _Plan(NamedTuple):
    """All that follows from the inputs' sizes and strides."""

    variant: Variant
    scalars: list[Scalar]
    numbers: list[int]
    stages: list[tuple[Stage, list[tuple[int, Any, Any, torch.dtype]]]]
    """Each with the slot, shape, strides and dtype of what to allocate for it."""
    slots: int


class Runner:
    def __init__(self, segment: Segment) -> None:
        self._segment, self._variants = segment, Variants(segment)
        self._tensors = [x for x in segment.inputs if isinstance(value_of(x), torch.Tensor)]
        self._numbers = [x for x in segment.inputs if x not in self._tensors]
        listed = enumerate(map(value_of, self._tensors))
        self._on_host = [at for at, each in listed if each.device != segment.device]
        self._sparse: dict[Hashable, list[int]] = {}
        """For some sizes and strides, the positions of the tensors that are not dense."""
        self._plans: dict[Hashable, _Plan] = {}

    def __call__(self, values: Values) -> None:
        segment, device = self._segment, self._segment.device
        memory: list[Any] = [*map(values.__getitem__, self._tensors)]
        numbers = [*map(values.__getitem__, self._numbers)]
        for node in segment.released:
            del values[node]
        for at in self._on_host:
            memory[at] = memory[at].to(device, non_blocking=True)
        plan = self._plan_for(memory, numbers)
        exported, borrower, constants = plan.variant
        scalars = _with_seed(plan, device) if exported.seed_slots else plan.scalars
        memory += constants
        memory += [None] * (plan.slots - len(memory))
        stream = None if device.type == "cpu" else torch.cuda.current_stream(device).cuda_stream
        for stage, new in plan.stages:
            for slot, shape, strides, dtype in new:
                memory[slot] = allocate(shape, strides, dtype, device)
            workspace = allocate(stage.sizes[-1:], (1,), torch.uint8, device)
            addresses = [*map(_address_of, map(memory.__getitem__, stage.slots))]
            borrower.launch(stage, [*addresses, workspace.data_ptr()], scalars, stream)
            del workspace
            for slot in stage.dead:
                memory[slot] = None
        results = [*map(memory.__getitem__, borrower.outputs)]
        values.update(zip(segment.results, results, strict=False))
        values.update(zip(segment.numbers, plan.numbers, strict=False))
        for (write, target), stored in zip(
            segment.writes.items(), results[len(segment.results) :], strict=False
        ):
            values[write] = given = values[target]
            if given.untyped_storage() is not stored.untyped_storage():  # it was realigned
                given.copy_(stored)
        for check, flag in zip(exported.checks[::-1], results[::-1], strict=False):
            _check(check, flag)

    def _plan_for(self, memory: list[Any], numbers: list[Any]) -> _Plan:
        """Also has each of `memory` start where its buffer does."""
        if self._segment.device.type != "cpu":
            _align(memory)
        key = *map(_shape_of, memory), *map(_strides_of, memory), *numbers
        if (sparse := self._sparse.get(key)) is None:
            if len(self._sparse) > _MOST_PLANS:
                self._sparse, self._plans = {}, {}
            layouts = enumerate(map(_layout_of, memory))
            sparse = self._sparse[key] = [at for at, each in layouts if not each.is_dense]
        places = {at: _place_of(memory, at) for at in sparse}
        if (plan := self._plans.get(whole := (id(sparse), *places.values()))) is None:
            forms = dict(zip(self._numbers, numbers, strict=True))
            for at, node in enumerate(self._tensors):
                forms[node] = places.get(at) or _dense_form(_layout_of(memory[at]))
            plan = self._plans[whole] = self._planned([*map(forms.get, self._segment.inputs)])
        return plan

    def _planned(self, forms: Sequence[Any]) -> _Plan:
        segment, (variant, scalars, numbers) = self._segment, self._variants.find(forms)
        sizes, outputs = iter(numbers[len(segment.numbers) :]), variant.borrower.outputs
        kinds: dict[int, tuple[Any, Any, torch.dtype]] = dict.fromkeys(
            outputs, ((), (), torch.int32)
        )
        for slot, node, order in zip(outputs, segment.results, segment.orders, strict=False):
            shape = tuple(itertools.islice(sizes, len(order)))
            kinds[slot] = shape, tuple(dense_strides(shape, order)), value_of(node).dtype
        stages = [
            (stage, [(x, *kinds.get(x, ((n,), (1,), torch.uint8))) for x, n in stage.new.items()])
            for stage in variant.borrower.stages(scalars)
        ]
        slots = 1 + max([*outputs, *[slot for stage, _ in stages for slot in stage.slots]])
        return _Plan(variant, scalars, numbers, stages, slots)


def _layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride())


def _dense_form(layout: Layout) -> Box | Layout:
    return (layout.span and layout.box(layout.span)) or layout


def _place_of(memory: list[torch.Tensor], at: int) -> Box | Layout:
    tensor = memory[at]
    layout = _layout_of(tensor)._replace(offset=int(tensor.storage_offset()))
    if not layout.span:
        return layout._replace(offset=0)
    first, _, place = layout.window(tensor.untyped_storage().nbytes() // tensor.itemsize)
    if not tensor.is_cpu and first * tensor.itemsize % _GPU_ALIGNMENT:
        return layout._replace(offset=0)
    memory[at] = tensor.as_strided((), (), first)
    return place


def _align(memory: list[torch.Tensor]) -> None:
    """Kernels load whole vectors, so a tensor that starts within one is copied, as by Inductor."""
    if functools.reduce(operator.or_, map(_address_of, memory), 0) % _GPU_ALIGNMENT:
        memory[:] = [x.clone() if x.data_ptr() % _GPU_ALIGNMENT else x for x in memory]


def _with_seed(plan: _Plan, device: torch.device) -> list[Scalar]:
    """PyTorch's generator gives the seed, so that its `manual_seed` and its states apply."""
    if device.type == "cpu":
        words = torch.randint(2**32, (2,), device="cpu").tolist()
    else:
        generator = torch.cuda.default_generators[device.index]
        generator.set_offset((offset := generator.get_offset()) + 4)
        state = struct.pack("QQ", generator.initial_seed(), offset)
        words = [*struct.unpack("II", hashlib.blake2b(state, digest_size=8).digest())]
    scalars = plan.scalars.copy()
    for slot, word in zip(plan.variant.exported.seed_slots, words, strict=False):
        scalars[slot] = word
    return scalars


def _check(check: Any, flag: torch.Tensor) -> None:
    """On a GPU a bad index is a device-side assertion, as in PyTorch, so that nothing waits."""
    if not flag.is_cpu:
        torch._assert_async(flag == 0, "an index or a weight is out of range")
    elif code := int(flag):
        error = check.error(code)
        raise (OutOfRangeError if isinstance(error, IndexError) else RuntimeError)(*error.args)
