// Stands in for include/ptx.cuh, and for what NVRTC has built in, on the host.
// The matrix layouts follow the PTX ISA's "Matrix Fragments" sections, not the Target.

#include "simulator.h"

#define __CUDA_ARCH__ 800
#define DEVICE static inline
#define __global__
#define __launch_bounds__(...)
#define __syncthreads() simulator_barrier(__LINE__)
#define shared_memory simulator_local
#define threadIdx (Index{simulator_thread})
#define blockIdx (Index{simulator_group})
#define aligned simulator_aligned

struct Index { unsigned x; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

DEVICE void await_earlier_kernels() {}
DEVICE void prefetch(const void*) {}
DEVICE float widen(float16 x) { return simulator_from_float16(x.bits); }

DEVICE unsigned narrow_pair(float16, float low, float high) {
  return simulator_to_float16(low) | simulator_to_float16(high) << 16;
}

DEVICE unsigned narrow_pair(bfloat16, float low, float high) {
  return simulator_to_bfloat16(low) | simulator_to_bfloat16(high) << 16;
}

DEVICE float flush(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
DEVICE float approx_exp2(float x) { return flush(exp2f(x)); }
DEVICE float approx_log2(float x) { return log2f(flush(x)); }
DEVICE float approx_sqrt(float x) { return sqrtf(flush(x)); }
DEVICE float approx_reciprocal(float x) { return flush(1 / flush(x)); }

// These take -0 to be less than +0.
DEVICE float max_or_nan(float a, float b) {
  return a > b || a != a || (a == b && __builtin_signbit(b)) ? a : b;
}

DEVICE float min_or_nan(float a, float b) { return -max_or_nan(-a, -b); }

DEVICE unsigned shuffle_word(unsigned word, int mask) {
  return simulator_shuffle(word, simulator_thread % 32 ^ mask);
}

DEVICE unsigned round_to_tf32(float x) {
  unsigned bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7fffe000 : (bits + 0x1000) & 0xffffe000;  // ties go away from zero
}

// A copy lands at once here. The PYTHON device checks the waits.
template <int lanes, class T> DEVICE void copy_async(T* to, const T* from, bool gate) {
  struct alignas(lanes * sizeof(T)) Vector { T values[lanes]; };
  *aligned((Vector*)to) = gate ? *aligned((const Vector*)from) : Vector{};
}

DEVICE void commit_copies() {}
template <int pending> DEVICE void wait_for_copies() {}

template <bool transposed, class T, int N> DEVICE void load_matrices(T (&to)[N], const T* row) {
  int lane = simulator_thread % 32;
  SimulatorOperands* rows = simulator_operands();
  memcpy(rows->a[lane], aligned((const uint4*)row), 16);
  simulator_share_operands();
  for (int i = 0; i < N; i++) {
    int own = lane / 4, across = lane % 4 * 2 + i % 2;
    to[i] = ((T*)rows->a[i / 2 * 8 + (transposed ? across : own)])[transposed ? own : across];
  }
}

// Each register of A and B holds `packed` elements that are neighbours along K.
DEVICE void mma(float* d, const unsigned* a, const unsigned* b, const float* c, int packed,
                float (*decode)(unsigned)) {
  int group = simulator_thread % 32 >> 2, in_group = simulator_thread % 4;
  SimulatorOperands* operands = simulator_operands();
  for (int part = 0; part < packed; part++) {
    int near = in_group * packed + part, far = near + 4 * packed, shift = 16 * part;
    operands->a[group][near] = decode(a[0] >> shift);
    operands->a[group + 8][near] = decode(a[1] >> shift);
    operands->a[group][far] = decode(a[2] >> shift);
    operands->a[group + 8][far] = decode(a[3] >> shift);
    operands->b[near][group] = decode(b[0] >> shift);
    operands->b[far][group] = decode(b[1] >> shift);
  }
  simulator_share_operands();
  for (int i = 0; i < 4; i++) {
    int row = i < 2 ? group : group + 8, column = in_group * 2 + (i & 1);
    d[i] = simulator_dot(operands, row, column, 8 * packed, c[i]);
  }
}

DEVICE void mma_m16n8k8_float64(double* d, const double* a, const double* b, const double* c) {
  int group = simulator_thread % 32 >> 2, in_group = simulator_thread % 4;
  SimulatorOperands* operands = simulator_operands();
  auto left = [&](int row) { return (double*)operands->a[row]; };
  auto right = [&](int k) { return (double*)operands->b[k]; };
  for (int i = 0; i < 4; i++) left(group + i % 2 * 8)[in_group + i / 2 * 4] = a[i];
  for (int i = 0; i < 2; i++) right(in_group + i * 4)[group] = b[i];
  simulator_share_operands();
  for (int i = 0; i < 4; i++) {
    double sum = c[i];
    for (int k = 0; k < 8; k++) sum += left(group + i / 2 * 8)[k] * right(k)[in_group * 2 + i % 2];
    d[i] = sum;
  }
}

DEVICE float from_tf32(unsigned bits) { return __builtin_bit_cast(float, bits & 0xffffe000); }

#define mma_f16(d, a, b, c) mma(d, a, b, c, 2, simulator_from_float16)
#define mma_bf16(d, a, b, c) mma(d, a, b, c, 2, simulator_from_bfloat16)
#define mma_tf32(d, a, b, c) mma(d, a, b, c, 1, from_tf32)
