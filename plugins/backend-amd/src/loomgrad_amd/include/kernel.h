// What rendered kernels call. The simulator runs this file as it is.

#define DEVICE static inline __device__ __attribute__((always_inline))

extern __shared__ __attribute__((aligned(64))) char shared_memory[];

// The compiler's own type has rounded differently from release to release.
struct bfloat16 {
  unsigned short bits;

  bfloat16() = default;

  __device__ explicit bfloat16(float x) {
    unsigned wide = __builtin_bit_cast(unsigned, x);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }

  __device__ explicit operator float() const {
    return __builtin_bit_cast(float, (unsigned)bits << 16);
  }
};

// A vector is aligned to the largest power of two that divides its size, up to 16 bytes.
template <int bytes> constexpr int alignment = bytes % 16 ? bytes & -bytes : 16;

template <class T, int N> DEVICE void load_vector(T (&lanes)[N], const T* memory, bool gate) {
  constexpr int bytes = sizeof lanes;
  if (gate) __builtin_memcpy(lanes, __builtin_assume_aligned(memory, alignment<bytes>), bytes);
  else __builtin_memset(lanes, 0, bytes);
}

template <class T, int N> DEVICE void store_vector(const T (&lanes)[N], T* memory, bool gate) {
  constexpr int bytes = sizeof lanes;
  if (gate) __builtin_memcpy(__builtin_assume_aligned(memory, alignment<bytes>), lanes, bytes);
}

// For a scalar or an array of any type.
template <class T, class From> DEVICE void shuffle_xor(T& to, const From& from, int mask) {
  constexpr int count = (sizeof(T) + 3) / 4;
  int words[count] = {};
  __builtin_memcpy(words, &from, sizeof(T));
#pragma unroll
  for (int i = 0; i < count; i++) words[i] = __shfl_xor(words[i], mask);
  __builtin_memcpy(&to, words, sizeof(T));
}

template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));

// The targets' matrix units, by their names: d = a @ b + c, over a wave. A chip is asked only for
// the instructions that a kernel calls.
#define DEFINE_UNIT(name, Operand, sums, instruction, ...)                     \
  DEVICE void name(float* d, const void* a, const void* b, const float* c) {   \
    Operand left, right;                                                       \
    Vector<float, sums> total;                                                 \
    __builtin_memcpy(&left, a, sizeof left);                                   \
    __builtin_memcpy(&right, b, sizeof right);                                 \
    __builtin_memcpy(&total, c, sizeof total);                                 \
    total = __builtin_amdgcn_##instruction(left, right, total, ##__VA_ARGS__); \
    __builtin_memcpy(d, &total, sizeof total);                                 \
  }

template <int N> using Halves = Vector<_Float16, N>;
template <int N> using Shorts = Vector<short, N>;

DEFINE_UNIT(wmma_gfx11_float16, Halves<16>, 8, wmma_f32_16x16x16_f16_w32)
DEFINE_UNIT(wmma_gfx11_bfloat16, Shorts<16>, 8, wmma_f32_16x16x16_bf16_w32)
DEFINE_UNIT(wmma_gfx12_float16, Halves<8>, 8, wmma_f32_16x16x16_f16_w32_gfx12)
DEFINE_UNIT(wmma_gfx12_bfloat16, Shorts<8>, 8, wmma_f32_16x16x16_bf16_w32_gfx12)
DEFINE_UNIT(mfma_float16, Halves<4>, 4, mfma_f32_16x16x16f16, 0, 0, 0)
DEFINE_UNIT(mfma_bfloat16, Shorts<4>, 4, mfma_f32_16x16x16bf16_1k, 0, 0, 0)
DEFINE_UNIT(mfma_float32, float, 4, mfma_f32_16x16x4f32, 0, 0, 0)

// On gfx90a the float16 instruction takes operands under 2^-14, such as small gradients, as zero.
DEVICE void mfma_widened_float16(float* d, const _Float16* a, const _Float16* b, const float* c) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    float left = a[i], right = b[i];
    mfma_float32(d, &left, &right, i ? d : c);
  }
}
