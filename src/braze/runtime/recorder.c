// Decides which units of a partition are recorded as CUDA graphs, and replays them.
//
// A recording is a cache entry. Its key is all that its launches depend on: the addresses and
// numbers that its units read, and the context of the call. So a replay does just what the steps
// would have done, and a unit whose key is new simply runs.

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

enum {
  RECORDINGS = 32,  // that a partition keeps
  SIGHTINGS = 16,   // the keys that a unit remembers having run with
  PATIENCE = 3,     // how often a key must have run before it is recorded
  RECENT = 8,       // calls; within them a unit must have run, for a recorded key to be recorded again
  PRICE = 32,       // the calls that earn a recording of a whole partition,
  SAVINGS = 16,     // how many such recordings can be saved up,
  PENALTY = 4096,   // and the calls that a failure to record costs, at the least
  FEWEST_LAUNCHES = 3,
  LAUNCHES_PER_CALL = 3,  // what a call of an op costs the host, at the least
};

static void *const PER_THREAD_STREAM = (void *)2;  // one handle for many streams

typedef struct {
  uint32_t hash;
  uint16_t times, is_recorded;
} sighting;

typedef struct {
  int64_t begin, end;  // in the code
  const int64_t *registers;
  int64_t first_word, end_word;  // of its key, in the partition's
  int64_t cost;                  // in launches
  int traits;
  uint64_t ops;      // a hash of the ops that it calls; 0 if there are none
  int64_t resumes;   // after a failure, the call from which it may be recorded again
  int64_t last_run;  // the latest call in which no replay stood in for it
  sighting seen[SIGHTINGS];
  unsigned oldest;
} unit;

// The thread is part of it because libraries keep handles and plans per thread.
typedef struct {
  int64_t stream, thread, settings;
} context;

typedef struct {
  void *graph;
  int64_t first, end;  // units
  int64_t last_call;
  context context;
  int64_t words[];
} recording;

typedef struct braze_partition {
  pthread_mutex_t lock;  // never held while the host is called
  int64_t first_slot, end_slot, cost, count;
  int allocates;  // if so, torch's settings are part of its key
  int64_t calls, credit;
  recording *recordings[RECORDINGS];
  unit units[];
} partition;

// One call's pass through a partition.
typedef struct {
  partition *partition;
  context context;
  const int64_t *words;
} visit;

static braze_counts counts;
#define COUNT(field, change) __atomic_add_fetch(&counts.field, change, __ATOMIC_RELAXED)

braze_counts braze_count_graphs(void) { return (braze_counts){COUNT(recorded, 0), COUNT(kept, 0), COUNT(replayed, 0)}; }

static int64_t most_credit(const partition *p) { return p->cost * PRICE * SAVINGS; }

static uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15;
  return hash ^ hash >> 32;
}

static int traits_of(int64_t opcode) {
  switch (opcode) {
    case BRAZE_NEW:
    case BRAZE_NATIVE: return BRAZE_ALLOCATES;
    case BRAZE_DISPATCH: return BRAZE_ALLOCATES | BRAZE_RUNS_ANY_OP;
    case BRAZE_ENQUEUE: return BRAZE_ALLOCATES | BRAZE_RUNS_ANY_OP | BRAZE_CALLS_HOST;
    default: return 0;
  }
}

static void survey(partition *p, unit *u, const int64_t *code) {
  for (const int64_t *step = code + u->begin; step < code + u->end; step += 2 + step[1]) {
    u->traits |= traits_of(*step);
    u->cost += *step == BRAZE_LAUNCH || *step == BRAZE_TABLE;
    if (*step == BRAZE_NATIVE || *step == BRAZE_DISPATCH || *step == BRAZE_ENQUEUE)
      u->cost += LAUNCHES_PER_CALL, u->ops = mix(mix(u->ops, *step), step[2]);
  }
  p->allocates |= u->traits & BRAZE_ALLOCATES;
  p->cost += u->cost;
}

static partition *new_partition(const int64_t *code, const int64_t *x) {
  partition *p = calloc(1, sizeof *p + x[6] * sizeof(unit));
  if (!p) return NULL;
  pthread_mutex_init(&p->lock, NULL);
  p->first_slot = x[4], p->end_slot = x[5], p->count = x[6];
  int64_t position = x[2], words = 0;
  x += 7;
  for (unit *u = p->units; u < p->units + p->count; u++, x += 2 + x[1]) {
    *u = (unit){.begin = position, .end = x[0], .registers = x + 2, .first_word = words, .end_word = words + x[1]};
    position = u->end, words = u->end_word;
    survey(p, u, code);
  }
  p->credit = most_credit(p);
  return p;
}

