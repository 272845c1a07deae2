// A contraction on sm_90a. gemm.py fills in the names that start with a dollar sign.
//
// Each block stays on its multiprocessor and works through tiles. Four threads have the copy engine
// fill a ring of stages, and two warpgroups each multiply 64 rows of the tile out of them. In a
// cluster of two, one block's tile lies under the other's, and each fetches half of B for both.

#include "tiles.cuh"

constexpr int MATRICES = $matrices, DOWN = $down, ACROSS = $across, PARTS = $parts;
constexpr int TILE_M = 128, TILE_N = $width, STAGES = $stages, CLUSTER = $cluster;
constexpr int TILES = MATRICES * PARTS * DOWN * ACROSS, STEPS = $steps;
constexpr bool A_TRANSPOSED = $a_transposed, B_TRANSPOSED = $b_transposed;

using Stages = Ring<STAGES, (TILE_M + TILE_N) * LINE, CLUSTER>;
using Staged = $staged_type;

struct Arguments { $members; };
struct Maps { TensorMap a, b; };

struct Tile {
  unsigned matrix, part, row, column, first_step, last_step;

  // Tiles are numbered down the columns of a band, so those in flight share operands in L2.
  DEVICE Tile(unsigned number) {
    constexpr int BAND = 16;
    unsigned within = number % (DOWN * ACROSS), band = within / (BAND * ACROSS);
    unsigned rest = within % (BAND * ACROSS), height = min(BAND, int(DOWN - band * BAND));
    matrix = number / (DOWN * ACROSS) / PARTS, part = number / (DOWN * ACROSS) % PARTS;
    first_step = 1ull * part * STEPS / PARTS, last_step = (part + 1ull) * STEPS / PARTS;
    row = (band * BAND + rest % height) * TILE_M;
    column = rest / height * TILE_N;
  }
};

$wgmma
// The kernel's own stores, for a thread's share of what its warp has staged.
DEVICE void epilogue(const Staging<Staged>& staging$epilogue_parameters) {
$epilogue
}

// A stage's copies are dealt out to the fetchers: A's two blocks, and then this block's share of B.
DEVICE void produce(Stages ring, unsigned fetcher, const Maps& maps) {
  unsigned rank = blockIdx.x % CLUSTER, copies = 2 + (TILE_N / 64 + CLUSTER - 1 - rank) / CLUSTER;
  if (fetcher >= copies) return;
  for (int number = blockIdx.x; number < TILES; number += gridDim.x) {
    Tile tile(number);
#pragma unroll 1
    for (unsigned step = tile.first_step; step < tile.last_step; step++, ring.advance()) {
      ring.wait_until_empty();
      if (fetcher == 0) ring.expect();
#pragma unroll
      for (unsigned turn = 0; turn < 2; turn++) {
        unsigned copy = fetcher + turn * FETCHING_WARPS;
        if (copy < 2) {
          unsigned block = tile.row / 64 + copy;
          copy_box<1>(ring.address() + copy * BLOCK, maps.a, ring.full(), $a_corner);
        } else if (copy < copies) {
          unsigned nth = (copy - 2) * CLUSTER + rank, block = tile.column / 64 + nth;
          copy_box<CLUSTER>(ring.address() + (2 + nth) * BLOCK, maps.b, ring.full(), $b_corner);
        }
      }
    }
  }
}

DEVICE void multiply(float (&sums)[TILE_N / 2], Stages& ring, int half, int steps) {
  Stages previous = ring;
#pragma unroll 1
  for (int step = 0; step < steps; step++, ring.advance()) {
    unsigned left = ring.address() + half * BLOCK, right = ring.address() + TILE_M * LINE;
    ring.wait_until_full();
    wgmma_begin();
#pragma unroll
    for (int nth = 0; nth < 4; nth++)
      wgmma(sums, describe<A_TRANSPOSED, TILE_M>(left, nth),
            describe<B_TRANSPOSED, TILE_N>(right, nth), step | nth);
    wgmma_commit();
    wgmma_wait<1>();  // the step before this one is done with its stage
    if (step) previous.release();
    previous = ring;
  }
  wgmma_wait<0>();
  pin(sums);
  previous.release();
}

extern "C" __global__ void __launch_bounds__(384, 1)
#if $cluster > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
$name($parameters, const __grid_constant__ Maps maps) {
  Arguments arguments = {$arguments};
  char* stagings = shared_memory + Stages::BYTES;
  unsigned barriers = shared_address(stagings + MULTIPLYING_WARPS * STAGING);
  Stages ring = {shared_address(shared_memory), barriers};
  ring.initialize();
  CLUSTER == 1 ? __syncthreads() : cluster_sync();
  await_earlier_kernels();

  int warp = warp_number(), lane = threadIdx.x % 32;
  if (warp < 0) {
    shrink_registers<40>();
    if (lane == 0) produce(ring, warp + FETCHING_WARPS, maps);
  } else {
    grow_registers<232>();
    Staging<Staged> staging = {stagings + warp * STAGING, lane};
    float sums[TILE_N / 2];
    for (int number = blockIdx.x; number < TILES; number += gridDim.x) {
      Tile tile(number);
      multiply(sums, ring, warp / 4, tile.last_step - tile.first_step);
      // One copy of the epilogue: four of a long one, among this many live registers, can take the
      // compiler a minute.
#pragma unroll 1
      for (int block = 0; block < TILE_N / 64; block++) {
        int down = tile.row / 16 + warp, across = tile.column / 64 + block;
#pragma unroll
        for (int held = 0; held < TILE_N / 64; held++)
          if (held == block) staging.write(sums + 32 * held);
        epilogue(staging$epilogue_arguments);
      }
    }
  }
  if (CLUSTER > 1) cluster_sync();  // a block must outlast its partner's arrivals
}
