"""Flash attention with dropout on its weights, of which only one bit each is stored.

The bits are those that `dropout` would choose. Where flash attention cannot drop weights, one pass
finds the softmax's statistics, and a second weighs the values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from loomgrad.dtype import DType, dtypes
from loomgrad.ops.attentions import attention, attention_gradients, score_product, weights_body
from loomgrad.ops.batching import over_leading_axes
from loomgrad.ops.flash import FlashDropout, argument
from loomgrad.ops.randomness import WORD, block_at, word_at
from loomgrad.ops.registry import ValueType, operation
from loomgrad.uop import tensors
from loomgrad.uop.args import Shape, Slice
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.placement import batched_placement
from loomgrad.uop.polynomials import exact_quotient
from loomgrad.uop.shapes import ceil_div, product, tidy

KEYS_PER_WORD = 16
_FEWEST_COLUMNS = 16  # of the values, for the pass that only needs the statistics
_BITS = dtypes.uint16


def _words(shape: Shape) -> Shape:
    return *shape[:-1], ceil_div(shape[-1], KEYS_PER_WORD)


@operation("dropout_bits", symbolic=True)
def dropout_bits(like: UOp, *state: UOp, p: float) -> UOp:
    """For scores of the shape of `like`, whether each one's float32 draw is at least `p`.

    A block of the cipher gives two words, half a draw apart, so the rows go in pairs if they can.
    """
    rows, keys, count = product(like.shape[:-1]), like.shape[-1], product(like.shape)
    half = exact_quotient(rows, 2)
    shape = rows if half is None else half, ceil_div(keys, KEYS_PER_WORD), KEYS_PER_WORD
    row, word, bit = (tensors.positions(shape, axis) for axis in range(3))
    position = row * keys + word * KEYS_PER_WORD + bit
    draws = [word_at(position, count, state)] if half is None else block_at(position, count, state)
    dropped = max(math.ceil(dtypes.float32.convert(p) * 2**23), 1) * 2**9  # of all words
    kept = [(x > dropped - 1).cast(WORD) << KEYS_PER_WORD * at for at, x in enumerate(draws)]
    terms = tensors.expand(sum(kept[1:], kept[0]) << bit.cast(WORD), shape)
    packed = tensors.contiguous(tensors.reduce(tensors.to_device(terms, like.device), Ops.ADD, [2]))
    shifts = tensors.positions((len(draws), 1, 1, 1), 0).cast(WORD) * KEYS_PER_WORD
    return tensors.reshape((packed >> shifts).cast(_BITS), _words(like.shape))


dropout_bits.register_types(lambda like, *_, p: [(_words(like.shape), _BITS)])


def with_dropout(
    operands: Sequence[UOp], attributes: dict[str, Any], bits: UOp, p: float
) -> tuple[list[UOp], dict[str, Any]]:
    """The arguments of `dropout_attention`, from those of `attention` and `dropout_bits`."""
    keys = tensors.iota(operands[1].shape[-2])
    spread = tensors.expand(tensors.unsqueeze(bits, len(bits.shape)), (*bits.shape, KEYS_PER_WORD))
    words = tensors.reshape(spread, (*bits.shape[:-1], tidy(bits.shape[-1] * KEYS_PER_WORD)))
    words = tensors.shrink(words, [Slice(0, size) for size in (*bits.shape[:-1], *keys.shape)])
    masks = UOp.const(WORD, 1) << keys.floormod(KEYS_PER_WORD).cast(WORD)
    word, mask = argument(len(operands) - 3, _BITS), argument(len(operands) - 2, WORD)
    scale = UOp.const(attributes["score"].dtype, 1 / (1 - p) if p < 1 else 0)
    factor = (word.cast(WORD) & mask).ne(0).where(scale, 0)
    return [*operands, words, masks], {**attributes, "factor": factor}


@operation("dropout_attention", symbolic=True)
def dropout_attention(
    query: UOp, key: UOp, value: UOp, *others: UOp, score: UOp, dtype: DType, factor: UOp
) -> list[UOp]:
    """As `attention`, with each weight times `factor`: a `where` of the last two operands."""
    width = value.shape[-1]
    spare = max(width - _FEWEST_COLUMNS, 0) if isinstance(width, int) else 0
    few = tensors.pad_or_crop(value, [(0, 0)] * (len(value.shape) - 1) + [(0, -spare)])
    _, *statistics = attention(query, key, few, *others[:-2], score=score, dtype=dtype)
    body = weights_body(score, 1, 3, factor)
    operands = value, query, key, *statistics, *others[1:]
    result = score_product(*operands, score=body, products=1, transposed=False)
    return [result.cast(dtype), *statistics]


@dropout_attention.register_types
def _types(*operands: UOp, factor: UOp, **attributes: Any) -> Sequence[ValueType]:
    return attention.types(*operands, **attributes)


dropout_attention.register_loop(FlashDropout)
dropout_attention.register_vjp(attention_gradients)
dropout_attention.register_batching(over_leading_axes)
dropout_attention.register_fixed_sizes(attention.fixed_sizes)
dropout_attention.register_sharding(lambda *operands, **_: batched_placement(operands, 2))
