"""Element types and their promotion."""

from __future__ import annotations

import builtins
import functools
import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from loomgrad import settings
from loomgrad.pickling import loader, reduction

Scalar: TypeAlias = bool | int | float


@functools.total_ordering
@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one object for each, in `dtypes`."""

    priority: int
    name: str
    alias: str
    kind: Literal["void", "bool", "signed", "unsigned", "float", "complex"]
    itemsize: int
    exponent_bits: int = 0
    mantissa_bits: int = 0

    @functools.cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @functools.cached_property
    def is_int(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @functools.cached_property
    def is_complex(self) -> bool:
        """Whether a tensor keeps it as pairs of floats. No node has such a dtype."""
        return self.kind == "complex"

    @functools.cached_property
    def part(self) -> DType:
        """The dtype of the real part."""
        return to_dtype(f"float{4 * self.itemsize}") if self.is_complex else self

    @functools.cached_property
    def is_narrow_float(self) -> bool:
        """Whether this is a storage format, whose arithmetic is done in float32."""
        return self.is_float and self.itemsize < 4

    @functools.cached_property
    def min(self) -> Scalar:
        if self.kind == "signed":
            return -self.max - 1
        return -math.inf if self.is_float else 0 if self.is_int else False

    @functools.cached_property
    def max(self) -> Scalar:
        if self.is_int:
            return (1 << 8 * self.itemsize - (self.kind == "signed")) - 1
        return math.inf if self.is_float else True

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.name == "bfloat16" or self.name.startswith("fp8"):
            import ml_dtypes  # slow to import, and most programs never need it

            name = {"fp8e4m3": "float8_e4m3fn"}.get(self.name, self.name.replace("fp8", "float8_"))
            kind: type[np.generic] = getattr(ml_dtypes, name)
            return np.dtype(kind)
        return np.dtype("int64" if self.name == "index" else self.name)

    def convert(self, value: Scalar) -> Scalar:
        """`value` as this dtype holds it: floats round and integers wrap."""
        if self.name == "bfloat16":
            return _nearest_bfloat16(float(value))
        if self.is_float:
            with np.errstate(over="ignore", invalid="ignore"):
                return float(self.numpy.type(float(value)))
        if not self.is_int:
            if self.is_complex:
                raise TypeError(f"this operation gives real tensors, not {self.name}")
            return bool(value)
        if self.name == "index":
            return int(value)
        whole = int(value) if math.isfinite(value) else 0
        return (whole - int(self.min)) % (1 << 8 * self.itemsize) + int(self.min)

    def __lt__(self, other: DType) -> bool:
        return self.priority < other.priority

    def __repr__(self) -> str:
        return f"dtypes.{self.alias}"

    def __reduce__(self) -> tuple[Any, ...]:
        return reduction("dtype", dtype=self.name)


def _nearest_bfloat16(value: float) -> float:
    """Ties go to the even one. Computing in bfloat16 must not wait for ml_dtypes to load."""
    if not math.isfinite(value):
        return value
    step = 2.0 ** max(math.frexp(value)[1] - 8, -133)
    nearest = abs(round(value / step) * step)
    return math.copysign(nearest if nearest < 2.0**128 else math.inf, value)


DTypeLike: TypeAlias = DType | str


class _Defaults(type):
    default_int: DType

    @property
    def default_float(cls) -> DType:
        return to_dtype(settings.DEFAULT_FLOAT.value)

    @default_float.setter
    def default_float(cls, dtype: DTypeLike) -> None:
        settings.DEFAULT_FLOAT.value = to_dtype(dtype).name


class dtypes(metaclass=_Defaults):  # noqa: N801 (tinygrad's name)
    """The namespace of all dtypes."""

    void = DType(-2, "void", "void", "void", 0)
    index = DType(-1, "index", "index", "signed", 8)
    bool = DType(0, "bool", "bool", "bool", 1)
    int8 = char = DType(1, "int8", "char", "signed", 1)
    uint8 = uchar = DType(2, "uint8", "uchar", "unsigned", 1)
    int16 = short = DType(3, "int16", "short", "signed", 2)
    uint16 = ushort = DType(4, "uint16", "ushort", "unsigned", 2)
    int32 = int = DType(5, "int32", "int", "signed", 4)
    uint32 = uint = DType(6, "uint32", "uint", "unsigned", 4)
    int64 = long = DType(7, "int64", "long", "signed", 8)
    uint64 = ulong = DType(8, "uint64", "ulong", "unsigned", 8)
    fp8e4m3 = DType(9, "fp8e4m3", "fp8e4m3", "float", 1, 4, 3)
    fp8e5m2 = DType(10, "fp8e5m2", "fp8e5m2", "float", 1, 5, 2)
    fp8e4m3fnuz = DType(11, "fp8e4m3fnuz", "fp8e4m3fnuz", "float", 1, 4, 3)
    fp8e5m2fnuz = DType(12, "fp8e5m2fnuz", "fp8e5m2fnuz", "float", 1, 5, 2)
    float16 = half = DType(13, "float16", "half", "float", 2, 5, 10)
    bfloat16 = DType(14, "bfloat16", "bfloat16", "float", 2, 8, 7)
    float32 = float = DType(15, "float32", "float", "float", 4, 8, 23)
    float64 = double = DType(16, "float64", "double", "float", 8, 11, 52)
    complex64 = cfloat = DType(17, "complex64", "complex64", "complex", 8)
    complex128 = cdouble = DType(18, "complex128", "complex128", "complex", 16)

    fp8s = (fp8e4m3, fp8e5m2, fp8e4m3fnuz, fp8e5m2fnuz)
    floats = (*fp8s, float16, bfloat16, float32, float64)
    uints = (uint8, uint16, uint32, uint64)
    sints = (int8, int16, int32, int64)
    ints = uints + sints
    all = (*floats, *ints, bool)
    """Those that a device may have."""
    complexes = (complex64, complex128)
    default_int = int32

    @staticmethod
    def is_float(x: DType) -> builtins.bool:
        return x.is_float

    @staticmethod
    def is_int(x: DType) -> builtins.bool:
        return x.is_int

    @staticmethod
    def is_unsigned(x: DType) -> builtins.bool:
        return x.kind == "unsigned"

    @staticmethod
    def is_bool(x: DType) -> builtins.bool:
        return x.kind == "bool"

    @staticmethod
    def from_py(x: object) -> DType:
        """The dtype that a Python scalar, or a nested list of them, has by default."""
        if isinstance(x, builtins.bool | np.bool_):
            return dtypes.bool
        if isinstance(x, builtins.int | np.integer):
            return dtypes.default_int
        if isinstance(x, builtins.float | np.floating):
            return dtypes.default_float
        if isinstance(x, complex | np.complexfloating):
            return complex_of(dtypes.default_float)
        if isinstance(x, list | tuple):
            return builtins.max(map(dtypes.from_py, x), default=dtypes.default_float)
        raise RuntimeError(f"a {type(x).__name__} has no dtype")

    @staticmethod
    def min(dtype: DType) -> Scalar:
        return dtype.min

    @staticmethod
    def max(dtype: DType) -> Scalar:
        return dtype.max

    @staticmethod
    def finfo(dtype: DType) -> tuple[builtins.int, builtins.int]:
        """The number of exponent bits and of mantissa bits."""
        if not dtype.is_float:
            raise ValueError(f"{dtype} is not a float dtype")
        return dtype.exponent_bits, dtype.mantissa_bits

    @staticmethod
    def as_const(val: Scalar, dtype: DType) -> Scalar:
        """`val` as the Python type that stands for `dtype`."""
        return float(val) if dtype.is_float else int(val) if dtype.is_int else bool(val)

    @staticmethod
    def fields() -> dict[str, DType]:
        """Every real dtype, under each of its names."""
        return {name: dtype for dtype in dtypes.all for name in (dtype.name, dtype.alias)}


@loader("dtype")
def to_dtype(dtype: DTypeLike) -> DType:
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, str) and isinstance(found := getattr(dtypes, dtype.lower(), None), DType):
        return found
    names = ", ".join(known.name for known in sorted(dtypes.all + dtypes.complexes))
    raise AttributeError(f"unknown dtype {dtype!r}: expected one of {names}")


def check_fits(value: Scalar, dtype: DType) -> None:
    if isinstance(value, int) and dtype.is_int and not dtype.min <= value <= dtype.max:
        raise OverflowError(
            f"{value} does not fit {dtype.name}, which holds {dtype.min} to {dtype.max}"
        )


@functools.cache
def from_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype.name in ("complex64", "complex128"):
        return to_dtype(dtype.name)
    name = dtype.name.replace("float8_", "fp8")
    found = dtypes.fields().get("fp8e4m3" if name == "fp8e4m3fn" else name)
    if found is not None and found.numpy.name == dtype.name:
        return found
    raise RuntimeError(f"a tensor cannot hold NumPy's {dtype}")


def complex_of(dtype: DType) -> DType:
    """The narrowest complex dtype that holds `dtype`."""
    return dtypes.complex128 if dtype.part is dtypes.float64 else dtypes.complex64


def unsigned_of(dtype: DType) -> DType:
    """The unsigned integer that is as wide as `dtype`."""
    return dtypes.uints[dtype.itemsize.bit_length() - 1]


def signed_of(dtype: DType) -> DType:
    """The signed integer that is as wide as `dtype`."""
    return dtypes.sints[dtype.itemsize.bit_length() - 1]


_PROMOTES_TO: dict[DType, tuple[DType, ...]] = {
    dtypes.index: (dtypes.bool,),
    dtypes.bool: (dtypes.int8, dtypes.uint8),
    dtypes.int8: (dtypes.int16,),
    dtypes.int16: (dtypes.int32,),
    dtypes.int32: (dtypes.int64,),
    dtypes.uint8: (dtypes.int16, dtypes.uint16),
    dtypes.uint16: (dtypes.int32, dtypes.uint32),
    dtypes.uint32: (dtypes.int64, dtypes.uint64),
    dtypes.int64: dtypes.fp8s,
    dtypes.uint64: dtypes.fp8s,
    **dict.fromkeys(dtypes.fp8s, (dtypes.float16, dtypes.bfloat16)),
    dtypes.float16: (dtypes.float32,),
    dtypes.bfloat16: (dtypes.float32,),
    dtypes.float32: (dtypes.float64, dtypes.complex64),
    dtypes.float64: (dtypes.complex128,),
    dtypes.complex64: (dtypes.complex128,),
    dtypes.complex128: (),
}


@functools.cache
def _reachable(dtype: DType) -> frozenset[DType]:
    return frozenset({dtype}).union(*map(_reachable, _PROMOTES_TO[dtype]))


@functools.lru_cache(maxsize=1024)
def least_upper_dtype(*ds: DType) -> DType:
    """The earliest dtype that all of `ds` promote to."""
    return min(frozenset.intersection(*map(_reachable, ds)))


def least_upper_float(dt: DType) -> DType:
    """The dtype of a float function's result."""
    return dt if dt.is_float or dt.is_complex else dtypes.default_float


def accumulator_of(dtype: DType) -> DType:
    """The dtype in which sums of `dtype` are kept."""
    if dtype.is_float:
        return max(dtype, dtypes.float32)
    return max(dtype, dtypes.uint32 if dtype.kind == "unsigned" else dtypes.int32)
