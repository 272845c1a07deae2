"""`TensorBase`, which the mixins build on. Its `_impl` is a storage or a view of one."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast, overload

import numpy as np

from loomgrad import settings
from loomgrad.dtype import DType, DTypeLike, check_fits, dtypes, to_dtype
from loomgrad.errors import MismatchError
from loomgrad.runtime.shards import store_array
from loomgrad.tensor.arguments import DeviceLike, as_tuple, checked_device
from loomgrad.tensor.storage.disk import disk_path
from loomgrad.tensor.storage.host_data import to_array, to_pairs
from loomgrad.tensor.storage.loading import storage_with_file
from loomgrad.tensor.storage.sharing import snapshot
from loomgrad.tensor.storage.value_ranges import range_of_array
from loomgrad.tensor.storage.versions import (
    Flags,
    Storage,
    StorageOrView,
    StorageVersion,
    View,
    clock,
)
from loomgrad.tensor.symbolic import as_numbers
from loomgrad.tensor.tracing import active_trace
from loomgrad.uop import tensors
from loomgrad.uop.args import Shape
from loomgrad.uop.graph import UOp
from loomgrad.uop.shapes import product, with_values

if TYPE_CHECKING:
    from loomgrad.tensor.partitions import Partition


class _TrainingMode(type):
    @property
    def training(cls) -> bool:
        """Whether dropout and BatchNorm are training, in this thread."""
        return bool(settings.TRAINING)

    @training.setter
    def training(cls, mode: bool) -> None:
        settings.TRAINING.set_in_this_thread(int(mode))


class TensorBase(metaclass=_TrainingMode):
    __array_priority__: ClassVar[int] = 1000  # so that `array + tensor` is a tensor

    _impl: StorageOrView
    _born: int
    _grad: Self | None = None
    _partition: Partition | None = None
    """If it is this process's part of a larger tensor, how that is divided."""
    _part: Any = None
    """If it is such a larger tensor, that part."""

    def __init__(
        self,
        data: object,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> None:
        wanted = None if dtype is None else to_dtype(dtype)
        if (wanted is not None and wanted.is_complex) or type(data) is complex:
            self._become_complex(data, device, wanted or dtypes.from_py(data), requires_grad)
            return
        if isinstance(data, os.PathLike) or disk_path(device):
            if np.iscomplexobj(data):  # type: ignore[arg-type]
                self._become_complex(data, device, to_array(data, wanted)[1], requires_grad)
                return
            if (trace := active_trace.get()) is not None:
                trace.refuse("opens a file")
            self._settle_in(storage_with_file(data, device, wanted))
            self.requires_grad = requires_grad
            return
        if isinstance(data, TensorBase):
            if data.dtype.is_complex:
                self._become_complex(data, device, wanted or data.dtype, requires_grad)
                return
            data = tensors.detach(data._node)
        if isinstance(data, int | float) and not isinstance(data, np.generic):
            wanted = wanted or dtypes.from_py(data)
            check_fits(data, wanted)
            data = UOp.const(wanted, data)
        if isinstance(data, UOp):
            node = data.cast(
                wanted or (dtypes.default_int if data.dtype is dtypes.index else data.dtype)
            )
            version = StorageVersion.of(
                tensors.to_device(node, checked_device(device or node.device, node.dtype))
            )
        else:
            array, wanted = to_array(data, wanted)
            if wanted.is_complex:
                self._become_complex(array, device, wanted, requires_grad)
                return
            buffer = store_array(checked_device(device, wanted), array)
            version = StorageVersion.holding(buffer, wanted, array.shape)
            if wanted.is_int:
                version.value_range = range_of_array(array)
        self._settle_in(Storage(version))
        if requires_grad is not None:
            self.requires_grad = requires_grad

    def _become_complex(
        self, data: Any, device: DeviceLike, dtype: DType, requires_grad: bool | None
    ) -> None:
        from loomgrad.tensor import ComplexTensor, Tensor

        if not dtype.is_complex:
            raise TypeError(f"{dtype.name} cannot hold complex numbers: take their real parts")
        if isinstance(data, int | float | complex) and not disk_path(device):
            pairs = Tensor(data.real, device, dtype.part).complex(data.imag)
        elif isinstance(data, Tensor):
            pairs = Tensor(data.cast(dtype)._as_stored(), device)
        elif isinstance(data, os.PathLike):
            pairs = Tensor(data, device, dtype.part).reshape(-1, 2)
        else:
            data = np.array(data) if isinstance(data, int | float | complex) else data
            pairs = Tensor(to_pairs(to_array(data, dtype)[0]), device)
        self._settle_in(pairs._impl)
        self.__class__ = ComplexTensor
        if requires_grad is not None:
            self.requires_grad = requires_grad

    def _as_stored(self) -> Self:
        """This tensor, or if it is complex a view of its pairs."""
        return self

    def _settle_in(self, impl: StorageOrView) -> None:
        self._impl, self._born, impl.owner = impl, next(clock), weakref.ref(self)

    @classmethod
    def _at(cls, impl: StorageOrView) -> Self:
        tensor = object.__new__(cls)
        tensor._impl, tensor._born, impl.owner = impl, next(clock), weakref.ref(tensor)
        return tensor

    @classmethod
    def _of(cls, node: UOp, requires_grad: bool | None = None) -> Self:
        """A tensor with a storage of its own, whose value is `node`."""
        return cls._at(Storage(StorageVersion.of(node), requires_grad))

    def _use(self) -> StorageOrView:
        """This tensor's storage or view, for reading, viewing or writing."""
        if (trace := active_trace.get()) is not None:
            trace.note_use(self)
        return self._impl

    @property
    def _node(self) -> UOp:
        """The current value."""
        impl = self._use()
        return snapshot(impl) if impl.storage.exported and not self._is_input() else impl.read()

    def _is_input(self) -> bool:
        """Whether it is an input of the recording in progress, so nothing outside can change it."""
        return (trace := active_trace.get()) is not None and self._impl.storage in trace.versions

    def _derive(self, node: UOp, *others: object) -> Self:
        """The result of an operation on this tensor and on those of `others` that are tensors."""
        flag, device = self._impl.flags.requires_grad, self._impl.storage.version.device
        for other in others:
            if isinstance(other, TensorBase):
                if other._impl.storage.version.device != device:
                    raise RuntimeError(
                        f"operands are on different devices: {self.device} and {other.device}"
                    )
                theirs = other._impl.flags.requires_grad
                flag = True if flag or theirs else None if None in (flag, theirs) else False
        if node.device is None:
            node = tensors.to_device(node, self.device)
        return self._of(node, flag if node.dtype.is_float or not flag else False)

    def _view(self, move: Callable[..., UOp], *args: Any) -> Self:
        """An alias of this tensor through one of the movement builders of `tensors`."""
        impl = self._use()
        return self._at(View(impl, move(impl.region, *args)))

    def _axis(self, axis: int, extra: int = 0) -> int:
        """`axis` counted from the front. A 0-d tensor accepts 0 and -1."""
        rank = max(self.ndim + extra, 1)
        if not -rank <= axis < rank:
            raise IndexError(f"axis {axis} is out of range for shape {self.shape}")
        return int(axis) % rank

    def _axes(self, axis: int | Sequence[int] | None) -> tuple[int, ...]:
        if axis is None:
            return tuple(range(self.ndim))
        axes = tuple(self._axis(each) for each in as_tuple(axis))
        if len(set(axes)) < len(axes):
            raise RuntimeError(f"axes {axis} name an axis twice")
        return axes if self.ndim else ()

    def _static_shape(self, action: str) -> tuple[int, ...]:
        sizes = tuple(int(size) for size in self.shape if isinstance(size, int))
        if len(sizes) < self.ndim:
            raise MismatchError(f"cannot {action} a tensor of symbolic shape {self.shape}")
        return sizes

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each axis: an int, or a UOp where it depends on a Variable.

        >>> Tensor([[1, 2, 3]]).shape
        (1, 3)
        """
        for size in (shape := self._impl.shape):
            if type(size) is UOp:
                return as_numbers(shape)
        return shape

    @property
    def dtype(self) -> DType:
        """The type of the elements.

        >>> Tensor([1.5]).dtype
        dtypes.float
        """
        return self._impl.storage.version.dtype

    @property
    def device(self) -> Any:
        """The canonical name of the device that holds the elements; if sharded, a tuple of them.

        >>> Tensor([1], device="cpu:0").device
        'CPU'
        """
        return self._impl.storage.version.device or ""

    @property
    def ndim(self) -> int:
        """The number of axes.

        >>> Tensor([[1, 2, 3]]).ndim
        2
        """
        return len(self._impl.shape)

    @property
    def uop(self) -> UOp:
        """The graph of the current value.

        >>> Tensor((Tensor([1, 2]) + 1).uop).tolist()
        [2, 3]
        """
        return self._fixed_node

    @property
    def _fixed_node(self) -> UOp:
        """`_node` for code that knows nothing of symbolic numbers."""
        return tensors.reshape(self._node, with_values(self.shape))

    if TYPE_CHECKING:
        training: ClassVar[bool]
    else:

        @property
        def training(self) -> bool:
            """Whether dropout and BatchNorm are training, in this thread.

            >>> Tensor.training
            False
            """
            return bool(settings.TRAINING)

    @staticmethod
    def train(mode: bool = True) -> settings.Context:
        """Sets training mode for a block or a decorated function.

        >>> with Tensor.train():
        ...     Tensor.training
        True
        """
        return settings.Context(TRAINING=bool(mode))

    @property
    def requires_grad(self) -> bool | None:
        """True gets gradients, False is frozen, and None becomes True in an optimizer.

        >>> (Tensor([1.0], requires_grad=True) * 2).requires_grad
        True
        """
        return self._impl.flags.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool | None) -> None:
        impl = self._impl
        if (trace := active_trace.get()) is not None and self in trace.originals:
            (argument := trace.originals[self]).requires_grad = value
            impl.flags = argument._impl.flags
            return
        is_leaf = value is not None and not (
            value and impl.flags.requires_grad and not impl.flags.is_leaf
        )
        if isinstance(impl, Storage):
            impl.flags.requires_grad, impl.flags.is_leaf = value, is_leaf
        else:
            impl.flags = Flags(value, is_leaf)
            impl.storage.flags.is_leaf |= is_leaf and not impl.storage.flags.requires_grad
        impl.storage.note_rearranged()

    def _make_leaf(self) -> None:
        """Makes this a parameter, whose writes carry no history."""
        self.requires_grad = None
        self.requires_grad = True

    @property
    def grad(self) -> Self | None:
        """The sum of the gradients that `backward` has found for this tensor.

        >>> x = Tensor(3.0, requires_grad=True)
        >>> _ = (x * x).backward()
        >>> x.grad.item()
        6.0
        """
        if (trace := active_trace.get()) is None:
            return self._grad
        trace.note_grad_read(original := trace.original_of(self))
        return cast("Self | None", original._grad)

    @grad.setter
    def grad(self, value: Self | None) -> None:
        original: TensorBase = self
        if (trace := active_trace.get()) is not None:
            trace.note_grad_set(original := trace.original_of(self))
        original._grad = value

    @property
    def is_param(self) -> bool:
        """Whether an optimizer would train this tensor: that is, whether it is not frozen.

        >>> Tensor([1.0]).is_param, Tensor([1.0], requires_grad=False).is_param
        (True, False)
        """
        return self.requires_grad is not False

    @is_param.setter
    def is_param(self, value: bool) -> None:
        if not value or not self.is_param:
            self.requires_grad = None if value else False

    def numel(self) -> Any:
        """The number of elements.

        >>> Tensor.ones(2, 3).numel()
        6
        """
        return product(self.shape)

    def element_size(self) -> int:
        """The bytes in one element.

        >>> Tensor([1], dtype="int16").element_size()
        2
        """
        return self.dtype.itemsize

    def nbytes(self) -> Any:
        """The bytes in all the elements.

        >>> Tensor([1, 2, 3], dtype="int16").nbytes()
        6
        """
        return self.numel() * self.dtype.itemsize

    def is_floating_point(self) -> bool:
        """Whether the dtype is a float.

        >>> Tensor([1]).is_floating_point()
        False
        """
        return self.dtype.is_float

    @overload
    def size(self, dim: None = None) -> Shape: ...
    @overload
    def size(self, dim: int) -> Any: ...
    def size(self, dim: int | None = None) -> Any:
        """The shape, or the size of one axis.

        >>> Tensor.ones(2, 3).size(), Tensor.ones(2, 3).size(-1)
        ((2, 3), 3)
        """
        return self.shape if dim is None else self.shape[self._axis(dim)]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no len()")
        if not isinstance(self.shape[0], int):
            raise MismatchError(f"a tensor of symbolic shape {self.shape} has no len()")
        return self.shape[0]

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value: use .item(), .any() or .all()")

    def __hash__(self) -> int:
        return id(self)
