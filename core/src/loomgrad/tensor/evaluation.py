"""Computing, reading and writing tensors."""

from __future__ import annotations

import weakref
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from loomgrad.device import Device, engine_lock
from loomgrad.dtype import dtypes, least_upper_dtype, unsigned_of
from loomgrad.engine.checks import raise_if_failed
from loomgrad.engine.lineage import note_stepped, release_loss
from loomgrad.engine.realize import realize, version_to_realize
from loomgrad.engine.sharing import wait_for
from loomgrad.engine.storage import Cell, Flags, Place, Version, View
from loomgrad.errors import MismatchError
from loomgrad.schedule.prepare import holder
from loomgrad.tensor.arguments import DeviceLike, checked_device
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.cells import loaded_cell, stored_cell
from loomgrad.tensor.disk import DiskCell, disk_path
from loomgrad.tensor.file_arrays import FileArray
from loomgrad.tensor.host_data import check_fits
from loomgrad.tensor.strides import overlaps
from loomgrad.tensor.tracing import active_trace, refuse_while_recording
from loomgrad.uop import tensors
from loomgrad.uop.args import Devices
from loomgrad.uop.node import UOp
from loomgrad.uop.shapes import broadcast


def _canonical(device: DeviceLike) -> Devices:
    if device is None or isinstance(device, str):
        return Device.canonicalize(device)
    return checked_device(device, dtypes.bool)


