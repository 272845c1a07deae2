// The program that runs in the emulator. It maps the device's memory, and then answers each request
// on its standard input with one word. `emulator.py` is the other end, and builds this at each
// start, so the two cannot differ in version.

enum { READ = 63, WRITE = 64, EXIT = 94, MUNMAP = 215, MMAP = 222 };
enum { READ_WRITE = 3, EXECUTE = 4, SHARED = 1, PRIVATE = 2, FIXED = 0x10, ANONYMOUS = 0x20 };
enum { LOAD, UNLOAD, RUN };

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

// The emulator does not see the host's writes, and would keep its translations of older code. So
// code gets pages of its own. Returns 0 if there are none.
static long load(const long long* code, long nbytes) {
  long address = call(MMAP, 0, nbytes, READ_WRITE | EXECUTE, PRIVATE | ANONYMOUS, -1);
  if (address < 0 && address > -4096) return 0;
  for (long word = 0; word * 8 < nbytes; word++) ((long long*)address)[word] = code[word];
  return address;
}

void _start(void) {
  if (call(MMAP, BASE, NBYTES, READ_WRITE, SHARED | FIXED, MEMORY_FILE) != BASE)
    call(EXIT, 3, 0, 0, 0, 0);
  long request[5];
  while (call(READ, 0, (long)request, sizeof request, 0, 0) > 0) {
    long reply = 0;
    if (request[0] == LOAD) reply = load((const long long*)request[1], request[2]);
    if (request[0] == UNLOAD) call(MUNMAP, request[1], request[2], 0, 0, 0);
    if (request[0] == RUN) ((Kernel*)request[1])(request[2], request[3], request[4]);
    call(WRITE, 0, (long)&reply, sizeof reply, 0, 0);
  }
  call(EXIT, 0, 0, 0, 0, 0);
}
