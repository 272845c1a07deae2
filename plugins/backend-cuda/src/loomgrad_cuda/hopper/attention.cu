// Softmax attention on sm_90a. attention.py fills in the names that start with a dollar sign.
//
// Each block works through tiles of 128 queries, and takes a tile through the keys 128 at a time.
// Scores and weights never leave the registers. A warpgroup starts one block's scores together with
// the last block's sums, and the other warpgroup keeps the matrix unit busy during its softmax.

#include "tiles.cuh"

constexpr int MATRICES = $matrices, DOWN = $down, TURNS = $turns;
constexpr int TILE = 128, DEPTH = $depth, WIDTH = $width, STAGES = $stages;
constexpr int JOBS_IN_MATRIX = (DOWN + TURNS - 1) / TURNS, JOBS = MATRICES * JOBS_IN_MATRIX;
constexpr bool Q_TRANSPOSED = $q_transposed, K_TRANSPOSED = $k_transposed;
constexpr bool V_TRANSPOSED = $v_transposed;

using Element = $element_type;
using Staged = $staged_type;

struct Arguments { $members; };

struct Rings {
  Ring<1, TILE * DEPTH * 2> queries;
  Ring<STAGES, TILE * DEPTH * 2> keys;
  Ring<STAGES, TILE * WIDTH * 2> values;
};

// Under a causal mask tiles differ in length, so a job is a long one and then a short one.
struct Tile {
  int job = blockIdx.x, turn = 0, matrix, number;

  DEVICE bool exists() {
    int nth = job % JOBS_IN_MATRIX;
    matrix = job / JOBS_IN_MATRIX, number = turn ? nth : DOWN - 1 - nth;
    return job < JOBS;
  }

  DEVICE void advance() {
    if (++turn == TURNS || 2 * number == DOWN - 1) turn = 0, job += gridDim.x;
  }
};

// The blocks of keys that a tile needs, and how many of them no mask or end cuts into.
struct Limits {
  int blocks, inner_blocks;

  DEVICE void set(int any_sees, int all_see) {
    blocks = max(1, (any_sees + TILE - 1) / TILE), inner_blocks = all_see / TILE;
  }
};

// The products of one query with two neighbouring keys, which become their scores.
struct Scores {
  float* pair;

  DEVICE void get(float (&lanes)[2]) const { lanes[0] = pair[0], lanes[1] = pair[1]; }
  DEVICE void set(const float (&lanes)[2]) const { pair[0] = lanes[0], pair[1] = lanes[1]; }
};

$wgmma
DEVICE void find_limits(Limits& limits$limits_parameters) {
$limits
}

DEVICE void edge_score(Scores scores$edge_score_parameters) {
$edge_score
}

DEVICE void inner_score(Scores scores$inner_score_parameters) {
$inner_score
}

// The kernel's own stores, for a thread's share of what its warp has staged.
DEVICE void epilogue(const Staging<Staged>& staging$epilogue_parameters) {
$epilogue
}

// Fills a ring's next stage with the slabs of `rows` rows by `depth` from (row, k) on.
template <bool transposed, int rows, int depth, class R>
DEVICE void fill(R& ring, const TensorMap& map, int row, int k, int3 matrix) {
  ring.begin_filling();
#pragma unroll
  for (int i = 0; i < depth / SLAB; i++)
    fetch<transposed, rows>(ring.address() + i * rows * LINE, map, ring.full(), row,
                            k + i * SLAB, matrix);
  ring.advance();
}

DEVICE void produce(const Arguments& arguments, Rings rings, const TensorMap& q, const TensorMap& k,
                    const TensorMap& v) {
  for (Tile tile; tile.exists(); tile.advance()) {
    Limits limits;
    find_limits(limits$limits_arguments);
#pragma unroll 1
    for (int block = 0; block < limits.blocks; block++) {
      fill<K_TRANSPOSED, TILE, DEPTH>(rings.keys, k, block * TILE, 0, $k_matrix);
      if (!block)
        fill<Q_TRANSPOSED, TILE, DEPTH>(rings.queries, q, tile.number * TILE, 0, $q_matrix);
      fill<V_TRANSPOSED, WIDTH, TILE>(rings.values, v, 0, block * TILE, $v_matrix);
    }
  }
}

// One thread's part of a tile. Its element i is in its row i / 2 % 2, and four threads share a row.
struct Consumer {
  const Arguments& arguments;
  Rings rings;
  int warp, lane;
  float scores[TILE / 2], sums[WIDTH / 2], largest[2], total[2], fading[2];
  unsigned weights[TILE / 4];

  DEVICE void start_scores() {
    unsigned left = rings.queries.address() + warp / 4 * BLOCK, right = rings.keys.address();
    wgmma_begin();
#pragma unroll
    for (int nth = 0; nth < DEPTH / 16; nth++)
      query_times_key(scores, describe<Q_TRANSPOSED, TILE>(left, nth),
                      describe<K_TRANSPOSED, TILE>(right, nth), nth);
    wgmma_commit();
  }

  template <int pending> DEVICE void finish_scores(bool last) {
    wgmma_wait<pending>();
    pin(scores);
    rings.keys.release();
    rings.keys.advance();
    if (last) rings.queries.release();
  }

