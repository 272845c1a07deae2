// Softmax attention on sm_90a, or one of its gradients, whose scores are the weights themselves.
// attention.py fills in the names that start with a dollar sign.
//
// Each block works through tiles of 128 queries, and takes a tile through the keys in blocks.
// Scores and weights never leave the registers. A warpgroup starts one block's scores together with
// the last block's sums, and the other warpgroup keeps the matrix unit busy while it scores.

#include "tiles.cuh"

constexpr int MATRICES = $matrices, DOWN = $down, TURNS = $turns;
constexpr int TILE = 128, KEYS = $keys, DEPTH = $depth, WIDTH = $width, PRODUCTS = $products;
constexpr int JOBS_IN_MATRIX = (DOWN + TURNS - 1) / TURNS, JOBS = MATRICES * JOBS_IN_MATRIX;
constexpr int USED_DEPTH = $used_depth, USED_WIDTH = $used_width;  // the rest is padding
constexpr int ROW_TERMS = $row_count, KEY_TERMS = $key_count;
constexpr bool SOFTMAX = $softmax, V_TRANSPOSED = $v_transposed;

using Element = $element_type;
using Staged = $staged_type;

struct Arguments { $members; };
struct Maps { TensorMap queries[PRODUCTS], keys[PRODUCTS], values; };

// A stage of queries or keys has those of each product, one after the other.
struct Rings {
  Ring<$query_stages, PRODUCTS * TILE * DEPTH * 2> queries;
  Ring<$stages, PRODUCTS * KEYS * DEPTH * 2> keys;
  Ring<$stages, KEYS * WIDTH * 2> values;
};

// Under a causal mask tiles differ in length, so a job is a long one and a short one.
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

// The blocks of keys that a tile needs, at least one, and those that no mask or end cuts into.
struct Limits {
  int first, end, first_inner, inner_end;

  DEVICE void set(int any_start, int any_limit, int all_start, int all_limit) {
    end = max(1, (any_limit + KEYS - 1) / KEYS), first = min(any_start / KEYS, end - 1);
    first_inner = (all_start + KEYS - 1) / KEYS, inner_end = all_limit / KEYS;
  }
};

// The parts of a score that only its query or only its key decides, which are computed once.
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

// What goes into the scores of one query with two neighbouring keys. They replace the products.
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

DEVICE void save(Statistics statistics$save_parameters) {
$save
}

// The kernel's own stores, for a thread's share of what its warp has staged.
DEVICE void epilogue(const Staging<Staged>& staging$epilogue_parameters) {
$epilogue
}

// Fetches `rows` rows by `depth`. `corner` gives the coordinates of the block at a row and a depth.
template <int rows, int depth, class F>
DEVICE void fetch(unsigned& to, const TensorMap& map, unsigned barrier, F corner) {
#pragma unroll
  for (int k = 0; k < depth; k += SLAB)
#pragma unroll
    for (int row = 0; row < rows; row += 64, to += BLOCK)
      copy_box<1>(to, map, barrier, corner(row, k));
}

template <class R, class F> DEVICE void fill(R& ring, F fetch_all) {
  ring.wait_until_empty();
  ring.expect();
  fetch_all(ring.address(), ring.full());
  ring.advance();
}

// Each ring has a fetcher of its own.
DEVICE void produce(const Arguments& arguments, Rings rings, int fetcher, const Maps& maps) {
  for (Tile tile; tile.exists(); tile.advance()) {
    Limits limits;
    find_limits(limits$limits_arguments);
    if (fetcher == 0) {
      fill(rings.queries, [&](unsigned to, unsigned barrier) { $fetch_queries });
      continue;
    }
#pragma unroll 1
    for (int block = limits.first; block < limits.end; block++) {
      if (fetcher == 1) fill(rings.keys, [&](unsigned to, unsigned barrier) { $fetch_keys });
      else fill(rings.values, [&](unsigned to, unsigned barrier) { $fetch_values });
    }
  }
}

// One thread's part of a tile. Its element i is in its row i / 2 % 2, and four threads share a row.
struct Consumer {
  const Arguments& arguments;
  Rings rings;
  int warp, lane;
  float* shared_key_terms;  // the warp's own
  float products[PRODUCTS][KEYS / 2], sums[WIDTH / 2], largest[2], total[2], fading[2];
  unsigned weights[KEYS / 4];
  RowTerms row_terms[2];
  KeyTerms next_key_terms;

  DEVICE int query_in(const Tile& tile, int row) const {
    return tile.number * TILE + 16 * warp + lane / 4 + 8 * row;
  }

  template <int nth, bool q_transposed, bool k_transposed, auto multiply> DEVICE void start() {
    unsigned left = rings.queries.address() + nth * TILE * DEPTH * 2 + warp / 4 * BLOCK;
    unsigned right = rings.keys.address() + nth * KEYS * DEPTH * 2;
#pragma unroll
    for (int step = 0; step < USED_DEPTH / 16; step++)
      multiply(products[nth], describe<q_transposed, TILE>(left, step),
               describe<k_transposed, KEYS>(right, step), step);
  }

  DEVICE void start_products() {
    rings.keys.wait_until_full();
    wgmma_begin();
    $start_products
    wgmma_commit();
  }

