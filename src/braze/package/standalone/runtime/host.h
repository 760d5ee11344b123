// The executor's host in C, and the tables that describe a model to it.
// A function that returns an int gives 0, or else 1 after it has called `braze_fail`.

#ifndef BRAZE_HOST_H
#define BRAZE_HOST_H

#include <pthread.h>
#include <stddef.h>

#include "executor.h"
#include "tensor.h"

// Makes `symbol` the bytes of a file of the project. A zero byte follows them, at `symbol_end`.
#define BRAZE_EMBED(symbol, file)                                                              \
  __asm__(".pushsection .rodata\n.balign 64\n" #symbol ":\n.incbin \"" BRAZE_PROJECT "/" file \
          "\"\n" #symbol "_end:\n.byte 0\n.popsection");                                       \
  extern const char symbol[] __attribute__((visibility("hidden")));                            \
  extern const char symbol##_end[] __attribute__((visibility("hidden")))

#define BRAZE_ITEMS(type, ...) {(const type[]){__VA_ARGS__}, sizeof((const type[]){__VA_ARGS__}) / sizeof(type)}
#define BRAZE_LIST(type) struct { const type *items; int64_t count; }

enum { BRAZE_MOST_DIMENSIONS = 64 };
enum { BRAZE_IN_SLOT, BRAZE_INT_IN_REGISTER, BRAZE_FLOAT_IN_REGISTER, BRAZE_BOOL_IN_REGISTER, BRAZE_NOWHERE };

typedef struct {
  int64_t cell, index;
} braze_port;

typedef struct {
  int64_t low, high;
} braze_range;

// `scale` times the dynamic size numbered `size`, plus `offset`. A fixed extent has no `scale`.
typedef struct {
  int64_t offset, scale, size;
} braze_extent;

typedef struct {
  const char *name, *description;
  int32_t dtype, device;
  BRAZE_LIST(braze_extent) shape;
  BRAZE_LIST(int64_t) order;  // the program takes it packed, with its dimensions in this order
  int is_number, is_mutated;
  const char *data;               // of a weight that is always linked in
  const char *key, *stored_dtype;  // of any other, as a safetensors header spells them
} braze_operand;

// A tensor that the program holds: a view of `storage`.
typedef struct {
  int64_t slot;
  braze_operand storage;
  BRAZE_LIST(int64_t) sizes, strides;
} braze_constant;

// With no `threads` it is a shared library.
typedef struct {
  const char *image, *end, *symbol;
  uint32_t threads, shared_bytes;
  int overlaps;
  BRAZE_LIST(char *const) faults;
} braze_binary;

// One HOST step.
typedef struct {
  braze_run *run;
  const braze_port *operands, *results;
} braze_call;

// The model, as it was compiled for one architecture.
typedef struct {
  BRAZE_LIST(int64_t) code, registers;
  int64_t slots;
  BRAZE_LIST(braze_port) inputs, outputs;
  BRAZE_LIST(char *const) functions;
  BRAZE_LIST(braze_constant) constants;
  int (*call)(const braze_call *, int64_t number);
} braze_compiled;

typedef struct {
  const char *name;
  int (*suits_cpu)(void);      // null for a GPU, whose
  braze_range capabilities;    // compute capability must be one of these
  const braze_compiled *compiled;
  const braze_binary *binaries;
  braze_kernel *kernels;  // they stay loaded until the process ends
} braze_target;

typedef struct {
  int32_t device;
  BRAZE_LIST(braze_range) sizes;
  BRAZE_LIST(braze_operand) weights, inputs;
  BRAZE_LIST(braze_target *const) targets;  // best first
  const char *linked_weights, *linked_weights_end;
} braze_description;

typedef struct braze_state braze_state;

typedef struct {
  const braze_description *description;
  const braze_target *target;
  braze_program program;
  void **held;       // the weights as they were loaded, and then the constants
  braze_state *own;  // for the calls that name no state
} braze_model;

struct braze_state {
  const braze_model *model;
  pthread_mutex_t turn;
  void *buffers[];  // a copy of each weight that calls mutate, and null for the others
};

// host.c

__attribute__((format(printf, 1, 2))) int braze_fail(const char *format, ...);
const char *braze_error(void);
braze_model *braze_load(const braze_description *description, const char *weights);
int braze_infer(const braze_state *state, const braze_tensor *inputs, braze_tensor *outputs, void *stream);
void braze_unload(braze_model *model);

// states.c

braze_state *braze_new_state(const braze_model *model);
int braze_run_state(braze_state *state, const braze_tensor *inputs, braze_tensor *outputs, void *stream);
int braze_reset_state(braze_state *state, void *stream);
void braze_free_state(braze_state *state);

// tensors.c

int braze_describe(void *handle, braze_tensor *tensor);
int braze_wrap(const braze_tensor *tensor, void **made);
int braze_is_packed(const braze_tensor *tensor, const int64_t *order);
int braze_packed_copy(const braze_tensor *source, int32_t device, const int64_t *order, void **made);
int braze_number_tensor(const braze_run *run, braze_port port, braze_tensor *made);
int braze_copy(const braze_tensor *source, int32_t device, braze_tensor *made, void *stream);
void braze_release(braze_tensor *tensor);
int braze_enter_stream(void *stream, int32_t device, void **guard);
void braze_leave_stream(void *guard);

// inputs.c

int braze_check_inputs(const braze_description *description, const braze_tensor *inputs, int64_t *sizes);
int braze_refuse_overlap(const braze_description *description, const braze_tensor *inputs);

// weights.c

int braze_read_weight(const braze_operand *weight, const char *file, size_t length, void **made);
int braze_read_weights(const braze_description *description, const char *path, void **made);

// kernels.c

// Whether this process may use AMX from now on.
int braze_request_tiles(void);
const braze_target *braze_pick_target(const braze_description *description);
int braze_load_kernel(const braze_binary *binary, braze_kernel *kernel);
int braze_driver_failed(int status);

// calls.c

int braze_conform(const braze_call *call, const char *op, int32_t dtype, int32_t device, int restrides);
long long braze_integer(const braze_call *call, int operand);
uint64_t braze_real(const braze_call *call, int operand);
uint64_t braze_handle(const braze_call *call, int operand);
uint64_t braze_some(uint64_t item);
uint64_t braze_list(size_t length, const uint64_t *items);
uint64_t braze_string(const char *text);

typedef struct {
  const char *where, *op, *overload;
  const char *returns;       // a letter each: t for a tensor, l for a list of them
  int64_t kept;              // how many of those tensors are results of the step
  BRAZE_LIST(int64_t) sizes;  // the further results, each as a tensor's position and a dimension
} braze_op;

int braze_dispatch(const braze_call *call, const braze_op *op, uint64_t *stack);

// scalars.cpp

// The name of an op that has `signature`, and calls `op` with its numbers as Scalars.
const char *braze_adapter(const char *op, const char *overload, const char *signature);

#endif
