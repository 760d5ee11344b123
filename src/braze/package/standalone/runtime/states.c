// States. Each shares a model's weights, and has its own copies of the buffers that calls mutate.

#include <stdlib.h>

#include "host.h"
#include "shim.h"

static int copy_buffers(braze_state *state) {
  const braze_description *description = state->model->description;
  for (int64_t k = 0; k < description->weights.count; k++) {
    const braze_operand *weight = &description->weights.items[k];
    braze_tensor initial;
    if (weight->is_mutated && (braze_describe(state->model->held[k], &initial) ||
                               braze_packed_copy(&initial, weight->device, weight->order.items, &state->buffers[k])))
      return 1;
  }
  if (description->device == BRAZE_CPU) return 0;
  return torch_cuda_stream_synchronize(NULL, description->device) && braze_fail("the weights did not reach the GPU");
}

braze_state *braze_new_state(const braze_model *model) {
  if (!model) return braze_fail("there is no model"), NULL;
  braze_state *state = calloc(1, sizeof *state + model->description->weights.count * sizeof *state->buffers);
  if (!state) return braze_fail("out of memory"), NULL;
  state->model = model;
  pthread_mutex_init(&state->turn, NULL);
  if (!copy_buffers(state)) return state;
  braze_free_state(state);
  return NULL;
}

int braze_run_state(braze_state *state, const braze_tensor *inputs, braze_tensor *outputs, void *stream) {
  if (!state) return braze_fail("there is no state");
  pthread_mutex_lock(&state->turn);
  const int failed = braze_infer(state, inputs, outputs, stream);
  pthread_mutex_unlock(&state->turn);
  return failed;
}

int braze_reset_state(braze_state *state, void *stream) {
  if (!state) return braze_fail("there is no state");
  const braze_description *description = state->model->description;
  void *guard;
  if (braze_enter_stream(stream, description->device, &guard)) return 1;
  pthread_mutex_lock(&state->turn);
  int failed = 0;
  for (int64_t k = 0; k < description->weights.count && !failed; k++)
    if (state->buffers[k] && aoti_torch_copy_(state->buffers[k], state->model->held[k], 0))
      failed = braze_fail("torch could not write to %s", description->weights.items[k].name);
  pthread_mutex_unlock(&state->turn);
  braze_leave_stream(guard);
  return failed;
}

void braze_free_state(braze_state *state) {
  if (!state) return;
  for (int64_t k = 0; k < state->model->description->weights.count; k++)
    if (state->buffers[k]) aoti_torch_delete_tensor_object(state->buffers[k]);
  pthread_mutex_destroy(&state->turn);
  free(state);
}
