"""Threefry-2x32, the cipher behind random draws.

As one node, it costs little in a draw that is never computed, such as a weight's before loading.
"""

from __future__ import annotations

from loomgrad.dtype import dtypes
from loomgrad.ops.registry import ValueType, operation
from loomgrad.uop.graph import UOp
from loomgrad.uop.shapes import broadcast

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def enciphered(x0: UOp, x1: UOp, key0: UOp, key1: UOp) -> tuple[UOp, UOp]:
    """The 20 rounds, on 32-bit words."""
    keys = (key0, key1, key0 ^ key1 ^ _KEY_PARITY)
    x0, x1 = x0 + key0, x1 + key1
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x0 = x0 + x1
            x1 = ((x1 << bits) | (x1 >> 32 - bits)) ^ x0
        x0, x1 = x0 + keys[group % 3], x1 + (keys[(group + 1) % 3] + group)
    return x0, x1


@operation("threefry", symbolic=True)
def threefry_word(is_first: UOp, x0: UOp, x1: UOp, key0: UOp, key1: UOp) -> UOp:
    """The first word of the enciphered block, or else its second."""
    return is_first.where(*enciphered(x0, x1, key0, key1))


@threefry_word.register_types
def _types(*operands: UOp) -> list[ValueType]:
    return [(broadcast(*[each.shape for each in operands]), dtypes.uint32)]
