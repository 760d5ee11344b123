// Reads weights from safetensors: the length of a JSON header, the header, and then the data.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "host.h"
#include "shim.h"

// What is still to be read of some text.
typedef struct {
  const char *at, *end;
} text;

// Moves past `word`, and any spaces before it, if that comes next.
static int accept(text *t, const char *word) {
  while (t->at < t->end && memchr(" \t\r\n", *t->at, 4)) t->at++;
  const size_t length = strlen(word);
  if ((size_t)(t->end - t->at) < length || memcmp(t->at, word, length)) return 0;
  t->at += length;
  return 1;
}

// Moves past the first `key` that has a value starting with `opening`.
static int find(text *t, const char *key, const char *opening) {
  while ((t->at = memmem(t->at, t->end - t->at, key, strlen(key)))) {
    t->at += strlen(key);
    if (accept(t, ":") && accept(t, opening)) return 1;
  }
  return 0;
}

// -1 if none comes next, or one too large for a file.
static int64_t number(text *t) {
  int64_t found = 0, digits = 0;
  accept(t, ",");
  accept(t, "");
  for (; t->at < t->end && '0' <= *t->at && *t->at <= '9' && digits < 18; digits++) found = found * 10 + *t->at++ - '0';
  return digits && digits < 18 ? found : -1;
}

static int has_shape(text entry, const braze_operand *weight) {
  if (!find(&entry, "\"shape\"", "[")) return 0;
  for (int64_t dim = 0; dim < weight->shape.count; dim++)
    if (number(&entry) != weight->shape.items[dim].offset) return 0;
  return accept(&entry, "]");
}

static const char *locate(const braze_operand *weight, int64_t bytes, const char *file, size_t length) {
  uint64_t header = UINT64_MAX;
  if (length >= sizeof header) memcpy(&header, file, sizeof header);
  if (length < sizeof header || header > length - sizeof header) return braze_fail("the weights are not safetensors"), NULL;
  const char *data = file + sizeof header + header;
  text entry = {file + sizeof header, data};
  if (!find(&entry, weight->key, "{") || !(entry.end = memchr(entry.at, '}', data - entry.at)))
    return braze_fail("the weights lack %s", weight->name), NULL;

  text dtype = entry, offsets = entry;
  if (!find(&dtype, "\"dtype\"", weight->stored_dtype) || !has_shape(entry, weight))
    return braze_fail("the weight %s must be %s", weight->name, weight->description), NULL;
  const int64_t start = find(&offsets, "\"data_offsets\"", "[") ? number(&offsets) : -1;
  if (start < 0 || number(&offsets) != start + bytes || start + bytes > file + length - data)
    return braze_fail("the weights are damaged or cut short at %s", weight->name), NULL;
  return data + start;
}

int braze_read_weight(const braze_operand *weight, const char *file, size_t length, void **made) {
  int64_t sizes[BRAZE_MOST_DIMENSIONS], bytes = aoti_torch_dtype_element_size(weight->dtype);
  for (int64_t dim = 0; dim < weight->shape.count; dim++) bytes *= sizes[dim] = weight->shape.items[dim].offset;
  if (!weight->data && !file) return braze_fail("the weights are not linked in, so their file must be named");
  const char *data = weight->data ? weight->data : locate(weight, bytes, file, length);
  const braze_tensor stored = {(void *)data, weight->dtype, BRAZE_CPU, weight->shape.count, sizes};
  return !data || braze_packed_copy(&stored, weight->device, weight->order.items, made);
}

static int read_all(const braze_description *description, const char *file, size_t length, void **made) {
  for (int64_t k = 0; k < description->weights.count; k++)
    if (braze_read_weight(&description->weights.items[k], file, length, &made[k])) return 1;
  return 0;
}

int braze_read_weights(const braze_description *description, const char *path, void **made) {
  const char *linked = description->linked_weights;
  if (!path) return read_all(description, linked, description->linked_weights_end - linked, made);
  struct stat facts;
  const int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  const int opened = descriptor >= 0 && !fstat(descriptor, &facts);
  void *file = opened ? mmap(NULL, facts.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0) : MAP_FAILED;
  if (file == MAP_FAILED) braze_fail("cannot read %s: %s", path, strerror(errno));
  if (descriptor >= 0) close(descriptor);
  if (file == MAP_FAILED) return 1;
  const int failed = read_all(description, file, facts.st_size, made);
  munmap(file, facts.st_size);
  return failed;
}
