#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stddef.h>
#include <string.h>
#include <sys/mman.h>

#include "core.h"

enum { MAX_RANK = 64, MAX_DEVICES = 64, MAX_INTEGERS = 32, MAX_REALS = 4, MAX_CELLS = 256 };
enum { CPU = 0, FRESH_BYTES = 32 << 20, HUGE_PAGE = 2 << 20, OMP_PAUSE_SOFT = 1 };

static struct {
  void *library;
  int (*data)(void *, void **);
  int (*rank)(void *, int64_t *);
  int (*sizes)(void *, int64_t **);
  int (*strides)(void *, int64_t **);
  int (*dtype)(void *, int32_t *);
  size_t (*element_bytes)(int32_t);
  int (*storage_bytes)(void *, int64_t *);
  int (*empty)(int64_t, const int64_t *, const int64_t *, int32_t, int32_t, int32_t, void **);
  int (*view)(void *, int64_t, const int64_t *, const int64_t *, int64_t, void **);
  int (*wrap)(void *, int64_t, const int64_t *, const int64_t *, int64_t, int32_t, int32_t, int32_t, void **);
  int (*share)(void *, void **);
  int (*drop)(void *);
  int (*parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void *), void *);
  int (*new_undefined)(void **);
  int (*is_defined)(void *, _Bool *);
  int (*current_stream)(int32_t, void **);
  int (*current_device)(int32_t *);
  int (*stop_threads)(int);  // null if torch's threads are not OpenMP's
  void *undefined;
} torch;

// The driver's CUlaunchAttribute and CUlaunchConfig.
typedef struct {
  int id;
  union {
    int flag;
    int64_t room[8];
  };
} launch_attribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  const launch_attribute *attributes;
  unsigned count;
} launch_config;

enum { PROGRAMMATIC_STREAM_SERIALIZATION = 6, FIRST_TO_CAPTURE_OVERLAPS = 12030 };

static struct {
  int (*launch_with)(const launch_config *, void *, void **, void **);  // null if the driver is too old
  int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);
  int (*copy)(int64_t, int64_t, int64_t, void *);
  int (*retain_primary)(void **, int);
  int (*get_context)(void **);
  int (*set_context)(void *);
  int (*get_device)(int *);
  int (*context_of)(void *, void **);
  int (*function_of)(void **, void *);
  void *primaries[MAX_DEVICES];
} cuda;

void *braze_torch(void) { return torch.library; }

// A forked child would wait for ever for OpenMP's threads, which it does not inherit. braze starts
// them for less work than eager does, so it ends them before a fork. Both processes start new ones.
static void before_fork(void) { torch.stop_threads(OMP_PAUSE_SOFT); }

const char *braze_bind(void *library) {
  torch.library = library;
  BIND(braze_torch(), torch.data, "aoti_torch_get_data_ptr");
  BIND(braze_torch(), torch.rank, "aoti_torch_get_dim");
  BIND(braze_torch(), torch.sizes, "aoti_torch_get_sizes");
  BIND(braze_torch(), torch.strides, "aoti_torch_get_strides");
  BIND(braze_torch(), torch.dtype, "aoti_torch_get_dtype");
  BIND(braze_torch(), torch.element_bytes, "aoti_torch_dtype_element_size");
  BIND(braze_torch(), torch.storage_bytes, "aoti_torch_get_storage_size");
  BIND(braze_torch(), torch.empty, "aoti_torch_empty_strided");
  BIND(braze_torch(), torch.view, "aoti_torch__reinterpret_tensor");
  BIND(braze_torch(), torch.wrap, "aoti_torch_create_tensor_from_blob");
  BIND(braze_torch(), torch.share, "aoti_torch_new_tensor_handle");
  BIND(braze_torch(), torch.drop, "aoti_torch_delete_tensor_object");
  BIND(braze_torch(), torch.parallel_for, "torch_parallel_for");
  BIND(braze_torch(), torch.new_undefined, "aoti_torch_new_uninitialized_tensor");
  BIND(braze_torch(), torch.is_defined, "aoti_torch_is_defined");
  torch.new_undefined(&torch.undefined);
  *(void **)&torch.stop_threads = dlsym(library, "omp_pause_resource_all");
  if (torch.stop_threads) pthread_atfork(before_fork, NULL, NULL);
  braze_bind_teams();
  return braze_bind_dispatcher();
}

