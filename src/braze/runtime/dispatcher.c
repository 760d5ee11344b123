// Calls any op through torch's dispatcher, whose stable C interface takes a stack of 64-bit items.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include "core.h"

// The version of torch whose encoding of items this file follows.
static const uint64_t ABI_2_10 = UINT64_C(2) << 56 | UINT64_C(10) << 48;

static struct {
  int (*call)(const char *op, const char *overload, uint64_t *stack, uint64_t version);
  int (*share)(void *, uint64_t *);
  int (*new_list)(size_t, uint64_t *);
  int (*append)(uint64_t, uint64_t);
  int (*new_text)(const char *, size_t, uint64_t *);
  uint64_t *(*new_cell)(size_t);  // C++'s `new`, since the dispatcher deletes an optional's cell
} torch;

const char *braze_bind_dispatcher(void) {
  BIND(braze_torch(), torch.call, "torch_call_dispatcher");
  BIND(braze_torch(), torch.share, "aoti_torch_new_tensor_handle");
  BIND(braze_torch(), torch.new_list, "torch_new_list_reserve_size");
  BIND(braze_torch(), torch.append, "torch_list_push_back");
  BIND(braze_torch(), torch.new_text, "torch_new_string_handle");
  BIND(braze_torch(), torch.new_cell, "_Znwm");
  return NULL;
}

static uint64_t list_of(const uint64_t *items, int64_t length) {
  uint64_t list;
  torch.new_list(length, &list);
  for (int64_t k = 0; k < length; k++) torch.append(list, items[k]);
  return list;
}

static uint64_t text_of(const int64_t *r, const int64_t *characters, int64_t length) {
  char letters[length + 1];
  for (int64_t k = 0; k < length; k++) letters[k] = r[characters[k]];
  uint64_t text;
  torch.new_text(letters, length, &text);
  return text;
}

static uint64_t cell_of(uint64_t item) {
  uint64_t *cell = torch.new_cell(sizeof item);
  *cell = item;
  return (uintptr_t)cell;
}

// The dispatcher takes the arguments over, and leaves the results at the bottom of the stack.
int braze_call_dispatcher(braze_run *run, const int64_t *x, int64_t count) {
  const char *op = run->program->functions[x[0]];
  const int64_t *r = run->registers, *first = x + 1, *end = x + count;
  if (!op) return 1;
  for (x = first; x < end; x += 2 + x[1])
    if (x[0] == BRAZE_TENSOR && !run->slots[x[2]].tensor) return 1;

  uint64_t stack[count], *top = stack;
  for (x = first; x < end; x += 2 + x[1]) {
    switch (x[0]) {
      case BRAZE_INTEGER: *top++ = r[x[2]]; break;
      case BRAZE_TENSOR: torch.share(run->slots[x[2]].tensor, top++); break;
      case BRAZE_TEXT: *top++ = text_of(r, x + 2, x[1]); break;
      case BRAZE_SOME: top[-1] = cell_of(top[-1]); break;
      case BRAZE_LIST:
        top -= r[x[2]];
        *top = list_of(top, r[x[2]]);
        top++;
        break;
    }
  }
  if (torch.call(op, op + strlen(op) + 1, stack, ABI_2_10)) return 1;
  for (x = first, top = stack; x < end; x += 2 + x[1])
    if (x[0] == BRAZE_SLOT_ADDRESS) run->slots[x[2]].tensor = (void *)*top++;
  return 0;
}
