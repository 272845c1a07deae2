"""Tensors on several devices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from loomgrad.tensor.arguments import checked_device
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.gradients import Gradients
from loomgrad.uop import tensors


class Sharding(Gradients):
    def shard(self, devices: Sequence[str], axis: int | None = None) -> Self:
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

    def shard_(self, devices: Sequence[str], axis: int | None = None) -> Self:
        """Makes this object, and its gradient, sharded.

        >>> Tensor([1, 2]).shard_(("CPU:0", "CPU:1")).device
        ('CPU', 'CPU:1')
        """
        sharded = (self.detach() if self._place.flags.is_leaf else self).shard(devices, axis)
        if self.grad is not None:
            self.grad = self.grad.shard(devices, axis)
        return self.replace(sharded)

    def shard_like(self, y: TensorBase) -> Self:
        """A copy on the device or devices of `y`, split as `y` is.

        >>> y = Tensor([1, 2]).shard(("CPU:0", "CPU:1"), axis=0)
        >>> Tensor([3, 4]).shard_like(y).uop.axis
        0
        """
        if isinstance(y.device, str):
            return self.to(y.device)
        return self.shard(y.device, y._place.read().axis)
