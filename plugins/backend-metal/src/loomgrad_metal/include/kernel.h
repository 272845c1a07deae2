// What rendered kernels call. The simulator runs this file as it is.

#include <metal_stdlib>
using namespace metal;

// A product must be rounded before it is added, or x * s - max(x * s) would not be 0 at the maximum.
#pragma METAL fp contract(off)

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")

INLINE float from_bfloat16(ushort bits) { return as_type<float>((uint)bits << 16); }

INLINE ushort to_bfloat16(float x) {
  uint bits = as_type<uint>(x);
  return (ushort)(x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16);
}

// Apple's compiler gets (x >> 16) % 3 and its like wrong, so it must not see how `a` was made.
template <typename T> INLINE T remainder_of(T a, T b) {
  volatile T hidden = a;
  return hidden % b;
}

// `memory` points to vectors of `width` elements, in any address space.
template <int count, int width, typename T, typename Pointer>
INLINE void load_vectors(thread T* lanes, Pointer memory, bool gate) {
  UNROLL for (int i = 0; i < count / width; i++) {
    vec<T, width> chunk = vec<T, width>(T(0));
    if (gate) chunk = memory[i];
    UNROLL for (int j = 0; j < width; j++) lanes[i * width + j] = chunk[j];
  }
}

template <int count, int width, typename T, typename Pointer>
INLINE void store_vectors(thread T* lanes, Pointer memory, bool gate) {
  UNROLL for (int i = 0; i < count / width; i++) {
    vec<T, width> chunk;
    UNROLL for (int j = 0; j < width; j++) chunk[j] = lanes[i * width + j];
    if (gate) memory[i] = chunk;
  }
}

// simd_shuffle_xor takes neither bools nor 64-bit integers.
template <typename T> INLINE T shuffle_xor(T x, ushort mask) { return simd_shuffle_xor(x, mask); }

INLINE bool shuffle_xor(bool x, ushort mask) { return shuffle_xor((uint)x, mask) != 0u; }

INLINE ulong shuffle_xor(ulong x, ushort mask) {
  return (ulong)shuffle_xor((uint)(x >> 32), mask) << 32 | (ulong)shuffle_xor((uint)x, mask);
}

INLINE long shuffle_xor(long x, ushort mask) { return (long)shuffle_xor((ulong)x, mask); }

template <int count, typename T>
INLINE void shuffle_xor_lanes(thread T* to, thread T* from, ushort mask) {
  UNROLL for (int i = 0; i < count; i++) to[i] = shuffle_xor(from[i], mask);
}

// d = a @ b + c over a SIMD group, in which each thread holds two elements of each matrix.
template <typename T>
INLINE void multiply(thread float* d, thread T* a, thread T* b, thread float* c) {
  simdgroup_matrix<T, 8, 8> left, right;
  simdgroup_matrix<float, 8, 8> total;
  UNROLL for (int i = 0; i < 2; i++) {
    left.thread_elements()[i] = a[i];
    right.thread_elements()[i] = b[i];
    total.thread_elements()[i] = c[i];
  }
  simdgroup_multiply_accumulate(total, left, right, total);
  UNROLL for (int i = 0; i < 2; i++) d[i] = total.thread_elements()[i];
}

// The target's matrix units, by their names.
#define multiply_float16 multiply<half>
#define multiply_float32 multiply<float>

INLINE void multiply_bfloat16(thread float* d, thread ushort* a, thread ushort* b, thread float* c) {
  float left[2] = {from_bfloat16(a[0]), from_bfloat16(a[1])};
  float right[2] = {from_bfloat16(b[0]), from_bfloat16(b[1])};
  multiply<float>(d, left, right, c);
}
