// A team: torch's OpenMP threads, held in one parallel region for a whole run of CPU kernels.
//
// The calling thread leads. It runs the steps, and posts each launch as at most one share for each
// thread. It waits only for the threads that have a share, and takes over any that has not begun.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fenv.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core.h"

enum { LINE = 128, SHARE_BITS = 16, DISMISSED = (1 << SHARE_BITS) - 1 };
enum { LONG_SPIN = 100000, SHORT_SPIN = 100 };  // looks at a signal, before a thread sleeps on it

static struct {
  void (*parallel)(void (*)(void *), void *, unsigned, unsigned);  // null without OpenMP
  int (*thread_number)(void);
  int (*in_parallel)(void);
  int (*processors)(void);
  int (*torch_threads)(uint32_t *);
  int (*get_rounding)(fenv_t *);
  int (*set_rounding)(const fenv_t *);
  int spare_processors;  // that no team's thread has; too few means that spinning would starve one
} omp;

// A number that only grows. A futex watches its low half.
typedef struct {
  uint64_t value;
  int sleepers;
} signal_word;

// Both hold the last launch whose share was `taken`, by its own thread or by the leader, and `done`.
typedef struct {
  _Alignas(LINE) uint64_t taken;
  signal_word done;
} seat;

typedef struct braze_team {
  _Alignas(LINE) signal_word posted;  // the number of a launch, and in the low bits that of its shares
  braze_share *work;
  void *job;
  int64_t programs;
  _Alignas(LINE) int size, spins;
  seat *seats;
  fenv_t rounding;  // the leader's, so that no result depends on which thread took a share
  void (*lead)(struct braze_team *, void *);
  void *context;
} braze_team;

static const char *bind_all(void) {
  BIND(braze_torch(), omp.thread_number, "omp_get_thread_num");
  BIND(braze_torch(), omp.in_parallel, "omp_in_parallel");
  BIND(braze_torch(), omp.processors, "omp_get_num_procs");
  BIND(braze_torch(), omp.torch_threads, "torch_get_num_threads");
  BIND(braze_torch(), omp.get_rounding, "fegetenv");
  BIND(braze_torch(), omp.set_rounding, "fesetenv");
  BIND(braze_torch(), omp.parallel, "GOMP_parallel");  // LLVM's and Intel's runtimes have it too
  return NULL;
}

void braze_bind_teams(void) {
  const char *policy = getenv("OMP_WAIT_POLICY");
  if (!bind_all() && !(policy && !strcasecmp(policy, "passive"))) omp.spare_processors = omp.processors();
}

int braze_team_size(void) {
  uint32_t threads;
  return !omp.parallel || omp.in_parallel() || omp.torch_threads(&threads) || threads >= DISMISSED ? 1 : threads;
}

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static void raise_signal(signal_word *signal, uint64_t value) {
  __atomic_store_n(&signal->value, value, __ATOMIC_SEQ_CST);
  if (__atomic_load_n(&signal->sleepers, __ATOMIC_SEQ_CST)) syscall(SYS_futex, signal, FUTEX_WAKE_PRIVATE, INT_MAX);
}

// Returns its value, once that is at least `wanted`.
static uint64_t await_signal(signal_word *signal, uint64_t wanted, int spins) {
  uint64_t value;
  while ((value = __atomic_load_n(&signal->value, __ATOMIC_ACQUIRE)) < wanted) {
    if (spins) {
      spins--, relax();
      continue;
    }
    __atomic_fetch_add(&signal->sleepers, 1, __ATOMIC_SEQ_CST);
    syscall(SYS_futex, signal, FUTEX_WAIT_PRIVATE, (uint32_t)value, NULL);
    __atomic_fetch_sub(&signal->sleepers, 1, __ATOMIC_RELAXED);
  }
  return value;
}

static void run_share(const braze_team *team, int64_t number, uint64_t launch) {
  const int64_t shares = launch & DISMISSED, each = team->programs / shares, rest = team->programs % shares;
  const int64_t first = number * each + (number < rest ? number : rest);
  team->work(first, first + each + (number < rest), team->job);
}

// The leader waits for whoever takes a share, so until that is done the job stays as it is.
static void try_share(braze_team *team, int number, uint64_t launch) {
  seat *own = &team->seats[number];
  uint64_t before = __atomic_load_n(&own->taken, __ATOMIC_RELAXED);
  if (before >= launch || !__atomic_compare_exchange_n(&own->taken, &before, launch, 0, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
    return;
  run_share(team, number, launch);
  raise_signal(&own->done, launch);
}

static uint64_t post(braze_team *team, int64_t shares) {
  const uint64_t launch = (team->posted.value | DISMISSED) + 1 + shares;
  raise_signal(&team->posted, launch);
  return launch;
}

void braze_share_out(braze_team *team, int64_t programs, int64_t grain, braze_share *work, void *job) {
  const int64_t wanted = grain > 0 ? (programs - 1) / grain + 1 : programs;
  const int shares = wanted < team->size ? wanted : team->size;
  team->work = work, team->job = job, team->programs = programs;
  const uint64_t launch = post(team, shares);
  run_share(team, 0, launch);
  for (int k = 1; k < shares; k++) __builtin_prefetch(&team->seats[k]);
  for (int k = 1; k < shares; k++) try_share(team, k, launch);
  for (int k = 1; k < shares; k++) await_signal(&team->seats[k].done, launch, team->spins);
}

static void take_part(void *context) {
  braze_team *team = context;
  const int number = omp.thread_number();
  if (!number) {
    team->lead(team, team->context);
    post(team, DISMISSED);
    return;
  }
  fenv_t own;
  omp.get_rounding(&own);
  omp.set_rounding(&team->rounding);
  for (uint64_t launch = 0; ((launch = await_signal(&team->posted, launch + 1, team->spins)) & DISMISSED) != DISMISSED;)
    if (number < (int)(launch & DISMISSED)) try_share(team, number, launch);
  omp.set_rounding(&own);
}

void braze_lead_team(int size, void (*lead)(braze_team *, void *), void *context) {
  seat seats[size];
  for (int k = 0; k < size; k++) seats[k] = (seat){0};
  const int is_crowded = __atomic_sub_fetch(&omp.spare_processors, size, __ATOMIC_RELAXED) < 0;
  braze_team team = {.size = size, .spins = is_crowded ? SHORT_SPIN : LONG_SPIN, .seats = seats, .lead = lead, .context = context};
  omp.get_rounding(&team.rounding);
  omp.parallel(take_part, &team, size, 0);
  __atomic_add_fetch(&omp.spare_processors, size, __ATOMIC_RELAXED);
}
