// What the sm_90a kernels share: getting operands into shared memory, and results out of it.
//
// An operand lies in slabs of 64 elements along K, and a slab has a block for each 64 rows. A block
// is a line of 128 bytes for each row or, if the operand is transposed, for each element along K.

#include "hopper.cuh"

constexpr int LINE = 128, BLOCK = 64 * LINE, SLAB = 64, STAGING = 4096;
constexpr int FETCHING_WARPS = 4, MULTIPLYING_WARPS = 8;

// One side's place in a ring of stages, which the copy engine fills and two warpgroups empty.
template <int stages, int bytes, int cluster = 1> struct Ring {
  static constexpr int BYTES = stages * bytes, BARRIER_BYTES = stages * 16;
  unsigned start, barriers, stage = 0, parity = 0;

  DEVICE unsigned address() const { return start + stage * bytes; }
  DEVICE unsigned full() const { return barriers + 16 * stage; }
  DEVICE unsigned empty() const { return full() + 8; }

  DEVICE void initialize() const {
    if (threadIdx.x < stages) {
      barrier_init(full() + 16 * threadIdx.x, 1);
      barrier_init(empty() + 16 * threadIdx.x, 2 * cluster);
      publish_barriers();
    }
  }

  DEVICE void advance() {
    if (++stage == stages) stage = 0, parity ^= 1;
  }

  DEVICE void wait_until_empty() const { barrier_wait(empty(), parity ^ 1); }
  DEVICE void expect() const { barrier_expect(full(), bytes); }
  DEVICE void wait_until_full() const { barrier_wait(full(), parity); }

  // Tells every block that fills the stage that this warpgroup is done with it.
  DEVICE void release() const {
    int thread = threadIdx.x % 128;
    if (thread < cluster) cluster == 1 ? barrier_arrive(empty()) : barrier_arrive(empty(), thread);
  }
};

// The nth 16 elements along K of an operand with so many rows in each slab.
template <bool transposed, int rows> DEVICE Descriptor describe(unsigned address, int nth) {
  int skip = nth / 4 * rows * LINE + nth % 4 * (transposed ? 16 * LINE : 32);
  return matrix_descriptor(address, BLOCK) + skip / 16;
}

DEVICE float rough_exp(float x) { return rough_exp2(x * 1.44269504f); }

// From 0 for those that multiply. The shuffle tells the compiler that a warp's threads agree.
DEVICE int warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0) - FETCHING_WARPS; }

// Turns a warp's fragments of 16 rows by 64 columns into vectors.
template <class T> struct Staging {
  using Fragments = unsigned[8 * sizeof(T)];

  char* memory;
  int lane;

  // Where a row has its nth 16 bytes. Rows are scrambled differently, to use all the banks.
  DEVICE char* at(int row, int nth) const {
    int scramble = sizeof(T) == 2 ? row % 8 : row % 4 * 2 ^ nth / 8;
    return memory + row * 64 * sizeof(T) + (nth ^ scramble) * 16;
  }

  DEVICE static void narrow(Fragments& words, const float* sums) {
#pragma unroll
    for (int i = 0; i < sizeof words / 4; i++) {
      if constexpr (sizeof(T) == 2) words[i] = narrow_pair(T{}, sums[2 * i], sums[2 * i + 1]);
      else words[i] = bits_of(sums[i]);
    }
  }

  DEVICE void write(const Fragments& words) const {
    __syncwarp();
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int part = 0; part < 4; part++)
        store_fragments(shared_address(at(lane % 16, 2 * part + lane / 16)), words + 4 * part);
    } else {
#pragma unroll
      for (int pair = 0; pair < 16; pair++) {
        char* place = at(lane / 4 + pair % 2 * 8, pair / 2 * 2 + lane % 4 / 2) + lane % 2 * 8;
        *(uint2*)place = {words[2 * pair], words[2 * pair + 1]};
      }
    }
    __syncwarp();
  }

  DEVICE void write(const float* sums) const {
    Fragments words;
    narrow(words, sums);
    write(words);
  }

  template <int N> DEVICE void read_row(T (&vector)[N], int row, unsigned nth) const {
    using C = ChunkOf<sizeof vector>;
#pragma unroll
    for (int i = 0; i < sizeof vector; i += sizeof(C)) {
      unsigned byte = nth * sizeof vector + i;
      C chunk = *(C*)(at(row, byte / 16) + byte % 16);
      memcpy((char*)vector + i, &chunk, sizeof chunk);
    }
  }

  DEVICE void read_column(T (&vector)[8], int row, unsigned column) const {
    constexpr int COUNT = 16 / sizeof(T);
#pragma unroll
    for (int i = 0; i < 8; i++) vector[i] = ((T*)at(row + i, column / COUNT))[column % COUNT];
  }
};
