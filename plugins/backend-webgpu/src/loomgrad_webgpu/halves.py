"""float16 as its bits in a word, on an adapter whose `unpack2x16float` is exact.

Some adapters refuse a shader that has these instructions, so they are not in library.wgsl.
"""

from __future__ import annotations

_WIDEN = "fn from_half(bits: u32) -> f32 { return unpack2x16float(bits).x; }"

# The zeros keep a compiler from fusing it with the arithmetic before, or undoing it after.
_PACK = """
fn to_half(x: f32) -> u32 { return pack2x16float(vec2(left(x), 0.0)) ^ arguments.zeros.y; }
"""

# Adding a float whose last place is that of the result makes the adder do the rounding. A carry
# goes on into the exponent, and sizes stop at 2^16, whose code is that of infinity.
_ROUND = """
fn to_half(x: f32) -> u32 {
  let size = min(magnitude(x), 0x47800000u);
  let exponent = max(size >> 23u, 113u);
  let anchor = (exponent + 13u) << 23u;
  let steps = bitcast<u32>(from_bits(size) + bitcast<f32>(anchor)) - anchor;
  return select(steps + ((exponent - 113u) << 10u), 0x7e00u, is_nan(x)) | (sign_bit(x) >> 16u);
}
"""


def library(packs: bool) -> str:
    """`from_half` and `to_half`. With `packs`, the adapter's instruction does the rounding."""
    return _WIDEN + (_PACK if packs else _ROUND)
