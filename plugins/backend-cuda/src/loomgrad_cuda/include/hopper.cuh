// sm_90a's mbarrier, TMA and wgmma instructions. Addresses in shared memory are 32-bit offsets.

#include "kernel.cuh"

struct __align__(64) TensorMap { unsigned long long opaque[16]; };
struct Coordinates { int at[5]; };
using Descriptor = unsigned long long;

DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE void barrier_init(unsigned barrier, unsigned arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Lets TMA and the cluster see barriers that have just been initialised.
DEVICE void fence_barrier_init() {
  asm volatile("fence.proxy.async.shared::cta; fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

DEVICE void barrier_arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the barrier that one of the cluster's blocks has at the same address.
DEVICE void barrier_arrive(unsigned barrier, unsigned block) {
  asm volatile("{.reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1;"
               " mbarrier.arrive.shared::cluster.b64 _, [theirs];}"
               ::"r"(barrier), "r"(block) : "memory");
}

// Arrives, and makes the phase wait for copies of so many bytes too.
DEVICE void barrier_expect(unsigned barrier, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void barrier_wait(unsigned barrier, unsigned parity) {
  unsigned over;
  do {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                 " selp.u32 %0, 1, 0, p;}" : "=r"(over) : "r"(barrier), "r"(parity) : "memory");
  } while (!over);
}

// Starts a TMA load of the map's box. What lies outside the tensor is filled with zeros. With two
// receivers, it is multicast to the same address and barrier in both blocks of the cluster.
template <int receivers>
DEVICE void tma_load(unsigned to, const TensorMap& map, unsigned barrier, Coordinates corner) {
#define TMA_LOAD(multicast, mask)                                                                 \
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"      \
               multicast " [%0], [%1, {%3, %4, %5, %6, %7}], [%2]" mask ";"                       \
               ::"r"(to), "l"(&map), "r"(barrier), "r"(corner.at[0]), "r"(corner.at[1]),          \
                 "r"(corner.at[2]), "r"(corner.at[3]), "r"(corner.at[4]), "h"(short(0b11))        \
               : "memory")
  if constexpr (receivers == 2) TMA_LOAD(".multicast::cluster", ", %8");
  else TMA_LOAD("", "");
}

template <int count> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}

template <int count> DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

// A wgmma operand with the 128-byte swizzle. `leading` is the distance between boxes of 64 rows,
// which only a transposed operand needs.
DEVICE Descriptor matrix_descriptor(unsigned address, unsigned leading) {
  constexpr unsigned long long eight_lines = 1024, swizzle_128 = 1;
  return (address & 0x3ffff) >> 4 | leading >> 4 << 16 | eight_lines >> 4 << 32 | swizzle_128 << 62;
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int pending> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

// Stops the compiler from reading the registers any earlier than here.
template <int N> DEVICE void fence_registers(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int N> DEVICE void fence_registers(unsigned (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+r"(registers[i])::"memory");
}

// Given a bit_cast, the compiler may keep accumulators as integers and copy them while wgmmas run.
DEVICE unsigned bits_of(float x) {
  unsigned bits;
  asm volatile("mov.b32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

// Stores a warp's four 8×8 fragments of 16-bit elements. Each thread gives the address of one row.
DEVICE void store_fragments(unsigned row, const unsigned* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}
