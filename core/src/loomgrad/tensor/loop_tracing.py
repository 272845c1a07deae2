"""Watches the function of a scan or a vmap, which runs once and must stand for every step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

from loomgrad.dtype import dtypes
from loomgrad.ops.loops import LoopBuilder, placeholder
from loomgrad.settings import scoped
from loomgrad.tensor.methods.random import draw_state
from loomgrad.tensor.storage.versions import Storage
from loomgrad.tensor.tracing import Trace, active_trace
from loomgrad.uop import tensors
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.shape_env import ShapeEnv
from loomgrad.uop.shapes import tidy, upper

if TYPE_CHECKING:
    from loomgrad.tensor.base import TensorBase

_WORD = dtypes.uint32


class LoopTrace(Trace):
    """As under TinyJit, nothing is computed meanwhile. An `enclosing` trace sees what is read."""

    def __init__(self, loop: LoopBuilder, name: str, enclosing: Trace | None) -> None:
        super().__init__(enclosing.refuse if enclosing else lambda action: None, (), ShapeEnv())
        self.loop, self.name, self.enclosing = loop, name, enclosing
        if enclosing is not None:
            self.arguments, self.originals = enclosing.arguments, enclosing.originals
            self.versions, self.pinned = enclosing.versions, enclosing.pinned
            self.guarded_sizes, self.index_ranges = enclosing.guarded_sizes, enclosing.index_ranges
        self.draws: dict[str, tuple[list[UOp], Size]] = {}
        """For each device, the random state at the start of a step, and the words that it takes."""
        self._outer: set[Storage] = set()

    def forbid(self, action: str) -> NoReturn:
        raise RuntimeError(
            f"cannot {action} in the function of a {self.name}, which is traced only once:"
            " pass values in as its arguments, and out as its results"
        )

    def begin_stage(self) -> None:
        self.forbid("make a tensor whose shape depends on data")

    def note_use(self, tensor: TensorBase) -> None:
        if self.enclosing is not None:
            self.enclosing.note_use(tensor)
        if tensor._born < self.start:
            self._outer.add(storage := tensor._impl.storage)
            self.loop.outer.add(storage.version)

    def check_write(self, storage: Storage) -> None:
        if storage in self._outer:
            self.forbid(f"write to an outer tensor of shape {storage.shape}")

    def note_write(self, storage: Storage) -> None:
        pass

    def note_grad_read(self, tensor: TensorBase) -> None:
        if self.enclosing is not None:
            self.enclosing.note_grad_read(tensor)

    def note_grad_set(self, tensor: TensorBase) -> None:
        if tensor._born < self.start:
            self.forbid("set the `grad` of an outer tensor")

    def note_repointed(self, tensor: TensorBase) -> None:
        if tensor._born < self.start:
            self.forbid("replace or move an outer tensor")

    def draw(self, device: str, words: Size) -> list[UOp]:
        """The key, seed and counter of a step's next `words`, as `Stream.draw` would give them."""
        if device not in self.draws:
            home = self.loop.device if isinstance(self.loop.device, str) else device
            state = [placeholder((), _WORD, home) for _ in range(3)]
            self.draws[device] = state, 0
        state, taken = self.draws[device]
        self.draws[device] = state, tidy(taken + words)
        return advanced(state, taken)


@contextmanager
def traced_once(loop: LoopBuilder, name: str) -> Iterator[None]:
    """The block is one step of `loop`."""
    with scoped(active_trace, trace := LoopTrace(loop, name, active_trace.get())):
        yield
    if trace.host_calls:
        trace.forbid("call `manual_seed`")
    if trace.last_call is not None:
        trace.forbid("call a plugin's function")
    _draw_for_all_steps(trace)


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


def advanced(state: list[UOp], words: Size) -> list[UOp]:
    """A key, seed and counter after that many more words. The counter carries into the key."""
    if words == 0:
        return state
    (key, seed, counter), count = state, as_index(words)
    following = counter + count.cast(_WORD)
    if upper(words) >> 32:
        key = key + count.floordiv(1 << 32).cast(_WORD)
    return [key + (following < counter).cast(_WORD), seed, following]
