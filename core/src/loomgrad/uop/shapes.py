"""Arithmetic on shapes, whose sizes may be symbolic, and the shape of each op's result."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from loomgrad.dtype import DType, dtypes
from loomgrad.uop.args import (
    Along,
    Named,
    Padding,
    Shape,
    Shuffle,
    Size,
    Slice,
    Span,
    SymbolicNumber,
    Window,
)
from loomgrad.uop.opcodes import ELEMENTWISE, SIZED, Ops
from loomgrad.uop.scalar import MEANINGS

if TYPE_CHECKING:
    from loomgrad.uop.graph import UOp

Sources: TypeAlias = "tuple[UOp, ...]"


class Symbols:
    """What the shape rules ask of a `ShapeEnv`, which is written with them."""

    def are_equal(self, a: Size, b: Size) -> bool:
        raise NotImplementedError

    def fixed(self, node: Any) -> Any:
        raise NotImplementedError

    def dimension(self, size: UOp) -> Size:
        raise NotImplementedError

    def resolved(self, size: Size) -> Size:
        raise NotImplementedError


open_envs: set[Symbols] = set()
"""Empty, unless a graph is being built on sizes that have been made symbolic."""


def env_of(size: Size) -> Symbols | None:
    """The environment of the symbols in `size`, if it has any."""
    return None if isinstance(size, int) else size.derived(_env)


def _env(node: UOp) -> Symbols | None:
    if node.op is Ops.BIND:
        return node.tag if isinstance(node.tag, Symbols) else None
    return next(filter(None, map(env_of, node.src)), None)


def same_size(a: Size, b: Size) -> bool:
    """Sizes of different forms are the same if their values are, which is then guarded."""
    return a == b or ((env := env_of(a) or env_of(b)) is not None and env.are_equal(a, b))


def with_nodes(arg: Any) -> Any:
    """A shape, or the `arg` of a SIZED op, with a node for each symbolic number."""
    return (
        _map_numbers(arg, lambda number: tidy(number.as_node(dtypes.index))) if open_envs else arg
    )


def with_values(arg: Any) -> Any:
    """Any other `arg`, with the value of each."""
    return _map_numbers(arg, lambda number: number.fixed())


def _map_numbers(arg: Any, change: Callable[[SymbolicNumber], Any]) -> Any:
    if isinstance(arg, tuple):
        return tuple.__new__(type(arg), [_map_numbers(part, change) for part in arg])
    return change(arg) if isinstance(arg, SymbolicNumber) else arg


def as_dimensions(shape: Shape) -> Shape:
    return tuple(env.dimension(x) if (env := env_of(x)) else x for x in shape)  # type: ignore[arg-type]


def tidy(size: Size) -> Size:
    """`size` in its one canonical form, so that equal sizes compare equal."""
    if isinstance(size, int):
        return size
    simple = size.simplify()
    return int(simple.arg) if simple.op is Ops.CONST else simple


def upper(size: Size) -> int:
    """The largest value that `size` can have."""
    return size if isinstance(size, int) else int(size.vmax)


def lower(size: Size) -> int:
    """The smallest value that `size` can have."""
    return size if isinstance(size, int) else int(size.vmin)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return tidy(total)


def capacity(shape: Iterable[Size]) -> int:
    """The number of elements, with symbolic sizes at their largest."""
    return math.prod(map(upper, shape))


def size_hint(size: Size) -> int:
    """A typical value of `size`, to tune for. Nothing may be right only for that value."""
    if isinstance(size, int):
        return size
    hint = size.derived(_hinted_value)
    return upper(size) if hint is None else min(max(hint, lower(size), 2), upper(size))


def _hinted_value(node: UOp) -> int | None:
    if node.op is Ops.DEFINE_VAR:
        return node.arg.hint  # type: ignore[no-any-return]
    hints = [source.derived(_hinted_value) for source in node.src]
    if node.op not in MEANINGS or hints.count(None) == len(hints):
        return hints[0] if node.op is Ops.BIND else None
    pairs = zip(hints, node.src, strict=True)
    return int(MEANINGS[node.op](*[each.vmax if hint is None else hint for hint, each in pairs]))


def count_hint(shape: Iterable[Size]) -> int:
    """A typical number of elements."""
    return math.prod(map(size_hint, shape))


def next_power_of_two(at_least: float) -> int:
    return 1 << max(int(-(-at_least // 1)) - 1, 0).bit_length()


@overload
def ceil_div(size: int, divisor: int) -> int: ...
@overload
def ceil_div(size: Size, divisor: int) -> Size: ...
def ceil_div(size: Size, divisor: int) -> Size:
    padded = size + (divisor - 1)
    return padded // divisor if isinstance(padded, int) else tidy(padded.floordiv(divisor))


def broadcast(*shapes: Shape) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if not shape or (len(shape) == len(result) and shape == result):
            continue
        if not result:
            result = tuple(shape)
            continue
        rank = max(len(shape), len(result))
        pairs = list(zip(left_pad(result, rank), left_pad(shape, rank), strict=True))
        if not all(1 in (a, b) or same_size(a, b) for a, b in pairs):
            raise ValueError(f"cannot broadcast shapes {' and '.join(map(_shown, shapes))}")
        result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def _shown(shape: Shape) -> str:
    return str(tuple(env.fixed(size) if (env := env_of(size)) else size for size in shape))


def left_pad(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def margins_of(node: UOp) -> Iterator[Size]:
    """What must not be negative for `node` to stay inside its source."""
    yield from node.shape
    if node.op is Ops.PAD:
        yield from (side for padding in node.arg for side in (padding.before, padding.after))
    elif node.op is Ops.SHRINK:
        for (start, size, step), whole in zip(node.arg, node.src[0].shape, strict=True):
            last = start + (size - 1) * step
            yield from (start, whole - 1 - last) if step > 0 else (last, whole - 1 - start)


def map_sizes(arg: Any, change: Callable[[Size], Size]) -> Any:
    """A shape, or the `arg` of a SIZED op, with `change` applied to each symbolic size."""
    if isinstance(arg, int):
        return arg
    if not isinstance(arg, tuple):
        return change(arg)
    parts = [map_sizes(part, change) for part in arg]
    return tuple(parts) if type(arg) is tuple else type(arg)(*parts)


def sizes_in(node: UOp) -> list[UOp]:
    """The symbolic sizes in a node's `arg`."""
    found: list[Any] = []
    if node.op in SIZED or node.op is Ops.PARAM:
        map_sizes(node.shape if node.op is Ops.PARAM else node.arg, found.append)  # type: ignore[arg-type]
    return found


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _of_all_sources(src: Sources, _: object) -> Shape:
    shape: Shape = ()
    for source in src:
        if source.shape and source.shape != shape:
            shape = broadcast(shape, source.shape) if shape else source.shape
    return shape


