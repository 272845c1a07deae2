// What rendered kernels call. It is plain C++, which the simulator runs as it is.

#include "ptx.cuh"

template <class To, class From> DEVICE To bit_cast(From x) {
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

#if __CUDA_ARCH__ < 800

DEVICE unsigned round_to_bfloat16(float x) {
  unsigned bits = bit_cast<unsigned>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE unsigned narrow_pair(bfloat16, float low, float high) {
  return round_to_bfloat16(low) | round_to_bfloat16(high) << 16;
}

DEVICE float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }

#endif

DEVICE float widen(bfloat16 x) { return bit_cast<float>((unsigned)x.bits << 16); }

template <class T> DEVICE T narrow(float x) { return T{(unsigned short)narrow_pair(T{}, x, 0)}; }

template <class T, int N> DEVICE void narrow_vector(T (&to)[N], const float (&from)[N]) {
#pragma unroll
  for (int i = 0; i + 1 < N; i += 2) {
    unsigned pair = narrow_pair(T{}, from[i], from[i + 1]);
    memcpy(to + i, &pair, 4);
  }
  if constexpr (N % 2) to[N - 1] = narrow<T>(from[N - 1]);
}

// The widest access, of at most 16 bytes, that a vector of this size divides into.
template <int bytes> struct Chunk { using Type = uint4; };
template <> struct Chunk<8> { using Type = uint2; };
template <> struct Chunk<4> { using Type = unsigned; };
template <> struct Chunk<2> { using Type = unsigned short; };
template <> struct Chunk<1> { using Type = unsigned char; };
template <int bytes> using ChunkOf = typename Chunk<bytes & -bytes>::Type;

// The gate chooses between whole words, so that narrow lanes stay packed while a load is in flight.
template <class T, int N> DEVICE void load_vector(T (&lanes)[N], const T* memory, bool gate) {
  using C = ChunkOf<sizeof lanes>;
#pragma unroll
  for (int i = 0; i < sizeof lanes / sizeof(C); i++) {
    C chunk = {};
    if (gate) chunk = *aligned((const C*)memory + i);
    memcpy((char*)lanes + i * sizeof chunk, &chunk, sizeof chunk);
  }
}

template <class T, int N> DEVICE void store_vector(const T (&lanes)[N], T* memory, bool gate) {
  using C = ChunkOf<sizeof lanes>;
#pragma unroll
  for (int i = 0; i < sizeof lanes / sizeof(C); i++) {
    C chunk;
    memcpy(&chunk, (const char*)lanes + i * sizeof chunk, sizeof chunk);
    if (gate) *aligned((C*)memory + i) = chunk;
  }
}

template <class T> struct Same { using Type = T; };

// For a scalar or an array of any type.
template <class T> DEVICE void shuffle_xor(T& to, const typename Same<T>::Type& from, int mask) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &from, sizeof(T));
#pragma unroll
  for (int i = 0; i < sizeof words / 4; i++) words[i] = shuffle_word(words[i], mask);
  memcpy(&to, words, sizeof(T));
}

// Volatile accesses go to the cache that all multiprocessors share.
DEVICE void publish(volatile unsigned long long* to, unsigned long long word) { *to = word; }

DEVICE void await_word(unsigned long long& word, const volatile unsigned long long* from) {
  do word = *from;
  while (!word);
}

DEVICE float approx_divide(float a, float b) { return a * approx_reciprocal(b); }

// An IEEE division would double its cost. Results that are subnormal come out as zero.
DEVICE float sigmoid(float x) { return approx_reciprocal(1 + expf(-x)); }

// Both halves are computed, since the lanes of a warp seldom agree on a branch.
DEVICE float hyperbolic_tangent(float x) {
  float size = fabsf(x), square = x * x;
  float far = fmaf(approx_reciprocal(approx_exp2(size * 2.88539008f) + 1), -2, 1);
  float series = fmaf(square, -0.0062691197f, 0.02111096f);
  series = fmaf(fmaf(fmaf(series, square, -0.05387395f), square, 0.13332915f), square, -0.3333333f);
  return copysignf(size < 0.6f ? fmaf(series * square, size, size) : far, x);
}

#if __CUDA_ARCH__ >= 800

// The tensor core instructions, by the names of the target's MatrixUnits.
#define DEFINE_UNIT(type, instruction)                                                          \
  DEVICE void mma_m16n8k16_##type(float* d, const type* a, const type* b, const float* c) {     \
    unsigned words[6];                                                                          \
    memcpy(words, a, 16);                                                                       \
    memcpy(words + 4, b, 8);                                                                    \
    instruction(d, words, words + 4, c);                                                        \
  }
DEFINE_UNIT(float16, mma_f16)
DEFINE_UNIT(bfloat16, mma_bf16)

DEVICE void mma_m16n8k8_tf32(float* d, const float* a, const float* b, const float* c) {
  unsigned words[6];
#pragma unroll
  for (int i = 0; i < 6; i++) words[i] = round_to_tf32(i < 4 ? a[i] : b[i - 4]);
  mma_tf32(d, words, words + 4, c);
}

#endif
