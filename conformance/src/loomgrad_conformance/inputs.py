"""Seeded input data. An input is a shape, or a function of a generator and the case's dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from loomgrad import Tensor
from loomgrad.backend import DType, dtypes
from loomgrad_conformance import journal
from loomgrad_conformance.reference.tape import Values

Random: TypeAlias = np.random.Generator
Maker: TypeAlias = Callable[[Random, DType], Values]
Input: TypeAlias = tuple[int, ...] | Maker


def feed(values: Values) -> Tensor:
    """A tensor of `values`, which a failure will list among the case's inputs."""
    journal.note_input(values)
    return Tensor(values)


def draw(given: Input, random: Random, dtype: DType) -> Values:
    return (normal(*given) if isinstance(given, tuple) else given)(random, dtype)


def normal(*shape: int, mean: float = 0.0, deviation: float = 1.0) -> Maker:
    """For integer dtypes, small integers of both signs, which wrap if the dtype is unsigned."""

    def make(random: Random, dtype: DType) -> Values:
        if dtype.is_float:
            return np.asarray(random.normal(mean, deviation, shape)).astype(dtype.numpy)
        low, high = (-9, 10) if dtype.is_int else (0, 2)
        return np.asarray(random.integers(low, high, shape)).astype(dtype.numpy)

    return make


def weights(*shape: int, terms: int) -> Maker:
    """Scaled so that a sum of `terms` products with normal values is normal."""
    return normal(*shape, deviation=1 / math.sqrt(terms))


def uniform(*shape: int, low: float, high: float) -> Maker:
    return lambda random, dtype: np.asarray(random.uniform(low, high, shape)).astype(dtype.numpy)


def whole(*shape: int, low: int = -4, high: int = 5) -> Maker:
    """Whole numbers in the case's dtype: they tie, and their sums are exact."""
    return lambda random, dtype: np.asarray(random.integers(low, high, shape)).astype(dtype.numpy)


def indices(*shape: int, below: int, low: int = 0) -> Maker:
    return lambda random, _: whole(*shape, low=low, high=below)(random, dtypes.int32)


def flags(*shape: int) -> Maker:
    return lambda random, _: normal(*shape)(random, dtypes.bool)


def listed(values: Sequence[float], *shape: int) -> Maker:
    return lambda _, dtype: np.array(values).astype(dtype.numpy).reshape(shape or -1)


def spiked(*shape: int, value: float, count: int) -> Maker:
    """Normal floats, of which `count` are replaced by `value`."""

    def make(random: Random, dtype: DType) -> Values:
        values = normal(*shape)(random, dtype)
        values.flat[random.choice(values.size, count, replace=False)] = value
        return values

    return make


def edges(*shape: int) -> Maker:
    """The dtype's awkward values, in an array of shape (-1,) or the one given."""

    def make(_: Random, dtype: DType) -> Values:
        values: list[float] = [0, 1]
        if dtype.is_float:
            values += [-0.0, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 2, -3, 1 / 64, 20, -20, 100, -100]
            values += [math.inf, -math.inf, math.nan]
        elif dtype.is_int:
            values += [2, 3, 7, 100, dtype.max // 2 + 1, dtype.max - 1, dtype.max]
            values += [-1, -2, -7, dtype.min + 1, dtype.min] * (dtype.kind == "signed")
        return np.array(values, dtype.numpy).reshape(shape or -1)

    return make
