// The instructions that C++ cannot spell. The simulator has its own file of this name.

#define DEVICE __device__ __forceinline__

extern __shared__ __align__(1024) char shared_memory[];

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

// Where the simulator checks a vector's alignment.
template <class T> DEVICE T* aligned(T* pointer) { return pointer; }

// Programmatic dependent launch: from sm_90 on, a kernel is launched while the one before it still
// runs, so every kernel starts with this wait. The loop runs once: a load from a restricted pointer
// may be moved past a barrier, but not a loop.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  unsigned rows;
  do {
    asm volatile("griddepcontrol.wait; mov.u32 %0, %%nctaid.y;" : "=r"(rows)::"memory");
  } while (rows > 1);
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE float widen(float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Rounds two floats into one word, which is cheaper than rounding them one by one.
DEVICE unsigned narrow_pair(float16, float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(pair) : "f"(low), "f"(high));
#endif
  return pair;
}

// These are good to 2 ulp, or the logarithm to 2^-22, and take subnormals for zero.
#define DEFINE_APPROXIMATION(name, instruction)          \
  DEVICE float name(float x) {                           \
    asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x)); \
    return x;                                            \
  }
DEFINE_APPROXIMATION(approx_exp2, "ex2")
DEFINE_APPROXIMATION(approx_log2, "lg2")
DEFINE_APPROXIMATION(approx_sqrt, "sqrt")
DEFINE_APPROXIMATION(approx_reciprocal, "rcp")

DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

DEVICE unsigned shuffle_word(unsigned word, int mask) { return __shfl_xor_sync(~0u, word, mask); }

#if __CUDA_ARCH__ >= 800

DEVICE unsigned narrow_pair(bfloat16, float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

DEVICE unsigned round_to_tf32(float x) {
  unsigned word;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
  return word;
}

// With a false gate it reads nothing, and writes zeros. Only 16 bytes can bypass the L1 cache.
template <int lanes, class T> DEVICE void copy_async(T* to, const T* from, bool gate) {
  constexpr int bytes = lanes * sizeof(T);
  unsigned local = __cvta_generic_to_shared(to), read = gate ? bytes : 0;
  if constexpr (bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(local), "l"(from), "r"(read));
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 ::"r"(local), "l"(from), "n"(bytes), "r"(read));
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

template <int pending> DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

#define LDMATRIX(form, outputs, ...)                                                         \
  if constexpr (transposed)                                                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8." form ".trans.shared.b16 " outputs ";"         \
                 : __VA_ARGS__ : "r"(local));                                                \
  else                                                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8." form ".shared.b16 " outputs ";"               \
                 : __VA_ARGS__ : "r"(local))

template <bool transposed, class T, int N> DEVICE void load_matrices(T (&to)[N], const T* row) {
  unsigned local = __cvta_generic_to_shared(row), w[4];
  if constexpr (N == 8) {
    LDMATRIX("x4", "{%0, %1, %2, %3}, [%4]", "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]));
  } else {
    LDMATRIX("x2", "{%0, %1}, [%2]", "=r"(w[0]), "=r"(w[1]));
  }
  memcpy(to, w, sizeof to);
}

// d = a @ b + c, over a warp.
#define DEFINE_MMA(name, shape, type)                                                      \
  DEVICE void name(float* d, const unsigned* a, const unsigned* b, const float* c) {       \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32"            \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"    \
                 : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])                          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]),       \
                   "f"(c[0]), "f"(c[1]), "f"(c[2]), "f"(c[3]));                            \
  }
DEFINE_MMA(mma_f16, "m16n8k16", "f16")
DEFINE_MMA(mma_bf16, "m16n8k16", "bf16")
DEFINE_MMA(mma_tf32, "m16n8k8", "tf32")

DEVICE void mma_m16n8k8_float64(double* d, const double* a, const double* b, const double* c) {
#if __CUDA_ARCH__ >= 900
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"
               : "=d"(d[0]), "=d"(d[1]), "=d"(d[2]), "=d"(d[3])
               : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]),
                 "d"(c[0]), "d"(c[1]), "d"(c[2]), "d"(c[3]));
#else
  memcpy(d, c, 4 * sizeof *d);
#pragma unroll
  for (int i = 0; i < 4; i++)  // each half of the rows, by each half of k
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+d"(d[i % 2 * 2]), "+d"(d[i % 2 * 2 + 1]) : "d"(a[i]), "d"(b[i / 2]));
#endif
}

#endif
