// The functions that kernels call. Each kernel declares `arguments`, whose `zeros` are zero.

// A WGSL compiler may assume that there is no NaN, infinity or -0, and may reorder arithmetic:
// x - x and x * 0 become 0, and (x + c) - c becomes x. It can do none of that to operands that
// have been mixed with values that it cannot see.
fn left(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ arguments.zeros.x); }
fn right(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ arguments.zeros.y); }
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits ^ arguments.zeros.x); }

const SIGN = 0x80000000u;
const INFINITY = 0x7f800000u;
const NAN = 0x7fc00000u;
const ONE = 0x3f800000u;

fn magnitude(x: f32) -> u32 { return bitcast<u32>(x) & ~SIGN; }
fn sign_bit(x: f32) -> u32 { return bitcast<u32>(x) & SIGN; }
fn is_nan(x: f32) -> bool { return magnitude(x) > INFINITY; }
fn is_finite(x: f32) -> bool { return magnitude(x) < INFINITY; }
fn negative(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ SIGN); }

fn max_or_nan(a: f32, b: f32) -> f32 { return select(b, a, (left(a) > right(b)) | is_nan(a)); }
fn min_or_nan(a: f32, b: f32) -> f32 { return select(b, a, (left(a) < right(b)) | is_nan(a)); }

// A GPU's quotients and roots are off by a few units in the last place, so that 49 / 49 may be
// under 1. A step of Newton's method makes those exact that can be.
fn refine(estimate: f32, better: f32) -> f32 {
  return select(estimate, better, is_finite(better) & (magnitude(estimate) != 0u));
}

fn divide(a: f32, b: f32) -> f32 {
  let quotient = left(left(a) / right(b));
  return refine(quotient, quotient + left(fma(-quotient, b, a)) / right(b));
}

fn square_root(x: f32) -> f32 {
  let root = left(sqrt(left(x)));
  return refine(root, root + left(fma(-root, root, x)) / right(2.0 * root));
}

// A magnitude, as mantissa * 2^exponent with a mantissa of exactly 24 bits.
struct Parts { mantissa: u32, exponent: i32 }

fn parts_of(bits: u32) -> Parts {
  let field = max(bits >> 23u, 1u);
  let mantissa = bits - ((field - 1u) << 23u);
  let shift = countLeadingZeros(mantissa) - 8u;
  return Parts(mantissa << shift, i32(field) - i32(shift) - 150);
}

// Exact, by long division, eight bits at a time.
fn float_remainder(a: f32, b: f32) -> f32 {
  if !is_finite(a) | is_nan(b) | (magnitude(b) == 0u) { return from_bits(NAN); }
  if magnitude(a) < magnitude(b) { return a; }
  let dividend = parts_of(magnitude(a));
  let divisor = parts_of(magnitude(b));
  var rest = dividend.mantissa % divisor.mantissa;
  for (var gap = dividend.exponent - divisor.exponent; gap > 0; gap -= 8) {
    rest = (rest << u32(min(gap, 8))) % divisor.mantissa;
  }
  let shift = countLeadingZeros(rest) - 8u;
  let field = divisor.exponent + 150 - i32(shift);
  let bits = (u32(max(field - 1, 0)) << 23u) + ((rest << shift) >> u32(clamp(1 - field, 0, 31)));
  return bitcast<f32>(select(bits, 0u, rest == 0u) | sign_bit(a));
}

fn high_product(a: u32, b: u32) -> u32 {
  let lower = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let upper = (a & 0xffffu) * (b >> 16u) + (lower & 0xffffu);
  return (a >> 16u) * (b >> 16u) + (lower >> 16u) + (upper >> 16u);
}

// 96 bits of 1 / 2π, from a bit under 160 on. The first word is the whole part.
fn turn_bits(start: u32) -> vec3<u32> {
  const FIRST = vec4(0x00000000u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u);
  const LAST = vec4(0x7d4d3770u, 0x36d8a566u, 0x4f10e410u, 0x7f9458eau);
  var words = select(FIRST, vec4(FIRST.yzw, LAST.x), start >= 32u);
  words = select(words, vec4(FIRST.zw, LAST.xy), start >= 64u);
  words = select(words, vec4(FIRST.w, LAST.xyz), start >= 96u);
  words = select(words, LAST, start >= 128u);
  let shift = vec3(start & 31u);
  return (words.xyz << shift) | ((words.yzw >> vec3(1u)) >> (31u - shift));
}

