"""Backward passes that are built only if they are compiled, so that a loop builds each once."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from loomgrad.ops.autodiff import downstream, history
from loomgrad.ops.gradients import differentiate
from loomgrad.ops.registry import ValueType
from loomgrad.runtime.lru import LruCache
from loomgrad.settings import NOOPT, Context
from loomgrad.tensor.storage.deferred import Deferred, without_history
from loomgrad.tensor.storage.versions import StorageVersion, new_version
from loomgrad.uop.args import Named
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import SIZED, Ops

_LEAVES = frozenset({Ops.CONST, Ops.BIND})
_ARG_IS_LEFT_OUT = frozenset({*SIZED, *_LEAVES, Ops.CHECK})
# These hold a user's function, or sizes that a tape must not.
_NOT_DEFERRED = frozenset({Ops.CUSTOM_GRADIENT, Ops.CUSTOM, Ops.CALL, Ops.DEFINE_VAR, Ops.SPLIT})

Step = tuple[Any, ...]
"""An op, a dtype, an `arg` unless it has sizes, and the positions of the sources."""


class Tape(NamedTuple):
    """A forward graph's structure, which ends with its root and the root's gradient."""

    steps: tuple[Step, ...]
    ends: tuple[int, int]
    targets: tuple[int, ...]
    is_plain: bool


class _Backward(Deferred):
    """Its operands are all the nodes of a tape, and its results the gradients that there are."""

    sees_others = True

    def __init__(self, tape: Tape, nodes: list[UOp], found: dict[UOp, UOp]) -> None:
        """`found` are the gradients of one graph that has this tape."""
        super().__init__("backward", self._gradients)
        positions = {node: at for at, node in enumerate(nodes)}
        self.tape, self.given = tape, [positions[target] for target in found]
        self.call = Named(self, (), "", len(found))
        self.types = self._types
        made = toposort(found.values(), lambda node: node not in positions)
        used = {each for node in (*made, UOp.sink(*found.values())) for each in node.src}
        self._read = [at for at, node in enumerate(nodes) if node in used]

    def reads(self, node: UOp) -> Sequence[UOp]:
        return [*map(node.src.__getitem__, self._read)]

    def expansion(self, node: UOp) -> list[UOp]:
        return self._gradients(*node.src)

    def _types(self, *operands: UOp) -> list[ValueType]:
        return [(operands[at].shape, operands[at].dtype) for at in self.given]

    def _gradients(self, *operands: UOp) -> list[UOp]:
        """The operands have lost their versions and the like, so those are put back first."""
        nodes: list[UOp] = []
        for (op, _, _, *sources), node in zip(self.tape.steps, operands, strict=True):
            src = tuple(map(nodes.__getitem__, sources))
            if op is Ops.BUFFER:
                node = new_version(node.dtype, node.shape, node.device, src)
            elif op is Ops.DETACH:
                node = UOp(op, node.dtype, src)
            elif src:
                node = src[0] if op is Ops.CHECK else node.with_src(*src)
            nodes.append(node)
        (root, seed), targets = self.tape.ends, dict.fromkeys(nodes[at] for at in self.given)
        with Context(NOOPT=self.tape.is_plain):
            found = _differentiated(nodes[root], nodes[seed], targets)
        return without_history(
            [*map(found.__getitem__, targets)], dict(zip(nodes, operands, strict=True))
        )


def _differentiated(root: UOp, seed: UOp, targets: Collection[UOp]) -> dict[UOp, UOp]:
    nodes = history(root)
    return differentiate(nodes, seed, targets, downstream(nodes, targets))


_backwards: LruCache[Tape, _Backward] = LruCache(64)


def deferred_gradients(root: UOp, seed: UOp, targets: Collection[UOp]) -> dict[UOp, UOp] | None:
    """The gradients of those `targets` that get one, as one node; None if they cannot be."""
    nodes = toposort([root, seed], sources=lambda node: () if node.op is Ops.BIND else node.src)
    positions: dict[UOp, int] = {}
    if (steps := _steps_of(nodes, positions)) is None:
        return None
    ends, wanted = (positions[root], positions[seed]), tuple(map(positions.__getitem__, targets))
    tape = Tape(steps, ends, wanted, bool(NOOPT.value))
    if (backward := _backwards.get(tape)) is None:
        backward = _backwards.put(
            tape, _Backward(tape, nodes, _differentiated(root, seed, targets))
        )
    if not backward.given:
        return {}
    receivers = [*map(nodes.__getitem__, backward.given)]
    call = UOp(Ops.NAMED, receivers[0].dtype, tuple(nodes), backward.call)
    return {
        each: UOp(Ops.RESULT, each.dtype, (call,), at) if at else call
        for at, each in enumerate(receivers)
    }


def _steps_of(nodes: list[UOp], positions: dict[UOp, int]) -> tuple[Step, ...] | None:
    steps: list[Step] = []
    device, position_of = nodes[-1].device, positions.__getitem__
    for at, node in enumerate(nodes):
        positions[node], op, arg = at, node.op, node.arg
        if type(node) is StorageVersion:
            if node.device != device or UOp in map(type, node.shape):
                return None
        elif op in _ARG_IS_LEFT_OUT:
            if op is Ops.BIND:
                steps.append((op, node.dtype, None))
                continue
            arg = None
        elif op in _NOT_DEFERRED or (op is Ops.NAMED and arg.body is not None):
            return None
        steps.append((op, node.dtype, arg, *map(position_of, node.src)))
    return tuple(steps) if type(device) is str else None
