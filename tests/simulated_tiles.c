// AMX for a processor without it: a handler of SIGILL that decodes and runs the instructions.
// It follows Intel's manual, for tiles of 16 rows of 64 bytes and addresses in rax and rcx.

#define _GNU_SOURCE
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

enum { SIDE = 16, NO_PREFIX = 0, PREFIX_66, PREFIX_F3, PREFIX_F2 };

typedef union {
  float sum;
  uint32_t count;
  uint16_t halves[2];
  uint8_t bytes[4];
} word;

static __thread struct { int is_configured; word tiles[8][SIDE][SIDE]; } own;
static struct sigaction before;

static float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
static float widened(uint16_t half) { return flushed((word){.count = (uint32_t)half << 16}.sum); }

static void add_halves(word (*c)[SIDE], word (*a)[SIDE], word (*b)[SIDE]) {
  for (int m = 0; m < SIDE; m++) {
    float parts[2][SIDE] = {0};
    for (int k = 0; k < SIDE; k++)
      for (int h = 0; h < 2; h++)
        for (int n = 0; n < SIDE; n++) parts[h][n] += widened(a[m][k].halves[h]) * widened(b[k][n].halves[h]);
    for (int n = 0; n < SIDE; n++) c[m][n].sum = flushed(c[m][n].sum + (parts[0][n] + parts[1][n]));
  }
}

static void add_bytes(word (*c)[SIDE], word (*a)[SIDE], word (*b)[SIDE], int is_signed) {
  for (int m = 0; m < SIDE; m++)
    for (int k = 0; k < SIDE; k++)
      for (int h = 0; h < 4; h++) {
        const int x = is_signed ? (int8_t)a[m][k].bytes[h] : a[m][k].bytes[h];
        for (int n = 0; n < SIDE; n++) c[m][n].count += x * (int8_t)b[k][n].bytes[h];
      }
}

static int configure(const uint8_t *given) {
  uint8_t wanted[64] = {1};
  for (int k = 0; k < 8; k++) wanted[16 + 2 * k] = 64, wanted[48 + k] = SIDE;
  memset(own.tiles, 0, sizeof own.tiles);
  return own.is_configured = !memcmp(given, wanted, sizeof wanted);
}

// The length of the instruction, or 0 if the processor would refuse it too.
static int execute(const uint8_t *code, char *address, int64_t stride) {
  if (code[0] != 0xC4 || code[1] != 0xE2 || code[2] & 0x84) return 0;
  const int prefix = code[2] & 3, b = ~code[2] >> 3 & 15, opcode = code[3], tile = code[4] >> 3 & 7, a = code[4] & 7;
  if (opcode == 0x49 && prefix == NO_PREFIX && code[4] == 0) return 5 * configure((uint8_t *)address);
  if (opcode == 0x49 && prefix == NO_PREFIX && code[4] == 0xC0) return own.is_configured = 0, 5;
  if (!own.is_configured) return 0;
  if (opcode == 0x49 && prefix == PREFIX_F2) return memset(own.tiles[tile], 0, sizeof *own.tiles), 5;
  if (opcode == 0x4B && prefix != NO_PREFIX && (code[4] & 0xC7) == 4 && code[5] == 0x08) {
    for (int row = 0; row < SIDE; row++, address += stride) {
      if (prefix == PREFIX_F3) memcpy(address, own.tiles[tile][row], 64);
      else memcpy(own.tiles[tile][row], address, 64);
    }
    return 6;
  }
  if (code[4] < 0xC0 || b > 7 || tile == a || tile == b || a == b) return 0;
  if (opcode == 0x5C && prefix == PREFIX_F3) add_halves(own.tiles[tile], own.tiles[a], own.tiles[b]);
  else if (opcode == 0x5E && prefix & 1) add_bytes(own.tiles[tile], own.tiles[a], own.tiles[b], prefix == PREFIX_F2);
  else return 0;
  return 5;
}

void uninstall(void) { sigaction(SIGILL, &before, NULL); }

static void handle(int number, siginfo_t *facts, void *context) {
  greg_t *r = ((ucontext_t *)context)->uc_mcontext.gregs;
  const int length = execute((const uint8_t *)r[REG_RIP], (char *)r[REG_RAX], r[REG_RCX]);
  if (!length) uninstall();  // so it traps again, and ends the process
  r[REG_RIP] += length;
}

void install(void) { sigaction(SIGILL, &(struct sigaction){.sa_sigaction = handle, .sa_flags = SA_SIGINFO}, &before); }
