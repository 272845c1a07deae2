"""Tensors to and from other libraries, raw memory, pickles and text."""

from __future__ import annotations

import copyreg
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import numpy.typing as npt

from loomgrad.dtype import DTypeLike, dtypes, to_dtype
from loomgrad.errors import DeviceError
from loomgrad.helpers import fetch
from loomgrad.pickling import loader, reduction
from loomgrad.runtime.buffer import Buffer
from loomgrad.runtime.device import Device, engine_lock
from loomgrad.tensor.arguments import checked_device
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.methods.creation import fixed_shape
from loomgrad.tensor.storage import dlpack
from loomgrad.tensor.storage.checks import failures_of, raise_if_failed
from loomgrad.tensor.storage.disk import DiskStorage, disk_path
from loomgrad.tensor.storage.host_data import from_pairs, view_on_host
from loomgrad.tensor.storage.realize import realize
from loomgrad.tensor.storage.sharing import export
from loomgrad.tensor.storage.strides import row_major, span_of, strided, strides_of
from loomgrad.tensor.storage.versions import Flags, Storage, StorageVersion, View
from loomgrad.tensor.tracing import active_trace, refuse_while_recording
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp
from loomgrad.uop.shapes import capacity

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


_ALIGNMENT = 16

_MOST_SHOWN = 1 << 20  # the largest storage, in elements, that repr fetches from its device

_NUMPY_WRITERS = (np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask)