// Threads that race here store the same values; `launch` goes last, since it marks success.
static const char *bind_cuda(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) return "libcuda.so.1";
  BIND(braze_torch(), torch.current_stream, "aoti_torch_get_current_cuda_stream");
  BIND(braze_torch(), torch.current_device, "aoti_torch_get_current_device_index");
  BIND(driver, cuda.copy, "cuMemcpyDtoDAsync_v2");
  BIND(driver, cuda.retain_primary, "cuDevicePrimaryCtxRetain");
  BIND(driver, cuda.get_context, "cuCtxGetCurrent");
  BIND(driver, cuda.set_context, "cuCtxSetCurrent");
  BIND(driver, cuda.get_device, "cuCtxGetDevice");
  BIND(driver, cuda.context_of, "cuStreamGetCtx");
  BIND(driver, cuda.function_of, "cuKernelGetFunction");
  const char *missing = braze_bind_graphs(driver);
  if (missing) return missing;
  int (*get_version)(int *), version;
  BIND(driver, get_version, "cuDriverGetVersion");
  if (!get_version(&version) && version >= FIRST_TO_CAPTURE_OVERLAPS) {
    BIND(driver, cuda.launch_with, "cuLaunchKernelEx");
  }
  __atomic_thread_fence(__ATOMIC_RELEASE);
  BIND(driver, cuda.launch, "cuLaunchKernel");
  return NULL;
}

typedef struct {
  int64_t rank, sizes[MAX_RANK], strides[MAX_RANK];
} layout;

static void read_layout(layout *out, const int64_t *operands, const int64_t *r) {
  out->rank = operands[0];
  for (int64_t dim = 0; dim < out->rank; dim++) {
    out->sizes[dim] = r[operands[1 + dim]];
    out->strides[dim] = r[operands[1 + out->rank + dim]];
  }
}

static int has_layout(void *tensor, int32_t dtype, const layout *want) {
  int64_t rank, *sizes, *strides;
  int32_t actual;
  _Bool defined;
  if (torch.is_defined(tensor, &defined) || !defined) return 0;
  if (torch.dtype(tensor, &actual) || torch.rank(tensor, &rank)) return 0;
  if (actual != dtype || rank != want->rank) return 0;
  if (torch.sizes(tensor, &sizes) || torch.strides(tensor, &strides)) return 0;
  for (int64_t dim = 0; dim < rank; dim++) {
    if (sizes[dim] != want->sizes[dim]) return 0;
    if (sizes[dim] > 1 && strides[dim] != want->strides[dim]) return 0;
  }
  return 1;
}

int braze_find_memory(void *tensor, uintptr_t *start, uintptr_t *end) {
  int64_t rank, *sizes, *strides, reach = 1;
  int32_t dtype;
  if (torch.data(tensor, (void **)start) || torch.dtype(tensor, &dtype) || torch.rank(tensor, &rank)) return 1;
  if (rank && (torch.sizes(tensor, &sizes) || torch.strides(tensor, &strides))) return 1;
  for (int64_t dim = 0; dim < rank && reach; dim++) reach = sizes[dim] ? reach + (sizes[dim] - 1) * strides[dim] : 0;
  *end = *start ? *start + reach * torch.element_bytes(dtype) : 0;
  return 0;
}

void braze_clear(braze_run *run, int64_t index) {
  braze_slot slot = run->slots[index];
  run->slots[index] = (braze_slot){0};
  if (slot.owner) run->release(run, slot.owner);
  else if (slot.tensor) torch.drop(slot.tensor);
}

static void *spare;

// The spare block becomes `tensor`. Returns the one before, which the caller then owns.
static void *exchange_spare(void *tensor) { return __atomic_exchange_n(&spare, tensor, __ATOMIC_ACQ_REL); }

static void set_spare(void *tensor) {
  if ((tensor = exchange_spare(tensor))) torch.drop(tensor);
}

void braze_drop_spare(void) { set_spare(NULL); }

static void *take_spare(int64_t bytes) {
  void *tensor = exchange_spare(NULL);
  int64_t *sizes;
  if (!tensor || (!torch.sizes(tensor, &sizes) && sizes[0] >= bytes)) return tensor;
  torch.drop(tensor);
  return NULL;
}

// The C library maps so large a block afresh each time, and small pages take long to fault in.
static void ask_for_huge_pages(void *tensor) {
  int64_t bytes;
  uintptr_t start;
  if (torch.storage_bytes(tensor, &bytes) || bytes < FRESH_BYTES || torch.data(tensor, (void **)&start)) return;
  const uintptr_t first = (start + HUGE_PAGE - 1) & -(uintptr_t)HUGE_PAGE;
  madvise((void *)first, (start + bytes - first) & -(uintptr_t)HUGE_PAGE, MADV_HUGEPAGE);
}

