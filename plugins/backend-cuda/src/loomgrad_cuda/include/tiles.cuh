// What the sm_90a kernels share: the TMA pipeline, and the epilogue's staging in shared memory.
//
// An operand lies in K tiles of 64 elements, each with a box for every 64 rows. A box has a line of
// 128 bytes for each row or, if the operand is transposed, for each element along K.

#include "hopper.cuh"

constexpr int LINE_BYTES = 128, BOX_BYTES = 64 * LINE_BYTES, TILE_K = 64, STAGING_BYTES = 4096;
constexpr int PRODUCER_WARPS = 4, CONSUMER_WARPS = 8;

// A producer's or consumer's state in a multistage pipeline: a ring buffer with full and empty
// mbarriers, which TMA fills and two warpgroups consume. A launch may set other stages than these.
template <int stages, int bytes, int cluster = 1> struct Pipeline {
  static constexpr int BYTES = stages * bytes, BARRIER_BYTES = stages * 16;
  unsigned start, barriers, stage_count = stages, stage_bytes = bytes, stage = 0, phase = 0;

  DEVICE unsigned address() const { return start + stage * stage_bytes; }
  DEVICE unsigned full() const { return barriers + 16 * stage; }
  DEVICE unsigned empty() const { return full() + 8; }

  DEVICE void initialize() const {
    if (threadIdx.x < stages) {
      barrier_init(full() + 16 * threadIdx.x, 1);
      barrier_init(empty() + 16 * threadIdx.x, 2 * cluster);
      fence_barrier_init();
    }
  }

  DEVICE void advance() {
    if (++stage == stage_count) stage = 0, phase ^= 1;
  }

  DEVICE void producer_acquire() const { barrier_wait(empty(), phase ^ 1); }
  DEVICE void expect_bytes() const { barrier_expect(full(), stage_bytes); }
  DEVICE void consumer_wait() const { barrier_wait(full(), phase); }

  // Tells every block that fills the stage that this warpgroup is done with it.
  DEVICE void consumer_release() const {
    int thread = threadIdx.x % 128;
    if (thread < cluster) cluster == 1 ? barrier_arrive(empty()) : barrier_arrive(empty(), thread);
  }
};

// The wgmma descriptor of the nth 16 elements along K, for an operand with `rows` in each K tile.
template <bool transposed, int rows> DEVICE Descriptor descriptor(unsigned address, int nth) {
  int skip = nth / 4 * rows * LINE_BYTES + nth % 4 * (transposed ? 16 * LINE_BYTES : 32);
  return matrix_descriptor(address, BOX_BYTES) + skip / 16;
}

DEVICE float approx_exp(float x) { return approx_exp2(x * 1.44269504f); }

// From 0 for consumers, and negative for producers. The shuffle shows that it is warp-uniform.
DEVICE int warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0) - PRODUCER_WARPS; }

// Epilogue staging: turns a warp's accumulator fragments of 16 rows by 64 columns into vectors.
template <class T> struct Staging {
  using Fragments = unsigned[8 * sizeof(T)];

  char* memory;
  int lane;

  // Where a row has its nth 16 bytes. An XOR swizzle avoids bank conflicts.
  DEVICE char* at(int row, int nth) const {
    int swizzle = sizeof(T) == 2 ? row % 8 : row % 4 * 2 ^ nth / 8;
    return memory + row * 64 * sizeof(T) + (nth ^ swizzle) * 16;
  }

  DEVICE static void narrow(Fragments& words, const float* accumulators) {
#pragma unroll
    for (int i = 0; i < sizeof words / 4; i++) {
      if constexpr (sizeof(T) == 2)
        words[i] = narrow_pair(T{}, accumulators[2 * i], accumulators[2 * i + 1]);
      else words[i] = bits_of(accumulators[i]);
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

  DEVICE void write(const float* accumulators) const {
    Fragments words;
    narrow(words, accumulators);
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
