// Persistent, warp-specialised GEMM on sm_90a. gemm.py fills the slots, which have a dollar sign.
//
// Each thread block stays on its multiprocessor and loops over tiles. Four producer threads fill a
// multistage pipeline by TMA, and two consumer warpgroups each multiply 64 rows of the tile by
// wgmma. In a cluster of two, one block's tile lies under the other's, and each multicasts half of
// B. A tile's epilogue may be overlapped, in pieces, with the next tile's main loop.
//
// A slot in a function is a number, or at symbolic sizes an argument. Then the launch also chooses
// how many of the BOXES a tile has, and its stages.

#include "tiles.cuh"

constexpr int TILE_M = 128, TILE_N = $width, STAGES = $most_stages, CLUSTER = $cluster;
constexpr int BOXES = TILE_N / 64, FEWEST_BOXES = $narrowest / 64, PIECES = $pieces;
constexpr int PERIOD = $period, LAST_DEPTH = $last_depth;  // of every so many steps, one is short
constexpr bool OVERLAPS_EPILOGUE = $overlaps_epilogue;
constexpr bool A_TRANSPOSED = $a_transposed, B_TRANSPOSED = $b_transposed;

using OperandPipeline = Pipeline<STAGES, (TILE_M + TILE_N) * LINE_BYTES, CLUSTER>;
using Staged = $staged_type;
using Product = $product_type;  // of steps, which is quicker to divide if it is short

struct Arguments { $members; };
struct Maps { TensorMap a, b; };

struct Tile {
  unsigned matrix, part, row, column, first_step, last_step;

  // Grouped rasterisation: tiles go down the columns of `group_m` rows, to share operands in L2.
  DEVICE Tile(const Arguments& arguments, unsigned number) {
    const int tiles_m = $tiles_m, tiles_n = $tiles_n, split_k = $split_k, steps = $steps;
    const int group_m = tiles_n > 8 ? 16 : CLUSTER;
    unsigned whole = number / (tiles_m * tiles_n);
    unsigned within = number % (tiles_m * tiles_n), group = within / (group_m * tiles_n);
    unsigned rest = within % (group_m * tiles_n);
    unsigned height = min(group_m, int(tiles_m - group * group_m));
    matrix = whole / split_k, part = whole % split_k;
    first_step = Product(part) * steps / split_k, last_step = (Product(part) + 1) * steps / split_k;
    row = (group * group_m + rest % height) * TILE_M;
    column = rest / height * ($boxes * 64);
  }
};

template <int boxes> DEVICE void wgmma(float* accumulators, Descriptor a, Descriptor b, int adds);

$wgmma
// The main loop over K, for a warpgroup's half of a tile.
struct Mainloop {
  const Arguments& arguments;
  OperandPipeline pipeline;
  int warpgroup, steps = 0;
  OperandPipeline previous;
  float accumulators[TILE_N / 2];

  template <int depth, int boxes = BOXES> DEVICE void issue() {
    if constexpr (boxes > FEWEST_BOXES)
      if ($boxes < boxes) return issue<depth, boxes - 1>();
    unsigned left = pipeline.address() + warpgroup * BOX_BYTES;
    unsigned right = pipeline.address() + TILE_M * LINE_BYTES;
    wgmma_fence();
#pragma unroll
    for (int nth = 0; nth < depth / 16; nth++)
      wgmma<boxes>(accumulators, descriptor<A_TRANSPOSED, TILE_M>(left, nth),
                   descriptor<B_TRANSPOSED, TILE_N>(right, nth), steps | nth);
    wgmma_commit();
  }

  DEVICE void step(unsigned first) {
    pipeline.consumer_wait();
    LAST_DEPTH < TILE_K && (first + steps + 1) % PERIOD == 0 ? issue<LAST_DEPTH>()
                                                             : issue<TILE_K>();
    wgmma_wait<1>();  // the step before this one is done with its stage
    if (steps++) previous.consumer_release();
    previous = pipeline;
    pipeline.advance();
  }

  DEVICE void run_until(int goal, unsigned first = 0) {
#pragma unroll 1
    while (steps < goal) step(first);
  }

  DEVICE void finish(const Tile& tile) {
    run_until(tile.last_step - tile.first_step, tile.first_step);
    wgmma_wait<0>();
    fence_registers(accumulators);
    previous.consumer_release();
    steps = 0;
  }
};

// The fused epilogue, for a thread's share of the subtile that its warp has staged.
// That is number `down` in units of 16 rows, and number `across` in units of 64 columns.
DEVICE void epilogue(const Staging<Staged>& staging$epilogue_parameters) {
$epilogue
}

// What a piece of an overlapped epilogue loads, which is prefetched one piece earlier.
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

