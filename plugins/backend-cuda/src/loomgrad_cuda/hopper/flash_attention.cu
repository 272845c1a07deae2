// Flash attention on sm_90a, persistent and warp-specialised as in FlashAttention-3. Without
// SOFTMAX it is one gradient of the backward pass, whose scores are the weights themselves.
// flash_attention.py fills the slots that start with a dollar sign.
//
// Each thread block loops over tiles of 128 queries, and for each over blocks of keys. Scores and
// weights never leave the registers. A consumer warpgroup issues one block's QK together with the
// last block's PV, and the other keeps the tensor cores busy during its online softmax.

#include "tiles.cuh"

constexpr int TILE_M = 128, KEYS = $keys, DEPTH = $depth, WIDTH = $width, PRODUCTS = $products;
constexpr int USED_DEPTH = $used_depth, USED_WIDTH = $used_width;  // the rest is padding
constexpr int ROW_TERMS = $row_count, KEY_TERMS = $key_count;
constexpr bool SOFTMAX = $softmax, DROPOUT = $dropout, V_TRANSPOSED = $v_transposed;

using Element = $element_type;
using Staged = $staged_type;

struct Arguments { $members; };
struct Maps { TensorMap queries[PRODUCTS], keys[PRODUCTS], values; };

// A stage of queries or keys has those of each product, one after the other.
struct Pipelines {
  Pipeline<$query_stages, PRODUCTS * TILE_M * DEPTH * 2> queries;
  Pipeline<$stages, PRODUCTS * KEYS * DEPTH * 2> keys;
  Pipeline<$stages, KEYS * WIDTH * 2> values;
};

// Under a causal mask tiles differ in length, so a job pairs a long one with a short one.
struct Tile {
  const Arguments& arguments;
  int job = blockIdx.x, in_job = 0, matrix, number;

  DEVICE bool exists() {
    int nth = job % $jobs_in_batch;
    matrix = job / $jobs_in_batch, number = in_job ? nth : $tiles_m - 1 - nth;
    return job < $jobs;
  }

  DEVICE void advance() {
    if (++in_job == $tiles_per_job || 2 * number == $tiles_m - 1) in_job = 0, job += gridDim.x;
  }
};

// The blocks of keys that a tile needs, at least one, and those that no mask or end cuts into.
struct Limits {
  int first, end, first_inner, inner_end;

  DEVICE void set(int any_start, int any_limit, int all_start, int all_limit) {
    end = max(1, (any_limit + KEYS - 1) / KEYS), first = min(any_start / KEYS, end - 1);
    first_inner = (all_start + KEYS - 1) / KEYS, inner_end = all_limit / KEYS;
  }
};

// The hoisted parts of a score, which depend only on its query or only on its key.
template <int count, int width> struct Terms {
  float values[count ? count : 1][width];

  DEVICE void set(int term, float value) {
    for (float& lane : values[term]) lane = value;
  }

  DEVICE void set(int term, const float (&lanes)[width]) {
    memcpy(values[term], lanes, sizeof lanes);
  }
};

using RowTerms = Terms<ROW_TERMS, 1>;
using KeyTerms = Terms<KEY_TERMS, KEYS / 32>;

// The inputs to the scores of one query with two adjacent keys. The scores replace the products.
struct Scores {
  float (&products)[PRODUCTS][KEYS / 2];
  int at;
  const RowTerms& of_row;
  const float* of_keys;

  DEVICE void product(float (&lanes)[2], int nth) const {
    lanes[0] = products[nth][at], lanes[1] = products[nth][at + 1];
  }

  DEVICE void key_term(float (&lanes)[2], int nth) const {
    float2 pair = *(const float2*)(of_keys + nth * KEYS);
    lanes[0] = pair.x, lanes[1] = pair.y;
  }

  DEVICE void row_term(float& value, int nth) const { value = of_row.values[nth][0]; }

  DEVICE void set(const float (&lanes)[2]) const {
    products[0][at] = lanes[0], products[0][at + 1] = lanes[1];
  }
};

struct Statistics {
  float values[2];

