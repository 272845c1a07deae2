"""`scan`: a loop whose body is a graph of its own, and so is compiled once for any length.

The first operand gives only the length and the device. The others are the carries' first values,
the sequences and the captured values. The `body` is a SINK of the next carries and then one row of
each stacked result. It is closed: its PARAM of slot n stands for the n-th of those operands.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any

from loomgrad.dtype import DType, dtypes
from loomgrad.ops.registry import Operation, ValueType, is_call, operation
from loomgrad.uop import tensors
from loomgrad.uop.args import Check, Devices, Param, Shape, Size, Slice
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.placement import Placement
from loomgrad.uop.shapes import left_pad, open_envs, same_size

_ANNOTATIONS = (Ops.DETACH, Ops.CUSTOM_GRADIENT)
_MOVES_OF_ROWS = (Ops.RESHAPE, Ops.PERMUTE, Ops.EXPAND, Ops.UNFOLD)
_numbers = itertools.count()


@operation("scan", symbolic=True)
def scan_op(
    steps: UOp, *operands: UOp, body: UOp, carries: int, sequences: int, reverse: bool, **_: Any
) -> list[UOp]:
    """The loop written out, which only a sharded one needs.

    The first result is a float that means nothing, since gradients pass only through floats.
    Then come the last carries and the stacked rows.
    """
    if not isinstance(length := steps.shape[0], int):
        raise NotImplementedError("a scan over sharded tensors needs a fixed length")
    body, given = without_annotations(body), list(operands)
    parameters, rows = parameters_of(body), list[Sequence[UOp]]()
    for step in reversed(range(length)) if reverse else range(length):
        for slot in range(carries, carries + sequences):
            given[slot] = row_of(operands[slot], step)
        values = {each: tensors.split(given[at], each.axis) for at, each in parameters.items()}
        results = body.substitute(values).src
        given[:carries] = results[:carries]
        rows.append([tensors.unsqueeze(each, 0) for each in results[carries:]])
    columns = zip(*(rows[::-1] if reverse else rows), strict=True)
    stacked = [tensors.concatenate(each, 0) for each in columns] or [
        tensors.full((0, *each.shape), 0, each.dtype, steps.device) for each in body.src[carries:]
    ]
    return [UOp.const(dtypes.float32, 0), *given[:carries], *stacked]


@scan_op.register_types
def _types(
    steps: UOp, *operands: UOp, body: UOp, carries: int, sequences: int, **_: Any
) -> list[ValueType]:
    if open_envs:  # sizes that were made symbolic one by one may not know that they are equal
        pairs = [(a.shape, b.shape) for a, b in zip(body.src[:carries], operands, strict=False)]
        for slot, each in parameters_of(body).items():
            is_row = carries <= slot < carries + sequences
            pairs.append((steps.shape * is_row + each.shape, operands[slot].shape))
        for own, given in pairs:
            all(map(same_size, own, given))
    last = [(each.shape, each.dtype) for each in body.src[:carries]]
    stacked = [((*steps.shape, *each.shape), each.dtype) for each in body.src[carries:]]
    return [((), dtypes.float32), *last, *stacked]


def parameters_of(body: UOp) -> dict[int, UOp]:
    """Those that it uses, by slot."""
    return {node.arg.slot: node for node in body.toposort() if node.op is Ops.PARAM}


def with_bodies(nodes: Iterable[UOp]) -> list[UOp]:
    """These nodes, and those inside the bodies among them."""
    found = list(nodes)
    for node in found:  # which grows
        if node.op is Ops.NAMED and node.arg.body is not None:
            found += node.arg.body.toposort()
    return found


def without_annotations(body: UOp) -> UOp:
    """`body` without the nodes that only steer gradients."""
    done: dict[UOp, UOp] = {}
    for node in body.toposort():
        sources = [done[source] for source in node.src]
        done[node] = sources[0] if node.op in _ANNOTATIONS else node.with_src(*sources)
    return done[body]


def row_of(sequence: UOp, step: Size) -> UOp:
    slices = [Slice(step, 1), *[Slice(0, size) for size in sequence.shape[1:]]]
    return tensors.reshape(tensors.shrink(sequence, slices), sequence.shape[1:])


def checked(value: UOp, flags: Sequence[UOp], checks: Sequence[Check]) -> UOp:
    for flag, check in zip(flags, checks, strict=True):
        value = UOp(Ops.CHECK, value.dtype, (value, flag), check)
    return value


def _leaked(like: UOp, *, number: int) -> UOp:
    raise RuntimeError(
        "this value depends on a tensor from inside the function of a scan or a vmap, which has a"
        " value only there: return that tensor from the function"
    )


_step_value = Operation("value of a step", _leaked)
_step_value.register_types(lambda like, number: [(like.shape, like.dtype)])
_step_value.register_sharding(lambda like, number: Placement(like.axis, (like.axis,)))


def is_placeholder(node: UOp) -> bool:
    return is_call(node, _step_value)


def placeholder(shape: Shape, dtype: DType, device: Devices | None, axis: int | None = None) -> UOp:
    """A new node that stands for a value of each step. Computing it is an error."""
    like = tensors.split(tensors.to_device(tensors.empty(shape, dtype), device), axis)
    node: UOp = _step_value(like, number=next(_numbers))
    return node


class LoopBuilder:
    """Builds a scan from one step, which is written over placeholders and any outer nodes.

    Whatever is the same in all steps is computed before the loop, and becomes an operand.
    """

    def __init__(self, length: Size, device: Devices | None, reverse: bool = False) -> None:
        self.length, self.device, self.reverse = length, device, reverse
        self.carries: dict[UOp, UOp] = {}
        """The first value of each carry, by its placeholder."""
        self.sequences: dict[UOp, UOp] = {}
        self.outer: set[UOp] = set()
        """Nodes that are known to be from outside, so that nothing under them is searched."""

    def carry(self, first: UOp) -> UOp:
        first = tensors.to_device(first, self.device)
        value = placeholder(first.shape, first.dtype, first.device, first.axis)
        self.carries[value] = first
        return value

    def row(self, sequence: UOp) -> UOp:
        axis = sequence.axis - 1 if sequence.axis else None
        value = placeholder(sequence.shape[1:], sequence.dtype, sequence.device, axis)
        self.sequences[value] = sequence
        return value

    def varying(self, roots: Iterable[UOp]) -> dict[UOp, None]:
        """The nodes under `roots` that may differ between steps, sources first."""
        found: dict[UOp, None] = {}
        for node in toposort(roots, lambda node: node not in self.outer):
            if self._is_placeholder(node) or any(source in found for source in node.src):
                found[node] = None
        return found

    def finish(
        self, following: Mapping[UOp, UOp], ys: Sequence[UOp]
    ) -> tuple[dict[UOp, UOp], list[UOp]]:
        """Each carry's last value and the stack of each of `ys`, given each carry's next value."""
        following = {each: following[each] for each in self.carries}
        plain, flags = self._plain([*following.values(), *ys])
        nexts, ys = list(plain[: len(following)]), plain[len(following) :]
        for flag in flags:  # the first failure is the one that a Python loop would raise
            earlier = self.carry(flag.const_like(0))
            nexts.append(earlier.ne(0).where(earlier, tensors.to_device(flag, self.device)))
        varying = self.varying([*nexts, *ys])
        bases = dict.fromkeys(map(_before_moves, ys))
        rows = [each for each in bases if each in varying and each not in self.sequences]
        results = self._call([*nexts, *rows], varying, tuple(flags.values()))
        stacks = self.sequences | dict(zip(rows, results[len(nexts) :], strict=True))
        found = [*results[: len(following)], *[self._stack(each, stacks) for each in ys]]
        raised = results[len(following) : len(nexts)]
        found = [checked(each, raised, list(flags.values())) for each in found]
        return dict(zip(following, found, strict=False)), found[len(following) :]

    def _is_placeholder(self, node: UOp) -> bool:
        return node in self.carries or node in self.sequences

    def _inside(self, roots: Sequence[UOp], varying: Container[UOp]) -> list[UOp]:
        """The nodes of the body. Those that need no buffer are computed where they are used."""

        def is_inside(node: UOp) -> bool:
            is_free = node.device is None or node.dtype is dtypes.index
            return (is_free or node in varying) and not self._is_placeholder(node)

        return toposort(roots, is_inside)

    def _plain(self, roots: Sequence[UOp]) -> tuple[list[UOp], dict[UOp, Check]]:
        """`roots` without the step's storage versions and checks; and the flags of those."""
        done: dict[UOp, UOp] = {}
        flags: dict[UOp, Check] = {}
        for node in self._inside(roots, self.varying(roots)):
            sources = [done.get(source, source) for source in node.src]
            if node.op is Ops.CHECK:
                flags[sources[1]] = node.arg
            is_wrapper = node.op in (Ops.BUFFER, Ops.CHECK)
            done[node] = sources[0] if is_wrapper else node.with_src(*sources)
        return [done.get(each, each) for each in roots], flags

    def _call(
        self, roots: Sequence[UOp], varying: Collection[UOp], checks: tuple[Check, ...]
    ) -> Sequence[UOp]:
        if not roots:
            return ()
        inside = dict.fromkeys(self._inside(roots, varying))
        used = *roots, *[source for node in inside for source in node.src]
        read = dict.fromkeys(each for each in used if each not in inside)
        sequences = {each: whole for each, whole in self.sequences.items() if each in read}
        captured = {each: each for each in read if not self._is_placeholder(each)}
        operands = self.carries | sequences | captured
        if type(self.device) is not tuple and any(type(each.device) is tuple for each in operands):
            raise NotImplementedError("a scan can use sharded tensors only if its carry is sharded")
        parameters = {
            each: UOp(Ops.PARAM, each.dtype, (), Param(slot, each.shape, each.device, each.axis))  # type: ignore[arg-type]
            for slot, each in enumerate(operands)
        }
        closed = UOp.sink(*roots).substitute(parameters).src
        results: Sequence[UOp] = scan_op(
            tensors.to_device(tensors.empty((self.length,), dtypes.bool), self.device),
            *operands.values(),
            body=UOp.sink(*[tensors.to_device(each, self.device) for each in closed]),
            carries=len(self.carries),
            sequences=len(sequences),
            reverse=self.reverse,
            checks=checks,
        )
        return results[1:]

    def _stack(self, y: UOp, stacks: Mapping[UOp, UOp]) -> UOp:
        """All steps' `y`. Its last moves are made once, on the whole stack."""
        shape = (self.length, *y.shape)
        if y in stacks:
            return tensors.to_device(stacks[y], y.device)
        if y.op not in _MOVES_OF_ROWS:
            return tensors.expand(y, shape)
        source = self._stack(y.src[0], stacks)
        if y.op is Ops.PERMUTE:
            return tensors.permute(source, (0, *[axis + 1 for axis in y.arg]))
        if y.op is Ops.UNFOLD:
            return tensors.unfold(source, y.arg._replace(axis=y.arg.axis + 1))
        sizes = y.shape if y.op is Ops.RESHAPE else left_pad(y.src[0].shape, len(y.shape))
        return tensors.expand(tensors.reshape(source, (self.length, *sizes)), shape)


def _before_moves(node: UOp) -> UOp:
    while node.op in _MOVES_OF_ROWS:
        node = node.src[0]
    return node
