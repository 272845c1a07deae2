"""Weights of which each process holds only a part, as in fully sharded training."""

from __future__ import annotations

import abc
import copy
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from loomgrad.errors import MismatchError
from loomgrad.tensor import Tensor
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.storage.versions import (
    Storage,
    StorageOrView,
    StorageVersion,
    View,
    clock,
    new_version,
)
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp


class Partition(abc.ABC):
    """How a tensor of `shape` is divided among processes. A part's padding is zeros."""

    shape: tuple[int, ...]

    @abc.abstractmethod
    def cut(self, whole: Tensor, device: str) -> Tensor:
        """This process's part, on `device`."""

    @abc.abstractmethod
    def gather(self, part: Tensor) -> Tensor:
        """The whole, lazily. It passes its gradient on to the part."""

    @abc.abstractmethod
    def from_all(self, x: Tensor) -> Tensor:
        """A vector of each process's scalar `x`."""

    @abc.abstractmethod
    def end_backward(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Called once by each `backward`, with the gradient of each leaf that it reached."""


def partition_(weight: Tensor, partition: Partition, part: Tensor) -> None:
    """Has `weight`, and the tied views that `get_parameters` left out for it, keep only `part`."""
    old = weight._impl
    part.requires_grad, part._partition = weight.requires_grad, partition
    moves = {weight: tensors.empty(old.shape, weight.dtype)}
    for tied in [each for reference in old.storage.ties if (each := reference()) is not None]:
        impl = tied._impl
        while impl is not old and isinstance(impl, View):
            impl = impl.parent
        if impl is old:
            moves[tied] = tensors.view_of(moves[weight], tied._impl.region, old.region)
    outline = _Outline(new_version(weight.dtype, old.shape, weight.device))
    for tensor, region in moves.items():
        is_detached = tensor._impl.is_detached > old.is_detached
        vars(tensor).pop("_impl").owner = tensor._grad = None
        tensor.__class__ = Partitioned
        view = None if tensor is weight else View(outline, region, is_detached)
        vars(tensor).update(_part=part, _outline=outline, _tie=view)
    old.storage.note_rearranged()


def part_of(tensor: Tensor) -> Tensor:
    """This process's part of a partitioned weight. A tied view, or any other, is its own."""
    return tensor._part if isinstance(tensor, Partitioned) and tensor._tie is None else tensor


def partition_of(tensor: Tensor) -> Partition | None:
    """That of a partitioned weight, of its part, or of an optimizer's state for that part."""
    return tensor._layout if isinstance(tensor, Partitioned) else tensor._partition


def over_processes(
    combine: Callable[[Tensor], Tensor], scalars: Mapping[Tensor, Tensor]
) -> list[Tensor]:
    """The scalars of whole weights, and one that combines those of all processes' parts."""
    whole = [scalar for weight, scalar in scalars.items() if weight._partition is None]
    if (partition := next(filter(None, (each._partition for each in scalars)), None)) is None:
        return whole
    first, *others = [scalar for weight, scalar in scalars.items() if weight._partition]
    return [*whole, combine(partition.from_all(combine(first.stack(*others))))]


class _Outline(Storage):
    """A partitioned weight's shape, dtype, device and flags, with no value."""

    __slots__ = ()

    def read(self) -> NoReturn:
        raise MismatchError("this cannot take a sharded weight: give it `get_parameters(weight)`")


class _Gathered(Storage):
    """One reading of a partitioned weight."""

    __slots__ = ()

    def write(self, region: UOp, value: UOp) -> NoReturn:
        raise MismatchError("cannot write to a view of a sharded weight: assign to all of it")


class Partitioned(Tensor):
    """It has the whole shape, and gathers its value at each use. Optimizers train its part."""

    _part: Tensor
    _outline: _Outline
    _tie: View | None
    """If it is a tied view, which one."""

    def __new__(cls, *args: Any, **options: Any) -> Any:  # what is made from it is an ordinary one
        return Tensor(*args, **options)

    @classmethod
    def _at(cls, impl: StorageOrView) -> Any:
        return Tensor._at(impl)

    @property
    def _impl(self) -> StorageOrView:  # type: ignore[override]
        outline, tie, part = self._outline, self._tie, self._part
        if (outline.dtype, outline.version.device) != (part.dtype, part.device):
            outline.version = new_version(part.dtype, outline.shape, part.device)
        outline.flags = part._impl.flags
        if tie is not None and not tie.detached:
            tie.flags = outline.flags
        return tie or outline

    @property
    def _layout(self) -> Partition:
        assert self._part._partition is not None
        return self._part._partition

    def _viewed(self, whole: Tensor) -> UOp:
        if self._tie is None:
            return whole._node
        value = tensors.view_of(whole._node, self._tie.region)
        return tensors.detach(value) if self._tie.detached else value

    def _use(self) -> StorageOrView:
        version = StorageVersion.of(self._viewed(self._layout.gather(self._part)))
        storage = _Gathered(version, self.requires_grad)
        version.keeps_history = True
        return storage

    def _read(self) -> Any:
        return self.detach()._read()

    def realize(self, *lst: TensorBase, do_update_stats: bool = True) -> Tensor:
        self._part.realize(*[each if each._part is None else each._part for each in lst])
        return self

    def _write(self, value: UOp, source: object) -> None:
        value = tensors.to_device(tensors.expand(tensors.detach(value), self.shape), self.device)
        if self._tie is not None:
            whole = self._layout.gather(self._part.detach())._node
            region = tensors.view_of(tensors.empty(whole.shape, whole.dtype), self._tie.region)
            value = tensors.update(whole, region, value)
        self._part.assign(self._layout.cut(self._of(value), self.device)).realize()

    def _move_in(self, value: Tensor) -> None:
        self.assign(value)

    def replace(self, x: TensorBase, allow_shape_mismatch: bool = False) -> Tensor:
        if x.shape != self.shape or self._tie is not None or not isinstance(x.device, str):
            raise MismatchError(
                "a sharded weight can be replaced only by a tensor of its shape, on one device,"
                " and a tied view of one cannot"
            )
        assert isinstance(x, Tensor)
        self._part.replace(self._layout.cut(x.detach(), x.device).requires_grad_(None).realize())
        return self

    @property
    def requires_grad(self) -> bool | None:
        return self._impl.flags.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool | None) -> None:
        self._part.requires_grad = value

    @property
    def grad(self) -> Any:
        """The whole gradient, which is gathered when it is used."""
        part = self._part.grad
        return None if part is None else self._of(self._viewed(self._layout.gather(part)), False)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None and self._tie is not None:
            raise MismatchError("cannot set the gradient of a tied view of a sharded weight")
        self._part.grad = None if value is None else self._layout.cut(value, self.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> Partitioned:
        twin, tie = object.__new__(Partitioned), self._tie
        blank = new_version(self.dtype, self._outline.shape, self.device)
        twin._outline = memo.setdefault(id(self._outline), _Outline(blank))
        twin._tie = tie and View(twin._outline, tie.region, tie.detached)
        twin._part, twin._born = copy.deepcopy(self._part, memo), next(clock)
        return twin

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sharded weight cannot be pickled: save a checkpoint")
