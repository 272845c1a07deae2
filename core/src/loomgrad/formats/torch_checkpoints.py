"""Reads PyTorch checkpoints without PyTorch, and without running anything that they name."""

from __future__ import annotations

import io
import operator
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from loomgrad.dtype import DType, dtypes, from_numpy
from loomgrad.formats.archives import open_zip, verify, zip_member
from loomgrad.formats.pickle_limits import check_pickle
from loomgrad.formats.sources import MAX_AXES, Loadable, Source
from loomgrad.tensor import Tensor
from loomgrad.tensor.storage.file_arrays import FileArray

_LEGACY_MARK = 0x1950A86A20F9469CFC6C
_VERIFIED_BYTES = 1 << 25  # smallest first: a checksum takes about as long as loading does
_PICKLE_RATIO = 8
_STORAGE_KINDS = {
    "Bool": dtypes.bool,
    "Byte": dtypes.uint8,
    "Char": dtypes.int8,
    "Short": dtypes.int16,
    "Int": dtypes.int32,
    "Long": dtypes.int64,
    "Half": dtypes.float16,
    "BFloat16": dtypes.bfloat16,
    "Float": dtypes.float32,
    "Double": dtypes.float64,
    "ComplexFloat": dtypes.complex64,
    "ComplexDouble": dtypes.complex128,
    "Untyped": dtypes.uint8,
}


class _Kind(NamedTuple):
    """A dtype, wrapped so that a pickle cannot set its attributes."""

    dtype: DType


class _Storage(NamedTuple):
    key: str
    kind: _Kind


class _SomeTensor:
    """Stands for a tensor, and supports nothing."""

    __slots__ = ()


class _NumpyType:
    """Stands for a NumPy dtype, whose own state a pickle could use to forge objects."""

    def __init__(self, name: str, *_: object) -> None:
        if not (isinstance(name, str) and name.isalnum()):  # NumPy would build any nested record
            raise ValueError("it has a NumPy dtype that is not a plain number's")
        self.dtype = from_numpy(np.dtype(name)).numpy

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Unpickler(pickle.Unpickler):
    """Builds tensors and plain data. A pickle may change what it names, so each name is fresh."""

    def __init__(self, file: IO[bytes], build: Callable[..., object]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, _Kind] = {}
        self._build = build

    def persistent_load(self, pid: Any) -> _Storage:
        _, kind, key, _device, _count, *view = pid
        if any(view):
            raise ValueError("it has views of storages, which PyTorch 0.4 stopped writing")
        self.storages[key] = kind
        return _Storage(key, kind)

    def find_class(self, module: str, name: str) -> Any:
        def tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
            kind = rest[2] if name == "_rebuild_tensor_v3" else storage.kind
            if isinstance(rest[-1] if rest else None, dict) and rest[-1].get("neg"):
                raise ValueError("it has a negated view: save resolve_neg() of that tensor")
            return self._build(storage.key, kind, shape, strides, offset)

        if module in ("torch", "torch.cuda", "torch.storage") and name.endswith("Storage"):
            if kind := _STORAGE_KINDS.get(name.removesuffix("Storage")):
                return _Kind(kind)
        elif module == "torch" and (kind := _torch_dtype(name)):
            return _Kind(kind)
        allowed: dict[str, Any] = {
            "torch._utils._rebuild_tensor": tensor,
            "torch._utils._rebuild_tensor_v2": tensor,
            "torch._utils._rebuild_tensor_v3": tensor,
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
            "torch.Size": _size,
            "torch.device": _device_name,
            "collections.OrderedDict": OrderedDict,
            "collections.Counter": lambda *counts: Counter(*counts),
            "builtins.bytes": lambda: b"",
            "builtins.set": set,
            "builtins.frozenset": frozenset,
            "builtins.complex": complex,
            "_codecs.encode": lambda text, _: text.encode("latin-1"),
            "numpy.dtype": lambda *described: _NumpyType(*described),
            "numpy.core.multiarray.scalar": lambda kind, data: np.frombuffer(data, kind.dtype)[0],
        }
        module = {"__builtin__": "builtins"}.get(module, module.replace("numpy._", "numpy."))
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(
                f"it names {module}.{name}, and only tensors and plain data are loaded"
            )
        return allowed[f"{module}.{name}"]