def _of_first_source(src: Sources, _: object) -> Shape:
    return src[0].shape


def _given(_: Sources, shape: Shape) -> Shape:
    return shape


def _in_record(_: Sources, record: Any) -> Shape:
    return tuple(record.shape)


def _permuted(src: Sources, order: tuple[int, ...]) -> Shape:
    return tuple(src[0].shape[axis] for axis in order)


def _sliced(_: Sources, slices: tuple[Slice, ...]) -> Shape:
    return tuple(part.size for part in slices)


def _padded(src: Sources, paddings: tuple[Padding, ...]) -> Shape:
    return tuple(
        tidy(pad.before + pad.after + (size + (size - 1) * pad.between if size != 0 else 0))
        for size, pad in zip(src[0].shape, paddings, strict=True)
    )


def _unfolded(src: Sources, window: Window) -> Shape:
    slack = src[0].shape[window.axis] - ((window.size - 1) * window.dilation + 1)
    return (*with_size(src[0].shape, window.axis, ceil_div(slack + 1, window.step)), window.size)


def _reduced(src: Sources, along: Along) -> Shape:
    return tuple(1 if axis in along.axes else size for axis, size in enumerate(src[0].shape))


def _named(src: Sources, call: Named) -> Shape:
    return tuple(call.operation.types(*src, **call.keywords)[0][0])


def call_under(result: UOp) -> UOp:
    """The NAMED node of a RESULT, or of its first result's moves."""
    while result.op is not Ops.NAMED:
        result = result.src[0]
    return result


def result_types(call: UOp) -> list[tuple[Shape, DType]]:
    if (found := call.facts.get(result_types)) is None:
        found = call.facts[result_types] = [
            *call.arg.operation.types(*call.src, **call.arg.keywords)
        ]
    return found


def _gathered(src: Sources, _: object) -> Shape:
    return _of_all_sources(src[1:], None) + src[0].shape[len(src) - 1 :]


def _loaded(src: Sources, span: Span | None) -> Shape:
    return (span.lanes,) if span else _of_all_sources(src[1:], None)


def _shuffled(_: Sources, shuffle: Shuffle) -> Shape:
    return (len(shuffle.picks),) if len(shuffle.picks) > 1 else ()


SHAPE_RULES: dict[Ops, Callable[[Sources, Any], Shape]] = {
    **dict.fromkeys(ELEMENTWISE, _of_all_sources),
    **dict.fromkeys((Ops.IOTA, Ops.EMPTY, Ops.RESHAPE, Ops.EXPAND), _given),
    **dict.fromkeys((Ops.PARAM, Ops.CALL, Ops.INTRINSIC), _in_record),
    **dict.fromkeys(
        (Ops.SCAN, Ops.SCATTER, Ops.UPDATE, Ops.COPY, Ops.CONTIGUOUS, Ops.DETACH), _of_first_source
    ),
    **dict.fromkeys(
        (Ops.BUFFER, Ops.SPLIT, Ops.CHECK, Ops.CUSTOM_GRADIENT, Ops.SUBGROUP_XOR), _of_first_source
    ),
    Ops.PERMUTE: _permuted,
    Ops.SHRINK: _sliced,
    Ops.PAD: _padded,
    Ops.UNFOLD: _unfolded,
    Ops.REDUCE_AXIS: _reduced,
    Ops.NAMED: _named,
    Ops.RESULT: lambda src, number: tuple(result_types(call_under(src[0]))[number][0]),
    Ops.GATHER: _gathered,
    Ops.CUSTOM: lambda src, kernel: src[kernel.result].shape,
    Ops.LOAD: _loaded,
    Ops.SHUFFLE: _shuffled,
    Ops.MMA: lambda src, _: src[2].shape,
    Ops.LOAD_MATRICES: lambda _, matrices: (2 * matrices.blocks,),
}