int braze_prepare(braze_program *program) {
  const int64_t *code = program->code, *end = code + program->length;
  size_t count = 0;
  for (const int64_t *step = code; step < end; step += 2 + step[1]) count += *step == BRAZE_PARTITION;
  partition **next = program->partitions = calloc(count + 1, sizeof *next);
  if (!next) return 1;
  for (const int64_t *step = code; step < end; step += 2 + step[1])
    if (*step == BRAZE_PARTITION && !(*next++ = new_partition(code, step + 2))) return 1;
  return 0;
}

static void discard(recording *old) {
  if (!old) return;
  braze_destroy_graph(old->graph);
  COUNT(kept, -1);
  free(old);
}

void braze_forget(braze_program *program) {
  for (partition **p = program->partitions; p && *p; p++) {
    for (int k = 0; k < RECORDINGS; k++) discard((*p)->recordings[k]);
    pthread_mutex_destroy(&(*p)->lock);
    free(*p);
  }
  free(program->partitions);
  program->partitions = NULL;
}

static size_t key_bytes(const partition *p, int64_t first, int64_t end) {
  return (p->units[end - 1].end_word - p->units[first].first_word) * sizeof(int64_t);
}

static const int64_t *key_of(const visit *v, int64_t first) { return v->words + v->partition->units[first].first_word; }

// The recording that serves this call from the unit `first` on, if there is one.
static recording *find(const visit *v, int64_t first) {
  for (int k = 0; k < RECORDINGS; k++) {
    recording *kept = v->partition->recordings[k];
    if (kept && kept->first == first && !memcmp(&kept->context, &v->context, sizeof(context)) &&
        !memcmp(kept->words, key_of(v, first), key_bytes(v->partition, first, kept->end)))
      return kept;
  }
  return NULL;
}

// A hash decides only what is worth recording, never what is replayed.
static uint32_t hash_of(const visit *v, const unit *u) {
  uint64_t hash = mix(mix(mix(1, v->context.stream), v->context.thread), v->context.settings);
  for (int64_t k = u->first_word; k < u->end_word; k++) hash = mix(hash, v->words[k]);
  return hash;
}

static sighting *sighting_of(unit *u, uint32_t hash) {
  for (sighting *seen = u->seen; seen < u->seen + SIGHTINGS; seen++)
    if (seen->hash == hash) return seen;
  return NULL;
}

static void remember(const visit *v, unit *u) {
  const uint32_t hash = hash_of(v, u);
  sighting *seen = sighting_of(u, hash);
  if (!seen) u->seen[u->oldest++ % SIGHTINGS] = (sighting){.hash = hash, .times = 1};
  else if (seen->times < PATIENCE) seen->times++;
  u->last_run = v->partition->calls;
}

// Finds the `end` of the units from `first` on that have run with their present keys and have no
// recording. Returns whether to record them, and if so pays for that.
//
// One odd call, as after torch's cache is emptied, changes a few keys of a recording. The stretches
// between those are worth a capture, and a workspace of cuBLAS's, only if that keeps happening.
static int propose(const visit *v, int64_t first, int64_t *end) {
  partition *p = v->partition;
  int64_t cost = 0;
  int is_steady = 0;
  for (*end = first; *end < p->count && !find(v, *end); ++*end) {
    unit *u = &p->units[*end];
    const sighting *seen = sighting_of(u, hash_of(v, u));
    if (!seen || p->calls < u->resumes) break;
    cost += u->cost;
    is_steady |= seen->times == PATIENCE && (!seen->is_recorded || p->calls - u->last_run <= RECENT);
  }
  if (!is_steady || cost < FEWEST_LAUNCHES || p->credit < cost * PRICE) return 0;
  p->credit -= cost * PRICE;
  return 1;
}

// Keeps `fresh` in place of the recording that has gone unused the longest.
static void keep(const visit *v, recording *fresh) {
  partition *p = v->partition;
  for (unit *u = p->units + fresh->first; u < p->units + fresh->end; u++) {
    sighting *seen = sighting_of(u, hash_of(v, u));
    if (seen) seen->is_recorded = 1;  // another thread may have pushed it out
  }
  recording **place = p->recordings;
  for (recording **other = place; *place && other < p->recordings + RECORDINGS; other++)
    if (!*other || (*other)->last_call < (*place)->last_call) place = other;
  discard(*place);
  fresh->last_call = p->calls;
  *place = fresh;
  COUNT(recorded, 1), COUNT(kept, 1);
}

// The unit whose call failed during a recording, if that is how the recording failed.
static const unit *culprit_of(const braze_run *run, const partition *p, int64_t first, int64_t end) {
  const int64_t position = run->failed_step ? run->failed_step - run->program->code : -1;
  for (const unit *u = p->units + first; u < p->units + end; u++)
    if (u->begin <= position && position < u->end) return u;
  return NULL;
}

