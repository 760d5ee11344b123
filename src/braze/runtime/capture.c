// Turns steps into a CUDA graph, by running them on a side stream that the driver captures.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stddef.h>
#include <stdlib.h>

#include "core.h"

enum { NON_BLOCKING = 1, RELAXED = 2 };  // the driver's CU_STREAM_ and CU_STREAM_CAPTURE_MODE_
enum { COPY_NODE = 1, HOST_NODE = 3 };
enum { MEMORY_TYPE = 2, DEVICE_MEMORY = 2, UNIFIED_MEMORY = 4 };  // an attribute of a pointer, and its values

// The driver's CUDA_MEMCPY3D.
typedef struct {
  size_t position[4];
  int memory_type;
  void *host, *device, *array, *reserved;
  size_t pitch, height;
} copy_end;

typedef struct {
  copy_end from, to;
  size_t extent[3];
} copy_node;

static struct {
  int (*enter_stream)(void *, int32_t, void **);
  int (*leave_stream)(void *);
} torch;

static struct {
  int (*new_stream)(void **, unsigned);
  int (*is_capturing)(void *, int *);
  int (*exchange_mode)(int *);
  int (*begin_capture)(void *, int);
  int (*end_capture)(void *, void **);
  int (*instantiate)(void **, void *, unsigned long long);
  int (*destroy_template)(void *);
  int (*launch)(void *, void *);
  int (*destroy)(void *);
  int (*nodes_of)(void *, void **, size_t *);
  int (*type_of)(void *, int *);
  int (*copy_of)(void *, copy_node *);
  int (*pointer_attribute)(int *, int, void *);
  int (*clear_error)(void);  // null unless torch shares CUDA's runtime library
} cuda;

const char *braze_bind_graphs(void *driver) {
  BIND(braze_torch(), torch.enter_stream, "aoti_torch_create_cuda_stream_guard");
  BIND(braze_torch(), torch.leave_stream, "aoti_torch_delete_cuda_stream_guard");
  BIND(driver, cuda.new_stream, "cuStreamCreate");
  BIND(driver, cuda.is_capturing, "cuStreamIsCapturing");
  BIND(driver, cuda.exchange_mode, "cuThreadExchangeStreamCaptureMode");
  BIND(driver, cuda.begin_capture, "cuStreamBeginCapture_v2");
  BIND(driver, cuda.end_capture, "cuStreamEndCapture");
  BIND(driver, cuda.instantiate, "cuGraphInstantiateWithFlags");
  BIND(driver, cuda.destroy_template, "cuGraphDestroy");
  BIND(driver, cuda.launch, "cuGraphLaunch");
  BIND(driver, cuda.destroy, "cuGraphExecDestroy");
  BIND(driver, cuda.nodes_of, "cuGraphGetNodes");
  BIND(driver, cuda.type_of, "cuGraphNodeGetType");
  BIND(driver, cuda.copy_of, "cuGraphMemcpyNodeGetParams");
  BIND(driver, cuda.pointer_attribute, "cuPointerGetAttribute");
  *(void **)&cuda.clear_error = dlsym(braze_torch(), "cudaGetLastError");
  return NULL;
}

int braze_is_capturing(void *stream) {
  int status;
  return cuda.is_capturing(stream, &status) || status;
}

// Each stream has a side stream of its own, since torch keeps a cuBLAS workspace per stream, and
// graphs that may run at the same time must not share one.
typedef struct side {
  int64_t device;
  void *beside, *stream;
  struct side *next;
} side;

static side *sides;
static pthread_mutex_t capturing = PTHREAD_MUTEX_INITIALIZER;  // guards `sides` too

static void *side_stream(const braze_run *run) {
  for (const side *known = sides; known; known = known->next)
    if (known->device == run->device && known->beside == run->stream) return known->stream;
  side *fresh = malloc(sizeof *fresh);
  if (!fresh) return NULL;
  *fresh = (side){.device = run->device, .beside = run->stream, .next = sides};
  if (cuda.new_stream(&fresh->stream, NON_BLOCKING)) {
    free(fresh);
    return NULL;
  }
  sides = fresh;
  return fresh->stream;
}

static int is_on_device(const copy_end *end) {
  int type = end->memory_type;
  if (type == UNIFIED_MEMORY && cuda.pointer_attribute(&type, MEMORY_TYPE, end->device)) return 0;
  return type == DEVICE_MEMORY;
}

static int needs_the_host(void *node) {
  int type;
  copy_node copy;
  if (cuda.type_of(node, &type) || type == HOST_NODE) return 1;
  return type == COPY_NODE && (cuda.copy_of(node, &copy) || !is_on_device(&copy.from) || !is_on_device(&copy.to));
}

// CUDA lets a graph copy from the host's memory, but that is long gone when a replay reads it.
static int is_self_contained(void *template) {
  size_t count = 0;
  if (cuda.nodes_of(template, NULL, &count)) return 0;
  void **nodes = calloc(count + 1, sizeof *nodes);
  int is_safe = nodes && !(count && cuda.nodes_of(template, nodes, &count));
  for (size_t k = 0; is_safe && k < count; k++) is_safe = !needs_the_host(nodes[k]);
  free(nodes);
  return is_safe;
}

// Nothing reaches the device here, so after a failure the same steps can still be run.
static void *capture_template(braze_run *run, int64_t begin, int64_t end) {
  void *own = run->stream, *stream = side_stream(run), *guard, *template = NULL;
  if (!stream || torch.enter_stream(stream, run->device, &guard)) return NULL;
  if (!cuda.begin_capture(stream, RELAXED)) {
    run->stream = stream, run->is_recording = 1;
    const enum braze_status status = braze_run_steps(run, begin, end);
    run->stream = own, run->is_recording = 0;
    if (cuda.end_capture(stream, &template)) template = NULL;
    if (template && status != BRAZE_DONE) cuda.destroy_template(template), template = NULL;
  }
  if (!template && cuda.clear_error) cuda.clear_error();  // or the next op of torch's would raise it
  torch.leave_stream(guard);
  braze_free_workspaces(stream);  // into the pool, where graphs share them
  return template;
}

enum braze_status braze_capture(braze_run *run, int64_t begin, int64_t end, int traits, void **graph) {
  void *template = NULL;
  int granted = 1, mode = RELAXED;  // in which this thread cannot spoil a capture of the user's
  pthread_mutex_lock(&capturing);
  cuda.exchange_mode(&mode);
  int failed = run->open_pool && run->open_pool(run, traits & BRAZE_CALLS_HOST, &granted);
  if (!failed && granted) {
    template = capture_template(run, begin, end);
    failed = run->close_pool && run->close_pool(run);
  }
  pthread_mutex_unlock(&capturing);
  const int is_sound = !failed && template && (!(traits & BRAZE_RUNS_ANY_OP) || is_self_contained(template));
  if (!is_sound || cuda.instantiate(graph, template, 0)) *graph = NULL;
  if (template) cuda.destroy_template(template);
  cuda.exchange_mode(&mode);
  return failed ? BRAZE_HOST_FAILED : BRAZE_DONE;
}

enum braze_status braze_launch_graph(braze_run *run, void *graph) {
  run->detail = cuda.launch(graph, run->stream);
  return run->detail ? BRAZE_DRIVER_FAILED : BRAZE_DONE;
}

// The driver lets launches that are under way finish.
void braze_destroy_graph(void *graph) {
  int mode = RELAXED;
  cuda.exchange_mode(&mode);
  cuda.destroy(graph);
  cuda.exchange_mode(&mode);
}