  DEVICE void start_sums() {
    rings.values.wait_until_full();
    wgmma_begin();
#pragma unroll
    for (int nth = 0; nth < TILE / 16; nth++)
      weights_times_value(sums, weights + 4 * nth,
                          describe<V_TRANSPOSED, WIDTH>(rings.values.address(), nth), 1);
    wgmma_commit();
  }

  DEVICE void finish_sums() {
    wgmma_wait<0>();
    pin(sums);
    pin(weights);
    rings.values.release();
    rings.values.advance();
  }

  template <bool inner> DEVICE void score(const Tile& tile, int block) {
#pragma unroll
    for (int i = 0; i < TILE / 4; i++) {
      int query = tile.number * TILE + 16 * warp + lane / 4 + i % 2 * 8;
      int pair = block * TILE / 2 + i / 2 * 4 + lane % 4;
      if constexpr (inner) inner_score({scores + 2 * i}$inner_score_arguments);
      else edge_score({scores + 2 * i}$edge_score_arguments);
    }
  }

  // Turns products into powers, relative to the largest score so far.
  DEVICE void soften(const Tile& tile, const Limits& limits, int block) {
    constexpr float LOG2_E = 1.44269504f;
    block < limits.inner_blocks ? score<true>(tile, block) : score<false>(tile, block);
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float most = largest[row];
#pragma unroll
      for (int i = 2 * row; i < TILE / 2; i += 4)
        most = fmaxf(most, fmaxf(scores[i], scores[i + 1]));
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 2));
      float base = most == minus_infinity() ? 0 : most;
      fading[row] = rough_exp2((largest[row] - base) * LOG2_E);
      largest[row] = most;
      total[row] *= fading[row];
#pragma unroll
      for (int i = 2 * row; i < TILE / 2; i += 4) {
        scores[i] = rough_exp2((scores[i] - base) * LOG2_E);
        scores[i + 1] = rough_exp2((scores[i + 1] - base) * LOG2_E);
        total[row] += scores[i] + scores[i + 1];
      }
    }
    pin(scores);
  }

  DEVICE void round_weights() {
#pragma unroll
    for (int i = 0; i < TILE / 4; i++)
      weights[i] = narrow_pair(Element{}, scores[2 * i], scores[2 * i + 1]);
    pin(weights);
  }

  DEVICE void scale_sums(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < WIDTH / 2; i++) sums[i] *= factors[i / 2 % 2];
    pin(sums);
  }

  // Leaves the tile's weighted averages in `sums`.
  DEVICE void attend(const Tile& tile) {
    Limits limits;
    find_limits(limits$limits_arguments);
    largest[0] = largest[1] = minus_infinity(), total[0] = total[1] = 0;
    rings.queries.wait_until_full();
    rings.keys.wait_until_full();
    start_scores();
    finish_scores<0>(limits.blocks == 1);
    soften(tile, limits, 0);
    round_weights();
#pragma unroll
    for (int i = 0; i < WIDTH / 2; i++) sums[i] = 0;
    pin(sums);
#pragma unroll 1
    for (int block = 1; block < limits.blocks; block++) {
      rings.keys.wait_until_full();
      start_scores();
      start_sums();
      finish_scores<1>(block + 1 == limits.blocks);
      soften(tile, limits, block);
      finish_sums();
      round_weights();
      scale_sums(fading);
    }
    rings.queries.advance();
    start_sums();
#pragma unroll
    for (int row = 0; row < 2; row++) {
      total[row] += __shfl_xor_sync(~0u, total[row], 1);
      total[row] = rough_reciprocal(total[row] + __shfl_xor_sync(~0u, total[row], 2));
    }
    finish_sums();
    scale_sums(total);
  }

  DEVICE static float minus_infinity() { return bit_cast<float>(0xff800000); }
};

extern "C" __global__ void __launch_bounds__(384, 1)
$name($parameters, const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
      const __grid_constant__ TensorMap v) {
  Arguments arguments = {$arguments};
  Rings rings;
  char* stagings = shared_memory + rings.queries.BYTES + rings.keys.BYTES + rings.values.BYTES;
  unsigned barriers = shared_address(stagings + MULTIPLYING_WARPS * STAGING);
  rings.queries = {shared_address(shared_memory), barriers};
  rings.keys = {rings.queries.start + rings.queries.BYTES, barriers += rings.queries.BARRIER_BYTES};
  rings.values = {rings.keys.start + rings.keys.BYTES, barriers += rings.keys.BARRIER_BYTES};
  rings.queries.initialize();
  rings.keys.initialize();
  rings.values.initialize();
  __syncthreads();

  int warp = warp_number(), lane = threadIdx.x % 32;
  if (warp < 0) {
    shrink_registers<40>();
    if (threadIdx.x == 0) produce(arguments, rings, q, k, v);
  } else {
    grow_registers<232>();
    Staging<Staged> staging = {stagings + warp * STAGING, lane};
    Consumer consumer = {arguments, rings, warp, lane};
    for (Tile tile; tile.exists(); tile.advance()) {
      consumer.attend(tile);
      int down = tile.number * MULTIPLYING_WARPS + warp;
#pragma unroll
      for (int across = 0; across < WIDTH / 64; across++) {
        staging.write(consumer.sums + 32 * across);
        epilogue(staging$epilogue_arguments);
      }
    }
  }
}
