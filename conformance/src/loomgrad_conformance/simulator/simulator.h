// What a backend's shim header builds its language's barriers, shuffles and matrix units from.
// It includes nothing, since every kernel has to parse it.

#pragma once

// The operands of one subgroup's matrix instruction, as a[m][k] and b[k][n].
typedef struct { float a[32][32], b[32][32]; } SimulatorOperands;

#ifdef __cplusplus
extern "C" {
#endif

extern unsigned simulator_group, simulator_thread;
extern char simulator_local[];

// Waits for the workgroup. All of its threads must give the same `site`.
void simulator_barrier(int site);

// For other ways to wait: a thread sleeps until another wakes all that do.
void simulator_sleep(void);
void simulator_wake(void);

// Gives `word` to the subgroup, and returns the one that `lane` gave.
unsigned simulator_shuffle(unsigned word, unsigned lane);

// Each thread writes its elements to the operands, shares them, and takes the sums that it holds.
SimulatorOperands* simulator_operands(void);
void simulator_share_operands(void);
float simulator_dot(const SimulatorOperands* operands, int row, int column, int k, float start);

// Ends the launch with an error.
__attribute__((noreturn)) void simulator_fault(const char* cause);

float simulator_from_float16(unsigned bits);
float simulator_from_bfloat16(unsigned bits);
unsigned simulator_to_float16(float x);
unsigned simulator_to_bfloat16(float x);

#ifdef __cplusplus

void* memcpy(void*, const void*, __SIZE_TYPE__);

#define MATH1(name) double name(double); float name##f(float);
#define MATH2(name) double name(double, double); float name##f(float, float);
MATH1(fabs) MATH1(sqrt) MATH1(trunc) MATH1(floor) MATH1(rint) MATH1(exp) MATH1(exp2) MATH1(log)
MATH1(log2) MATH1(sin) MATH1(cos) MATH1(atan) MATH1(tanh) MATH1(erf)
MATH2(pow) MATH2(fmod) MATH2(copysign)
double fma(double, double, double);
float fmaf(float, float, float);

// A shim whose kernels use _Float16 asks for the conversions that clang calls.
#ifdef SIMULATOR_FLOAT16
__attribute__((visibility("hidden"))) float __extendhfsf2(_Float16 x) {
  return simulator_from_float16(__builtin_bit_cast(unsigned short, x));
}

__attribute__((visibility("hidden"))) _Float16 __truncsfhf2(float x) {
  return __builtin_bit_cast(_Float16, (unsigned short)simulator_to_float16(x));
}
#endif
}

template <class T> static inline T* simulator_aligned(T* pointer) {
  if ((__UINTPTR_TYPE__)pointer % sizeof(T)) simulator_fault("a vector access is misaligned");
  return pointer;
}

// Calls a kernel with arguments that each lie at the start of a 64-bit word.
template <class Indices, Indices... indices> struct SimulatorCall {
  template <class... Arguments> static void run(void (*kernel)(Arguments...), long long* words) {
    kernel(*(Arguments*)(words + indices)...);
  }
};

template <class... Arguments>
static void simulator_call(void (*kernel)(Arguments...), long long* words) {
  __make_integer_seq<SimulatorCall, int, sizeof...(Arguments)>::run(kernel, words);
}

#endif
