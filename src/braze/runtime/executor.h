// The executor: runs a Program's steps over registers and tensor slots.
// Plain C with no Python or torch headers. torch and CUDA are reached through dlsym.

#ifndef BRAZE_EXECUTOR_H
#define BRAZE_EXECUTOR_H

#include <stdint.h>

// A step is its opcode, its number of operands, and those operands. Below, `r` names a register,
// `s` a slot, and `layout` is a rank followed by that many size registers and stride registers.
// `kind` is a dtype code, a device type and a device index, as torch's C shim numbers them.
//
// A step marked "tries" is followed by a HOST step that does the same in the host's language.
// That one is skipped on success, and otherwise repairs the result or raises the real error.
enum braze_step {
  BRAZE_ADD,     // r r r: the first is the result, as for the next seven
  BRAZE_MUL,
  BRAZE_DIV,     // rounds down; 0 if the divisor is
  BRAZE_MOD,
  BRAZE_MIN,
  BRAZE_MAX,
  BRAZE_OR,
  BRAZE_LESS,
  BRAZE_DATA,    // r s
  BRAZE_SIZE,    // r s dimension
  BRAZE_STRIDE,  // r s dimension
  BRAZE_NEW,     // s kind layout; tries
  BRAZE_VIEW,    // s s r(offset) layout
  BRAZE_WRAP,    // s r(address) kind layout
  BRAZE_FREE,    // s
  BRAZE_EXPECT,  // s dtype layout; tries
  BRAZE_DEVICE,  // index: later launches go to this GPU's current stream
  BRAZE_LAUNCH,  // kernel r(added to kernel) r(programs) r(grain) r...
  BRAZE_NATIVE,  // function (argument count operand...)...; tries
  BRAZE_HOST,    // callback, the number of operands, then operands and results as ports
  BRAZE_READ,    // r r(address) bytes
  BRAZE_TABLE,   // kernel capacity r(address) r...: writes the words; on the host if kernel is -1
  BRAZE_REUSE,   // as NEW for bytes on the host, but takes the spare block if that is large enough
  BRAZE_SPARE,   // s: as FREE, but keeps the block, since a fresh one would cost page faults
  BRAZE_JUMP,    // r(position in the code) r: unless the second is 0
  BRAZE_SHARE,   // s s: the first becomes another reference to the tensor in the second
  // number r(pays) begin end s s count (end length r...)...: runs the code from `begin` to `end`,
  // or CUDA graphs of it. That is `count` units, each with the registers that it depends on. It
  // fills only slots from the first `s` up to the second, and each unit leaves them empty.
  BRAZE_PARTITION,
  BRAZE_COPY,  // r(to) r(from) r(bytes): within the GPU
  // As NATIVE, through torch's dispatcher. The function is the op's name, and then its overload's.
  BRAZE_DISPATCH,
  BRAZE_ENQUEUE,  // as HOST, for a call that only puts work on the stream, and so can be recorded
};

enum braze_argument {
  BRAZE_INTEGER,         // r
  BRAZE_REAL,            // r, holding a double's bits
  BRAZE_TENSOR,          // s
  BRAZE_UNDEFINED,       // an undefined tensor
  BRAZE_SLOT_ADDRESS,    // s: an optional tensor, or a result
  BRAZE_ARRAY,           // r...: also an optional number, or room for a number that is dropped
  BRAZE_FLAGS,           // r..., as 32-bit integers
  BRAZE_OPTIONAL_ARRAY,  // r...
  BRAZE_REGISTER_ADDRESS,  // r: a result that is a number
  BRAZE_TEXT,              // r...: a string, by its bytes
  // The dispatcher's stack takes integers, tensors, strings and these. A result is a slot's address.
  BRAZE_SOME,  // the last item becomes an optional that holds it
  BRAZE_LIST,  // r: so many of the last items become a list
};

