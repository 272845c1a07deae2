"""Random words, from the Threefry-2x32 cipher."""

from __future__ import annotations

import math
from collections.abc import Sequence

from loomgrad.dtype import dtypes
from loomgrad.ops.registry import operation
from loomgrad.uop import tensors
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.series import horner
from loomgrad.uop.shapes import ceil_div, tidy

WORD = dtypes.uint32
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_ONE = 0x3F800000  # as a float32
_SINE = [(-1) ** n * math.tau ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(6)]


def threefry(x0: UOp, x1: UOp, key0: UOp, key1: UOp) -> tuple[UOp, UOp]:
    """The 20-round cipher, on 32-bit words."""
    keys = (key0, key1, key0 ^ key1 ^ _KEY_PARITY)
    x0, x1 = x0 + key0, x1 + key1
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x0 = x0 + x1
            x1 = ((x1 << bits) | (x1 >> 32 - bits)) ^ x0
        x0, x1 = x0 + keys[group % 3], x1 + (keys[(group + 1) % 3] + group)
    return x0, x1


def block_at(number: UOp, words: Size, state: Sequence[UOp]) -> tuple[UOp, UOp]:
    """One block of a draw of `words`."""
    (key, seed, counter), half = state, as_index(ceil_div(words, 2))
    block = number.cast(WORD) + counter
    key = key + (block < counter).cast(WORD)  # the counter carries into the key, as on the host
    if half.vmax > 1 << 32:
        key = key + number.floordiv(1 << 32).cast(WORD)
    return threefry(block, block + half.cast(WORD), key, seed)


def word_at(position: UOp, words: Size, state: Sequence[UOp]) -> UOp:
    """The first words of all the blocks come before the second words."""
    is_first = position < (half := as_index(ceil_div(words, 2)))
    return is_first.where(*block_at(is_first.where(position, position - half), words, state))


def words_for(like: UOp) -> Size:
    """How many words of the stream a vector of this length and dtype takes."""
    return ceil_div(tidy(like.shape[0] * like.dtype.itemsize), WORD.itemsize)


@operation("random_bits", symbolic=True)
def random_bits(like: UOp, *state: UOp) -> UOp:
    """Unsigned integers such as `like` would hold, from a key, a seed and a counter."""
    dtype, words, width = like.dtype, words_for(like), 8 * like.dtype.itemsize
    element = tensors.iota(like.shape[0])
    if width == 64:
        low, high = (word_at(element * 2 + at, words, state).cast(dtype) for at in (0, 1))
        return low | (high << 32)
    word = word_at(element.floordiv(32 // width), words, state)
    return (word >> element.floormod(32 // width).cast(WORD) * width).cast(dtype)


random_bits.register_types(lambda like, *_: [(like.shape, like.dtype)])


@operation("random_normals", symbolic=True)
def random_normals(like: UOp, *state: UOp) -> UOp:
    """The Box-Muller transform of two rows of float32 draws, which are each block's two words."""
    words = block_at(tensors.iota(like.shape[0]), tidy(2 * like.shape[0]), state)
    turn, fraction = map(_plus_one, words)
    # cos(2πu) is sin(2πx), for an x that is exact and small enough for a short series.
    x = (turn - 1.5).alu(Ops.ABS) - 0.25
    return horner(x * x, _SINE) * x * _radius(fraction)


def _plus_one(word: UOp) -> UOp:
    """One more than the float32 draw of a word."""
    return ((word >> 9) + _ONE).bitcast(dtypes.float32)


def _radius(shifted: UOp) -> UOp:
    """sqrt(-2 log(1 - v)), from 1 + v. For a small v, the fast logarithm is too coarse."""
    v, usual = shifted - 1, (2 - shifted).approximate(Ops.LOG2) * (-2 * math.log(2))
    return (v < 2.0**-7).where(horner(v, (2, 1, 2 / 3)) * v, usual).approximate(Ops.SQRT)


random_normals.register_types(lambda like, *_: [(like.shape, dtypes.float32)])
