// Checks a call's inputs, and finds the dynamic sizes in them.

#include <stdio.h>

#include "host.h"
#include "shim.h"

enum { UNKNOWN = -1 };

static int64_t at(braze_extent extent, int64_t size) { return extent.scale * size + extent.offset; }

// The first extent that depends on a size decides it.
static int match(const braze_description *description, const char *what, braze_extent extent, long long given,
                 int64_t *sizes) {
  if (!extent.scale || sizes[extent.size] != UNKNOWN) {
    const long long wanted = extent.scale ? at(extent, sizes[extent.size]) : extent.offset;
    const char *reason = extent.scale ? ", to agree with an earlier size" : "";
    return given != wanted && braze_fail("%s is %lld, but must be %lld%s", what, given, wanted, reason);
  }
  const braze_range range = description->sizes.items[extent.size];
  const int64_t size = (given - extent.offset) / extent.scale;
  if (at(extent, size) == given && range.low <= size && size <= range.high) return sizes[extent.size] = size, 0;
  char steps[48] = "";
  const long long low = at(extent, range.low);
  if (extent.scale > 1) snprintf(steps, sizeof steps, ", in steps of %lld", (long long)extent.scale);
  if (range.high == INT64_MAX) return braze_fail("%s is %lld, but must be at least %lld%s", what, given, low, steps);
  return braze_fail("%s is %lld, but must be from %lld to %lld%s", what, given, low, (long long)at(extent, range.high), steps);
}

static int64_t elements(const braze_tensor *tensor) {
  int64_t count = 1;
  for (int64_t dim = 0; dim < tensor->rank; dim++) count *= tensor->sizes[dim];
  return count;
}

static int check_kind(const braze_operand *operand, const braze_tensor *given) {
  const char *name = operand->name, *wanted = operand->description;
  const int64_t rank = operand->is_number ? 0 : operand->shape.count;
  if (given->dtype != operand->dtype) return braze_fail("%s has the dtype %d, but must be %s", name, given->dtype, wanted);
  if (given->device != operand->device) return braze_fail("%s is on device %d, but must be %s", name, given->device, wanted);
  if (given->rank != rank) return braze_fail("%s has the rank %d, but must be %s", name, given->rank, wanted);
  if (rank && !given->sizes) return braze_fail("%s has no sizes", name);
  return !given->data && elements(given) && braze_fail("%s has no data", name);
}

int braze_check_inputs(const braze_description *description, const braze_tensor *inputs, int64_t *sizes) {
  for (int64_t k = 0; k < description->sizes.count; k++) sizes[k] = UNKNOWN;
  for (int64_t k = 0; k < description->inputs.count; k++) {
    const braze_operand *operand = &description->inputs.items[k];
    if (check_kind(operand, &inputs[k])) return 1;
    const int64_t *extents = operand->is_number ? inputs[k].data : inputs[k].sizes;
    for (int dim = 0; dim < operand->shape.count; dim++) {
      if (!match(description, "", operand->shape.items[dim], extents[dim], sizes)) continue;
      char what[256];  // only now is it worth spelling out
      snprintf(what, sizeof what, "dimension %d of %s", dim, operand->name);
      return match(description, operand->is_number ? operand->name : what, operand->shape.items[dim], extents[dim], sizes);
    }
  }
  return 0;
}

// Just past its last element.
static uintptr_t end_of(const braze_tensor *tensor) {
  int64_t reach = elements(tensor);
  if (reach && tensor->strides) {
    reach = 1;
    for (int64_t dim = 0; dim < tensor->rank; dim++) reach += (tensor->sizes[dim] - 1) * tensor->strides[dim];
  }
  return (uintptr_t)tensor->data + reach * aoti_torch_dtype_element_size(tensor->dtype);
}

int braze_refuse_overlap(const braze_description *description, const braze_tensor *inputs) {
  const braze_operand *operands = description->inputs.items;
  for (int64_t a = 0; a < description->inputs.count; a++) {
    if (!operands[a].is_mutated) continue;
    const uintptr_t start = (uintptr_t)inputs[a].data, end = end_of(&inputs[a]);
    for (int64_t b = 0; b < description->inputs.count; b++) {
      if (b == a || operands[b].is_number || start == end || !elements(&inputs[b])) continue;
      if ((uintptr_t)inputs[b].data < end && start < end_of(&inputs[b]))
        return braze_fail("%s and %s share memory, and the model mutates the first", operands[a].name, operands[b].name);
    }
  }
  return 0;
}
