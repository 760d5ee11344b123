// Loads a model and runs it. A call has registers and slots of its own.

#define _GNU_SOURCE
#include "host.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shim.h"

typedef struct {
  braze_run run;
  const braze_model *model;
  void *const *buffers;
} inference;

static _Thread_local char error[1024];

int braze_fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error, sizeof error, format, arguments);
  va_end(arguments);
  return 1;
}

const char *braze_error(void) { return error; }

static const char *missing_function;

static void bind_once(void) { missing_function = braze_bind(RTLD_DEFAULT); }

static int read_constant(const braze_constant *constant, void **made) {
  void *storage;
  if (braze_read_weight(&constant->storage, NULL, 0, &storage)) return 1;
  const int64_t rank = constant->sizes.count;
  const int failed = aoti_torch__reinterpret_tensor(storage, rank, constant->sizes.items, constant->strides.items, 0, made);
  aoti_torch_delete_tensor_object(storage);
  return failed && braze_fail("torch could not make a constant");
}

static int prepare(braze_model *model, const char *weights) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, bind_once);
  if (missing_function) return braze_fail("libtorch lacks %s; version 2.11 or later is needed", missing_function);

  const braze_description *description = model->description;
  if (!(model->target = braze_pick_target(description))) return 1;
  const braze_compiled *compiled = model->target->compiled;
  void **functions = calloc(compiled->functions.count + 1, sizeof *functions);
  model->program = (braze_program){.code = compiled->code.items, .length = compiled->code.count,
                                   .kernels = model->target->kernels, .functions = functions};
  model->held = calloc(description->weights.count + compiled->constants.count + 1, sizeof *model->held);
  if (!functions || !model->held || braze_prepare(&model->program)) return braze_fail("out of memory");
  for (int64_t k = 0; k < compiled->functions.count; k++) functions[k] = dlsym(RTLD_DEFAULT, compiled->functions.items[k]);

  if (braze_read_weights(description, weights, model->held)) return 1;
  for (int64_t k = 0; k < compiled->constants.count; k++)
    if (read_constant(&compiled->constants.items[k], &model->held[description->weights.count + k])) return 1;
  return !(model->own = braze_new_state(model));  // which waits for the weights too
}

braze_model *braze_load(const braze_description *description, const char *weights) {
  braze_model *model = calloc(1, sizeof *model);
  if (!model) return braze_fail("out of memory"), NULL;
  model->description = description;
  if (!prepare(model, weights)) return model;
  braze_unload(model);
  return NULL;
}

void braze_unload(braze_model *model) {
  if (!model) return;
  braze_free_state(model->own);
  if (model->held) {
    const int64_t count = model->description->weights.count + model->target->compiled->constants.count;
    for (int64_t k = 0; k < count; k++)
      if (model->held[k]) aoti_torch_delete_tensor_object(model->held[k]);
    braze_forget(&model->program);
    braze_drop_spare();
  }
  free(model->program.functions);
  free(model->held);
  free(model);
}

static int call_host(braze_run *run, const int64_t *x, int64_t count) {
  const braze_port *ports = (const braze_port *)(x + 2);
  const braze_call call = {run, ports, ports + x[1]};
  return ((inference *)run)->model->target->compiled->call(&call, x[0]);
}

static int load_kernel(braze_run *run, int64_t index) {
  const braze_target *target = ((inference *)run)->model->target;
  return braze_load_kernel(&target->binaries[index], &target->kernels[index]);
}

// Weights and inputs are only lent to the executor.
static braze_slot lent(void *tensor) { return (braze_slot){tensor, tensor}; }

static void keep(braze_run *run, void *owner) {}

static int execute(inference *self) {
  braze_run *run = &self->run;
  switch (braze_execute(run)) {
    case BRAZE_DONE: return 0;
    case BRAZE_HOST_FAILED: return 1;
    case BRAZE_KERNEL_FAULT: return braze_fail("%s", self->model->target->binaries[run->kernel].faults.items[run->detail - 1]);
    case BRAZE_NO_MEMORY: return braze_fail("out of memory");
    case BRAZE_DRIVER_FAILED: return braze_driver_failed(run->detail);
    case BRAZE_NO_TENSOR: return braze_fail("an op returned no tensor where one was traced");
    default: return braze_fail("torch refused a step with the opcode %d", (int)run->detail);
  }
}

