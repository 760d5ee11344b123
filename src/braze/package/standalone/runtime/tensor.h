// Tensors, as every packaged model takes and returns them.

#ifndef BRAZE_TENSOR_H
#define BRAZE_TENSOR_H

#include <stdint.h>

// Other dtypes have the numbers that torch's C shim gives them.
enum {
  BRAZE_UINT8 = 0,
  BRAZE_INT8 = 1,
  BRAZE_INT16 = 2,
  BRAZE_INT32 = 3,
  BRAZE_INT64 = 4,
  BRAZE_FLOAT16 = 5,
  BRAZE_FLOAT32 = 6,
  BRAZE_FLOAT64 = 7,
  BRAZE_BOOL = 11,
  BRAZE_BFLOAT16 = 15,
};

enum { BRAZE_CPU = -1 };  // any other device is the index of a GPU

// A number is a tensor of rank 0 on the CPU: int64, float64 or bool.
typedef struct {
  void *data;
  int32_t dtype, device, rank;
  const int64_t *sizes;
  const int64_t *strides;  // in elements; null for a contiguous input
  void *handle;            // of a tensor that the library made: torch's AtenTensorHandle
} braze_tensor;

#endif
