// A contraction on sm_90a. gemm.py fills in the names that start with a dollar sign.
//
// Each block stays on its multiprocessor and works through tiles. Four threads have the copy engine
// fill a ring of stages, and two warpgroups each multiply 64 rows of the tile out of them. In a
// cluster of two, one block's tile lies under the other's, and each fetches half of B for both.
// A tile's stores may be put off, and made in pieces while the next one is multiplied.

#include "tiles.cuh"

constexpr int MATRICES = $matrices, DOWN = $down, ACROSS = $across, PARTS = $parts;
constexpr int TILE_M = 128, TILE_N = $width, STAGES = $stages, CLUSTER = $cluster;
constexpr unsigned ROW_BLOCKS = $row_blocks, COLUMN_BLOCKS = $column_blocks;
constexpr int BLOCKS = TILE_N / 64, PIECES = $pieces;
constexpr int PERIOD = $period, LAST_DEPTH = $last_depth;  // of every so many steps, one is short
constexpr bool PUTS_OFF = $puts_off;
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
    constexpr int BAND = ACROSS > 8 ? 16 : CLUSTER;
    unsigned within = number % (DOWN * ACROSS), band = within / (BAND * ACROSS);
    unsigned rest = within % (BAND * ACROSS), height = min(BAND, int(DOWN - band * BAND));
    matrix = number / (DOWN * ACROSS) / PARTS, part = number / (DOWN * ACROSS) % PARTS;
    first_step = 1ull * part * STEPS / PARTS, last_step = (part + 1ull) * STEPS / PARTS;
    row = (band * BAND + rest % height) * TILE_M;
    column = rest / height * TILE_N;
  }
};

$wgmma
// A warpgroup's half of a tile, summed a step at a time.
struct Multiplier {
  Stages ring;
  int half, steps = 0;
  Stages previous;
  float sums[TILE_N / 2];

  template <int depth> DEVICE void start() {
    unsigned left = ring.address() + half * BLOCK, right = ring.address() + TILE_M * LINE;
    wgmma_begin();
#pragma unroll
    for (int nth = 0; nth < depth / 16; nth++)
      wgmma(sums, describe<A_TRANSPOSED, TILE_M>(left, nth),
            describe<B_TRANSPOSED, TILE_N>(right, nth), steps | nth);
    wgmma_commit();
  }

  DEVICE void step(unsigned first) {
    ring.wait_until_full();
    LAST_DEPTH < SLAB && (first + steps + 1) % PERIOD == 0 ? start<LAST_DEPTH>() : start<SLAB>();
    wgmma_wait<1>();  // the step before this one is done with its stage
    if (steps++) previous.release();
    previous = ring;
    ring.advance();
  }

  DEVICE void go_on_to(int goal, unsigned first = 0) {
#pragma unroll 1
    while (steps < goal) step(first);
  }

  DEVICE void finish(const Tile& tile) {
    go_on_to(tile.last_step - tile.first_step, tile.first_step);
    wgmma_wait<0>();
    pin(sums);
    previous.release();
    steps = 0;
  }
};

// The kernel's own stores, for a thread's share of what its warp has staged.
DEVICE void epilogue(const Staging<Staged>& staging$epilogue_parameters) {
$epilogue
}

// A piece of them, whose loads are made a piece earlier.
struct Loaded {
  unsigned words[$loaded_words + 1];

  template <class T> DEVICE void put(int at, const T& x) { memcpy(words + at, &x, sizeof x); }
  template <class T> DEVICE void get(T& x, int at) const { memcpy(&x, words + at, sizeof x); }
};

DEVICE void load_piece(Loaded& loaded$piece_loads_parameters) {
$piece_loads
}

DEVICE void store_piece(const Staging<Staged>& staging, const Loaded& loaded$piece_parameters) {
$piece
}

// A stage's copies are dealt out to the fetchers: A's two blocks, and then this block's share of B.
// Past the end they fetch the last block again, which is quicker than to be sent zeros.
DEVICE void produce(Stages ring, unsigned fetcher, const Maps& maps) {
  unsigned rank = blockIdx.x % CLUSTER, copies = 2 + (BLOCKS + CLUSTER - 1 - rank) / CLUSTER;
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
          unsigned block = min(tile.row / 64 + copy, ROW_BLOCKS - 1);
          copy_box<1>(ring.address() + copy * BLOCK, maps.a, ring.full(), $a_corner);
        } else if (copy < copies) {
          unsigned nth = (copy - 2) * CLUSTER + rank;
          unsigned block = min(tile.column / 64 + nth, COLUMN_BLOCKS - 1);
          copy_box<CLUSTER>(ring.address() + (2 + nth) * BLOCK, maps.b, ring.full(), $b_corner);
        }
      }
    }
  }
}

// Loops over blocks stay rolled: four copies of a long epilogue, among this many live registers,
// can take the compiler a minute.
struct Consumer {
  const Arguments& arguments;
  Multiplier multiplier;
  Staging<Staged> staging;
  int warp, lane;

  DEVICE void store(const Tile& tile) {
#pragma unroll 1
    for (int block = 0; block < BLOCKS; block++) {
      int down = tile.row / 16 + warp, across = tile.column / 64 + block;
#pragma unroll
      for (int each = 0; each < BLOCKS; each++)
        if (each == block) staging.write(multiplier.sums + 32 * each);
      epilogue(staging$epilogue_arguments);
    }
  }

  DEVICE void load(Loaded& loaded, const Tile& tile, unsigned nth) {
    int down = tile.row / 16 + warp, across = tile.column / 64 + nth / PIECES, piece = nth % PIECES;
    load_piece(loaded$piece_loads_arguments);
  }

  // The pieces are spread over the steps, and the warpgroups take turns where there is room.
  DEVICE void store_while_multiplying(const Tile& tile) {
    constexpr int COUNT = BLOCKS * PIECES, LAG = STEPS / COUNT / 2;
    Loaded next;
    load(next, tile, 0);
    Staging<Staged>::Fragments held[BLOCKS];
#pragma unroll
    for (int each = 0; each < BLOCKS; each++) {
      staging.narrow(held[each], multiplier.sums + 32 * each);
      pin(held[each]);
    }
    staging.write(held[0]);
#pragma unroll 1
    for (unsigned nth = 0; nth < COUNT; nth++) {
#pragma unroll
      for (int each = 1; each < BLOCKS; each++)
        if (nth == each * PIECES) staging.write(held[each]);
      Loaded loaded = next;
      if (nth + 1 < COUNT) load(next, tile, nth + 1);
      multiplier.go_on_to(1ull * nth * STEPS / COUNT + 1 + multiplier.half * LAG);
      int down = tile.row / 16 + warp, across = tile.column / 64 + nth / PIECES;
      int piece = nth % PIECES;
      store_piece(staging, loaded$piece_arguments);
    }
  }

  DEVICE void run() {
    for (int number = blockIdx.x; number < TILES; number += gridDim.x) {
      multiplier.finish(number);
      while (PUTS_OFF && number + gridDim.x < TILES) {
        store_while_multiplying(number);
        multiplier.finish(number += gridDim.x);
      }
      store(number);
    }
  }
};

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
    Consumer{arguments, {ring, warp / 4}, {stagings + warp * STAGING, lane}, warp, lane}.run();
  }
  if (CLUSTER > 1) cluster_sync();  // a block must outlast its partner's arrivals
}
