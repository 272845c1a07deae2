// Stands in for include/hopper.cuh on the host. TMA and wgmma finish as they are issued.
//
// The blocks of a cluster run as one workgroup, each in its own part of the local memory.

#include "kernel.cuh"

extern "C" {
extern const unsigned simulator_cluster;
unsigned simulator_blocks;
float fmaxf(float, float);
}

constexpr unsigned BLOCK_THREADS = 384, BLOCK_BYTES = 228 << 10;

#undef DEVICE
#undef threadIdx
#undef blockIdx
#undef shared_memory
#undef __launch_bounds__
#define DEVICE inline  // which members can be too
#define threadIdx (Index{simulator_thread % BLOCK_THREADS})
#define blockIdx (Index{simulator_group * simulator_cluster + simulator_thread / BLOCK_THREADS})
#define gridDim (Index{simulator_blocks})
#define shared_memory (simulator_local + simulator_thread / BLOCK_THREADS * BLOCK_BYTES)
#define __launch_bounds__(threads, blocks)
#define __cluster_dims__(x, y, z)
#define __grid_constant__

// As simulator/hopper.py packs it. Strides are in bytes.
struct TensorMap { long long address, sizes[5], strides[5], box[5], steps[5]; };
struct Coordinates { int at[5]; };
struct alignas(8) float2 { float x, y; };
using Descriptor = unsigned long long;