static int restore_context(braze_run *run) {
  if (run->context == run->callers_context) return 0;
  return cuda.set_context(run->context = run->callers_context);
}

// As in eager, the thread's own context serves if it is of that GPU. It decides what the default
// stream means. Otherwise the GPU's primary context stands in until the call ends.
//
// But a thread with no context keeps that of its current device, as after any op of eager's. Autograd's
// threads start with none, and torch is slower in every later node for as long as they have none.
static int select_context(braze_run *run, int index) {
  void **primary = &cuda.primaries[index];
  int status = restore_context(run), device = -1;
  if (!status && !*primary) status = cuda.retain_primary(primary, index);
  if (!status) status = cuda.get_context(&run->callers_context);
  run->context = run->callers_context;
  if (status || run->context == *primary) return status;
  if (!run->context && !torch.current_device(&device) && device == index)
    return cuda.set_context(run->context = run->callers_context = *primary);
  if (run->context && (status = cuda.get_device(&device))) return status;
  return device == index ? 0 : cuda.set_context(run->context = *primary);
}

static int is_in_primary_context(const braze_run *run) {
  void *primary = cuda.primaries[run->device], *streams = primary;
  return run->context == primary && !(run->stream && cuda.context_of(run->stream, &streams)) && streams == primary;
}

static enum braze_status select_device(braze_run *run, int64_t index) {
  run->detail = BRAZE_DEVICE;
  if (index >= MAX_DEVICES || (!cuda.launch && bind_cuda())) return BRAZE_TORCH_FAILED;
  if (torch.current_stream(index, &run->stream)) return BRAZE_TORCH_FAILED;
  run->device = index;
  run->detail = select_context(run, index);
  run->is_primary = !run->detail && is_in_primary_context(run);
  return run->detail ? BRAZE_DRIVER_FAILED : BRAZE_DONE;
}

typedef struct {
  int (*function)(const int64_t *, int64_t, int64_t);
  const int64_t *args;
  int fault;
} cpu_job;

static void run_programs(int64_t first, int64_t last, void *context) {
  cpu_job *job = context;
  const int fault = job->function(job->args, first, last);
  if (fault) __atomic_store_n(&job->fault, fault, __ATOMIC_RELAXED);
}

static braze_kernel *loaded_kernel(braze_run *run, int64_t index) {
  braze_kernel *kernel = &run->program->kernels[index];
  run->kernel = index;
  return __atomic_load_n(&kernel->function, __ATOMIC_ACQUIRE) || !run->load_kernel(run, index) ? kernel : NULL;
}

// A kernel's handle suits any context, but the driver then looks its function up in every launch.
static void *function_to_launch(const braze_run *run, braze_kernel *kernel) {
  if (!run->is_primary) return kernel->function;
  void *function = __atomic_load_n(&kernel->in_primary, __ATOMIC_ACQUIRE);
  if (function) return function;
  if (cuda.function_of(&function, kernel->function)) return kernel->function;
  __atomic_store_n(&kernel->in_primary, function, __ATOMIC_RELEASE);
  return function;
}

static enum braze_status launch_on_gpu(braze_run *run, braze_kernel *kernel, int64_t programs, void **parameters) {
  void *function = function_to_launch(run, kernel);
  const unsigned grid = programs > UINT32_MAX ? UINT32_MAX : programs;  // too many is an error
  if (kernel->overlaps && cuda.launch_with) {
    const launch_attribute early = {.id = PROGRAMMATIC_STREAM_SERIALIZATION, .flag = 1};
    const launch_config config = {{grid, 1, 1}, {kernel->threads, 1, 1}, kernel->shared_bytes, run->stream, &early, 1};
    run->detail = cuda.launch_with(&config, function, parameters, NULL);
  } else {
    run->detail = cuda.launch(function, grid, 1, 1, kernel->threads, 1, 1, kernel->shared_bytes, run->stream,
                              parameters, NULL);
  }
  return run->detail ? BRAZE_DRIVER_FAILED : BRAZE_DONE;
}

