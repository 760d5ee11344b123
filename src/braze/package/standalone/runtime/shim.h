// The functions of libtorch's stable C shim that the host calls. Each returns nonzero on failure.

#ifndef BRAZE_SHIM_H
#define BRAZE_SHIM_H

#include <stddef.h>
#include <stdint.h>

enum { TORCH_CPU = 0, TORCH_CUDA = 1 };
#define TORCH_ABI_2_10 (UINT64_C(2) << 56 | UINT64_C(10) << 48)

int aoti_torch_get_data_ptr(void *tensor, void **data);
int aoti_torch_get_dim(void *tensor, int64_t *rank);
int aoti_torch_get_sizes(void *tensor, const int64_t **sizes);
int aoti_torch_get_strides(void *tensor, const int64_t **strides);
int aoti_torch_get_dtype(void *tensor, int32_t *dtype);
int aoti_torch_get_device_index(void *tensor, int32_t *index);
size_t aoti_torch_dtype_element_size(int32_t dtype);

int aoti_torch_empty_strided(int64_t rank, const int64_t *sizes, const int64_t *strides, int32_t dtype,
                             int32_t device_type, int32_t device_index, void **made);
int aoti_torch_create_tensor_from_blob(void *data, int64_t rank, const int64_t *sizes, const int64_t *strides,
                                       int64_t offset, int32_t dtype, int32_t device_type, int32_t device_index,
                                       void **made);
int aoti_torch__reinterpret_tensor(void *tensor, int64_t rank, const int64_t *sizes, const int64_t *strides,
                                   int64_t offset, void **made);
int aoti_torch_new_tensor_handle(void *tensor, void **made);
int aoti_torch_delete_tensor_object(void *tensor);
int aoti_torch_copy_(void *target, void *source, int32_t non_blocking);

int torch_call_dispatcher(const char *op, const char *overload, uint64_t *stack, uint64_t version);
int torch_new_string_handle(const char *text, size_t length, void **made);
int torch_new_list_reserve_size(size_t length, void **made);
int torch_list_push_back(void *list, uint64_t item);
int torch_list_size(void *list, size_t *length);
int torch_list_get_item(void *list, size_t index, uint64_t *item);
int torch_delete_list(void *list);

// Null unless libtorch_cuda is linked.
__attribute__((weak)) int aoti_torch_create_cuda_stream_guard(void *stream, int32_t device, void **guard);
__attribute__((weak)) int aoti_torch_delete_cuda_stream_guard(void *guard);
__attribute__((weak)) int torch_cuda_stream_synchronize(void *stream, int32_t device);

#endif