template <class T> DEVICE T min(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T max(T a, T b) { return a > b ? a : b; }

DEVICE void __syncwarp() { simulator_shuffle(0, 0); }
DEVICE int __shfl_sync(unsigned, unsigned word, int lane) { return simulator_shuffle(word, lane); }

DEVICE float __shfl_xor_sync(unsigned, float x, int mask) {
  return bit_cast<float>(shuffle_word(bit_cast<unsigned>(x), mask));
}

DEVICE unsigned shared_address(const void* pointer) { return (char*)pointer - shared_memory; }

struct Barrier {
  unsigned char phase, arrivals, pending;
  int bytes;

  void count(int arrived, int more_bytes) {
    if (arrived > pending) simulator_fault("an mbarrier has too many arrivals");
    pending -= arrived, bytes += more_bytes;
    if (!pending && !bytes) phase ^= 1, pending = arrivals, simulator_wake();
  }
};

DEVICE Barrier& barrier_at(unsigned address, unsigned block = simulator_thread / BLOCK_THREADS) {
  return *(Barrier*)(simulator_local + block * BLOCK_BYTES + address);
}

DEVICE void barrier_init(unsigned barrier, unsigned char arrivals) {
  barrier_at(barrier) = {0, arrivals, arrivals, 0};
}

DEVICE void fence_barrier_init() {}
DEVICE void cluster_sync() { simulator_barrier(0); }
DEVICE void barrier_arrive(unsigned barrier) { barrier_at(barrier).count(1, 0); }
DEVICE void barrier_arrive(unsigned at, unsigned block) { barrier_at(at, block).count(1, 0); }
DEVICE void barrier_expect(unsigned at, unsigned bytes) { barrier_at(at).count(1, bytes); }

DEVICE void barrier_wait(unsigned barrier, unsigned parity) {
  while (barrier_at(barrier).phase == parity) simulator_sleep();
}

DEVICE unsigned swizzled(unsigned address) { return address ^ address >> 3 & 0x70; }

// Returns the box's size in bytes.
DEVICE unsigned copy_box(char* block, unsigned to, const TensorMap& map, Coordinates corner) {
  long long counts[5], lines = 1;
  for (int axis = 1; axis < 5; axis++) lines *= counts[axis] = map.box[axis] / map.steps[axis];
  for (int line = 0; line < lines; line++) {
    long long address = map.address, rest = line;
    bool inside = true;
    for (int axis = 1; axis < 5; rest /= counts[axis++]) {
      long long at = corner.at[axis] + rest % counts[axis] * map.steps[axis];
      inside &= 0 <= at && at < map.sizes[axis];
      address += at * map.strides[axis];
    }
    for (int i = 0, at = corner.at[0]; i < 64; i++, at++)
      *(short*)(block + swizzled(to + line * 128 + 2 * i)) =
          inside && 0 <= at && at < map.sizes[0] ? ((short*)address)[at] : 0;
  }
  return lines * 128;
}

template <int receivers>
DEVICE void tma_load(unsigned to, const TensorMap& map, unsigned barrier, Coordinates corner) {
  if (corner.at[0] % 8) simulator_fault("a TMA load is misaligned");
  unsigned first = receivers == 2 ? 0 : simulator_thread / BLOCK_THREADS;
  for (unsigned block = first; block < first + receivers; block++) {
    int bytes = copy_box(simulator_local + block * BLOCK_BYTES, to, map, corner);
    barrier_at(barrier, block).count(0, -bytes);
  }
}

template <int count> DEVICE void shrink_registers() {}
template <int count> DEVICE void grow_registers() {}

DEVICE Descriptor matrix_descriptor(unsigned address, unsigned leading) {
  return address >> 4 | leading >> 4 << 16;
}

// A wgmma operand's 16 elements along K, for one of its rows.
template <class T> DEVICE void read_operand(float* to, Descriptor from, int row, bool transposed) {
  unsigned start = (from & 0xffff) << 4, leading = from >> 16 << 4;
  start += transposed ? row / 64 * leading + row % 64 * 2 : row * 128;
  char* block = shared_memory;
  for (int k = 0; k < 16; k++)
    to[k] = widen(*(T*)(block + swizzled(start + k * (transposed ? 128 : 2))));
}

template <class T> DEVICE void multiply(float* sums, int width, const float (&a)[2][16],
                                        Descriptor b, bool transposed, bool adds) {
  for (int nth = 0; nth < width / 4; nth++) {
    float column[16];
    read_operand<T>(column, b, nth / 2 * 8 + simulator_thread % 4 * 2 + nth % 2, transposed);
    for (int row = 0; row < 2; row++) {
      float &sum = sums[nth / 2 * 4 + row * 2 + nth % 2], total = 0;
      for (int k = 0; k < 16; k++) total += a[row][k] * column[k];
      sum = adds ? sum + total : total;
    }
  }
}

// What the instruction in hopper/wgmma.cu becomes, with A in shared memory or in registers.
template <class T> DEVICE void simulated_wgmma(float* sums, Descriptor a, Descriptor b, int adds,
                                               int width, bool a_transposed, bool b_transposed) {
  float rows[2][16];
  int first = simulator_thread % 128 / 32 * 16 + simulator_thread % 32 / 4;
  for (int row = 0; row < 2; row++) read_operand<T>(rows[row], a, first + 8 * row, a_transposed);
  multiply<T>(sums, width, rows, b, b_transposed, adds);
}

template <class T> DEVICE void simulated_wgmma(float* sums, const unsigned* a, Descriptor b,
                                               int adds, int width, bool b_transposed) {
  SimulatorOperands* operands = simulator_operands();
  int group = simulator_thread % 32 / 4, pair = simulator_thread % 4 * 2;
  for (int i = 0; i < 8; i++)
    operands->a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = widen(((const T*)a)[i]);
  simulator_share_operands();
  float rows[2][16];
  for (int row = 0; row < 2; row++) memcpy(rows[row], operands->a[group + 8 * row], sizeof *rows);
  multiply<T>(sums, width, rows, b, b_transposed, adds);
}

DEVICE void wgmma_fence() {}

// A warpgroup's threads meet here, as one of them may go on to release the operands' stage.
DEVICE void wgmma_commit() {
  static unsigned arrivals[6];
  unsigned &count = arrivals[simulator_thread / 128], round = count++ / 128;
  if (count % 128 == 0) simulator_wake();
  while (count / 128 == round) simulator_sleep();
}

template <int pending> DEVICE void wgmma_wait() {}
template <class T, int N> DEVICE void fence_registers(T (&)[N]) {}
DEVICE unsigned bits_of(float x) { return bit_cast<unsigned>(x); }

DEVICE void store_fragments(unsigned row, const unsigned* words) {
  unsigned lane = simulator_thread % 32;
  for (int matrix = 0; matrix < 4; matrix++) {
    unsigned address = simulator_shuffle(row, 8 * matrix + lane / 4) + lane % 4 * 4;
    *(unsigned*)(shared_memory + address) = words[matrix];
  }
}
