"""New tensors, on one device or sharded over several."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from loomgrad.dtype import DTypeLike, Scalar, accumulator_of, check_fits, dtypes, to_dtype
from loomgrad.tensor.arguments import DeviceLike, as_size, as_tuple, checked_device
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.storage.disk import DiskStorage, disk_path
from loomgrad.tensor.tracing import exceeds
from loomgrad.uop import tensors
from loomgrad.uop.args import Shape, Size
from loomgrad.uop.graph import UOp

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


def as_shape(sizes: tuple[Any, ...]) -> Shape:
    shape = tuple(map(as_size, as_tuple(sizes[0], sizes[1:]) if sizes else ()))
    if any(exceeds(0, size) for size in shape):
        raise ValueError(f"shape {shape} has a negative size")
    return shape


def fixed_shape(sizes: Any) -> tuple[int, ...]:
    shape = as_tuple(sizes)
    if not all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in shape):
        raise ValueError(f"a shape over existing memory needs whole numbers, not {shape}")
    return tuple(map(int, shape))


class Creation(TensorBase):
    @classmethod
    def _create(
        cls: type[Tensor], node: UOp, device: DeviceLike = None, requires_grad: bool | None = None
    ) -> Tensor:
        tensor = cls._of(tensors.to_device(node, checked_device(device, node.dtype)))
        return tensor if requires_grad is None else tensor.requires_grad_(requires_grad)

    @classmethod
    def empty(
        cls: type[Tensor],
        *shape: Any,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
        **kw: Any,
    ) -> Tensor:
        """A tensor whose elements are unspecified. On `DISK:<path>` they are the file's.

        >>> Tensor.empty(2, 3).shape
        (2, 3)
        """
        kind = to_dtype(dtype or dtypes.default_float)
        if kind.is_complex:
            sizes = *as_shape(shape), 2
            return cls.empty(sizes, device=device, dtype=kind.part, **kw)._into_complex()
        if (path := disk_path(device)) is not None:
            return cls._at(DiskStorage.empty(path, fixed_shape(as_shape(shape)), kind))
        return cls._create(tensors.empty(as_shape(shape), kind), device, **kw)

    @classmethod
    def full(
        cls: type[Tensor],
        shape: Any,
        fill_value: Scalar | complex | UOp,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
        buffer: bool = True,
    ) -> Tensor:
        """A tensor with `fill_value`, a scalar or a bound variable, everywhere.

        >>> Tensor.full((2,), 7).tolist()
        [7, 7]
        """
        if isinstance(fill_value, UOp):
            value = cls(fill_value, device, dtype)._node
        else:
            kind = to_dtype(dtype or dtypes.from_py(fill_value))
            if kind.is_complex or isinstance(fill_value, complex):
                filled = cls(fill_value, device, kind).expand(as_shape((shape,))).clone()
                return filled.requires_grad_(requires_grad)
            check_fits(fill_value, kind)
            value = tensors.full((), fill_value, kind, checked_device(device, kind))
        return cls._create(tensors.expand(value, as_shape((shape,))), device, requires_grad)

    @classmethod
    def zeros(cls: type[Tensor], *shape: Any, **kw: Any) -> Tensor:
        """A tensor of zeros.

        >>> Tensor.zeros(2).tolist()
        [0.0, 0.0]
        """
        return cls.full(as_shape(shape), 0.0, **kw)

    @classmethod
    def ones(cls: type[Tensor], *shape: Any, **kw: Any) -> Tensor:
        """A tensor of ones.

        >>> Tensor.ones(2, dtype="int8").tolist()
        [1, 1]
        """
        return cls.full(as_shape(shape), 1.0, **kw)

    @classmethod
    def arange(
        cls: type[Tensor],
        start: Scalar | UOp,
        stop: Scalar | UOp | None = None,
        step: Scalar = 1,
        dtype: DTypeLike | None = None,
        **kw: Any,
    ) -> Tensor:
        """The values from `start`, `step` apart, that come before `stop`.

        >>> Tensor.arange(1, 8, 3).tolist()
        [1, 4, 7]
        """
        if stop is None:
            start, stop = 0, start
        if step == 0:
            raise ValueError("arange's step cannot be 0")
        numbers = [each for each in (start, stop, step) if not isinstance(each, UOp)]
        natural = dtypes.from_py([0, *numbers])
        kind = to_dtype(dtype or natural)
        count: Size
        if isinstance(start, UOp) or isinstance(stop, UOp):
            count = as_size((stop - start + (step - 1)) // step)
        else:
            count = max(
                0,
                math.ceil((stop - start) / step)
                if natural.is_float
                else -math.floor((start - stop) // step),
            )
            ends = (start, start + (count - 1) * step) if count else ()
            if kind.is_int and not all(kind.min <= end <= kind.max for end in ends):
                raise ValueError(f"arange from {start} to {stop} overflows {kind.name}")
        wide = accumulator_of(kind if kind.is_float or not natural.is_float else natural)
        first = start.cast(wide) if isinstance(start, UOp) else start
        return cls._create((tensors.iota(count).cast(wide) * step + first).cast(kind), **kw)

    @classmethod
    def linspace(
        cls: type[Tensor],
        start: float,
        stop: float,
        steps: int,
        dtype: DTypeLike | None = None,
        **kw: Any,
    ) -> Tensor:
        """`steps` evenly spaced values, from exactly `start` to exactly `stop`.

        >>> Tensor.linspace(0, 1, 3).tolist()
        [0.0, 0.5, 1.0]
        """
        kind = to_dtype(dtype or dtypes.default_float)
        if steps < 0 or kind is dtypes.bool:
            raise ValueError(f"linspace cannot give {steps} values of {kind.name}")
        at, wide = tensors.iota(steps), max(kind, dtypes.float32)
        step = (stop - start) / max(steps - 1, 1)
        upwards, downwards = at.cast(wide) * step + start, stop - (steps - 1 - at).cast(wide) * step
        return cls._create((at * 2 < steps).where(upwards, downwards).cast(kind), **kw)

    @classmethod
    def eye(
        cls: type[Tensor], n: int, m: int | None = None, dtype: DTypeLike | None = None, **kw: Any
    ) -> Tensor:
        """A matrix of `n` rows and `m` or `n` columns, with ones on its diagonal.

        >>> Tensor.eye(2).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
        """
        shape = as_shape((n, n if m is None else m))
        diagonal = tensors.positions(shape, 0).eq(tensors.positions(shape, 1))
        if (kind := to_dtype(dtype or dtypes.default_float)).is_complex:
            ones = cls._create(diagonal, kw.get("device")).cast(kind)
            return ones.requires_grad_(kw.get("requires_grad"))
        return cls._create(diagonal.cast(kind), **kw)

    def _like(self: Tensor, kw: dict[str, Any]) -> dict[str, Any]:
        """The creation options of this tensor, overridden by those of `kw` that are not None."""
        given = {key: value for key, value in kw.items() if value is not None}
        return {"device": self.device, "dtype": self.dtype} | given

    def _split_alike(self: Tensor, new: Tensor) -> Tensor:
        """A new tensor of this one's shape, split as this one is if they share their devices."""
        if type(self.device) is not tuple or new.device != self.device:
            return new
        return new.detach().shard_like(self).requires_grad_(new.requires_grad)

    def full_like(self: Tensor, fill_value: Scalar, **kw: Any) -> Tensor:
        """`full`, with this tensor's shape, dtype and device.

        >>> Tensor([1, 2]).full_like(7).tolist()
        [7, 7]
        """
        return self._split_alike(self.full(self.shape, fill_value, **self._like(kw)))

    def zeros_like(self: Tensor, **kw: Any) -> Tensor:
        """`zeros`, with this tensor's shape, dtype and device.

        >>> Tensor([1, 2]).zeros_like().tolist()
        [0, 0]
        """
        return self.full_like(0, **kw)

    def ones_like(self: Tensor, **kw: Any) -> Tensor:
        """`ones`, with this tensor's shape, dtype and device.

        >>> Tensor([1, 2]).ones_like().tolist()
        [1, 1]
        """
        return self.full_like(1, **kw)

    def empty_like(self: Tensor, **kw: Any) -> Tensor:
        """`empty`, with this tensor's shape, dtype and device.

        >>> Tensor([1, 2]).empty_like().dtype
        dtypes.int
        """
        return self._split_alike(self.empty(self.shape, **self._like(kw)))

    def const_like(self: Tensor, b: Scalar) -> Tensor:
        """`full_like`, as a constant that never gets a gradient.

        >>> Tensor([1.0, 2.0]).const_like(7).tolist()
        [7.0, 7.0]
        """
        return self.full_like(b, requires_grad=False)

    def shard(self: Tensor, devices: Sequence[str], axis: int | None = None) -> Tensor:
        """A copy on `devices`, each with an equal share of `axis`, or with None all of it.

        >>> x = Tensor([[1, 2], [3, 4]]).shard(("CPU:0", "CPU:1"), axis=0)
        >>> x.device, x.uop.axis, x.sum(0).uop.axis, x.sum(0).tolist()
        (('CPU', 'CPU:1'), 0, None, [4, 6])
        """
        names = checked_device(devices, self.dtype)
        if axis is not None:
            if not self.ndim:
                raise IndexError(f"a 0-d tensor has no axis {axis} to split")
            axis, count = self._axis(axis), 1 if isinstance(names, str) else len(names)
            if not isinstance(size := self.shape[axis], int) or size % count:
                raise RuntimeError(
                    f"axis {axis} of shape {self.shape} cannot be split evenly over {count} devices"
                )
        # A file is read onto one device, which hands out the shares.
        source = self.to(names if isinstance(names, str) else names[0]) if self._on_disk else self
        whole = tensors.to_device(source._node, names)
        return source._derive(tensors.split(whole, None if 0 in self.shape else axis))

    def shard_(self: Tensor, devices: Sequence[str], axis: int | None = None) -> Tensor:
        """Makes this object, and its gradient, sharded.

        >>> Tensor([1, 2]).shard_(("CPU:0", "CPU:1")).device
        ('CPU', 'CPU:1')
        """
        sharded = (self.detach() if self._impl.flags.is_leaf else self).shard(devices, axis)
        if self.grad is not None:
            self.grad = self.grad.shard(devices, axis)
        return self.replace(sharded)

    def shard_like(self: Tensor, y: TensorBase) -> Tensor:
        """A copy on the device or devices of `y`, split as `y` is.

        >>> y = Tensor([1, 2]).shard(("CPU:0", "CPU:1"), axis=0)
        >>> Tensor([3, 4]).shard_like(y).uop.axis
        0
        """
        if isinstance(y.device, str):
            return self.to(y.device)
        return self.shard(y.device, y._impl.read().axis)
