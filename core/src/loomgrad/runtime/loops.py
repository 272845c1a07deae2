"""Runs a `ForLoop`: its body's executable, once for each step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from loomgrad.dtype import Scalar
from loomgrad.plugin.steps import ForLoop
from loomgrad.runtime.buffer import Buffer
from loomgrad.uop.formulas import Formulas

if TYPE_CHECKING:
    from loomgrad.runtime.executable import Executable


class LoopRunner:
    """A launcher. The body's memory is allocated, and its weights prepacked, once for all steps."""

    def __init__(self, step: ForLoop, length: Formulas, body: Executable) -> None:
        self._step, self._length, self._body = step, length, body
        self._outer_scalars = len(step.body.variables) - 2
        self._changing = [slot for slot, is_constant in step.captured if not is_constant]

    def __call__(self, buffers: Sequence[Buffer], scalars: Sequence[Scalar]) -> None:
        step, body, (length,) = self._step, self._body, self._length(scalars)
        if length <= 0:
            return
        inputs = [buffers[slot] for slot in step.buffers]
        for slot in self._changing:  # a kernel's write leaves the stamp that prepacking goes by
            each = inputs[slot]
            inputs[slot] = Buffer.borrow(each.device, each.nbytes, each.handle, each)
        own = [*scalars[: self._outer_scalars], length, 0]
        slots, _ = body.allocate(inputs, own)
        if len(self._changing) == len(step.captured):
            body.forget_prepacked()
        for own[-1] in reversed(range(length)) if step.reverse else range(length):
            body.launch(slots, own)