// The producers share a stage's TMA loads: A's two boxes, and then this block's share of B. Past
// the end they load the last box again, which is quicker than TMA's zero fill.
DEVICE void produce(const Arguments& arguments, OperandPipeline pipeline, unsigned producer,
                    const Maps& maps) {
  unsigned rank = blockIdx.x % CLUSTER, copies = 2 + ($boxes + CLUSTER - 1 - rank) / CLUSTER;
  if (producer >= copies) return;
  for (int number = blockIdx.x; number < $tiles; number += gridDim.x) {
    Tile tile(arguments, number);
#pragma unroll 1
    for (unsigned step = tile.first_step; step < tile.last_step; step++, pipeline.advance()) {
      pipeline.producer_acquire();
      if (producer == 0) pipeline.expect_bytes();
#pragma unroll
      for (unsigned pass = 0; pass < 2; pass++) {
        unsigned copy = producer + pass * PRODUCER_WARPS;
        if (copy < 2) {
          unsigned box = min(tile.row / 64 + copy, $row_boxes - 1u);
          tma_load<1>(pipeline.address() + copy * BOX_BYTES, maps.a, pipeline.full(),
                      $a_coordinates);
        } else if (copy < copies) {
          unsigned nth = (copy - 2) * CLUSTER + rank;
          unsigned box = min(tile.column / 64 + nth, $column_boxes - 1u);
          tma_load<CLUSTER>(pipeline.address() + (2 + nth) * BOX_BYTES, maps.b, pipeline.full(),
                            $b_coordinates);
        }
      }
    }
  }
}

// Loops over boxes stay rolled: four copies of a long epilogue, among this many live registers, can
// take the compiler a minute.
struct Consumer {
  const Arguments& arguments;
  Mainloop mainloop;
  Staging<Staged> staging;
  int warp, lane;

  DEVICE void store(const Tile& tile) {
#pragma unroll 1
    for (int box = 0; box < $boxes; box++) {
      int down = tile.row / 16 + warp, across = tile.column / 64 + box;
#pragma unroll
      for (int each = 0; each < BOXES; each++)
        if (each == box) staging.write(mainloop.accumulators + 32 * each);
      epilogue(staging$epilogue_arguments);
    }
  }

  DEVICE void load(Loaded& loaded, const Tile& tile, unsigned nth) {
    int down = tile.row / 16 + warp, across = tile.column / 64 + nth / PIECES, piece = nth % PIECES;
    load_piece(loaded$piece_loads_arguments);
  }

  // Spreads the epilogue's pieces over the next tile's steps, with the warpgroups staggered by a lag.
  DEVICE void store_overlapped(const Tile& tile) {
    const int count = $boxes * PIECES, lag = $steps / count / 2;
    Loaded next;
    load(next, tile, 0);
    Staging<Staged>::Fragments held[BOXES];
#pragma unroll
    for (int each = 0; each < BOXES; each++) {
      staging.narrow(held[each], mainloop.accumulators + 32 * each);
      fence_registers(held[each]);
    }
    staging.write(held[0]);
#pragma unroll 1
    for (unsigned nth = 0; nth < count; nth++) {
#pragma unroll
      for (int each = 1; each < BOXES; each++)
        if (nth == each * PIECES) staging.write(held[each]);
      Loaded loaded = next;
      if (nth + 1 < count) load(next, tile, nth + 1);
      mainloop.run_until(Product(nth) * $steps / count + 1 + mainloop.warpgroup * lag);
      int down = tile.row / 16 + warp, across = tile.column / 64 + nth / PIECES;
      int piece = nth % PIECES;
      store_piece(staging, loaded$piece_arguments);
    }
  }

  DEVICE void run() {
    for (int number = blockIdx.x; number < $tiles; number += gridDim.x) {
      mainloop.finish(Tile(arguments, number));
      while (OVERLAPS_EPILOGUE && number + gridDim.x < $tiles) {
        store_overlapped(Tile(arguments, number));
        mainloop.finish(Tile(arguments, number += gridDim.x));
      }
      store(Tile(arguments, number));
    }
  }
};

extern "C" __global__ void __launch_bounds__(384, 1)
#if $cluster > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
$name($parameters, const __grid_constant__ Maps maps) {
  Arguments arguments = {$arguments};
  char* stagings = shared_memory + $pipeline_bytes;
  unsigned barriers = shared_address(stagings + CONSUMER_WARPS * STAGING_BYTES);
  OperandPipeline pipeline = {shared_address(shared_memory), barriers, unsigned($stages),
                              unsigned($stage_bytes)};
  pipeline.initialize();
  CLUSTER == 1 ? __syncthreads() : cluster_sync();
  await_earlier_kernels();

  int warp = warp_number(), lane = threadIdx.x % 32;
  if (warp < 0) {
    shrink_registers<40>();
    if (lane == 0) produce(arguments, pipeline, warp + PRODUCER_WARPS, maps);
  } else {
    grow_registers<232>();
    Staging<Staged> staging = {stagings + warp * STAGING_BYTES, lane};
    Consumer{arguments, {arguments, pipeline, warp / 4}, staging, warp, lane}.run();
  }
  if (CLUSTER > 1) cluster_sync();  // a block must outlast its partner's arrivals
}