static enum braze_status write_table(braze_run *run, const int64_t *x, int64_t count) {
  int64_t *r = run->registers, length = count - 3, staged[x[1]];
  int64_t *words = x[0] < 0 ? (int64_t *)r[x[2]] : staged;
  for (int64_t k = 0; k < length; k++) words[k] = r[x[3 + k]];
  if (x[0] < 0) return BRAZE_DONE;
  braze_kernel *writer = loaded_kernel(run, x[0]);
  if (!writer) return BRAZE_HOST_FAILED;
  void *parameters[] = {&r[x[2]], &length, words};
  return launch_on_gpu(run, writer, (length - 1) / writer->threads + 1, parameters);
}

static enum braze_status launch(braze_run *run, const int64_t *x, int64_t count) {
  int64_t *r = run->registers;
  const int64_t programs = r[x[2]], grain = r[x[3]];
  if (programs <= 0) return BRAZE_DONE;
  braze_kernel *kernel = loaded_kernel(run, x[0] + r[x[1]]);
  if (!kernel) return BRAZE_HOST_FAILED;
  x += 4, count -= 4;

  if (kernel->threads) {
    // A 32-bit parameter reads the low half of its register. Triton adds two scratch pointers.
    void *no_scratch = NULL, *parameters[count + 2];
    for (int64_t k = 0; k < count; k++) parameters[k] = &r[x[k]];
    parameters[count] = parameters[count + 1] = &no_scratch;
    return launch_on_gpu(run, kernel, programs, parameters);
  }

  int64_t args[count];
  for (int64_t k = 0; k < count; k++) args[k] = r[x[k]];
  cpu_job job = {.args = args};
  *(void **)&job.function = kernel->function;
  if (run->announce && run->announce(run, run->kernel)) return BRAZE_HOST_FAILED;
  int failed = 0;
  if (programs <= grain) run_programs(0, programs, &job);
  else if (run->team) braze_share_out(run->team, programs, grain, run_programs, &job);
  else failed = torch.parallel_for(0, programs, grain, run_programs, &job);
  if (run->announce && run->announce(run, -1)) return BRAZE_HOST_FAILED;
  if (failed) {
    run->detail = BRAZE_LAUNCH;
    return BRAZE_TORCH_FAILED;
  }
  run->detail = job.fault;
  return job.fault < 0 ? BRAZE_NO_MEMORY : job.fault ? BRAZE_KERNEL_FAULT : BRAZE_DONE;
}

// Calls a function of the C shim. Its parameters are integers, pointers and doubles, and on
// x86-64 and AArch64 Linux each of the two classes is passed in order whatever the other does.
// So one prototype with more of both than any function takes serves them all.
static int call_native(braze_run *run, const int64_t *x, int64_t count) {
  void *function = run->program->functions[x[0]];
  if (!function) return 1;
  const int64_t *r = run->registers, *end = x + count;
  int64_t i[MAX_INTEGERS] = {0}, cells[MAX_CELLS], *next = i, *cell = cells;
  double d[MAX_REALS] = {0}, *real = d;
  for (x++; x < end; x += 2 + x[1]) {
    const int64_t length = x[1], *operand = x + 2;
    const int is_slot = x[0] == BRAZE_TENSOR || x[0] == BRAZE_SLOT_ADDRESS;
    if (is_slot && !run->slots[*operand].tensor && run->slots[*operand].owner) return 1;
    switch (x[0]) {
      case BRAZE_INTEGER: *next++ = r[*operand]; break;
      case BRAZE_REAL: memcpy(real++, &r[*operand], sizeof *real); break;
      case BRAZE_TENSOR: *next++ = (int64_t)run->slots[*operand].tensor; break;
      case BRAZE_UNDEFINED: *next++ = (int64_t)torch.undefined; break;
      case BRAZE_SLOT_ADDRESS: *next++ = (int64_t)&run->slots[*operand].tensor; break;
      case BRAZE_REGISTER_ADDRESS: *next++ = (int64_t)&r[*operand]; break;
      case BRAZE_FLAGS:
        for (int64_t k = 0; k < length; k++) memcpy((int32_t *)cell + k, &r[operand[k]], sizeof(int32_t));
        *next++ = (int64_t)cell;
        cell += length;
        break;
      case BRAZE_TEXT:
        for (int64_t k = 0; k <= length; k++) ((char *)cell)[k] = k < length ? r[operand[k]] : 0;
        *next++ = (int64_t)cell;
        cell += length / sizeof *cell + 1;
        break;
      case BRAZE_OPTIONAL_ARRAY:
      case BRAZE_ARRAY:
        *next++ = (int64_t)cell;
        if (x[0] == BRAZE_OPTIONAL_ARRAY) *cell = (int64_t)(cell + 1), cell++;
        for (int64_t k = 0; k < length; k++) *cell++ = r[operand[k]];
        break;
    }
  }
#define TYPES8 int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t
#define EIGHT(k) i[k], i[k + 1], i[k + 2], i[k + 3], i[k + 4], i[k + 5], i[k + 6], i[k + 7]
  int (*callee)(double, double, double, double, TYPES8, TYPES8, TYPES8, TYPES8);
  *(void **)&callee = function;
  return callee(d[0], d[1], d[2], d[3], EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24));
}