// Fills the program's inputs. `packed` gets each input tensor, or a copy if it is laid out otherwise.
static int take_inputs(inference *self, const braze_tensor *inputs, braze_tensor *packed) {
  const braze_description *description = self->model->description;
  const braze_compiled *compiled = self->model->target->compiled;
  const braze_port *port = compiled->inputs.items;
  void *const *held = self->model->held;
  braze_run *run = &self->run;

  int64_t sizes[description->sizes.count + 1];
  if (braze_check_inputs(description, inputs, sizes) || braze_refuse_overlap(description, inputs)) return 1;
  for (int64_t k = 0; k < description->sizes.count; k++) run->registers[port++->index] = sizes[k];
  for (int64_t k = 0; k < description->weights.count; k++, held++)
    run->slots[port++->index] = lent(self->buffers[k] ? self->buffers[k] : *held);
  for (int64_t k = 0; k < compiled->constants.count; k++) run->slots[compiled->constants.items[k].slot] = lent(*held++);

  for (int64_t k = 0; k < description->inputs.count; k++, port++) {
    const braze_operand *operand = &description->inputs.items[k];
    if (operand->is_number) {
      memcpy(&run->registers[port->index], inputs[k].data, sizeof(int64_t));
      continue;
    }
    void *made;
    const int64_t *order = operand->order.items;
    if (braze_is_packed(&inputs[k], order) ? braze_wrap(&inputs[k], &made)
                                           : braze_packed_copy(&inputs[k], operand->device, order, &made))
      return 1;
    if (braze_describe(made, &packed[k])) return 1;
    run->slots[port->index] = lent(made);
  }
  return 0;
}

static int write_back(const braze_description *description, const braze_tensor *inputs, const braze_tensor *packed) {
  for (int64_t k = 0; k < description->inputs.count; k++) {
    if (!description->inputs.items[k].is_mutated || packed[k].data == inputs[k].data) continue;
    void *given;
    if (braze_wrap(&inputs[k], &given)) return 1;
    const int failed = aoti_torch_copy_(given, packed[k].handle, 0);
    aoti_torch_delete_tensor_object(given);
    if (failed) return braze_fail("torch could not write to %s", description->inputs.items[k].name);
  }
  return 0;
}

static int give_output(const braze_run *run, braze_port port, braze_tensor *output) {
  if (port.cell != BRAZE_IN_SLOT) return braze_number_tensor(run, port, output);
  void *made;
  if (aoti_torch_new_tensor_handle(run->slots[port.index].tensor, &made)) return braze_fail("out of memory");
  return braze_describe(made, output);
}

int braze_infer(const braze_state *state, const braze_tensor *inputs, braze_tensor *outputs, void *stream) {
  const braze_model *model = state->model;
  const braze_description *description = model->description;
  const braze_compiled *compiled = model->target->compiled;
  for (int64_t k = 0; k < compiled->outputs.count; k++) outputs[k] = (braze_tensor){0};

  inference self = {
      .run = {.program = &model->program, .call = call_host, .load_kernel = load_kernel, .release = keep,
              .registers = calloc(compiled->registers.count + 1, sizeof(int64_t)),
              .slots = calloc(compiled->slots + 1, sizeof(braze_slot))},
      .model = model,
      .buffers = state->buffers,
  };
  braze_tensor *packed = calloc(description->inputs.count + 1, sizeof *packed);
  void *guard = NULL;
  int failed = !(self.run.registers && self.run.slots && packed) && braze_fail("out of memory");
  if (!failed) {
    for (int64_t k = 0; k < compiled->registers.count; k++) self.run.registers[k] = compiled->registers.items[k];
    failed = braze_enter_stream(stream, description->device, &guard) || take_inputs(&self, inputs, packed) ||
             execute(&self) || write_back(description, inputs, packed);
    for (int64_t k = 0; k < compiled->outputs.count && !failed; k++)
      failed = give_output(&self.run, compiled->outputs.items[k], &outputs[k]);
    for (int64_t k = 0; k < compiled->outputs.count && failed; k++) braze_release(&outputs[k]);
    for (int64_t k = 0; k < compiled->slots; k++) braze_clear(&self.run, k);
    for (int64_t k = 0; k < description->inputs.count; k++) braze_release(&packed[k]);
    braze_leave_stream(guard);
  }
  free(self.run.registers);
  free(self.run.slots);
  free(packed);
  return failed;
}
