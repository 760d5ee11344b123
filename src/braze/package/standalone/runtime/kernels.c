// Picks the architecture that suits this machine, and loads its kernels from memory.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "host.h"

enum { CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, MAX_DYNAMIC_SHARED_BYTES = 8, SHARED_BYTES_BY_DEFAULT = 48 << 10 };

static struct {
  int (*init)(unsigned);
  int (*attribute)(int *, int, int);
  int (*load_code)(void **, const void *, void *, void *, unsigned, void *, void *, unsigned);
  int (*get_kernel)(void **, void *, const char *);
  int (*get_device)(int *);
  int (*set_attribute)(int, int, void *, int);
  int (*describe)(int, const char **);
} cuda;

static void bind_cuda(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) return;
  *(void **)&cuda.init = dlsym(driver, "cuInit");
  *(void **)&cuda.attribute = dlsym(driver, "cuDeviceGetAttribute");
  *(void **)&cuda.load_code = dlsym(driver, "cuLibraryLoadData");
  *(void **)&cuda.get_kernel = dlsym(driver, "cuLibraryGetKernel");
  *(void **)&cuda.get_device = dlsym(driver, "cuCtxGetDevice");
  *(void **)&cuda.set_attribute = dlsym(driver, "cuKernelSetAttribute");
  *(void **)&cuda.describe = dlsym(driver, "cuGetErrorString");
}

int braze_driver_failed(int status) {
  const char *text = NULL;
  cuda.describe(status, &text);
  return braze_fail("CUDA error %d: %s", status, text ? text : "unknown");
}

// 0 if there is no such GPU.
static int capability_of(int device) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, bind_cuda);
  int major, minor;
  if (!cuda.init || cuda.init(0)) return 0;
  if (cuda.attribute(&major, CAPABILITY_MAJOR, device) || cuda.attribute(&minor, CAPABILITY_MINOR, device)) return 0;
  return major * 10 + minor;
}

#ifdef __x86_64__
int braze_request_tiles(void) {
  enum { AMX_BF16_TILE_INT8 = 1 << 22 | 1 << 24 | 1 << 25, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  unsigned a, b, c, d;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || ~d & AMX_BF16_TILE_INT8) return 0;
  return !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}
#endif

const braze_target *braze_pick_target(const braze_description *description) {
  const int device = description->device, capability = device == BRAZE_CPU ? 0 : capability_of(device);
  char names[256] = "";
  for (int64_t k = 0; k < description->targets.count; k++) {
    const braze_target *target = description->targets.items[k];
    const braze_range cards = target->capabilities;
    if (target->suits_cpu ? target->suits_cpu() : cards.low <= capability && capability <= cards.high) return target;
    snprintf(names + strlen(names), sizeof names - strlen(names), "%s, ", target->name);
  }
  if (device == BRAZE_CPU) braze_fail("the model has kernels for %sand this processor needs an earlier set", names);
  else if (capability) braze_fail("the model has kernels for %sand this machine needs sm_%d", names, capability);
  else braze_fail("the model has kernels for %sand this machine has no CUDA device %d", names, device);
  return NULL;
}

static int load_library(const braze_binary *binary, void **function) {
  const int descriptor = memfd_create("braze-kernel", MFD_CLOEXEC);
  const ssize_t length = binary->end - binary->image;
  if (descriptor < 0 || write(descriptor, binary->image, length) != length) {
    braze_fail("cannot load a kernel: %s", strerror(errno));
    if (descriptor >= 0) close(descriptor);
    return 1;
  }
  // The linker takes a path that it has seen for the same library, and descriptors are reused.
  // So the path spells the image's address in steps that lead nowhere.
  char path[256] = "/proc/self/fd/";
  for (uintptr_t bits = (uintptr_t)binary->image; bits; bits >>= 1) strcat(path, bits & 1 ? "./" : "/");
  sprintf(path + strlen(path), "%d", descriptor);
  void *library = dlopen(path, RTLD_NOW);
  close(descriptor);
  *function = library ? dlsym(library, binary->symbol) : NULL;
  return !*function && braze_fail("cannot load a kernel: %s", dlerror());
}

// The executor has made a context of the GPU current. The kernel can be launched in any other too.
static int load_module(const braze_binary *binary, void **kernel) {
  void *code;
  int device, status = cuda.load_code(&code, binary->image, NULL, NULL, 0, NULL, NULL, 0);
  if (!status) status = cuda.get_kernel(kernel, code, binary->symbol);
  if (!status) status = cuda.get_device(&device);
  if (!status && binary->shared_bytes > SHARED_BYTES_BY_DEFAULT)
    status = cuda.set_attribute(MAX_DYNAMIC_SHARED_BYTES, binary->shared_bytes, *kernel, device);
  return status && braze_driver_failed(status);
}

int braze_load_kernel(const braze_binary *binary, braze_kernel *kernel) {
  static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
  if (!binary->image) return braze_fail("a call picked a kernel that was ruled out; this is a bug in braze");
  pthread_mutex_lock(&loading);
  void *function = NULL;
  const int failed = !kernel->function && (binary->threads ? load_module : load_library)(binary, &function);
  if (function && !failed) {
    kernel->threads = binary->threads, kernel->shared_bytes = binary->shared_bytes, kernel->overlaps = binary->overlaps;
    __atomic_store_n(&kernel->function, function, __ATOMIC_RELEASE);
  }
  pthread_mutex_unlock(&loading);
  return failed;
}
