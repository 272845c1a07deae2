// Stands in on the host for what hipRTC has built in. CHIP is the chip's number, in hex.
// The matrix layouts follow AMD's Matrix Instruction Calculator and its GPUOpen guide to RDNA 4,
// not the Target.

#define SIMULATOR_FLOAT16
#include "simulator.h"

#define __device__
#define __global__
#define __shared__
#define __launch_bounds__(threads)
#define __syncthreads() simulator_barrier(__LINE__)
#define shared_memory simulator_local
#define threadIdx (Index{simulator_thread})
#define blockIdx (Index{simulator_group})
#define __builtin_assume_aligned checked_alignment

struct Index { unsigned x; };

enum Family { RDNA3, RDNA4, CDNA };
constexpr Family FAMILY = CHIP < 0x1000 ? CDNA : CHIP < 0x1200 ? RDNA3 : RDNA4;
constexpr int WAVE = FAMILY == CDNA ? 64 : 32;

static inline void* checked_alignment(const void* pointer, int bytes) {
  if ((__UINTPTR_TYPE__)pointer % bytes) simulator_fault("a vector access is misaligned");
  return (void*)pointer;
}

static inline int __shfl_xor(int word, int mask) {
  return simulator_shuffle(word, simulator_thread % WAVE ^ mask);
}

template <class V> static float element(V vector, int i) {
  if constexpr (__is_same(V, float)) return vector;
  else if constexpr (__is_same(decltype(+vector[0]), int)) return simulator_from_bfloat16(vector[i]);
  else return CHIP == 0x90a && __builtin_fabsf(vector[i]) < 0x1p-14f ? 0.0f : vector[i];
}

template <Family family, int depth, class Operand, class Sums>
static Sums matrix_instruction(Operand a, Operand b, Sums c) {
  if (family != FAMILY) simulator_fault("this chip does not have that matrix instruction");
  constexpr int held = __is_same(Operand, float) ? 1 : sizeof a / 2;
  int lane = simulator_thread % WAVE, wrapped = lane & 15, group = lane >> 4;
  SimulatorOperands* operands = simulator_operands();
  for (int i = 0; i < held; i++) {  // on RDNA 3, the upper lanes' copy lands after the lower ones'
    operands->a[wrapped][held * group + i] = element(a, i);
    operands->b[held * group + i][wrapped] = element(b, i);
  }
  simulator_share_operands();
  if (family == RDNA3)
    for (int k = 0; k < 16; k++)
      if (__builtin_memcmp(&operands->a[wrapped][k], &operands->a[wrapped][16 + k], 4) ||
          __builtin_memcmp(&operands->b[k][wrapped], &operands->b[16 + k][wrapped], 4))
        simulator_fault("lanes 16 to 31 must repeat the operands of lanes 0 to 15");
  for (int gpr = 0; gpr < 256 / WAVE; gpr++) {
    int row = family == RDNA3 ? 2 * gpr + group : (family == RDNA4 ? 8 : 4) * group + gpr;
    c[gpr] = simulator_dot(operands, row, wrapped, depth, c[gpr]);
  }
  return c;
}

#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 matrix_instruction<RDNA3, 16>
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 matrix_instruction<RDNA3, 16>
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 matrix_instruction<RDNA4, 16>
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 matrix_instruction<RDNA4, 16>
#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) matrix_instruction<CDNA, 16>(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) matrix_instruction<CDNA, 16>(a, b, c)
#define __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, c, ...) matrix_instruction<CDNA, 4>(a, b, c)
