// The program that runs in the emulator. It answers each request on its standard input with the
// request's number and one word. `emulator.py` is the other end, and builds this at each start, so
// the two cannot differ in version.

enum { READ = 63, WRITE = 64, EXIT = 94, MUNMAP = 215, MMAP = 222 };
enum { READ_WRITE = 3, EXECUTE = 4, SHARED = 1, PRIVATE = 2, ANONYMOUS = 0x20 };
enum { NOTHING, SHARE, LOAD, UNLOAD, RUN };

typedef void Kernel(long words, long scratchpad, long groups);

static long call(long number, long a, long b, long c, long d, long e) {
  register long r0 __asm__("r0") = a, r1 __asm__("r1") = b, r2 __asm__("r2") = c;
  register long r3 __asm__("r3") = d, r4 __asm__("r4") = e, r5 __asm__("r5") = 0;
  register long r6 __asm__("r6") = number;
  __asm__ volatile("trap0(#1)"
                   : "+r"(r0)
                   : "r"(r1), "r"(r2), "r"(r3), "r"(r4), "r"(r5), "r"(r6)
                   : "memory");
  return r0;
}

// Returns 0 if there is no room.
static long map(long nbytes, long protection, long flags, long file) {
  long address = call(MMAP, 0, nbytes, protection, flags, file);
  return address < 0 && address > -4096 ? 0 : address;
}

// The emulator does not see the host's writes, and would keep its translations of older code. So
// code gets pages of its own.
static long load(const long long* code, long nbytes) {
  long long* pages = (long long*)map(nbytes, READ_WRITE | EXECUTE, PRIVATE | ANONYMOUS, -1);
  for (long word = 0; pages && word * 8 < nbytes; word++) pages[word] = code[word];
  return (long)pages;
}

void _start(void) {
  struct { long number, kind, a, b, c, d; } request;
  while (call(READ, 0, (long)&request, sizeof request, 0, 0) > 0) {
    long reply[] = {request.number, 0};
    switch (request.kind) {
      case SHARE: reply[1] = map(request.a, READ_WRITE, SHARED, request.b); break;
      case LOAD: reply[1] = load((const long long*)request.a, request.b); break;
      case UNLOAD: call(MUNMAP, request.a, request.b, 0, 0, 0); break;
      case RUN: ((Kernel*)request.a)(request.b, request.c, request.d); break;
    }
    call(WRITE, 0, (long)reply, sizeof reply, 0, 0);
  }
  call(EXIT, 0, 0, 0, 0, 0);
}
