// A contraction on sm_90a. gemm.py fills in the names that start with a dollar sign.
//
// Each block stays on its multiprocessor and works through tiles. One thread has the copy engine
// fill a ring of stages, and two warpgroups each multiply 64 rows of the tile out of them. In a
// cluster of two, one block's tile lies under the other's, and each fetches half of B for both.

#include "hopper.cuh"

constexpr int BATCHES = $batches, M = $m, N = $n, K = $k;
constexpr int TILE_M = 128, TILE_N = $tile_n, TILE_K = 64, STAGES = $stages, CLUSTER = $cluster;
constexpr int DOWN = (M + CLUSTER * TILE_M - 1) / (CLUSTER * TILE_M) * CLUSTER;
constexpr int ACROSS = (N + TILE_N - 1) / TILE_N;
constexpr int TILES = BATCHES * DOWN * ACROSS, STEPS = (K + TILE_K - 1) / TILE_K;
constexpr bool A_TRANSPOSED = $a_transposed, B_TRANSPOSED = $b_transposed;

// Shared memory holds the stages, each warp's staging, and two barriers for each stage.
constexpr int LINE = 128, BLOCK = 64 * LINE, STAGE = (TILE_M + TILE_N) * LINE, STAGING = 4096;
constexpr int STAGING_START = STAGES * STAGE, BARRIERS_START = STAGING_START + 8 * STAGING;

using Staged = $staged_type;

struct Tile {
  int matrix, row, column;

  // Tiles are numbered down the columns of a band, so those in flight share operands in L2.
  DEVICE Tile(unsigned number) {
    constexpr int BAND = 16;
    unsigned within = number % (DOWN * ACROSS), band = within / (BAND * ACROSS);
    unsigned rest = within % (BAND * ACROSS), height = min(BAND, int(DOWN - band * BAND));
    matrix = number / (DOWN * ACROSS);
    row = (band * BAND + rest % height) * TILE_M;
    column = rest / height * TILE_N;
  }
};

// One side's place in the ring of stages.
struct Ring {
  unsigned start, stage, parity;

  DEVICE unsigned a() const { return start + stage * STAGE; }
  DEVICE unsigned b() const { return a() + TILE_M * LINE; }
  DEVICE unsigned full() const { return start + BARRIERS_START + 16 * stage; }
  DEVICE unsigned empty() const { return full() + 8; }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// Turns a warp's fragments of 16 rows by 64 columns into vectors of 8 along the rows.
template <class T> struct Staging {
  char* memory;
  int lane;

  // Where a row has its nth 16 bytes. Rows are scrambled differently, to use all the banks.
  DEVICE char* at(int row, int nth) const {
    int scramble = sizeof(T) == 2 ? row % 8 : row % 4 * 2 ^ nth / 8;
    return memory + row * 64 * sizeof(T) + (nth ^ scramble) * 16;
  }

  DEVICE void write(const float* sums) const {
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int part = 0; part < 4; part++, sums += 8) {
        unsigned words[4];
#pragma unroll
        for (int i = 0; i < 4; i++) words[i] = narrow_pair(T{}, sums[2 * i], sums[2 * i + 1]);
        store_fragments(shared_address(at(lane % 16, 2 * part + lane / 16)), words);
      }
    } else {
#pragma unroll
      for (int pair = 0; pair < 16; pair++, sums += 2) {
        char* place = at(lane / 4 + pair % 2 * 8, pair / 2 * 2 + lane % 4 / 2) + lane % 2 * 8;
        *(float2*)place = {sums[0], sums[1]};
      }
    }
  }

  DEVICE void read(T (&vector)[8], int rows_down) const {
    constexpr int PARTS = sizeof vector / 16;
    uint4 parts[PARTS];
#pragma unroll
    for (int i = 0; i < PARTS; i++) parts[i] = *(uint4*)at(lane / 8 + rows_down, lane % 8 * PARTS + i);
    memcpy(vector, parts, sizeof vector);
  }
};

// The kernel's own stores, for four vectors that lie four rows apart.
DEVICE void epilogue(const Staging<Staged>& staging, $epilogue_parameters) {
$epilogue
}

// Fetches this block's share of the lines of an operand's stage.
template <bool transposed, int rows, int sharers>
DEVICE void fetch(unsigned to, const TensorMap& map, unsigned barrier, int row, int k, int3 batch) {
  constexpr auto copy = sharers == 2 ? copy_box_to_pair : copy_box;
  int line = blockIdx.x % sharers * ((transposed ? TILE_K : rows) / sharers);
  to += line * LINE;
  if constexpr (transposed) {
#pragma unroll
    for (int i = 0; i < rows / 64; i++)
      copy(to + i * BLOCK, map, barrier, row + 64 * i, k + line, batch);
  } else {
    copy(to, map, barrier, k, row + line, batch);
  }
}