class Evaluation(TensorBase):
    def realize(self, *lst: TensorBase, do_update_stats: bool = True) -> Self:
        """Computes this tensor and the others together, and returns this one.

        >>> (Tensor([1, 2]) * 2).realize().schedule()
        []
        """
        versions = []
        for tensor in (self,) + lst:
            if type((place := tensor._use()).cell) is not DiskCell:
                versions.append(version_to_realize(place))
        if active_trace.get() is None:
            realize(versions)
        else:  # a recording runs as a whole, once it is complete
            for version in versions:
                version.wants_buffer = True
        return self

    def _bring_along(self, *companions: Cell | Version) -> None:
        """Has these computed whenever this tensor's value is, if anything still needs them."""
        self._use().read().companions = tuple(map(weakref.ref, companions))

    def _read(self) -> npt.NDArray[Any]:
        """A copy of the elements, in their own dtype."""
        refuse_while_recording("read a tensor's value")
        shape, place = self._static_shape("read"), self._place
        if isinstance(place.cell, DiskCell):
            return place.cell.view(place.region).read()
        with engine_lock:
            version = version_to_realize(place)
            realize([version])
            if version is place.cell.version and holder(place.region) is not place.cell.region:
                realize([version := Version.of(tensors.detach(place.read()))])
            assert version.buffer is not None
            raise_if_failed(version)
            return version.buffer.to_array(shape, self.dtype.numpy)

    def _file_array(self) -> FileArray:
        """Where the elements of a tensor on disk are."""
        refuse_while_recording("read a tensor's value")
        self._static_shape("read")
        cell = self._place.cell
        assert isinstance(cell, DiskCell)
        return cell.view(self._place.region)

    @property
    def _on_disk(self) -> bool:
        return type(self._place.cell) is DiskCell

    def data(self) -> memoryview:
        """A copy of the elements as a buffer. Floats that Python lacks come as their bits.

        >>> Tensor([1, 2], dtype="uint8").data().tobytes()
        b'\\x01\\x02'
        """
        lacked = self.dtype.is_narrow_float and self.dtype is not dtypes.float16
        return self._read().view((unsigned_of(self.dtype) if lacked else self.dtype).numpy).data

    def numpy(self) -> npt.NDArray[Any]:
        """A copy of the elements. Floats that NumPy lacks are widened to float32.

        >>> Tensor([1.5], dtype="bfloat16").numpy()
        array([1.5], dtype=float32)
        """
        lacked = self.dtype.is_narrow_float and self.dtype is not dtypes.float16
        return self._read().astype(np.float32) if lacked else self._read()

    def tolist(self) -> Any:
        """The elements as nested lists.

        >>> Tensor([[1], [2]]).tolist()
        [[1], [2]]
        """
        return self.numpy().tolist()

    def item(self) -> Any:
        """The only element, as a Python scalar.

        >>> Tensor([1, 2]).sum().item()
        3
        """
        if self.numel() != 1:
            raise MismatchError(f"item() needs exactly one element, but the shape is {self.shape}")
        return self.numpy().item()

    def assign(self, x: object) -> Self:
        """Writes `x`, broadcast or widened, into this tensor's storage. Views see the write.

        >>> tensor = Tensor([1, 2])
        >>> view, earlier = tensor[1:], tensor + 0
        >>> tensor.assign(7).tolist(), view.tolist(), earlier.tolist()
        ([7, 7], [7], [1, 2])
        """
        value = self._value_to_write(x, self.shape)
        self._write(value, x)
        return self

    def _value_to_write(self, x: object, shape: tuple[Any, ...], convert: bool = False) -> UOp:
        if isinstance(x, bool | int | float):
            check_fits(x, self.dtype)
            return UOp.const(self.dtype, x)
        device = None if self._on_disk else self.device
        given = x if isinstance(x, Evaluation) else type(self)(x, device, self.dtype)
        given = given.to(device) if given._on_disk else given
        if device not in (None, given.device):
            raise MismatchError(f"cannot write a tensor on {given.device} to one on {self.device}")
        if not convert and least_upper_dtype(given.dtype, self.dtype) is not self.dtype:
            raise MismatchError(
                f"cannot write {given.dtype.name} to a {self.dtype.name} tensor: cast it first"
            )
        value = given._node.cast(self.dtype)
        while len(value.shape) > len(shape) and value.shape[0] == 1:
            value = tensors.reshape(value, value.shape[1:])
        if broadcast(value.shape, shape) != shape:
            raise ValueError(f"cannot write shape {given.shape} to shape {shape}")
        return value

    def _write(self, value: UOp, source: object) -> None:
        """Replaces all of this tensor's elements by `value`, which was computed from `source`."""
        place = self._use()
        cell = place.cell
        if place is not cell and overlaps(place.region):
            raise RuntimeError(
                f"cannot write to this view of shape {self.shape}: its elements overlap"
            )
        if isinstance(cell, DiskCell):
            cell.store(place.region, type(self)(tensors.detach(value))._read())
            return
        if place.flags.is_leaf or (
            place.flags is not cell.flags and place.flags.requires_grad is False
        ):
            value = tensors.detach(value)
        elif isinstance(source, TensorBase) and source.requires_grad and not cell.flags.is_leaf:
            cell.flags.requires_grad = self.dtype.is_float or cell.flags.requires_grad
            cell.note_rearranged()
        with engine_lock:
            if cell.losses:
                note_stepped(cell)
            cell.write(place.region, tensors.to_device(value, self.device))
            if (trace := active_trace.get()) is not None:
                trace.note_write(cell)
        if cell.exported and not self._is_input():  # others can see its memory at any time
            realize([cell.version])
            wait_for([cell])
            raise_if_failed(cell.version)

    def _move_in(self, value: Self) -> None:
        """`assign(value).realize()`, with no copy where it can have the memory of `value`."""
        place, cell = self._use(), self._place.cell
        if place.region is not cell.region or cell.exported or active_trace.get() is not None:
            self.assign(value).realize()
            return
        with engine_lock:
            computed = value.realize()._place.cell.version
            assert computed.buffer is not None
            cell.advance(Version.holding(computed.buffer, cell.dtype, cell.shape))
            cell.home, cell.partly_written, cell.version.checks = None, False, computed.checks

    def replace(self, x: TensorBase, allow_shape_mismatch: bool = False) -> Self:
        """Makes this object stand for `x`. Its old storage, and views of that, are untouched.

        Only tied weights that `get_parameters` has left out in favour of this one follow it.

        >>> Tensor([1, 2]).replace(Tensor([0.5, 1.5])).tolist()
        [0.5, 1.5]
        """
        if not allow_shape_mismatch and x.shape != self.shape:
            raise MismatchError(
                f"cannot replace a tensor of shape {self.shape} by one of {x.shape}"
            )
        theirs, flags, born = x._use(), self._place.flags, self._born
        if (trace := active_trace.get()) is not None:
            trace.note_repointed(self)
        old, self._place.owner = self._place, None
        self._settle_in(View(theirs, theirs.region))
        old.cell.note_rearranged()
        self._born = born
        if flags.is_leaf or (flags.requires_grad is None and x.requires_grad is False):
            self._place.flags = Flags(None)
            self.requires_grad = flags.requires_grad
        if old.cell.ties and old.cell is not theirs.cell and old.shape == self.shape:
            self._bring_ties(old)
        return self

    def _bring_ties(self, old: Place) -> None:
        """Makes the tied views of this tensor's `old` place views of its new one."""
        for tied in [each for reference in old.cell.ties if (each := reference()) is not None]:
            places = [tied._place]
            while places[-1] is not old and isinstance(places[-1], View):
                places.append(places[-1].parent)
            if places[-1] is old and len(places) > 1:
                region = tensors.view_of(self._place.region, places[0].region, old.region)
                tied._place.owner, born = None, tied._born
                tied._settle_in(View(self._place, region, places[0].is_detached > old.is_detached))
                tied._born = born
                self._place.cell.ties = [*self._place.cell.ties, weakref.ref(tied)]
                if (trace := active_trace.get()) is not None:
                    trace.note_repointed(tied)

    def clone(self, device: DeviceLike = None) -> Self:
        """An independent copy, on `device` if one is given.

        >>> tensor = Tensor([1, 2])
        >>> twin = tensor.clone()
        >>> tensor[0] = 9
        >>> twin.tolist()
        [1, 2]
        """
        device = self.device if device is None else device
        if self._on_disk and device == self.device:
            array = self._file_array()
            return self._at(DiskCell(array.holding(array.read())))
        if self._on_disk:
            return self._at(loaded_cell(self._file_array(), device))
        if disk_path(device):
            return self._at(stored_cell(self._read(), device))
        return self._derive(tensors.to_device(self._node, checked_device(device, self.dtype)))

    def to(self, device: DeviceLike) -> Self:
        """An independent copy on `device`, or on each of several; None is the default device.

        >>> Tensor([1, 2]).to("cpu:1").device
        'CPU:1'
        """
        return self.clone(_canonical(device))

    def to_(self, device: DeviceLike) -> Self:
        """Moves this object, and its gradient, to `device`.

        >>> tensor = Tensor([1, 2])
        >>> tensor.to_("CPU:1") is tensor, tensor.device
        (True, 'CPU:1')
        """
        if _canonical(device) == self.device:
            return self
        if self.grad is not None:
            self.grad = self.grad.to(device)
        return self.replace((self.detach() if self._place.flags.is_leaf else self).to(device))

    def contiguous(self, *args: object, **kw: object) -> Self:
        """An independent copy that is stored in a buffer of its own, rather than fused.

        >>> Tensor([[1, 2]]).T.contiguous().tolist()
        [[1], [2]]
        """
        return self.clone() if self._on_disk else self._derive(tensors.contiguous(self._node))

    def detach(self) -> Self:
        """An alias through which no gradient flows.

        >>> x = Tensor([3.0])
        >>> (x * x.detach()).sum().gradient(x)[0].tolist()
        [3.0]
        """
        place = self._use()
        release_loss(place.cell.version)
        return self._at(View(place, place.region, detached=True))