enum braze_status {
  BRAZE_DONE,
  BRAZE_HOST_FAILED,    // the host knows why
  BRAZE_KERNEL_FAULT,   // `kernel` returned the fault numbered `detail`
  BRAZE_NO_MEMORY,      // `kernel` could not allocate its scratch memory
  BRAZE_DRIVER_FAILED,  // `detail` is CUDA's error
  BRAZE_TORCH_FAILED,   // `detail` is the step's opcode
  BRAZE_NO_TENSOR,      // `detail` is a slot that a step needs a tensor in
};

// With no threads, `function` is `int (const int64_t *args, int64_t first, int64_t last)`. It
// returns 0, the number of a fault, or -1 if memory runs out.
typedef struct {
  void *function;
  uint32_t threads, shared_bytes;
  int overlaps;  // it waits for the kernels before it itself, so it may start before they end
  void *in_primary;  // a GPU's `function` in the primary context, once it has run there
} braze_kernel;

// `owner` is the host's object that keeps `tensor` alive. Without one, the slot owns the handle.
// An object that is no tensor has only an `owner`. So has a tensor whose memory does not plainly
// hold its elements, until a step needs them.
typedef struct {
  void *tensor, *owner;
} braze_slot;

typedef struct {
  const int64_t *code;
  int64_t length;
  braze_kernel *kernels;
  void **functions;                     // null where torch lacks one
  struct braze_partition **partitions;  // `braze_prepare` makes these
} braze_program;

// The state of one call, which the host starts at zero. Any number of calls may run at once.
typedef struct braze_run {
  const braze_program *program;
  int64_t *registers;
  braze_slot *slots;
  int64_t kernel, detail;
  int64_t device;  // the GPU that work goes to,
  void *stream;    // and its stream
  void *context, *callers_context;  // they differ while the caller's is not of `device`
  int is_primary;                   // both the context and the stream are the GPU's primary one's
  int64_t host_calls, settings;
  int is_recording;
  struct braze_team *team;     // of CPU threads, while this call leads one
  const int64_t *failed_step;  // the operands of the last call to the host that failed
  // The host. Each returns nonzero on failure.
  int (*call)(struct braze_run *, const int64_t *operands, int64_t count);
  int (*load_kernel)(struct braze_run *, int64_t kernel);
  void (*release)(struct braze_run *, void *owner);
  // Optional. Gives a slot that has only an `owner` a tensor with the same elements, if it can.
  int (*materialise)(struct braze_run *, int64_t slot);
  // Optional, as a set. Without them, steps that call a library or allocate are not recorded.
  // Sets `settings` to a number for those of torch's settings that library calls obey, or to 0
  // if every such call must really be made.
  int (*read_settings)(struct braze_run *);
  // If `granted`, then until `close_pool` this thread allocates memory that is never given back,
  // and that only other work for `stream` shares. With `enqueues` the host may be called meanwhile,
  // and `close_pool` forgets the error of such a call unless it must end the run.
  int (*open_pool)(struct braze_run *, int enqueues, int *granted);
  int (*close_pool)(struct braze_run *);
  // Optional. Called with its number before a kernel runs on the CPU, and with -1 after.
  int (*announce)(struct braze_run *, int64_t kernel);
} braze_run;

// CUDA graphs, over all programs.
typedef struct {
  int64_t recorded, kept, replayed;
} braze_counts;

// Binds to torch, whose symbols `dlsym` must find in `library`. Returns the name of a missing
// function, or null.
const char *braze_bind(void *library);

// The addresses of a tensor's first element and of the end of its last; equal if it has no memory.
int braze_find_memory(void *tensor, uintptr_t *start, uintptr_t *end);

// Lets a program record CUDA graphs; nonzero if memory runs out. `braze_forget` undoes it.
int braze_prepare(braze_program *program);
void braze_forget(braze_program *program);

enum braze_status braze_execute(braze_run *run);
void braze_clear(braze_run *run, int64_t slot);

// Frees the one block of host memory that calls pass on to each other.
void braze_drop_spare(void);

braze_counts braze_count_graphs(void);

#endif