// sin(|x| + quarters * π/2). WGSL's own promises 11 bits, and only from -π to π. Here turns are
// counted in integers, with just those bits of 1 / 2π that give a fraction.
fn shifted_sine(x: f32, quarters: u32) -> f32 {
  let parts = parts_of(max(magnitude(x), 0x3f000000u));
  let window = turn_bits(u32(parts.exponent + 32));
  let lowest = high_product(parts.mantissa, window.z);
  let low = parts.mantissa * window.y + lowest;
  let carry = high_product(parts.mantissa, window.y) + u32(low < lowest);
  let high = parts.mantissa * window.x + carry;

  let nearest = (high + (1u << 29u)) >> 30u;
  let past = high - (nearest << 30u);
  let before = u32(i32(past) >> 31u);  // all ones if the nearest quarter is ahead
  let size = (f32(past ^ before) + f32(low ^ before) * 0x1p-32f) * (6.283185307179586 * 0x1p-32);
  let is_small = magnitude(x) < 0x3f490fdbu;  // π/4
  let r = left(select(select(size, -size, before != 0u), abs(x), is_small));
  let quarter = nearest * u32(!is_small) + quarters;

  let s = r * r;
  let odd = r + r * s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s * (1.0 / 362880))));
  let even = 1 + s * (-0.5 + s * (1.0 / 24 + s * (-1.0 / 720 + s * (1.0 / 40320 - s / 3628800))));
  let bits = bitcast<u32>(select(odd, even, (quarter & 1u) != 0u)) ^ ((quarter & 2u) << 30u);
  return from_bits(select(NAN, bits, is_finite(x)));
}

fn sine(x: f32) -> f32 { return from_bits(bitcast<u32>(shifted_sine(x, 0u)) ^ sign_bit(x)); }
fn cosine(x: f32) -> f32 { return shifted_sine(x, 1u); }

// The top 12 bits. The product of two of these is exact.
fn top(x: f32) -> f32 { return from_bits(bitcast<u32>(x) & 0xfffff000u); }

fn two_to(n: i32) -> f32 { return from_bits(u32(n + 127) << 23u); }

// 2^(y * log2(x)) for a finite magnitude that is not zero. The logarithm has a head and a tail,
// since y multiplies its error.
fn positive_power(bits: u32, y: f32) -> f32 {
  const LOG2_E = 1.4426950408889634;
  const LOG2_E_TOP = 1477.0 / 1024;
  let parts = parts_of(bits);
  let halve = parts.mantissa > 0xb504f3u;  // leaves 1 + f between the square roots of 1/2 and 2
  let n = f32(parts.exponent + 23 + i32(halve));
  let f = left(f32(parts.mantissa) * select(0x1p-23f, 0x1p-24f, halve) - 1.0);
  let s = left(divide(f, f + 2.0));
  let z = s * s;
  let series = z * (2.0 / 3 + z * (2.0 / 5 + z * (2.0 / 7 + z * (2.0 / 9 + z * (2.0 / 11)))));
  let exact = left(top(f) * LOG2_E_TOP);
  let beyond_top = left(f - top(f)) + s * left(series - f);  // ln(1 + f) - top(f)
  let rest = left(beyond_top * LOG2_E + top(f) * (LOG2_E - LOG2_E_TOP));
  let head = top(n + exact + rest);
  let tail = left(left(left(n - head) + exact) + rest);

  let large = left(top(y) * head);
  let small = left(left(y - top(y)) * head + y * tail);
  let whole = round(clamp(large + small, -200.0, 200.0));
  let half = i32(whole) >> 1u;
  let fraction = clamp(left(large - whole) + small, -1.0, 1.0);
  return left(exp2(fraction) * two_to(half)) * two_to(i32(whole) - half);
}

// For n up to 15. It is exact where the result can be.
fn whole_power(x: f32, n: u32) -> f32 {
  let squared = left(x * x);
  let fourth = left(squared * squared);
  let low = select(1.0, x, (n & 1u) != 0u) * select(1.0, squared, (n & 2u) != 0u);
  let high = select(1.0, fourth, (n & 4u) != 0u) * select(1.0, fourth * fourth, (n & 8u) != 0u);
  return left(low) * right(high);
}

// With the special cases of C's pow.
fn power(x: f32, y: f32) -> f32 {
  let base = magnitude(x);
  const HUGE = 0x53800000u;  // 2^40, past which no result changes
  let exponent = select(from_bits(HUGE | sign_bit(y)), y, magnitude(y) < HUGE);
  let is_whole = trunc(exponent) == exponent;
  let is_odd = is_whole & (trunc(exponent * 0.5) != exponent * 0.5);
  let is_extreme = (base == 0u) | (base == INFINITY);
  var bits = bitcast<u32>(positive_power(base, exponent));
  if is_extreme { bits = select(0u, INFINITY, (base == 0u) == (exponent < 0.0)); }
  if is_whole & (exponent >= 0.0) & (exponent < 16.0) {
    bits = bitcast<u32>(whole_power(from_bits(base), u32(exponent)));
  }
  if is_odd { bits |= sign_bit(x); }
  if is_nan(x) | is_nan(y) | ((sign_bit(x) != 0u) & !is_whole & !is_extreme) { bits = NAN; }
  if (magnitude(y) == 0u) | (bitcast<u32>(x) == ONE) { bits = ONE; }
  return from_bits(bits);
}
