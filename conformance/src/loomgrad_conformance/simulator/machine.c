// Runs workgroups one after another, on one host thread.
//
// A fiber runs threads in a plain loop until one of them has to wait, and only then does another
// fiber start. Whoever can run goes as far as it can, in an order that changes from barrier to
// barrier and from group to group, so a missing barrier gives wrong answers.

#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "simulator.h"

enum { MAX_THREADS = 1024, MAX_SUBGROUPS = 128, MAX_LANES = 64 };
enum { STACK = (256 << 10) + 320, MAX_LOCAL = 512 << 10, GUARD = 1024, POISON = 0xff };
enum { SHUFFLE_SITE = -1, MATRIX_SITE = -2 };

typedef struct Fiber {
  jmp_buf resume, start;
  struct Fiber* next;
} Fiber;

typedef struct {
  unsigned arrived, round;
  int site;
  Fiber* waiting;
} Meeting;

// A thread can be one round ahead of the others, so rounds take turns with two of everything.
typedef struct {
  Meeting meeting;
  unsigned words[2][MAX_LANES];
  SimulatorOperands operands[2];
} Subgroup;

unsigned simulator_group, simulator_thread;
_Alignas(1024) char simulator_local[MAX_LOCAL + GUARD];

static void (*kernel)(long long*);
static long long* arguments;
static unsigned threads, lanes, started, finished, fibers_made, fibers_used;
static Fiber fibers[MAX_THREADS], *current, *ready, *sleeping;
static Meeting workgroup;
static Subgroup subgroups[MAX_SUBGROUPS];
static jmp_buf launcher;
static char fault[200];

void simulator_fault(const char* cause) {
  snprintf(fault, sizeof fault, "%s (group %u, thread %u)", cause, simulator_group,
           simulator_thread);
  _longjmp(launcher, 1);
}

static void run_next(void) {
  if (ready) {
    current = ready;
    ready = ready->next;
    _longjmp(current->resume, 1);
  }
  if (started < threads) {
    current = &fibers[fibers_used++];
    _longjmp(current->start, 1);
  }
  if (finished < threads) simulator_fault("divergent barrier: some threads wait for ever");
  _longjmp(launcher, 1);
}

static void run_threads(void) {
  if (!_setjmp(fibers[fibers_made].start)) _longjmp(launcher, 1);
  while (started < threads) {
    simulator_thread = simulator_group % 2 ? threads - 1 - started : started;
    started++;
    kernel(arguments);
    finished++;
  }
  run_next();
}

// swapcontext makes a system call, so a context is used only to get onto a new stack.
static int make_fiber(void) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = (stack_t){.ss_sp = malloc(STACK), .ss_size = STACK};
  if (!context.uc_stack.ss_sp) return 0;
  makecontext(&context, run_threads, 0);
  if (!_setjmp(launcher)) setcontext(&context);
  return ++fibers_made;
}

static void wait_in(Fiber** list) {
  unsigned thread = simulator_thread;
  current->next = *list;
  *list = current;
  if (!_setjmp(current->resume)) run_next();
  simulator_thread = thread;
}

static void release(Fiber** list) {
  Fiber** last = list;
  while (*last) last = &(*last)->next;
  *last = ready;
  ready = *list;
  *list = NULL;
}

void simulator_sleep(void) { wait_in(&sleeping); }
void simulator_wake(void) { release(&sleeping); }

static void meet(Meeting* meeting, unsigned expected, int site) {
  if (meeting->arrived && meeting->site != site)
    simulator_fault("divergent barrier: threads wait at different places");
  meeting->site = site;
  if (++meeting->arrived == expected) {
    release(&meeting->waiting);
    *meeting = (Meeting){.round = meeting->round + 1};
    return;
  }
  wait_in(&meeting->waiting);
}

void simulator_barrier(int site) { meet(&workgroup, threads, site); }

static unsigned lanes_present(void) {
  unsigned rest = threads - simulator_thread / lanes * lanes;
  return rest < lanes ? rest : lanes;
}

unsigned simulator_shuffle(unsigned word, unsigned lane) {
  if (lane >= lanes_present()) simulator_fault("a shuffle reads a thread that does not exist");
  Subgroup* subgroup = &subgroups[simulator_thread / lanes];
  unsigned* words = subgroup->words[subgroup->meeting.round % 2];
  words[simulator_thread % lanes] = word;
  meet(&subgroup->meeting, lanes_present(), SHUFFLE_SITE);
  return words[lane];
}

SimulatorOperands* simulator_operands(void) {
  Subgroup* subgroup = &subgroups[simulator_thread / lanes];
  return &subgroup->operands[subgroup->meeting.round % 2];
}

void simulator_share_operands(void) {
  meet(&subgroups[simulator_thread / lanes].meeting, lanes, MATRIX_SITE);
}

float simulator_dot(const SimulatorOperands* operands, int row, int column, int k, float start) {
  double sum = start;
  for (int i = 0; i < k; i++) sum += (double)operands->a[row][i] * operands->b[i][column];
  return sum;
}

// Returns what went wrong, or null.
const char* simulator_launch(void (*function)(long long*), long long* words, unsigned groups,
                             unsigned group_size, unsigned subgroup_size, unsigned local_bytes) {
  if (group_size > MAX_THREADS || local_bytes > MAX_LOCAL || subgroup_size > MAX_LANES)
    return "the workgroup is too large to simulate";
  kernel = function, arguments = words, threads = group_size, fault[0] = 0;
  lanes = subgroup_size > 1 ? subgroup_size : MAX_LANES;
  while (fibers_made < threads)
    if (!make_fiber()) return "there is no memory for the threads' stacks";
  workgroup = (Meeting){0};
  for (int i = 0; i < MAX_SUBGROUPS; i++) subgroups[i].meeting = (Meeting){0};
  for (simulator_group = 0; simulator_group < groups; simulator_group++) {
    memset(simulator_local, POISON, local_bytes + GUARD);
    started = finished = fibers_used = 0, ready = sleeping = NULL;
    if (!_setjmp(launcher)) run_next();
    if (fault[0]) return fault;
    char* guard = simulator_local + local_bytes;
    if (*guard != (char)POISON || memcmp(guard, guard + 1, GUARD - 1))
      return "a store is past the end of local memory";
  }
  return NULL;
}

// The host's own conversions would need a compiler's runtime library.
typedef union { float value; unsigned bits; } Single;

float simulator_from_bfloat16(unsigned bits) { return (Single){.bits = bits << 16}.value; }

unsigned simulator_to_bfloat16(float x) {
  unsigned bits = (Single){x}.bits;
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float simulator_from_float16(unsigned bits) {
  unsigned code = bits & 0x7fff;
  float size = code > 0x7c00   ? NAN
               : code == 0x7c00 ? INFINITY
               : code < 0x400   ? code * 0x1p-24f
                                : (Single){.bits = (code << 13) + (112 << 23)}.value;
  return bits & 0x8000 ? -size : size;
}

unsigned simulator_to_float16(float x) {
  unsigned sign = (Single){x}.bits >> 31 << 15, bits = (Single){fabsf(x)}.bits;
  if (x != x) return 0x7fff;
  if (fabsf(x) >= 65520) return sign | 0x7c00;
  if (fabsf(x) < 0x1p-14f) return sign | (unsigned)rintf(fabsf(x) * 0x1p24f);
  return sign | (((bits + 0xfff + (bits >> 13 & 1)) >> 13) - (112 << 10));
}
