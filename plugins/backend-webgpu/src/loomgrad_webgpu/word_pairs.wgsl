// 64-bit integers as pairs of words, the low one first, in two's complement.

alias Pair = vec2<u32>;

fn pair_add(a: Pair, b: Pair) -> Pair {
  let low = a.x + b.x;
  return Pair(low, a.y + b.y + u32(low < a.x));
}

fn pair_sub(a: Pair, b: Pair) -> Pair {
  return Pair(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

fn pair_mul(a: Pair, b: Pair) -> Pair {
  let x = vec2(a.x & 0xffffu, a.x >> 16u);
  let y = vec2(b.x & 0xffffu, b.x >> 16u);
  let first = x.y * y.x + ((x.x * y.x) >> 16u);
  let second = x.x * y.y + (first & 0xffffu);
  return Pair(a.x * b.x, x.y * y.y + (first >> 16u) + (second >> 16u) + a.x * b.y + a.y * b.x);
}

fn pair_less(a: Pair, b: Pair, is_signed: bool) -> bool {
  let flip = u32(is_signed) << 31u;
  return select((a.y ^ flip) < (b.y ^ flip), a.x < b.x, a.y == b.y);
}

fn pair_is_negative(a: Pair, is_signed: bool) -> bool {
  return is_signed & (a.y >= 0x80000000u);
}

fn pair_negated_if(a: Pair, negates: bool) -> Pair {
  return select(a, pair_sub(Pair(), a), negates);
}

fn pair_shift_left(a: Pair, count: u32) -> Pair {
  let by = count & 31u;
  let near = Pair(a.x << by, (a.y << by) | ((a.x >> 1u) >> (31u - by)));
  return select(near, Pair(0u, near.x), (count & 32u) != 0u);
}

fn pair_shift_right(a: Pair, count: u32, is_signed: bool) -> Pair {
  let by = count & 31u;
  let fill = Pair(0u - u32(pair_is_negative(a, is_signed)));
  let x = a ^ fill;
  let near = Pair((x.x >> by) | ((x.y << 1u) << (31u - by)), x.y >> by);
  return select(near, Pair(near.y, 0u), (count & 32u) != 0u) ^ fill;
}

// The quotient and the remainder of C, by long division where a word does not hold the operands.
fn pair_divide(a: Pair, b: Pair, is_signed: bool) -> vec4<u32> {
  let below = vec2(pair_is_negative(a, is_signed), pair_is_negative(b, is_signed));
  let divisor = pair_negated_if(b, below.y);
  var quotient = pair_negated_if(a, below.x);
  var rest = Pair();
  if (quotient.y | divisor.y) == 0u {
    rest.x = (quotient.x ^ arguments.zeros.x) % divisor.x;
    quotient.x /= divisor.x;
  } else {
    for (var turn = 0u; turn < 64u; turn++) {
      rest = pair_shift_left(rest, 1u) | Pair(quotient.y >> 31u, 0u);
      let fits = !pair_less(rest, divisor, false);
      rest = select(rest, pair_sub(rest, divisor), fits);
      quotient = pair_shift_left(quotient, 1u) | Pair(u32(fits), 0u);
    }
  }
  return vec4(pair_negated_if(quotient, below.x != below.y), pair_negated_if(rest, below.x));
}

fn pair_from_word(x: u32, is_signed: bool) -> Pair {
  return Pair(x, 0u - u32(is_signed & (x >= 0x80000000u)));
}

fn pair_from_float(x: f32) -> Pair {
  let bits = bitcast<u32>(x);
  let exponent = extractBits(bits, 23u, 8u);
  let top = Pair(0u, (bits << 8u) | 0x80000000u);  // the magnitude, if the exponent were 63
  let magnitude = select(pair_shift_right(top, 190u - exponent, false), Pair(), exponent < 127u);
  return pair_negated_if(magnitude, bits >= 0x80000000u);
}

// The leading word is rounded once, with a sticky bit for all that was dropped.
fn pair_to_float(a: Pair, is_signed: bool) -> f32 {
  let below = pair_is_negative(a, is_signed);
  let magnitude = pair_negated_if(a, below);
  let dropped = 32u - countLeadingZeros(magnitude.y);
  let top = pair_shift_right(magnitude, dropped, false);
  let sticky = u32(any(pair_shift_left(top, dropped) != magnitude));
  return bitcast<f32>(bitcast<u32>(f32(top.x | sticky)) + (dropped << 23u) + (u32(below) << 31u));
}
