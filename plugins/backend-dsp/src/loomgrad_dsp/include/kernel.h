// What every kernel includes. A vector is an array, which these view as one of clang's vectors.

// HVX's aligned accesses drop an address's low bits. So this type promises no alignment, and clang
// uses them only where it can prove one, from that of the buffers, the scratchpad and the arrays.
template <class T, int N>
using Vector __attribute__((ext_vector_type(N), aligned(1))) = T;

#define AT(T, N, address) (*(Vector<T, N>*)(address))
#define SPLAT(T, N, scalar) ((Vector<T, N>)(T)(scalar))
#define CONVERT(T, N, vector) __builtin_convertvector(vector, Vector<T, N>)
#define ALIGNED(pointer) __builtin_assume_aligned(pointer, 128)

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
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

// Floats from 2^23 on are whole, so adding that much rounds to the nearest, with ties to even.
inline float round_to_even(float x) {
  float size = __builtin_fabsf(x);
  return size < 0x1p23f ? __builtin_copysignf(size + 0x1p23f - 0x1p23f, x) : x;
}