def _size(sizes: Sequence[int]) -> tuple[int, ...]:
    if len(sizes) > MAX_AXES:
        raise ValueError(f"a torch.Size has {len(sizes):,} axes, and the limit is {MAX_AXES}")
    return tuple(map(operator.index, sizes))


def _device_name(kind: str, index: int | None = None) -> str:
    return kind + ("" if index is None else f":{index:d}")


def _torch_dtype(name: str) -> DType | None:
    name = {"float8_e4m3fn": "fp8e4m3"}.get(name, name.replace("float8_", "fp8"))
    return next((dtype for dtype in dtypes.all if dtype.name == name), None)


def torch_load(t: Loadable) -> Any:
    """What `torch.save` wrote, in the zip or the legacy format, with its tensors left on disk.

    A checkpoint that holds anything but tensors and plain data is refused.
    """
    source = Source(t)
    with source.parsing("a PyTorch checkpoint"):
        pickled, storages = (_zipped if source.read(0, 2) == b"PK" else _legacy)(source)

        def build(key: str, kind: _Kind, *layout: Any) -> Tensor:
            return source.tensor_over(storages[key], kind.dtype, *layout)

        return _Unpickler(io.BytesIO(pickled), build).load()


def _rehearse(file: IO[bytes]) -> tuple[Any, dict[str, _Kind]]:
    """Checks a pickle, and loads it with inert objects for tensors; gives its storages too.

    So one that would iterate over a tensor, or write to it, fails before there is any.
    """
    start = file.tell()
    check_pickle(file)
    file.seek(start)
    reader = _Unpickler(file, lambda *_: _SomeTensor())
    return reader.load(), reader.storages


def _zipped(source: Source) -> tuple[bytes, dict[str, FileArray]]:
    with open_zip(source) as archive:
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if "data.pkl" not in members:
            raise ValueError("it is a zip archive with no data.pkl")
        if (size := members["data.pkl"].file_size) > max(_PICKLE_RATIO * source.size, 1 << 20):
            raise ValueError(f"its pickle of {size:,} bytes is over {_PICKLE_RATIO} times its size")
        found = {name: zip_member(source, archive, member) for name, member in members.items()}
    if members["data.pkl"].CRC:  # PyTorch can be told to leave all checksums 0
        budget = _VERIFIED_BYTES
        for name, member in sorted(members.items(), key=lambda item: item[1].file_size):
            budget -= member.file_size
            if budget >= 0 or not name.startswith("data/"):
                verify(found[name], member)
    if "byteorder" in found and found["byteorder"].read().tobytes() != b"little":
        raise ValueError("it is big-endian")
    _rehearse(io.BytesIO(pickled := found["data.pkl"].read().tobytes()))
    return pickled, {name[5:]: data for name, data in found.items() if name.startswith("data/")}


def _legacy(source: Source) -> tuple[bytes, dict[str, FileArray]]:
    """Five pickles, then the storages. Their places are known only after a first reading."""
    stream = source.stream()
    if _rehearse(stream)[0] != _LEGACY_MARK:
        raise ValueError("it does not start as one does")
    _rehearse(stream)  # the protocol's version
    if not _rehearse(stream)[0]["little_endian"]:
        raise ValueError("it is big-endian")
    start, kinds = stream.tell(), _rehearse(stream)[1]
    pickled, storages = source.read(start, stream.tell() - start), {}
    keys, position = _rehearse(stream)[0], stream.tell()
    for key in keys:
        count = int.from_bytes(source.read(position, 8), "little")
        storages[key] = source.part(position + 8, count * kinds[key].dtype.itemsize)
        position += 8 + storages[key].nbytes
    return pickled, storages