class Exchange(TensorBase):
    @classmethod
    def from_uop(cls: type[Tensor], y: UOp, **kw: Any) -> Tensor:
        """A tensor with the value of a node, such as an expression of bound variables.

        >>> Tensor.from_uop(UOp.variable("n", 0, 9).bind(4) * 2).item()
        8
        """
        return cls(y, **kw)

    @classmethod
    def from_url(cls: type[Tensor], url: str, gunzip: bool = False, **kw: Any) -> Tensor:
        """The bytes at `url`, downloaded once: on disk, unless a device is given.

        >>> (path := getfixture("tmp_path") / "data").write_bytes(b"ab")
        2
        >>> Tensor.from_url(str(path)).tolist()
        [97, 98]
        """
        return cls(fetch(url, gunzip=gunzip), **kw)

    @classmethod
    def from_blob(
        cls: type[Tensor],
        ptr: int,
        shape: tuple[int, ...],
        device: str | None = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> Tensor:
        """A tensor over row-major memory at address `ptr`, which the caller keeps alive.

        >>> array = np.arange(3, dtype=np.float32)
        >>> Tensor.from_blob(array.ctypes.data, (3,), device="CPU")[0] = 7
        >>> array.tolist()
        [7.0, 1.0, 2.0]
        """
        descriptor = dlpack.Descriptor(
            (0, 0), ptr, to_dtype(dtype or dtypes.default_float), fixed_shape(shape), None
        )
        return cls._adopt(descriptor, device, None).requires_grad_(requires_grad)

    @classmethod
    def from_dlpack(cls: type[Tensor], x: Any, device: str | None = None) -> Tensor:
        """A tensor that shares the memory of another library's array, whatever its strides.

        Read-only host memory is copied instead. `device` chooses among the devices that can use
        the memory. An expression copies what it reads of shared memory, except in a replay.

        >>> array = np.zeros(2, np.int32)
        >>> shared = Tensor.from_dlpack(array)
        >>> shared += 3
        >>> array.tolist()
        [3, 3]
        """
        if isinstance(x, TensorBase):
            return cast("Tensor", x).detach()
        try:
            capsule = x.__dlpack__(max_version=(1, 0)) if hasattr(x, "__dlpack__") else x
        except TypeError:  # the protocol's way to meet a library from before its version 1
            capsule = x.__dlpack__()
        if type(capsule).__name__ != "PyCapsule":
            raise TypeError(f"a {type(x).__name__} does not support DLPack")
        descriptor = dlpack.descriptor_of(capsule)
        name = _device_for(descriptor.device, device)
        if descriptor.read_only and descriptor.device[0] == dlpack.CPU:
            return cls(dlpack.array_at(descriptor, capsule).view(descriptor.dtype.numpy), name)
        return cls._adopt(descriptor, name, capsule)

    @classmethod
    def _adopt(
        cls: type[Tensor], descriptor: dlpack.Descriptor, device: str | None, owner: object
    ) -> Tensor:
        _, address, dtype, shape, strides, read_only = descriptor
        device = Device[checked_device(device, dtype)].name
        if (trace := active_trace.get()) is not None:
            trace.refuse("imports another library's memory")
        if 0 in shape:
            return cls.empty(shape, device=device, dtype=dtype)
        if not address or address % dtype.itemsize:
            raise ValueError(f"{dtype.name} elements cannot start at address {address:#x}")
        strides = row_major(shape) if strides is None else strides
        before, count = span_of(shape, strides)
        first, allocator = address - before * dtype.itemsize, Device[device].allocator
        for skip in (0, first % _ALIGNMENT // dtype.itemsize):  # a device may need alignment
            nbytes = (skip + count) * dtype.itemsize
            if (handle := allocator.adopt(first - skip * dtype.itemsize, nbytes)) is not None:
                break
        else:
            raise DeviceError(f"device {device} cannot use the memory at {address:#x} in place")
        buffer = Buffer.borrow(device, nbytes, handle, owner)
        stored, dense = buffer.clone() if read_only else buffer, strides == row_major(shape)
        storage = Storage(
            StorageVersion.holding(stored, dtype, shape if dense and not skip else (skip + count,))
        )
        storage.exported = not read_only
        if read_only:
            Device[device].synchronize()  # the copy must be done before the memory is let go
        if dense and not skip:
            return cls._at(storage)
        return cls._at(storage)[skip:]._view(strided, shape, strides)

    def __dlpack_device__(self: Tensor) -> tuple[int, int]:
        """DLPack's type and id for this tensor's device."""
        elsewhere = disk_path(self.device) or isinstance(self.device, tuple)
        if elsewhere or (found := _dlpack_device(self.device)) is None:
            raise BufferError(f"device {self.device} cannot share its memory: use numpy()")
        return found

    def __dlpack__(
        self: Tensor,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Shares this tensor's memory. From now on, writes to it happen at once and in place.

        >>> tensor = Tensor([1, 2], "CPU")
        >>> np.from_dlpack(tensor)[0] = 5
        >>> tensor.tolist()
        [5, 2]
        """
        refuse_while_recording("share a tensor's memory")
        shape, where = self._static_shape("share"), self.__dlpack_device__()
        if dl_device is not None and tuple(dl_device) != where:
            if dl_device[0] != dlpack.CPU or copy is False:
                raise BufferError(f"a tensor on {self.device} cannot be shared on {dl_device}")
            host = self._read()
            descriptor = dlpack.Descriptor(
                (dlpack.CPU, 0), host.ctypes.data, self.dtype, shape, None
            )
            return dlpack.capsule_of(descriptor, host, max_version)
        found = None if copy or 0 in shape else strides_of(self._impl.region)
        source = self
        # PyTorch aborts the process on negative strides.
        if found is None or min(found[1], default=0) < 0:
            if copy is False and 0 not in shape:
                raise BufferError(f"this view of shape {shape} cannot be shared without a copy")
            source, found = self.detach().clone(), (0, row_major(shape))
        buffer = export(source._impl.storage)
        address = buffer.pool.allocator.export(buffer.handle)[2]  # type: ignore[index]
        descriptor = dlpack.Descriptor(
            where, address + found[0] * self.dtype.itemsize, self.dtype, shape, found[1]
        )
        return dlpack.capsule_of(descriptor, buffer, max_version)

    def __array__(
        self: Tensor, dtype: npt.DTypeLike | None = None, copy: bool | None = None
    ) -> npt.NDArray[Any]:
        """A copy, as `numpy` gives; with `copy=False`, shared memory.

        >>> np.asarray(Tensor([1, 2]))
        array([1, 2], dtype=int32)
        """
        return np.asarray(
            np.from_dlpack(self, copy=False) if copy is False else self.numpy(), dtype
        )

    def __array_function__(
        self: Tensor, function: Any, types: object, args: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        """NumPy's functions get copies, and so give arrays with no history.

        >>> np.concatenate([Tensor([1, 2]), [3]]).tolist(), float(np.mean(Tensor([1, 2])))
        ([1, 2, 3], 1.5)
        """
        written = args[0] if args and function in _NUMPY_WRITERS else options.get("out")
        if isinstance(written, TensorBase):
            raise TypeError(f"numpy.{function.__name__} cannot write to a tensor: use assign")
        if function not in (np.shape, np.ndim):  # which need no values
            args, options = _as_arrays(args), {k: _as_arrays(x) for k, x in options.items()}
        return getattr(function, "_implementation", function)(*args, **options)

    def __float__(self: Tensor) -> float:
        return float(self.item())

    def __complex__(self: Tensor) -> complex:
        return complex(self.item())

    def __int__(self: Tensor) -> int:
        return int(self.item())

    def __format__(self: Tensor, spec: str) -> str:
        """Formats the only element. With no `spec`, a tensor that has axes gives its `repr`.

        >>> f"{Tensor([0.125]):.2f} {Tensor(3) + 1}"
        '0.12 4'
        """
        if not spec and (self.ndim or active_trace.get() is not None):
            return repr(self)
        return format(self.item(), spec)

    def __reduce__(self: Tensor) -> tuple[Any, ...]:
        """Keeps the value, flags, gradient and aliasing, but no history.

        A view takes all of its base along. A tensor on disk comes back on the default device.

        >>> import pickle
        >>> pickle.loads(pickle.dumps(Tensor([1, 2]) * 2)).tolist()
        [2, 4]
        """
        refuse_while_recording("copy or pickle a tensor")
        impl = self.to(None)._impl if isinstance(self._impl.storage, DiskStorage) else self._impl
        region = None if impl is impl.storage else impl.region
        state = {name: value for name, value in vars(self).items() if name not in _IDENTITY}
        fields = {"kind": type(self), "storage": impl.storage, "region": region}
        flags = {"detached": impl.is_detached, "requires_grad": self.requires_grad}
        return *reduction("tensor", **fields, **flags), state or None

    def __copy__(self: Tensor) -> Tensor:
        """Another object for the same storage."""
        return self._view(lambda region: region)

    def __repr__(self: Tensor) -> str:
        """Shows the elements if they are known; it computes nothing.

        >>> tensor = Tensor([1, 2], "CPU")
        >>> tensor, tensor + 1
        (<Tensor (2,) int32 on CPU: [1, 2]>, <Tensor (2,) int32 on CPU, not computed>)
        """
        text = f"<Tensor {self.shape} {self.dtype.name} on {self.device}"
        text += ", requires_grad" if self.requires_grad else ""
        storage = self._impl.storage
        buffer, sizes = (
            storage.version.buffer,
            tuple(n for n in storage.shape if isinstance(n, int)),
        )
        if buffer is None and not isinstance(storage, DiskStorage):
            return f"{text}, not computed>"
        fixed = sizes == storage.shape and all(isinstance(size, int) for size in self.shape)
        if buffer is None or not fixed or capacity(sizes) > _MOST_SHOWN or active_trace.get():
            return f"{text}>"
        if failures_of(storage.version):
            return f"{text}, failed>"
        values = view_on_host(buffer.to_array(sizes, storage.dtype.numpy), self._impl.region)
        values = from_pairs(values) if self.dtype.is_complex else values
        shown = values.astype(np.float32) if self.dtype.is_narrow_float else values
        gap = "\n" if values.ndim > 1 else " "
        return f"{text}:{gap}{np.array2string(shown, separator=', ', threshold=100)}>"


def _as_arrays(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_arrays, value))
    return np.asarray(value) if isinstance(value, TensorBase) else value


def _dlpack_device(name: str) -> tuple[int, int] | None:
    probe = Buffer.new(name, 1)
    with engine_lock:
        found = probe.pool.allocator.export(probe.handle)
    return found and found[:2]


def _device_for(where: tuple[int, int], asked: str | None) -> str:
    """The device whose own memory is of this DLPack type and id."""
    if _dlpack_device(first := Device.canonicalize(asked)) == where:
        return first
    for backend in () if asked else Device.get_available_devices():
        if (found := _dlpack_device(backend)) and found[0] == where[0]:
            return Device.canonicalize(f"{backend}:{where[1]}")
    raise DeviceError(
        f"{asked or 'no installed device'} {'cannot' if asked else 'can'} use memory of DLPack"
        f" device type {where[0]} and id {where[1]}"
    )


_IDENTITY = ("_impl", "_born")


def _reduce_storage(storage: Storage) -> tuple[Any, ...]:
    """Its value and flags alone."""
    value, flags = storage.version, storage.flags
    realize([value := value if value.buffer else StorageVersion.of(tensors.detach(value))])
    raise_if_failed(value)
    fields = {"buffer": value.buffer, "dtype": value.dtype, "shape": value.shape}
    is_leaf = flags.is_leaf or bool(flags.requires_grad)
    return reduction("storage", **fields, requires_grad=flags.requires_grad, is_leaf=is_leaf)


copyreg.pickle(Storage, _reduce_storage)


@loader("storage")
def _restore_storage(requires_grad: bool | None, is_leaf: bool, **value: Any) -> Storage:
    storage = Storage(StorageVersion.holding(**value))
    storage.flags = Flags(requires_grad, is_leaf)
    return storage


@loader("tensor")
def restore_tensor(
    kind: type[TensorBase],
    storage: Storage,
    region: UOp | None,
    detached: bool,
    requires_grad: bool | None,
) -> TensorBase:
    if region is None:
        return kind._at(storage)
    view = View(storage, region, detached)
    if requires_grad is not view.flags.requires_grad:
        view.flags = Flags(requires_grad, is_leaf=requires_grad is not None)
        storage.flags.is_leaf |= view.flags.is_leaf and not storage.flags.requires_grad
    return kind._at(view)