// Leaves out the units that call what the culprit does, or else all that might be to blame, so that
// the others can still be recorded. Each time they fail again, they wait twice as long.
static void penalise(partition *p, const unit *culprit, int64_t first, int64_t end) {
  int is_explained = 0;
  for (int64_t k = 0; k < p->count; k++) {
    unit *u = &p->units[k];
    const int is_suspect = first <= k && k < end && u->traits & BRAZE_RUNS_ANY_OP;
    if (culprit ? u == culprit || (u->ops && u->ops == culprit->ops) : is_suspect)
      u->resumes = 2 * p->calls + PENALTY, is_explained = 1;
  }
  if (!is_explained) p->credit = -PENALTY * p->cost;
}

static enum braze_status record(braze_run *run, const visit *v, int64_t first, int64_t end) {
  partition *p = v->partition;
  recording *fresh = malloc(sizeof *fresh + key_bytes(p, first, end));
  if (!fresh) return BRAZE_DONE;
  *fresh = (recording){.first = first, .end = end, .context = v->context};
  memcpy(fresh->words, key_of(v, first), key_bytes(p, first, end));
  int traits = 0;
  for (int64_t k = first; k < end; k++) traits |= p->units[k].traits;
  run->failed_step = NULL;
  const int64_t from = p->units[first].begin, to = p->units[end - 1].end;
  const enum braze_status status = braze_capture(run, from, to, traits, &fresh->graph);
  for (int64_t slot = p->first_slot; slot < p->end_slot; slot++) braze_clear(run, slot);  // left by a failure
  pthread_mutex_lock(&p->lock);
  if (fresh->graph) keep(v, fresh);
  else free(fresh), penalise(p, culprit_of(run, p, first, end), first, end);
  pthread_mutex_unlock(&p->lock);
  return status;
}

// A unit that needed the host, to repair a result or to stand in for torch, is never recorded. Nor
// is one that allocates, if the host has no pool.
static enum braze_status run_unit(braze_run *run, const visit *v, unit *u) {
  const int64_t host_calls = run->host_calls;
  const enum braze_status status = braze_run_steps(run, u->begin, u->end);
  if (status == BRAZE_DONE && run->host_calls == host_calls && (run->open_pool || !u->traits)) {
    pthread_mutex_lock(&v->partition->lock);
    remember(v, u);
    pthread_mutex_unlock(&v->partition->lock);
  }
  return status;
}

static enum braze_status run_units(braze_run *run, const visit *v) {
  partition *p = v->partition;
  enum braze_status status = BRAZE_DONE;
  for (int64_t next = 0, considered = 0; status == BRAZE_DONE && next < p->count;) {
    pthread_mutex_lock(&p->lock);
    recording *found = find(v, next);
    const int is_due = !found && next >= considered && propose(v, next, &considered);
    if (found) {
      status = braze_launch_graph(run, found->graph);
      found->last_call = p->calls;
      next = found->end;
      COUNT(replayed, 1);
    }
    pthread_mutex_unlock(&p->lock);
    if (is_due) status = record(run, v, next, considered);
    else if (!found) status = run_unit(run, v, &p->units[next++]);
  }
  return status;
}

// Unlike the system's ids, this is not used again after a thread ends.
static int64_t thread_number(void) {
  static int64_t threads;
  static _Thread_local int64_t number;
  if (!number) number = __atomic_add_fetch(&threads, 1, __ATOMIC_RELAXED);
  return number;
}

enum braze_status braze_run_partition(braze_run *run, const int64_t *x) {
  partition *p = run->program->partitions ? run->program->partitions[x[0]] : NULL;
  const int is_possible = p && run->stream != PER_THREAD_STREAM;
  // A graph keeps the context that it was recorded in, and with it a green context's share of the GPU.
  if (!is_possible || !run->registers[x[1]] || braze_is_capturing(run->stream) || !run->is_primary)
    return braze_run_steps(run, x[2], x[3]);
  const int obeys_settings = p->allocates && run->read_settings;
  if (obeys_settings && !run->settings && run->read_settings(run)) return BRAZE_HOST_FAILED;
  if (obeys_settings && !run->settings) return braze_run_steps(run, x[2], x[3]);

  int64_t words[p->units[p->count - 1].end_word + 1], *word = words;
  for (const unit *u = p->units; u < p->units + p->count; u++)
    for (int64_t k = 0; k < u->end_word - u->first_word; k++) *word++ = run->registers[u->registers[k]];
  const visit v = {p, {(int64_t)run->stream, thread_number(), p->allocates ? run->settings : 0}, words};
  pthread_mutex_lock(&p->lock);
  p->calls++;
  if (p->credit < most_credit(p)) p->credit += p->cost;
  pthread_mutex_unlock(&p->lock);
  return run_units(run, &v);
}
