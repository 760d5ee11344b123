// What the files of the executor's core share. A host needs only executor.h.

#ifndef BRAZE_CORE_H
#define BRAZE_CORE_H

#include "executor.h"

// Returns `name` from the function around it if `library` lacks that symbol.
#define BIND(library, field, name) \
  if (!(*(void **)&field = dlsym(library, name))) return name

// executor.c: the handle in which torch's symbols are looked up.
void *braze_torch(void);

// Runs the steps between two positions in the code.
enum braze_status braze_run_steps(braze_run *run, int64_t begin, int64_t end);

// dispatcher.c: the DISPATCH step, which returns nonzero on failure.
const char *braze_bind_dispatcher(void);
int braze_call_dispatcher(braze_run *run, const int64_t *operands, int64_t count);

// team.c: threads that stay together for a run of kernels. A team of 1 is not worth leading.
typedef void braze_share(int64_t first, int64_t last, void *job);
void braze_bind_teams(void);
int braze_team_size(void);
void braze_lead_team(int size, void (*lead)(struct braze_team *, void *), void *context);
// Runs `programs` of them, on no more threads than can have a `grain` each. Only the leader may.
void braze_share_out(struct braze_team *team, int64_t programs, int64_t grain, braze_share *work, void *job);

// recorder.c: the PARTITION step.
enum braze_status braze_run_partition(braze_run *run, const int64_t *operands);

// What steps do besides launching braze's kernels, as a set of bits.
enum {
  BRAZE_ALLOCATES = 1,
  BRAZE_RUNS_ANY_OP = 2,  // which may do what no graph can repeat
  BRAZE_CALLS_HOST = 4,
};

// capture.c: CUDA graphs. A null graph is one that could not be made.
const char *braze_bind_graphs(void *driver);
int braze_is_capturing(void *stream);
enum braze_status braze_capture(braze_run *run, int64_t begin, int64_t end, int traits, void **graph);
enum braze_status braze_launch_graph(braze_run *run, void *graph);
void braze_destroy_graph(void *graph);

// workspaces.c: one thread at a time.
void braze_free_workspaces(void *stream);

#endif
