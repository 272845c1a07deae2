// What every kernel includes. A vector is an array, which these view as one of clang's vectors.

template <class T, int N>
using Vector __attribute__((ext_vector_type(N))) = T;

// HVX's aligned accesses drop an address's low bits. So this type promises no alignment, and clang
// uses them only where it can prove one, from that of the buffers, the scratchpad and the arrays.
template <class T, int N>
struct [[gnu::packed]] Unaligned {
  Vector<T, N> lanes;
};

#define AT(T, N, address) (((Unaligned<T, N>*)(address))->lanes)
#define SPLAT(T, N, scalar) ((Vector<T, N>)(T)(scalar))
#define CONVERT(T, N, vector) __builtin_convertvector(vector, Vector<T, N>)
#define ALIGNED(pointer) __builtin_assume_aligned(pointer, 128)

using s8 = signed char;
using u8 = unsigned char;
using s16 = short;
using u16 = unsigned short;
using s32 = int;
using u32 = unsigned;

template <int N>
bool all_open(const bool* gate) {
  unsigned long long all = 0x0101010101010101;
  for (int word = 0; word < N / 8; word++) all &= ((const unsigned long long*)gate)[word];
  return all == 0x0101010101010101;
}

// HVX has no masked load, and a lane whose gate is closed may be outside all memory.
template <class T, int N>
[[gnu::noinline]] void load_masked(void* lanes, const void* address, const bool* gate) {
  if (all_open<N>(gate)) AT(T, N, ALIGNED(lanes)) = AT(T, N, address);
  else for (int l = 0; l < N; l++) ((T*)lanes)[l] = gate[l] ? ((const T*)address)[l] : 0;
}

template <class T, int N>
[[gnu::noinline]] void store_masked(void* address, const void* lanes, const bool* gate) {
  if (all_open<N>(gate)) AT(T, N, address) = AT(T, N, ALIGNED(lanes));
  else for (int l = 0; l < N; l++) if (gate[l]) ((T*)address)[l] = ((const T*)lanes)[l];
}

// A value of which the optimiser knows nothing.
template <class T>
T opaque(T x) {
  asm("" : "+r"(x));
  return x;
}

// result = lanes * factor + sum, in one instruction for a register. The factor must fit in 16 bits.
template <int N>
[[gnu::always_inline]] inline void multiply_add(void* result, const void* lanes, int factor,
                                                const void* sum) {
  int both_halves = __builtin_HEXAGON_A2_combine_ll(factor, factor);
#pragma unroll
  for (int at = 0; at < N; at += 32)
    AT(s32, 32, (s32*)result + at) = __builtin_HEXAGON_V6_vmpyiwh_acc_128B(
        AT(s32, 32, (s32*)sum + at), AT(s32, 32, (s32*)lanes + at), both_halves);
}

// Floats from 2^23 on are whole, so adding that much rounds to the nearest, with ties to even.
inline float round_to_even(float x) {
  float size = __builtin_fabsf(x);
  return size < 0x1p23f ? __builtin_copysignf(size + 0x1p23f - 0x1p23f, x) : x;
}
