// What HOST steps do here: repair a result's strides, or call an op through torch's dispatcher.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include "host.h"
#include "shim.h"

enum { MOST_RESULTS = 1024 };

static void put_tensor(const braze_call *call, braze_port port, void *tensor) {
  if (port.cell != BRAZE_IN_SLOT) {
    aoti_torch_delete_tensor_object(tensor);
    return;
  }
  braze_clear(call->run, port.index);
  call->run->slots[port.index].tensor = tensor;
}

static void *tensor_of(const braze_call *call, int operand) { return call->run->slots[call->operands[operand].index].tensor; }

// A stride of 0 makes elements share memory, so only the first along it is copied.
static int restride(const braze_call *call, const braze_tensor *got, const int64_t *strides) {
  int64_t distinct[BRAZE_MOST_DIMENSIONS];
  for (int dim = 0; dim < got->rank; dim++) distinct[dim] = strides[dim] ? got->sizes[dim] : 1;
  void *made = NULL, *target = NULL, *source = NULL;
  const int32_t device_type = got->device == BRAZE_CPU ? TORCH_CPU : TORCH_CUDA;
  const int failed = aoti_torch_empty_strided(got->rank, got->sizes, strides, got->dtype, device_type, got->device, &made) ||
                     aoti_torch__reinterpret_tensor(made, got->rank, distinct, strides, 0, &target) ||
                     aoti_torch__reinterpret_tensor(got->handle, got->rank, distinct, got->strides, 0, &source) ||
                     aoti_torch_copy_(target, source, 0);
  if (source) aoti_torch_delete_tensor_object(source);
  if (target) aoti_torch_delete_tensor_object(target);
  if (made) put_tensor(call, call->results[0], made);
  return failed && braze_fail("torch could not copy a tensor");
}

// The operands are a result of `op`, and the sizes and strides that it was traced with.
int braze_conform(const braze_call *call, const char *op, int32_t dtype, int32_t device, int restrides) {
  const int rank = (call->results - call->operands) / 2;
  braze_tensor got;
  if (braze_describe(tensor_of(call, 0), &got)) return 1;
  int64_t strides[BRAZE_MOST_DIMENSIONS];
  int is_alike = got.dtype == dtype && got.device == device && got.rank == rank, is_laid_out = 1, is_empty = 0;
  for (int dim = 0; is_alike && dim < rank; dim++) {
    strides[dim] = braze_integer(call, 1 + rank + dim);
    is_alike = got.sizes[dim] == braze_integer(call, 1 + dim);
    is_laid_out &= got.sizes[dim] == 1 || got.strides[dim] == strides[dim];
    is_empty |= got.sizes[dim] == 0;
  }
  if (is_alike && (is_laid_out || is_empty)) return 0;
  if (is_alike && restrides) return restride(call, &got, strides);
  return braze_fail("%s returned a tensor other than the one that it was traced to return", op);
}

long long braze_integer(const braze_call *call, int operand) { return call->run->registers[call->operands[operand].index]; }

// The rest give the items of the dispatcher's stack, which takes them over.

uint64_t braze_real(const braze_call *call, int operand) {
  uint64_t bits = braze_integer(call, operand);
  const double converted = (int64_t)bits;
  if (call->operands[operand].cell != BRAZE_FLOAT_IN_REGISTER) memcpy(&bits, &converted, sizeof bits);
  return bits;
}

uint64_t braze_handle(const braze_call *call, int operand) {
  void *made = NULL;
  aoti_torch_new_tensor_handle(tensor_of(call, operand), &made);
  return (uintptr_t)made;
}

// The dispatcher deletes the cell, so it must come from C++'s `new`.
uint64_t braze_some(uint64_t item) {
  void *(*allocate)(size_t);
  *(void **)&allocate = dlsym(RTLD_DEFAULT, "_Znwm");
  uint64_t *cell = allocate(sizeof item);
  *cell = item;
  return (uintptr_t)cell;
}

uint64_t braze_list(size_t length, const uint64_t *items) {
  void *made = NULL;
  torch_new_list_reserve_size(length, &made);
  for (size_t k = 0; k < length; k++) torch_list_push_back(made, items[k]);
  return (uintptr_t)made;
}

uint64_t braze_string(const char *text) {
  void *made = NULL;
  torch_new_string_handle(text, strlen(text), &made);
  return (uintptr_t)made;
}

// Returns how many tensors are on the stack, lists and all.
static int64_t collect(const char *returns, const uint64_t *stack, uint64_t *tensors) {
  int64_t count = 0;
  for (; *returns; returns++, stack++) {
    size_t length = 0;
    if (*returns == 't') tensors[count++] = *stack;
    else torch_list_size((void *)*stack, &length);
    for (size_t k = 0; k < length && count < MOST_RESULTS; k++) torch_list_get_item((void *)*stack, k, &tensors[count++]);
    if (*returns == 'l') torch_delete_list((void *)*stack);
  }
  return count;
}

int braze_dispatch(const braze_call *call, const braze_op *op, uint64_t *stack) {
  if (torch_call_dispatcher(op->op, op->overload, stack, TORCH_ABI_2_10)) return braze_fail("torch could not run %s", op->where);
  uint64_t tensors[MOST_RESULTS + strlen(op->returns)];
  const int64_t count = collect(op->returns, stack, tensors);
  const int is_as_traced = !op->kept || count == op->kept;
  for (int64_t k = 0; is_as_traced && k < op->sizes.count / 2; k++) {
    const int64_t *sizes, *place = op->sizes.items + 2 * k;
    aoti_torch_get_sizes((void *)tensors[place[0]], &sizes);
    call->run->registers[call->results[op->kept + k].index] = sizes[place[1]];
  }
  for (int64_t k = 0; k < count; k++)
    put_tensor(call, k < op->kept ? call->results[k] : (braze_port){BRAZE_NOWHERE}, (void *)tensors[k]);
  return !is_as_traced && braze_fail("%s returned %lld tensors, not %lld", op->where, (long long)count, (long long)op->kept);
}
