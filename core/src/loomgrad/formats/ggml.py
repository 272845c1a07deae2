"""GGML's number formats, decoded lazily so that a kernel can read the packed bytes itself.

A quantised format cuts each row into blocks, which hold small integers and their scales.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from loomgrad.dtype import DType, dtypes
from loomgrad.errors import FileFormatError
from loomgrad.tensor import Tensor
from loomgrad.uop import tensors

_MXFP4_HALVES = 0xC8643210 - (1 << 32)  # an int32, with twice a magnitude in each nibble
_IQ4_LEVELS = bytes(
    128 + level
    for level in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
)


def _half(blocks: Tensor, at: int) -> Tensor:
    """The float16 at a byte offset in each block, as float32 with a last axis of 1."""
    return blocks[..., at : at + 2].bitcast(dtypes.float16).float()


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks integers. Each `run` of them gives all its lowest fields, then all its next ones.

    Callers join fields by sums and not by ORs, so that the result's bounds are known.
    """
    count = 8 * data.dtype.itemsize // bits
    shifts = (tensors.positions((count, 1), 0) * bits).cast(dtypes.int32)  # never stored
    runs = data.unflatten(-1, (data.shape[-1] // run, 1, run)).int()
    return runs._derive(runs._node >> shifts & (1 << bits) - 1).flatten(-3)


def _q4_0(blocks: Tensor) -> Tensor:
    return (_fields(blocks[..., 2:], 4, 16) - 8) * _half(blocks, 0)


def _q4_1(blocks: Tensor) -> Tensor:
    return _fields(blocks[..., 4:], 4, 16) * _half(blocks, 0) + _half(blocks, 2)


def _five_bits(data: Tensor) -> Tensor:
    return _fields(data[..., 4:], 4, 16) + _fields(data[..., :4].bitcast(dtypes.int32), 1, 1) * 16


def _q5_0(blocks: Tensor) -> Tensor:
    return (_five_bits(blocks[..., 2:]) - 16) * _half(blocks, 0)


def _q5_1(blocks: Tensor) -> Tensor:
    return _five_bits(blocks[..., 4:]) * _half(blocks, 0) + _half(blocks, 2)


def _q8_0(blocks: Tensor) -> Tensor:
    return blocks[..., 2:].bitcast(dtypes.int8) * _half(blocks, 0)


def _scaled_by_parts(blocks: Tensor, values: Tensor) -> Tensor:
    """Each of a block's eight parts has a 6-bit scale and minimum, and the block scales those."""
    # The first four of each are the low bits of a byte. The others are a nibble from the last
    # four bytes, under the two bits that are left over.
    first = blocks[..., 4:12].unflatten(-1, (2, 4)).int()
    nibbles = _fields(blocks[..., 12:16], 4, 4).unflatten(-1, (2, 4))
    both = (first & 63).cat(nibbles | first >> 6 << 4, dim=-1)
    scales, minimums = both[..., 0, :] * _half(blocks, 0), both[..., 1, :] * _half(blocks, 2)
    return (values.unflatten(-1, (8, 32)) * scales[..., None] - minimums[..., None]).flatten(-2)


def _q2_k(blocks: Tensor) -> Tensor:
    both, values = blocks[..., :16].int(), _fields(blocks[..., 16:80], 2, 32)
    scales, minimums = (both & 15) * _half(blocks, 80), (both >> 4) * _half(blocks, 82)
    return (values.unflatten(-1, (16, 16)) * scales[..., None] - minimums[..., None]).flatten(-2)


def _q3_k(blocks: Tensor) -> Tensor:
    values = _fields(blocks[..., 32:96], 2, 32) + _fields(blocks[..., :32], 1, 32) * 4
    scales = _fields(blocks[..., 96:104], 4, 8) + _fields(blocks[..., 104:108], 2, 4) * 16
    scales = (scales - 32) * _half(blocks, 108)
    return ((values - 4).unflatten(-1, (16, 16)) * scales[..., None]).flatten(-2)


def _q4_k(blocks: Tensor) -> Tensor:
    return _scaled_by_parts(blocks, _fields(blocks[..., 16:], 4, 32))


def _q5_k(blocks: Tensor) -> Tensor:
    values = _fields(blocks[..., 48:], 4, 32) + _fields(blocks[..., 16:48], 1, 32) * 16
    return _scaled_by_parts(blocks, values)


def _q6_k(blocks: Tensor) -> Tensor:
    values = _fields(blocks[..., :128], 4, 64) + _fields(blocks[..., 128:192], 2, 32) * 16
    scales = blocks[..., 192:208].bitcast(dtypes.int8) * _half(blocks, 208)
    return ((values - 32).unflatten(-1, (16, 16)) * scales[..., None]).flatten(-2)


def _iq4_levels(data: Tensor) -> Tensor:
    """Looks 4-bit codes up in a table that is held in four words, so that no memory is read."""
    codes, (first, second, third, last) = _fields(data, 4, 16), struct.unpack("<4i", _IQ4_LEVELS)
    words = (codes < 8).where((codes < 4).where(first, second), (codes < 12).where(third, last))
    return (words >> (codes & 3) * 8 & 255) - 128


def _iq4_nl(blocks: Tensor) -> Tensor:
    return _iq4_levels(blocks[..., 2:]) * _half(blocks, 0)


def _iq4_xs(blocks: Tensor) -> Tensor:
    scales = _fields(blocks[..., 4:8], 4, 1) + _fields(blocks[..., 2:4], 2, 1) * 16
    scales = (scales - 32) * _half(blocks, 0)
    return (_iq4_levels(blocks[..., 8:]).unflatten(-1, (8, 32)) * scales[..., None]).flatten(-2)


def _mxfp4(blocks: Tensor) -> Tensor:
    """A power of two times 4-bit floats, whose magnitudes are 0, ½, 1, 1½, 2, 3, 4 and 6."""
    codes, exponent = _fields(blocks[..., 1:], 4, 16), blocks[..., :1].int()
    halves = _MXFP4_HALVES >> (codes & 7) * 4 & 15
    half_scale = (exponent < 2).where(0x200000 << exponent, exponent - 1 << 23)
    return (codes < 8).where(halves, -halves) * half_scale.bitcast(dtypes.float32)


class Format(NamedTuple):
    name: str
    block_elements: int
    block_bytes: int
    decode: Callable[[Tensor], Tensor]
    dtype: DType | None = None
    """The dtype of a format that is not quantised."""


def _plain(name: str, dtype: DType) -> Format:
    return Format(name, 1, dtype.itemsize, lambda blocks: blocks.bitcast(dtype), dtype)


_FORMATS = {
    0: _plain("F32", dtypes.float32),
    1: _plain("F16", dtypes.float16),
    2: Format("Q4_0", 32, 18, _q4_0),
    3: Format("Q4_1", 32, 20, _q4_1),
    6: Format("Q5_0", 32, 22, _q5_0),
    7: Format("Q5_1", 32, 24, _q5_1),
    8: Format("Q8_0", 32, 34, _q8_0),
    10: Format("Q2_K", 256, 84, _q2_k),
    11: Format("Q3_K", 256, 110, _q3_k),
    12: Format("Q4_K", 256, 144, _q4_k),
    13: Format("Q5_K", 256, 176, _q5_k),
    14: Format("Q6_K", 256, 210, _q6_k),
    20: Format("IQ4_NL", 32, 18, _iq4_nl),
    23: Format("IQ4_XS", 256, 136, _iq4_xs),
    24: _plain("I8", dtypes.int8),
    25: _plain("I16", dtypes.int16),
    26: _plain("I32", dtypes.int32),
    27: _plain("I64", dtypes.int64),
    28: _plain("F64", dtypes.float64),
    30: _plain("BF16", dtypes.bfloat16),
    39: Format("MXFP4", 32, 17, _mxfp4),
}
_UNSUPPORTED = {16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S"}
_UNSUPPORTED |= {29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0"}


def format_of(ggml_type: int, subject: str = "the data") -> Format:
    if ggml_type not in _FORMATS:
        raise FileFormatError(
            f"{subject} has type {_UNSUPPORTED.get(ggml_type, ggml_type)}, which is not one of"
            f" {', '.join(each.name for each in _FORMATS.values())}"
        )
    return _FORMATS[ggml_type]


def ggml_data_to_tensor(t: Tensor, n: int, ggml_type: int) -> Tensor:
    """The first `n` elements that the bytes `t` encode, flat. Quantised types give float32.

    >>> half, q8_0 = b"\\x00\\x38", 8
    >>> ggml_data_to_tensor(Tensor(half + bytes(range(32))), 32, q8_0)[:4].tolist()
    [0.0, 0.5, 1.0, 1.5]
    """
    name, elements, nbytes, decode, _ = format_of(ggml_type)
    if t.dtype is not dtypes.uint8 or n < 0 or n % elements or t.numel() < n // elements * nbytes:
        raise ValueError(
            f"{t.dtype.name} {t.shape} does not hold {n} elements of {name},"
            f" which packs each {elements} in {nbytes} bytes"
        )
    blocks = t.flatten()[: n // elements * nbytes].reshape(n // elements, nbytes)
    return decode(blocks.to(None) if t._on_disk else blocks).flatten()


@dataclass(frozen=True)
class Packed:
    """A tensor as GGML stores it. If it is quantised, the last axis of `data` is a row's bytes."""

    data: Tensor
    format: Format | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.format is None:
            return self.data.shape
        blocks = self.data.shape[-1] // self.format.block_bytes
        return *self.data.shape[:-1], blocks * self.format.block_elements

    def decode(self) -> Tensor:
        """The elements, as an expression that takes no memory until it is realized."""
        if self.format is None:
            return self.data
        data, nbytes = (
            self.data.to(None) if self.data._on_disk else self.data,
            self.format.block_bytes,
        )
        return self.format.decode(data.unflatten(-1, (data.shape[-1] // nbytes, nbytes))).flatten(
            -2
        )
