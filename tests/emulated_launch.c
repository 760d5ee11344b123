// Runs one launch of a kernel under qemu-user, on the memory of the process that started it.
//
// It reads the launch from stdin. When the kernel first touches a page, it writes that page's address
// to stdout and reads its bytes. At the end it writes 0, the kernel's result, and all those pages.

#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, MOST_PAGES = 1 << 20 };
static char *pages[MOST_PAGES];
static volatile int count;

static void receive(void *place, size_t length) {
  for (ssize_t done; length; place = (char *)place + done, length -= done)
    if ((done = read(0, place, length)) <= 0) _exit(2);
}

static void send(const void *place, size_t length) {
  if (write(1, place, length) != (ssize_t)length) _exit(3);
}

static void fetch_page(int signal, siginfo_t *fault, void *context) {
  char *const page = (char *)((uintptr_t)fault->si_addr & -(uintptr_t)PAGE);
  const int kind = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  if (!page || count == MOST_PAGES || mmap(page, PAGE, PROT_READ | PROT_WRITE, kind, -1, 0) != page) _exit(4);
  send(&page, sizeof page);
  receive(pages[count++] = page, PAGE);
}

int main(int argc, char **argv) {
  void *const library = dlopen(argv[1], RTLD_NOW);
  if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
  int (*const kernel)(const int64_t *, int64_t, int64_t) = dlsym(library, argv[2]);

  struct { int64_t first, last, words, has_table; } launch;
  receive(&launch, sizeof launch);
  int64_t *const words = malloc(launch.words * sizeof *words);
  receive(words, launch.words * sizeof *words);
  if (launch.has_table) words[0] = (int64_t)(words + 2);

  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = fetch_page, .sa_flags = SA_SIGINFO}, NULL);
  const int64_t ending[] = {0, kernel(words, launch.first, launch.last)};
  send(ending, sizeof ending);
  for (int k = 0; k < count; k++) send(pages[k], PAGE);
  return 0;
}
