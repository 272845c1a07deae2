"""Sequences and optionals."""

import numpy as np

from loomgrad import Tensor
from loomgrad_onnx.operators.control import Body, joined
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import Array, Value, take, to_tensor


@implements("SequenceEmpty")
def empty(*, dtype: int = 1) -> list[Tensor]:
    return []


@implements("SequenceConstruct")
def construct(*items: Tensor) -> list[Tensor]:
    return list(items)


@implements("SequenceLength")
def length(items: list[Tensor]) -> Array:
    return np.array(len(items), np.int64)


@implements("SequenceAt")
def item_at(items: list[Tensor], position: int) -> Tensor:
    return items[position]


@implements("SequenceInsert")
def insert(items: list[Tensor], item: Tensor, position: int | None = None) -> list[Tensor]:
    position = len(items) if position is None else position
    if abs(position) > len(items):
        raise IndexError(f"position {position} is outside a sequence of {len(items)}")
    return [*items[:position], item, *items[position:]]


@implements("SequenceErase")
def erase(items: list[Tensor], position: int = -1) -> list[Tensor]:
    rest = list(items)
    del rest[position]
    return rest


@implements("SequenceMap")
def map_items(items: list[Tensor], *others: Value, body: Body) -> tuple[list[Tensor], ...]:
    columns = [each if isinstance(each, list) else [each] * len(items) for each in others]
    results = [body.run(*row) for row in zip(items, *columns, strict=True)]
    return tuple([to_tensor(row[at]) for row in results] for at in range(len(body.outputs)))


@implements("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if split is not None:
        return list(x.split(split.tolist(), axis))
    return [take(x, axis, slice(at, at + 1) if keepdims else at) for at in range(x.shape[axis])]


@implements("ConcatFromSequence")
def concat_from_sequence(items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return joined(items, axis, bool(new_axis))


@implements("Optional")
def optional(x: Value = None, *, type: object = None) -> Value:
    return x


@implements("OptionalHasElement")
def has_element(x: Value = None) -> Array:
    return np.array(x is not None)


@implements("OptionalGetElement")
def get_element(x: Value) -> Value:
    if x is None:
        raise ValueError("the optional is empty")
    return x