  template <int pending> DEVICE void finish_products(bool last) {
    wgmma_wait<pending>();
#pragma unroll
    for (int nth = 0; nth < PRODUCTS; nth++) pin(products[nth]);
    rings.keys.release();
    rings.keys.advance();
    if (last) rings.queries.release();
  }

  DEVICE void start_sums() {
    rings.values.wait_until_full();
    wgmma_begin();
#pragma unroll
    for (int nth = 0; nth < KEYS / 16; nth++)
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

  DEVICE void load_key_terms(const Tile& tile, int block) {
    int few_keys = block * 32 + lane;
    find_key_terms(next_key_terms$key_terms_arguments);
  }

  // Gives the whole warp what its lanes have loaded for this block, and starts on the next.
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
      int within = i / 2 * 4 + lane % 4;
      int query = query_in(tile, i % 2), pair = block * KEYS / 2 + within;
      Scores scores = {products, 2 * i, row_terms[i % 2], shared_key_terms + 2 * within};
      if constexpr (inner) inner_score(scores$inner_score_arguments);
      else edge_score(scores$edge_score_arguments);
    }
  }

  // Turns scores into powers, relative to the largest so far.
  DEVICE void soften(float (&scores)[KEYS / 2]) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float most = largest[row];
#pragma unroll
      for (int i = 2 * row; i < KEYS / 2; i += 4)
        most = fmaxf(most, fmaxf(scores[i], scores[i + 1]));
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
      most = fmaxf(most, __shfl_xor_sync(~0u, most, 2));
      float base = most == minus_infinity() ? 0 : most;
      fading[row] = rough_exp(largest[row] - base);
      largest[row] = most;
      total[row] *= fading[row];
#pragma unroll
      for (int i = 2 * row; i < KEYS / 2; i += 4) {
        scores[i] = rough_exp(scores[i] - base), scores[i + 1] = rough_exp(scores[i + 1] - base);
        total[row] += scores[i] + scores[i + 1];
      }
    }
  }

  DEVICE void weigh(const Tile& tile, const Limits& limits, int block) {
    bool inner = limits.first_inner <= block && block < limits.inner_end;
    inner ? score<true>(tile, block) : score<false>(tile, block);
    if constexpr (SOFTMAX) soften(products[0]);
    pin(products[0]);
  }

  DEVICE void round_weights() {
#pragma unroll
    for (int i = 0; i < KEYS / 4; i++)
      weights[i] = narrow_pair(Element{}, products[0][2 * i], products[0][2 * i + 1]);
    pin(weights);
  }

  DEVICE void scale_sums(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < USED_WIDTH / 2; i++) sums[i] *= factors[i / 2 % 2];
    pin(sums);
  }

  // Saves the rows' statistics, and leaves the reciprocals of their totals in `total`.
  DEVICE void finish_rows(const Tile& tile) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      int query = query_in(tile, row);
      total[row] += __shfl_xor_sync(~0u, total[row], 1);
      total[row] += __shfl_xor_sync(~0u, total[row], 2);
      if (lane % 4 == 0) save({largest[row], total[row]}$save_arguments);
      total[row] = rough_reciprocal(total[row]);
    }
  }

  // Leaves the tile's results in `sums`.
  DEVICE void attend(const Tile& tile) {
    Limits limits;
    find_limits(limits$limits_arguments);
    load_key_terms(tile, limits.first);
#pragma unroll
    for (int row = 0; row < 2; row++) {
      int query = query_in(tile, row);
      find_row_terms(row_terms[row]$row_terms_arguments);
      largest[row] = minus_infinity(), total[row] = 0;
    }
    rings.queries.wait_until_full();
    start_products();
    share_key_terms(tile, limits, limits.first);
    finish_products<0>(limits.first + 1 == limits.end);
    weigh(tile, limits, limits.first);
    round_weights();
#pragma unroll
    for (int i = 0; i < WIDTH / 2; i++) sums[i] = 0;
    pin(sums);
#pragma unroll 1
    for (int block = limits.first + 1; block < limits.end; block++) {
      start_products();
      start_sums();
      share_key_terms(tile, limits, block);
      finish_products<1>(block + 1 == limits.end);
      weigh(tile, limits, block);
      finish_sums();
      round_weights();
      if constexpr (SOFTMAX) scale_sums(fading);
    }
    rings.queries.advance();
    start_sums();
    if constexpr (SOFTMAX) finish_rows(tile);
    finish_sums();
    if constexpr (SOFTMAX) scale_sums(total);
  }

  DEVICE static float minus_infinity() { return bit_cast<float>(0xff800000); }
};

extern "C" __global__ void __launch_bounds__(384, 1)
$name($parameters, const __grid_constant__ Maps maps) {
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
  await_earlier_kernels();

  int warp = warp_number(), lane = threadIdx.x % 32, fetcher = warp + FETCHING_WARPS;
  if (warp < 0) {
    shrink_registers<40>();
    if (lane == 0 && fetcher < 3) produce(arguments, rings, fetcher, maps);
  } else {
    grow_registers<232>();
    Staging<Staged> staging = {stagings + warp * STAGING, lane};
    Consumer consumer = {arguments, rings, warp, lane, (float*)staging.memory};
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