  DEVICE void get(float& value, int nth) const { value = values[nth]; }
};

$wgmma
DEVICE void find_limits(Limits& limits$limits_parameters) {
$limits
}

DEVICE void find_row_terms(RowTerms& terms$row_terms_parameters) {
$row_terms
}

DEVICE void find_key_terms(KeyTerms& terms$key_terms_parameters) {
$key_terms
}

DEVICE void edge_score(Scores scores$edge_score_parameters) {
$edge_score
}

DEVICE void inner_score(Scores scores$inner_score_parameters) {
$inner_score
}

DEVICE void edge_dropout(Scores scores$edge_dropout_parameters) {
$edge_dropout
}

DEVICE void inner_dropout(Scores scores$inner_dropout_parameters) {
$inner_dropout
}

DEVICE void save(Statistics statistics$save_parameters) {
$save
}

// The fused epilogue, for a thread's share of the subtile that its warp has staged.
// That is number `down` in units of 16 rows, and number `across` in units of 64 columns.
DEVICE void epilogue(const Staging<Staged>& staging$epilogue_parameters) {
$epilogue
}

// Loads `rows` rows by `depth` by TMA. `coordinates` gives those of the box at a row and a depth.
template <int rows, int depth, class F>
DEVICE void load_tile(unsigned& to, const TensorMap& map, unsigned barrier, F coordinates) {
#pragma unroll
  for (int k = 0; k < depth; k += TILE_K)
#pragma unroll
    for (int row = 0; row < rows; row += 64, to += BOX_BYTES)
      tma_load<1>(to, map, barrier, coordinates(row, k));
}

template <class R, class F> DEVICE void fill(R& pipeline, F load_all) {
  pipeline.producer_acquire();
  pipeline.expect_bytes();
  load_all(pipeline.address(), pipeline.full());
  pipeline.advance();
}

// Each pipeline has a producer thread of its own.
DEVICE void produce(const Arguments& arguments, Pipelines pipelines, int producer,
                    const Maps& maps) {
  for (Tile tile{arguments}; tile.exists(); tile.advance()) {
    Limits limits;
    find_limits(limits$limits_arguments);
    if (producer == 0) {
      fill(pipelines.queries, [&](unsigned to, unsigned barrier) { $load_queries });
      continue;
    }
#pragma unroll 1
    for (int block = limits.first; block < limits.end; block++) {
      if (producer == 1) fill(pipelines.keys, [&](unsigned to, unsigned barrier) { $load_keys });
      else fill(pipelines.values, [&](unsigned to, unsigned barrier) { $load_values });
    }
  }
}

// One thread's part of a tile. Its element i is in its row i / 2 % 2, and four threads share a row.
struct Consumer {
  const Arguments& arguments;
  Pipelines pipelines;
  int warp, lane;
  float* shared_key_terms;  // the warp's own
  float products[PRODUCTS][KEYS / 2], output[WIDTH / 2], row_max[2], row_sum[2], rescale[2];
  unsigned weights[KEYS / 4];
  RowTerms row_terms[2];
  KeyTerms next_key_terms;

  DEVICE int query_in(const Tile& tile, int row) const {
    return tile.number * TILE_M + 16 * warp + lane / 4 + 8 * row;
  }

  template <int nth, bool q_transposed, bool k_transposed, auto multiply>
  DEVICE void issue_product() {
    unsigned left = pipelines.queries.address() + nth * TILE_M * DEPTH * 2 + warp / 4 * BOX_BYTES;
    unsigned right = pipelines.keys.address() + nth * KEYS * DEPTH * 2;
#pragma unroll
    for (int step = 0; step < USED_DEPTH / 16; step++)
      multiply(products[nth], descriptor<q_transposed, TILE_M>(left, step),
               descriptor<k_transposed, KEYS>(right, step), step);
  }

  DEVICE void issue_qk() {
    pipelines.keys.consumer_wait();
    wgmma_fence();
    $issue_products
    wgmma_commit();
  }

