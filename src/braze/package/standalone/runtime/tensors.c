// Between the caller's tensors and torch's.


#include "host.h"
#include "shim.h"

enum { ALIGNMENT = 16 };  // bytes; what kernels take for granted of their pointers

static int32_t device_type(int32_t device) { return device == BRAZE_CPU ? TORCH_CPU : TORCH_CUDA; }

// With no `order`, those of a contiguous tensor.
static void packed_strides(const braze_tensor *tensor, const int64_t *order, int64_t *strides) {
  int64_t step = 1;
  for (int64_t k = tensor->rank - 1; k >= 0; k--) {
    const int64_t dim = order ? order[k] : k;
    strides[dim] = step;
    step *= tensor->sizes[dim] > 1 ? tensor->sizes[dim] : 1;
  }
}

static const int64_t *strides_of(const braze_tensor *tensor, int64_t *room) {
  if (tensor->strides) return tensor->strides;
  packed_strides(tensor, NULL, room);
  return room;
}

// `tensor` takes `handle` over.
int braze_describe(void *handle, braze_tensor *tensor) {
  int64_t rank = 0;
  tensor->handle = handle;
  const int failed = aoti_torch_get_dim(handle, &rank) || aoti_torch_get_data_ptr(handle, &tensor->data) ||
                     aoti_torch_get_dtype(handle, &tensor->dtype) || aoti_torch_get_device_index(handle, &tensor->device) ||
                     aoti_torch_get_sizes(handle, &tensor->sizes) || aoti_torch_get_strides(handle, &tensor->strides);
  tensor->rank = rank;
  return failed && braze_fail("torch could not describe a tensor");
}

int braze_wrap(const braze_tensor *tensor, void **made) {
  int64_t room[BRAZE_MOST_DIMENSIONS];
  return aoti_torch_create_tensor_from_blob(tensor->data, tensor->rank, tensor->sizes, strides_of(tensor, room), 0,
                                            tensor->dtype, device_type(tensor->device), tensor->device, made) &&
         braze_fail("torch refused a tensor's data or strides");
}

int braze_is_packed(const braze_tensor *tensor, const int64_t *order) {
  int64_t room[BRAZE_MOST_DIMENSIONS], wanted[BRAZE_MOST_DIMENSIONS];
  const int64_t *strides = strides_of(tensor, room);
  packed_strides(tensor, order, wanted);
  for (int64_t dim = 0; dim < tensor->rank; dim++)
    if (tensor->sizes[dim] != 1 && strides[dim] != wanted[dim]) return 0;
  return (uintptr_t)tensor->data % ALIGNMENT == 0;
}

int braze_packed_copy(const braze_tensor *source, int32_t device, const int64_t *order, void **made) {
  int64_t strides[BRAZE_MOST_DIMENSIONS];
  void *wrapped, *copy = NULL;
  packed_strides(source, order, strides);
  if (braze_wrap(source, &wrapped)) return 1;
  const int failed =
      aoti_torch_empty_strided(source->rank, source->sizes, strides, source->dtype, device_type(device), device, &copy) ||
      aoti_torch_copy_(copy, wrapped, 0);
  aoti_torch_delete_tensor_object(wrapped);
  if (failed && copy) aoti_torch_delete_tensor_object(copy);
  if (failed) return braze_fail("torch could not copy a tensor");
  *made = copy;
  return 0;
}

int braze_number_tensor(const braze_run *run, braze_port port, braze_tensor *made) {
  int64_t bits = run->registers[port.index];
  braze_tensor number = {.data = &bits, .dtype = BRAZE_INT64, .device = BRAZE_CPU};
  if (port.cell == BRAZE_FLOAT_IN_REGISTER) number.dtype = BRAZE_FLOAT64;
  if (port.cell == BRAZE_BOOL_IN_REGISTER) number.dtype = BRAZE_BOOL, bits = bits != 0;
  return braze_copy(&number, BRAZE_CPU, made, NULL);
}

int braze_copy(const braze_tensor *source, int32_t device, braze_tensor *made, void *stream) {
  if (source->rank < 0 || source->rank > BRAZE_MOST_DIMENSIONS) return braze_fail("a tensor has the rank %d", source->rank);
  void *copy, *guard;
  if (braze_enter_stream(stream, device == BRAZE_CPU ? source->device : device, &guard)) return 1;
  const int failed = braze_packed_copy(source, device, NULL, &copy) || braze_describe(copy, made);
  braze_leave_stream(guard);
  return failed;
}

void braze_release(braze_tensor *tensor) {
  if (tensor->handle) aoti_torch_delete_tensor_object(tensor->handle);
  *tensor = (braze_tensor){0};
}

int braze_enter_stream(void *stream, int32_t device, void **guard) {
  *guard = NULL;
  if (!stream || device == BRAZE_CPU) return 0;
  if (!aoti_torch_create_cuda_stream_guard) return braze_fail("libtorch_cuda is not linked");
  return aoti_torch_create_cuda_stream_guard(stream, device, guard) && braze_fail("torch refused the stream");
}

void braze_leave_stream(void *guard) {
  if (guard) aoti_torch_delete_cuda_stream_guard(guard);
}