DEVICE void produce(Ring ring, const TensorMap& a, const TensorMap& b) {
  for (int number = blockIdx.x; number < TILES; number += gridDim.x) {
    Tile tile(number);
    int3 a_batch = {$a_batch}, b_batch = {$b_batch};
#pragma unroll 1
    for (int k = 0; k < K; k += TILE_K, ring.advance()) {
      barrier_wait(ring.empty(), ring.parity ^ 1);
      barrier_expect(ring.full(), STAGE);
      fetch<A_TRANSPOSED, TILE_M, 1>(ring.a(), a, ring.full(), tile.row, k, a_batch);
      fetch<B_TRANSPOSED, TILE_N, CLUSTER>(ring.b(), b, ring.full(), tile.column, k, b_batch);
    }
  }
}

// Starts to add the product of the operands' nth 16 elements along K, or to overwrite with it.
DEVICE void wgmma(float (&sums)[TILE_N / 2], unsigned a, unsigned b, int nth, int adds) {
  auto left = matrix_descriptor(a, BLOCK) + nth * (A_TRANSPOSED ? LINE : 2);
  auto right = matrix_descriptor(b, BLOCK) + nth * (B_TRANSPOSED ? LINE : 2);
  asm volatile("{.reg .pred adds; setp.ne.b32 adds, $adds, 0;"
               " wgmma.mma_async.sync.aligned.m64n${tile_n}k16.f32.$operand_type.$operand_type"
               " {$registers}, $descriptors, adds, 1, 1, $a_transposed, $b_transposed;}"
               : $accumulators
               : "l"(left), "l"(right), "r"(adds));
}

// Tells every block that fills a stage that this warpgroup is done with it.
DEVICE void release(unsigned empty) {
  int thread = threadIdx.x % 128;
  if (thread < CLUSTER) CLUSTER == 1 ? barrier_arrive(empty) : barrier_arrive(empty, thread);
}

DEVICE void multiply(float (&sums)[TILE_N / 2], Ring& ring, int half) {
  unsigned previous = 0;
#pragma unroll 1
  for (int step = 0; step < STEPS; step++, ring.advance()) {
    barrier_wait(ring.full(), ring.parity);
    wgmma_begin();
#pragma unroll
    for (int nth = 0; nth < 4; nth++) wgmma(sums, ring.a() + half * BLOCK, ring.b(), nth, step | nth);
    wgmma_commit();
    wgmma_wait<1>();  // the step before this one is done with its stage
    if (step) release(previous);
    previous = ring.empty();
  }
  wgmma_wait<0>();
  pin(sums);
  release(previous);
}

extern "C" __global__ void __launch_bounds__(384, 1)
#if $cluster > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
$name($parameters, const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b) {
  Ring ring = {shared_address(shared_memory), 0, 0};
  if (threadIdx.x < STAGES) {
    Ring own = {ring.start, threadIdx.x};
    barrier_init(own.full(), 1);
    barrier_init(own.empty(), 2 * CLUSTER);
    publish_barriers();
  }
  CLUSTER == 1 ? __syncthreads() : cluster_sync();

  // The shuffle tells the compiler that a warp's threads agree.
  int warp = __shfl_sync(~0u, threadIdx.x / 32, 0) - 4, lane = threadIdx.x % 32;
  if (warp < 0) {
    shrink_registers<40>();
    if (threadIdx.x == 0) produce(ring, a, b);
  } else {
    grow_registers<232>();
    Staging<Staged> staging = {shared_memory + STAGING_START + warp * STAGING, lane};
    float sums[TILE_N / 2];
    for (int number = blockIdx.x; number < TILES; number += gridDim.x) {
      Tile tile(number);
      int row = tile.row + 16 * warp + lane / 8;
      multiply(sums, ring, warp / 4);
#pragma unroll
      for (int part = 0; part < TILE_N / 64; part++) {
        int vector = tile.column / 8 + 8 * part + lane % 8;
        __syncwarp();
        staging.write(sums + 32 * part);
        __syncwarp();
        epilogue(staging, $epilogue_arguments);
      }
    }
  }
  if (CLUSTER > 1) cluster_sync();  // a block must outlast its partner's arrivals
}