  template <int pending> DEVICE void wait_qk(bool last) {
    wgmma_wait<pending>();
#pragma unroll
    for (int nth = 0; nth < PRODUCTS; nth++) fence_registers(products[nth]);
    pipelines.keys.consumer_release();
    pipelines.keys.advance();
    if (last) pipelines.queries.consumer_release();
  }

  DEVICE void issue_pv() {
    pipelines.values.consumer_wait();
    wgmma_fence();
#pragma unroll
    for (int nth = 0; nth < KEYS / 16; nth++)
      wgmma_pv(output, weights + 4 * nth,
                          descriptor<V_TRANSPOSED, WIDTH>(pipelines.values.address(), nth), 1);
    wgmma_commit();
  }

  DEVICE void wait_pv() {
    wgmma_wait<0>();
    fence_registers(output);
    fence_registers(weights);
    pipelines.values.consumer_release();
    pipelines.values.advance();
  }

  DEVICE void load_key_terms(const Tile& tile, int block) {
    int few_keys = block * 32 + lane, query = query_in(tile, 0) & ~15;
    find_key_terms(next_key_terms$key_terms_arguments);
  }

  // Shares this block's key terms across the warp, and prefetches the next block's.
  DEVICE void share_key_terms(const Tile& tile, const Limits& limits, int block) {
    if constexpr (KEY_TERMS) {
      __syncwarp();
#pragma unroll
      for (int nth = 0; nth < KEY_TERMS; nth++)
        store_vector(next_key_terms.values[nth], shared_key_terms + (nth * 32 + lane) * (KEYS / 32),
                     true);
      __syncwarp();
      if (block + 1 < limits.end) load_key_terms(tile, block + 1);
    }
  }

  template <bool inner> DEVICE void score(const Tile& tile, int block) {
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++) {
      int query = query_in(tile, i % 2), within = i / 2 * 4 + lane % 4;
      Scores scores = {products, 2 * i, row_terms[i % 2], shared_key_terms + 2 * within};
      if constexpr (inner) inner_score(scores$inner_score_arguments);
      else edge_score(scores$edge_score_arguments);
    }
    if constexpr (DROPOUT) {  // in this branch, the bits can be loaded during the softmax
      online_softmax(products[0]);
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) {
        int query = query_in(tile, i % 2);
        Scores weights = {products, 2 * i, row_terms[i % 2], nullptr};
        if constexpr (inner) inner_dropout(weights$inner_dropout_arguments);
        else edge_dropout(weights$edge_dropout_arguments);
      }
    }
  }

  // Replaces scores with exp(score - row max), and updates the row max, row sum and rescale.
  DEVICE void online_softmax(float (&scores)[KEYS / 2]) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float new_max = row_max[row];
#pragma unroll
      for (int i = 2 * row; i < KEYS / 2; i += 4)
        new_max = fmaxf(new_max, fmaxf(scores[i], scores[i + 1]));
      new_max = fmaxf(new_max, __shfl_xor_sync(~0u, new_max, 1));
      new_max = fmaxf(new_max, __shfl_xor_sync(~0u, new_max, 2));
      float base = new_max == minus_infinity() ? 0 : new_max;
      rescale[row] = approx_exp(row_max[row] - base);
      row_max[row] = new_max;
      row_sum[row] *= rescale[row];
