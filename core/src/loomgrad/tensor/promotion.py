"""Casts, and the dtype in which operands meet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, TypeAlias

import numpy as np

from loomgrad.dtype import (
    DType,
    DTypeLike,
    Scalar,
    accumulator_of,
    dtypes,
    least_upper_dtype,
    least_upper_float,
    to_dtype,
)
from loomgrad.tensor.arguments import checked_device
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.host_data import check_fits
from loomgrad.tensor.joining import Joining
from loomgrad.uop.node import UOp

Operand: TypeAlias = "TensorBase | Scalar | UOp | np.generic | np.ndarray[Any, Any]"


def _result_dtype(operands: list[Any]) -> DType:
    """A Python scalar takes the dtype of a tensor of its own kind, and an int that of a float."""
    strong = [each.dtype for each in operands if isinstance(each, TensorBase)]
    dtype = strong[0] if len(strong) == 1 else least_upper_dtype(*strong) if strong else dtypes.bool
    for each in operands:
        if isinstance(each, TensorBase) or dtype.is_float:
            continue
        if isinstance(each, UOp):
            natural = dtypes.default_int if each.dtype is dtypes.index else each.dtype
        else:
            natural = dtypes.from_py(each)
        if natural.is_float or (natural.is_int and not dtype.is_int):
            dtype = least_upper_dtype(dtype, natural)
    return dtype


def _working_dtype(operands: list[Any], result: DType) -> DType:
    """float32 where a narrow `result` would round a scalar, or the integers beside one.

    Otherwise the narrow operation gives the same value, with fewer nodes to fuse.
    """
    if not result.is_narrow_float or all(isinstance(each, TensorBase) for each in operands):
        return result
    exact = all(
        each.dtype is result if isinstance(each, TensorBase | UOp) else result.convert(each) == each
        for each in operands
    )
    return result if exact else dtypes.float32


def _as_node(operand: TensorBase | UOp | Scalar, dtype: DType) -> UOp:
    if isinstance(operand, TensorBase):
        return operand._node.cast(dtype)
    if isinstance(operand, UOp):
        return operand.cast(dtype)
    check_fits(operand, dtype)
    return UOp.const(dtype, operand)


class Promotion(Joining):
    def cast(self, dtype: DTypeLike) -> Self:
        """An independent copy in `dtype`. Floats truncate to integers, and integers wrap.

        >>> Tensor([1.9, -1.9]).cast("int8").tolist()
        [1, -1]
        """
        target = to_dtype(dtype)
        checked_device(self.device, target)
        return self._derive(self._node.cast(target))

    def _as_float(self) -> Self:
        """This tensor in the dtype that float functions of it are computed in."""
        wide = accumulator_of(least_upper_float(self.dtype))
        return self if wide is self.dtype else self.cast(wide)

    def _rounded_like(self, x: TensorBase) -> Self:
        """Rounds what was computed from `x._as_float()` to the dtype of a float function of `x`."""
        dtype = least_upper_float(x.dtype)
        return self if dtype is self.dtype else self.cast(dtype)

    def _promote(self, *operands: Operand) -> list[UOp]:
        """The operands as nodes of their common dtype."""
        given = [self._as_operand(each) for each in operands]
        dtype = _result_dtype(given)
        return [_as_node(each, dtype) for each in given]

    def _apply(
        self,
        function: Callable[..., UOp],
        *others: Operand,
        reverse: bool = False,
        to_float: bool = False,
    ) -> Self:
        """`function` of the nodes of this tensor and `others`. A float result is rounded once."""
        given = [self, *map(self._as_operand, others)]
        if not to_float and all(
            isinstance(each, TensorBase) and each.dtype is self.dtype for each in given
        ):
            dtype = working = self.dtype
        else:
            dtype = least_upper_float(_result_dtype(given)) if to_float else _result_dtype(given)
            working = _working_dtype(given, dtype)
        nodes = [_as_node(each, working) for each in given]
        node = function(*(nodes[::-1] if reverse else nodes))
        return self._derive(node.cast(dtype) if node.dtype is working else node, *others)

    def _as_floats(self, *others: Operand) -> tuple[list[Self], DType]:
        """`_as_float` for several operands, and the dtype that their result is rounded to."""
        given = [self, *map(self._as_operand, others)]
        dtype = least_upper_float(_result_dtype(given))
        wide = accumulator_of(dtype)
        nodes = [
            each._node if isinstance(each, TensorBase) else UOp.const(wide, 0).ufix(each)
            for each in given
        ]
        return [self._derive(node.cast(wide), *given) for node in nodes], dtype

    def _as_operand(self, x: object) -> TensorBase | UOp | Scalar:
        if isinstance(x, np.generic):
            return x.item()  # type: ignore[no-any-return]
        return x if isinstance(x, TensorBase | int | float | UOp) else type(self)(x, self.device)