static int64_t floor_div(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return a * b;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// Unless it only `enqueues`, the host cannot be recorded, and may change torch's settings.
static enum braze_status call_host(braze_run *run, const int64_t *x, int64_t count, int enqueues) {
  if (!enqueues) run->host_calls++, run->settings = 0;
  if ((enqueues || !run->is_recording) && !run->call(run, x, count)) return BRAZE_DONE;
  run->failed_step = x;
  return BRAZE_HOST_FAILED;
}

// The slot whose tensor a step looks into, or -1.
static int64_t slot_read(int64_t opcode, const int64_t *x) {
  switch (opcode) {
    case BRAZE_DATA:
    case BRAZE_SIZE:
    case BRAZE_STRIDE:
    case BRAZE_VIEW:
    case BRAZE_SHARE: return x[1];
    case BRAZE_EXPECT: return x[0];
    default: return -1;
  }
}

static enum braze_status materialise(braze_run *run, int64_t slot) {
  if (run->materialise && run->slots[slot].owner) {
    run->host_calls++;
    if (run->is_recording || run->materialise(run, slot)) return BRAZE_HOST_FAILED;
  }
  run->detail = slot;
  return run->slots[slot].tensor ? BRAZE_DONE : BRAZE_NO_TENSOR;
}

static int is_ready_on_cpu(const braze_run *run, const int64_t *launch) {
  const braze_kernel *kernel = &run->program->kernels[launch[0] + run->registers[launch[1]]];
  return __atomic_load_n(&kernel->function, __ATOMIC_ACQUIRE) && !kernel->threads && !run->announce;
}

static int needs_team(const braze_run *run, int64_t opcode, const int64_t *x) {
  const int64_t *r = run->registers;
  return opcode == BRAZE_LAUNCH && r[x[2]] > r[x[3]] && is_ready_on_cpu(run, x) && braze_team_size() > 1;
}

// A library needs the threads for itself, and the host may do anything.
static int keeps_team(const braze_run *run, int64_t opcode, const int64_t *x) {
  const int64_t read = slot_read(opcode, x);
  if (read >= 0 && !run->slots[read].tensor) return 0;
  switch (opcode) {
    case BRAZE_LAUNCH: return run->registers[x[2]] <= 0 || is_ready_on_cpu(run, x);
    case BRAZE_TABLE: return x[0] < 0;
    case BRAZE_FREE:
    case BRAZE_SPARE:
    case BRAZE_SHARE: return !run->slots[x[0]].owner;
    case BRAZE_DEVICE:
    case BRAZE_COPY:
    case BRAZE_NATIVE:
    case BRAZE_DISPATCH:
    case BRAZE_HOST:
    case BRAZE_ENQUEUE:
    case BRAZE_PARTITION: return 0;
    default: return 1;
  }
}

// Steps that are yet to run, and how those before them ended.
typedef struct {
  braze_run *run;
  const int64_t *step, *end;
  enum braze_status status;
} stretch;

// Stops before a step that needs a team if there is none, or that cannot be run in one.
static void run_stretch(struct braze_team *team, void *context) {
  stretch *left = context;
  braze_run *run = left->run;
  int64_t *r = run->registers, *extents;
  braze_slot *s = run->slots;
  const int64_t *step = left->step, *end = left->end;
  enum braze_status status = BRAZE_DONE;
  layout l;

  run->team = team;
  while (status == BRAZE_DONE && step < end) {
    const int64_t opcode = step[0], count = step[1], *x = step + 2;
    if (team ? !keeps_team(run, opcode, x) : needs_team(run, opcode, x)) break;
    const int64_t read = slot_read(opcode, x);
    if (read >= 0 && !s[read].tensor && (status = materialise(run, read))) break;
    int failed = 0, succeeded = 0;
    switch (opcode) {
      case BRAZE_ADD: r[x[0]] = r[x[1]] + r[x[2]]; break;
      case BRAZE_MUL: r[x[0]] = r[x[1]] * r[x[2]]; break;
      case BRAZE_DIV: r[x[0]] = floor_div(r[x[1]], r[x[2]]); break;
      case BRAZE_MOD: r[x[0]] = r[x[2]] ? r[x[1]] - floor_div(r[x[1]], r[x[2]]) * r[x[2]] : 0; break;
      case BRAZE_MIN: r[x[0]] = r[x[1]] < r[x[2]] ? r[x[1]] : r[x[2]]; break;
      case BRAZE_MAX: r[x[0]] = r[x[1]] > r[x[2]] ? r[x[1]] : r[x[2]]; break;
      case BRAZE_OR: r[x[0]] = r[x[1]] | r[x[2]]; break;
      case BRAZE_LESS: r[x[0]] = r[x[1]] < r[x[2]]; break;
      case BRAZE_DATA: failed = torch.data(s[x[1]].tensor, (void **)&r[x[0]]); break;
      case BRAZE_READ: memcpy(&r[x[0]], (void *)r[x[1]], x[2]); break;
      case BRAZE_SIZE:
      case BRAZE_STRIDE:
        failed = (opcode == BRAZE_SIZE ? torch.sizes : torch.strides)(s[x[1]].tensor, &extents);
        if (!failed) r[x[0]] = extents[x[2]];
        break;
      case BRAZE_REUSE:
      case BRAZE_NEW:
        read_layout(&l, x + 4, r);
        if ((succeeded = opcode == BRAZE_REUSE && (s[x[0]].tensor = take_spare(l.sizes[0])))) break;
        succeeded = !torch.empty(l.rank, l.sizes, l.strides, x[1], x[2], x[3], &s[x[0]].tensor);
        if (succeeded && x[2] == CPU) ask_for_huge_pages(s[x[0]].tensor);
        break;
      case BRAZE_VIEW:
        read_layout(&l, x + 3, r);
        failed = torch.view(s[x[1]].tensor, l.rank, l.sizes, l.strides, r[x[2]], &s[x[0]].tensor);
        break;
      case BRAZE_WRAP:
        read_layout(&l, x + 5, r);
        failed = torch.wrap((void *)r[x[1]], l.rank, l.sizes, l.strides, 0, x[2], x[3], x[4], &s[x[0]].tensor);
        break;
      case BRAZE_SHARE:
        braze_clear(run, x[0]);
        failed = torch.share(s[x[1]].tensor, &s[x[0]].tensor);
        break;
      case BRAZE_SPARE:
        if (!s[x[0]].owner) set_spare(s[x[0]].tensor), s[x[0]].tensor = NULL;
        // fall through
      case BRAZE_FREE: braze_clear(run, x[0]); break;
      case BRAZE_EXPECT:
        read_layout(&l, x + 2, r);
        succeeded = has_layout(s[x[0]].tensor, x[1], &l);
        break;
      case BRAZE_DEVICE: status = select_device(run, x[0]); break;
      case BRAZE_LAUNCH: status = launch(run, x, count); break;
      case BRAZE_TABLE: status = write_table(run, x, count); break;
      case BRAZE_COPY:
        if ((run->detail = cuda.copy(r[x[0]], r[x[1]], r[x[2]], run->stream))) status = BRAZE_DRIVER_FAILED;
        break;
      case BRAZE_NATIVE: succeeded = !call_native(run, x, count); break;
      case BRAZE_DISPATCH: succeeded = !braze_call_dispatcher(run, x, count); break;
      case BRAZE_HOST:
      case BRAZE_ENQUEUE: status = call_host(run, x, count, opcode == BRAZE_ENQUEUE); break;
      case BRAZE_PARTITION: status = braze_run_partition(run, x); break;
    }
    if (failed) status = BRAZE_TORCH_FAILED, run->detail = opcode;
    step = x + count;
    if (succeeded) step += 2 + step[1];
    if (opcode == BRAZE_JUMP && r[x[1]]) step = run->program->code + r[x[0]];
  }
  run->team = NULL, left->step = step, left->status = status;
}

enum braze_status braze_run_steps(braze_run *run, int64_t begin, int64_t end) {
  stretch left = {run, run->program->code + begin, run->program->code + end, BRAZE_DONE};
  for (int in_team = 0; left.status == BRAZE_DONE && left.step < left.end; in_team = !in_team) {
    if (in_team) braze_lead_team(braze_team_size(), run_stretch, &left);
    else run_stretch(NULL, &left);
  }
  return left.status;
}

enum braze_status braze_execute(braze_run *run) {
  const enum braze_status status = braze_run_steps(run, 0, run->program->length);
  restore_context(run);
  return status;
}