#pragma unroll
      for (int i = 2 * row; i < KEYS / 2; i += 4) {
        scores[i] = approx_exp(scores[i] - base), scores[i + 1] = approx_exp(scores[i + 1] - base);
        row_sum[row] += scores[i] + scores[i + 1];
      }
    }
  }

  DEVICE void compute_weights(const Tile& tile, const Limits& limits, int block) {
    bool inner = limits.first_inner <= block && block < limits.inner_end;
    inner ? score<true>(tile, block) : score<false>(tile, block);
    if constexpr (SOFTMAX && !DROPOUT) online_softmax(products[0]);
    fence_registers(products[0]);
  }

  DEVICE void round_weights() {
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++)
      weights[i] = narrow_pair(Element{}, products[0][2 * i], products[0][2 * i + 1]);
    fence_registers(weights);
  }

  DEVICE void scale_output(const float (&scales)[2]) {
#pragma unroll
    for (int i = 0; i < USED_WIDTH / 2; i++) output[i] *= scales[i / 2 % 2];
    fence_registers(output);
  }

  // Saves the row max and row sum, and leaves the sum's reciprocal in `row_sum`.
  DEVICE void finish_rows(const Tile& tile) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      int query = query_in(tile, row);
      row_sum[row] += __shfl_xor_sync(~0u, row_sum[row], 1);
      row_sum[row] += __shfl_xor_sync(~0u, row_sum[row], 2);
      if (lane % 4 == 0) save({row_max[row], row_sum[row]}$save_arguments);
      row_sum[row] = approx_reciprocal(row_sum[row]);
    }
  }

  // The main loop over the keys. It leaves the tile's results in `output`.
  DEVICE void attend(const Tile& tile) {
    Limits limits;
    find_limits(limits$limits_arguments);
    load_key_terms(tile, limits.first);
#pragma unroll
    for (int row = 0; row < 2; row++) {
      int query = query_in(tile, row);
      find_row_terms(row_terms[row]$row_terms_arguments);
      row_max[row] = minus_infinity(), row_sum[row] = 0;
    }
    pipelines.queries.consumer_wait();
    issue_qk();
    share_key_terms(tile, limits, limits.first);
    wait_qk<0>(limits.first + 1 == limits.end);
    compute_weights(tile, limits, limits.first);
    round_weights();
#pragma unroll
    for (int i = 0; i < WIDTH / 2; i++) output[i] = 0;
    fence_registers(output);
#pragma unroll 1
    for (int block = limits.first + 1; block < limits.end; block++) {
      issue_qk();
      issue_pv();
      share_key_terms(tile, limits, block);
      wait_qk<1>(block + 1 == limits.end);
      compute_weights(tile, limits, block);
      wait_pv();
      round_weights();
      if constexpr (SOFTMAX) scale_output(rescale);
    }
    pipelines.queries.advance();
    issue_pv();
    if constexpr (SOFTMAX) finish_rows(tile);
    wait_pv();
    if constexpr (SOFTMAX) scale_output(row_sum);
  }

  DEVICE static float minus_infinity() { return bit_cast<float>(0xff800000); }
};

extern "C" __global__ void __launch_bounds__(384, 1)
$name($parameters, const __grid_constant__ Maps maps) {
  Arguments arguments = {$arguments};
  Pipelines pipelines;
  char* stagings =
      shared_memory + pipelines.queries.BYTES + pipelines.keys.BYTES + pipelines.values.BYTES;
  unsigned barriers = shared_address(stagings + CONSUMER_WARPS * STAGING_BYTES);
  pipelines.queries = {shared_address(shared_memory), barriers};
  pipelines.keys = {pipelines.queries.start + pipelines.queries.BYTES,
                    barriers += pipelines.queries.BARRIER_BYTES};
  pipelines.values = {pipelines.keys.start + pipelines.keys.BYTES,
                      barriers += pipelines.keys.BARRIER_BYTES};
  pipelines.queries.initialize();
  pipelines.keys.initialize();
  pipelines.values.initialize();
  __syncthreads();
  await_earlier_kernels();

  int warp = warp_number(), lane = threadIdx.x % 32, producer = warp + PRODUCER_WARPS;
  if (warp < 0) {
    shrink_registers<40>();
    if (lane == 0 && producer < 3) produce(arguments, pipelines, producer, maps);
  } else {
    grow_registers<232>();
    Staging<Staged> staging = {stagings + warp * STAGING_BYTES, lane};
    Consumer consumer = {arguments, pipelines, warp, lane, (float*)staging.memory};
    for (Tile tile{arguments}; tile.exists(); tile.advance()) {
      consumer.attend(tile);
      int down = tile.number * CONSUMER_WARPS + warp;
#pragma unroll
      for (int across = 0; across < WIDTH / 64; across++) {
        staging.write(consumer.output + 32 * across);
        epilogue(staging$epilogue_arguments);
      }
    }
  }
}
