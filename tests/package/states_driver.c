// Uses states of the model `recurrent` of test_standalone_serving.py, and prints their results.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "recurrent.h"

enum { THREADS = 4, TURNS = 50 };

static recurrent_model *model;
static recurrent_state *shared;

typedef struct {
  float input, result[4];
} exchange;

static void check(int failed) {
  if (!failed) return;
  fprintf(stderr, "%s\n", recurrent_error());
  exit(1);
}

// With no `state` it is the model's own call.
static void step(recurrent_state *state, exchange *x) {
  const braze_tensor input = {&x->input, BRAZE_FLOAT32, BRAZE_CPU, 1, (int64_t[]){4}, (int64_t[]){0}};
  braze_tensor output;
  check(state ? recurrent_run_state(state, &input, &output, NULL) : recurrent_run(model, &input, &output, NULL));
  for (int k = 0; k < 4; k++) x->result[k] = ((float *)output.data)[k];
  recurrent_release(&output);
}

static void print(const char *label, const exchange *x) {
  printf("%s: %.9g %.9g %.9g %.9g\n", label, x->result[0], x->result[1], x->result[2], x->result[3]);
}

static void *converse(void *x) {
  recurrent_state *state = recurrent_new_state(model);
  check(!state);
  for (int turn = 0; turn < TURNS; turn++) step(state, x), step(shared, &(exchange){1});
  recurrent_free_state(state);
  return NULL;
}

int main(int argc, char **argv) {
  exchange x = {1}, own[THREADS];
  check(!(model = recurrent_load(argv[1])));
  step(NULL, &x);
  check(!(shared = recurrent_new_state(model)));

  pthread_t threads[THREADS];
  for (int k = 0; k < THREADS; k++) own[k].input = k, check(pthread_create(&threads[k], NULL, converse, &own[k]));
  for (int k = 0; k < THREADS; k++) pthread_join(threads[k], NULL), printf("%d ", k), print("thread", &own[k]);

  step(shared, &x), print("shared", &x);
  check(recurrent_reset_state(shared, NULL));
  step(shared, &x), print("reset", &x);
  step(NULL, &x), print("model", &x);

  check(recurrent_new_state(NULL) || !recurrent_reset_state(NULL, NULL) || !recurrent_run_state(NULL, NULL, NULL, NULL));
  printf("null: %s\n", recurrent_error());
  recurrent_free_state(shared);
  recurrent_unload(model);
  return 0;
}
