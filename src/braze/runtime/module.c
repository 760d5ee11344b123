// The Python extension around the executor: moves objects in and out of registers and slots,
// and is the host that the executor calls back. The GIL is released while a program runs.

#include "module.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

enum { SLOT, INT, FLOAT, BOOL, NOWHERE };  // where a port lives

static PyObject *(*python_tensor)(void *handle);
static PyTypeObject *tensor_type;
static _Bool (*is_profiling)(void);  // null where torch lacks it
static struct {
  unsigned long long offset;  // of the set of dispatch keys, in what a handle points to
  unsigned long long lazy, wrapped, batched;
} keys;

typedef struct {
  int64_t *items, length;
} array;

typedef struct {
  PyObject_HEAD
  braze_program program;
  array code, registers, inputs, outputs, functions;
  int64_t slots;
  PyObject *constants;  // by slot
  PyObject *callbacks;  // a tuple
  PyObject *host;       // a `loader._Host`
} Executor;

typedef struct {
  braze_run run;
  Executor *executor;
  PyThreadState *paused;  // null while this thread holds the GIL
  PyObject *range;        // the profiler's, while a kernel runs
  PyObject *pool_closer;
  int is_batched;  // an input is
} Run;

enum braze_form braze_form_of(PyObject *object) {
  if (!PyObject_TypeCheck(object, tensor_type)) return BRAZE_NOT_A_TENSOR;
  const uint64_t own = *(uint64_t *)(*(char **)HANDLE_OF(object) + keys.offset);
  return own & keys.batched ? BRAZE_BATCHED : own & keys.wrapped ? BRAZE_WRAPPED : own & keys.lazy ? BRAZE_LAZY : BRAZE_PLAIN;
}

// Every object enters a program here: inputs, constants and the results of calls.
static void put_object(braze_run *run, int64_t slot, PyObject *object) {
  const enum braze_form form = braze_form_of(object);
  Py_INCREF(object);
  braze_clear(run, slot);
  run->slots[slot] = (braze_slot){form == BRAZE_PLAIN ? HANDLE_OF(object) : NULL, object};
  ((Run *)run)->is_batched |= form == BRAZE_BATCHED;
}

static int put(braze_run *run, const int64_t *port, PyObject *object) {
  if (port[0] == SLOT) put_object(run, port[1], object);
  if (port[0] == SLOT || port[0] == NOWHERE) return 0;
  int64_t *target = &run->registers[port[1]];
  if (port[0] == FLOAT) {
    const double number = PyFloat_AsDouble(object);
    memcpy(target, &number, sizeof number);
  } else {
    *target = PyLong_AsLongLong(object);
  }
  return PyErr_Occurred() != NULL;
}

static PyObject *get(braze_run *run, const int64_t *port) {
  if (port[0] == SLOT) {
    const braze_slot slot = run->slots[port[1]];
    return slot.owner ? Py_NewRef((PyObject *)slot.owner) : python_tensor(slot.tensor);
  }
  const int64_t bits = run->registers[port[1]];
  double number;
  memcpy(&number, &bits, sizeof number);
  if (port[0] == FLOAT) return PyFloat_FromDouble(number);
  return port[0] == BOOL ? PyBool_FromLong(bits != 0) : PyLong_FromLongLong(bits);
}

static PyObject *get_all(braze_run *run, const int64_t *ports, int64_t count) {
  PyObject *all = PyTuple_New(count);
  for (int64_t k = 0; all && k < count; k++) {
    PyObject *item = get(run, ports + 2 * k);
    if (item) PyTuple_SetItem(all, k, item);
    else Py_CLEAR(all);
  }
  return all;
}

static int put_all(braze_run *run, const int64_t *ports, int64_t count, PyObject *objects) {
  const Py_ssize_t given = PySequence_Size(objects);
  if (given != count) {
    if (given >= 0) PyErr_Format(PyExc_RuntimeError, "braze expected %lld values, but got %zd", (long long)count, given);
    return 1;
  }
  for (int64_t k = 0; k < count; k++) {
    PyObject *item = PySequence_GetItem(objects, k);
    const int failed = !item || put(run, ports + 2 * k, item);
    Py_XDECREF(item);
    if (failed) return 1;
  }
  return 0;
}

// Takes the GIL unless it is held. Returns what `leave_python` needs to undo that.
static int enter_python(Run *run) {
  if (!run->paused) return 0;
  PyEval_RestoreThread(run->paused);
  run->paused = NULL;
  return 1;
}

static void leave_python(Run *run, int entered) {
  if (entered) run->paused = PyEval_SaveThread();
}

// An op that failed while it was recorded runs again directly, and raises then if it must. But an
// interruption, such as Ctrl-C, would not come again.
static void forget_error(void) {
  if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
}

// The step before may have left an error, if it reached Python through a dispatch mode.
static int call_back(braze_run *base, const int64_t *x, int64_t count) {
  Run *run = (Run *)base;
  const int entered = enter_python(run);
  const int64_t operands = x[1], results = (count - 2) / 2 - operands;
  PyObject *arguments = PyErr_Occurred() ? NULL : get_all(base, x + 2, operands);
  PyObject *returned = arguments ? PyObject_CallObject(PyTuple_GetItem(run->executor->callbacks, x[0]), arguments) : NULL;
  const int failed = !returned || put_all(base, x + 2 + 2 * operands, results, returned);
  Py_XDECREF(arguments);
  Py_XDECREF(returned);
  if (base->is_recording) forget_error();
  leave_python(run, entered);
  return failed;
}

static int load_kernel(braze_run *base, int64_t index) {
  Run *run = (Run *)base;
  const int entered = enter_python(run);
  braze_kernel *kernel = &base->program->kernels[index];
  unsigned long long address;
  PyObject *entry = PyObject_CallMethod(run->executor->host, "load_kernel", "L", (long long)index);
  const int loaded =
      entry && PyArg_ParseTuple(entry, "KIIp", &address, &kernel->threads, &kernel->shared_bytes, &kernel->overlaps);
  if (loaded) __atomic_store_n(&kernel->function, (void *)address, __ATOMIC_RELEASE);
  Py_XDECREF(entry);
  leave_python(run, entered);
  return !loaded;
}

static void release(braze_run *base, void *owner) {
  const int entered = enter_python((Run *)base);
  Py_DECREF((PyObject *)owner);
  leave_python((Run *)base, entered);
}

static int materialise(braze_run *base, int64_t slot) {
  Run *run = (Run *)base;
  const int entered = enter_python(run);
  PyObject *plain = PyObject_CallMethod(run->executor->host, "materialise", "(O)", base->slots[slot].owner);
  if (plain) put_object(base, slot, plain);
  Py_XDECREF(plain);
  leave_python(run, entered);
  return !plain;
}

static int announce(braze_run *base, int64_t kernel) {
  Run *run = (Run *)base;
  const int entered = enter_python(run);
  PyObject *answer;
  if (kernel < 0) {
    answer = PyObject_CallMethod(run->range, "__exit__", "OOO", Py_None, Py_None, Py_None);
  } else {
    run->range = PyObject_CallMethod(run->executor->host, "profiler_range", "L", (long long)kernel);
    answer = run->range ? PyObject_CallMethod(run->range, "__enter__", NULL) : NULL;
  }
  if (kernel < 0 || !answer) Py_CLEAR(run->range);
  Py_XDECREF(answer);
  leave_python(run, entered);
  return !answer;
}

static int read_settings(braze_run *base) {
  Run *run = (Run *)base;
  const int entered = enter_python(run);
  PyObject *number = PyObject_CallMethod(run->executor->host, "read_settings", NULL);
  base->settings = number ? PyLong_AsLongLong(number) : -1;
  Py_XDECREF(number);
  leave_python(run, entered);
  return base->settings < 0;
}

// The GIL is held until `close_pool`. CUDA refuses to synchronize a device during a capture, and
// this keeps other threads from trying to.
static int open_pool(braze_run *base, int enqueues, int *granted) {
  Run *run = (Run *)base;
  enter_python(run);
  PyObject *closer = PyObject_CallMethod(run->executor->host, "open_pool", "LKi", (long long)base->device,
                                         (unsigned long long)base->stream, enqueues);
  *granted = closer && closer != Py_None;
  if (*granted) run->pool_closer = closer;
  else Py_XDECREF(closer);
  leave_python(run, !*granted);
  return !closer;
}

static int close_pool(braze_run *base) {
  Run *run = (Run *)base;
  PyObject *type, *value, *traceback;
  forget_error();
  PyErr_Fetch(&type, &value, &traceback);
  PyObject *result = PyObject_CallNoArgs(run->pool_closer);
  Py_XDECREF(result);
  Py_CLEAR(run->pool_closer);
  if (type) PyErr_Restore(type, value, traceback);
  leave_python(run, 1);
  return !result || type;
}

static PyObject *refuse_object(Run *run, int64_t slot) {
  const array *inputs = &run->executor->inputs;
  PyObject *object = run->run.slots[slot].owner;
  PyTypeObject *type = Py_TYPE(object ? object : Py_None);
  for (int64_t k = 0; k < inputs->length; k += 2)
    if (inputs->items[k] == SLOT && inputs->items[k + 1] == slot)
      return PyErr_Format(PyExc_TypeError, "Input %lld of a compiled graph must be a tensor in memory, but is of %R.",
                          (long long)k / 2, type);
  return PyErr_Format(PyExc_TypeError, "An op was traced to return a tensor in memory, but its result is of %R.", type);
}

static PyObject *execute(Run *run, PyObject *inputs) {
  Executor *self = run->executor;
  braze_run *base = &run->run;
  PyObject *slot, *constant;
  for (Py_ssize_t at = 0; PyDict_Next(self->constants, &at, &slot, &constant);)
    put_object(base, PyLong_AsLongLong(slot), constant);
  if (put_all(base, self->inputs.items, self->inputs.length / 2, inputs)) return NULL;
  if (run->is_batched) return PyObject_CallMethod(self->host, "run_batched", "OO", self, inputs);
  if (PyList_Check(inputs) && PyList_SetSlice(inputs, 0, PY_SSIZE_T_MAX, NULL)) return NULL;

  leave_python(run, 1);
  const enum braze_status status = braze_execute(base);
  enter_python(run);
  if (status == BRAZE_DONE) return get_all(base, self->outputs.items, self->outputs.length / 2);
  if (status == BRAZE_HOST_FAILED) return NULL;
  if (status == BRAZE_NO_TENSOR) return refuse_object(run, base->detail);
  return PyObject_CallMethod(self->host, "fail", "iLL", status, (long long)base->kernel, (long long)base->detail);
}

static PyObject *executor_run(PyObject *object, PyObject *inputs) {
  Executor *self = (Executor *)object;
  const size_t register_bytes = self->registers.length * sizeof(int64_t);
  char *state = calloc(1, register_bytes + self->slots * sizeof(braze_slot) + 1);
  if (!state) return PyErr_NoMemory();
  memcpy(state, self->registers.items, register_bytes);
  Run run = {
      .run = {.program = &self->program, .registers = (int64_t *)state, .slots = (braze_slot *)(state + register_bytes),
              .call = call_back, .load_kernel = load_kernel, .release = release, .materialise = materialise,
              .read_settings = read_settings, .open_pool = open_pool, .close_pool = close_pool,
              .announce = is_profiling && is_profiling() ? announce : NULL},
      .executor = self,
  };
  PyObject *outputs = execute(&run, inputs), *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);  // freeing a tensor may run Python
  for (int64_t slot = 0; slot < self->slots; slot++) braze_clear(&run.run, slot);
  PyErr_Restore(type, value, traceback);
  free(state);
  return outputs;
}

// An argument converter: copies a bytes object of 64-bit integers.
static int to_array(PyObject *bytes, void *address) {
  array *out = address;
  char *data;
  Py_ssize_t size;
  if (PyBytes_AsStringAndSize(bytes, &data, &size)) return 0;
  if (!(out->items = malloc(size + 1))) return PyErr_NoMemory(), 0;
  memcpy(out->items, data, size);
  out->length = size / sizeof(int64_t);
  return 1;
}

static PyObject *executor_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
  Executor *self = (Executor *)PyType_GenericNew(type, args, keywords);
  PyObject *constants, *callbacks, *host;
  long long slots, kernels;
  if (!self) return NULL;
  if (!PyArg_ParseTuple(args, "O&O&O&O&O&LLO!O!O", to_array, &self->code, to_array, &self->registers,
                        to_array, &self->inputs, to_array, &self->outputs, to_array, &self->functions,
                        &slots, &kernels, &PyDict_Type, &constants, &PyTuple_Type, &callbacks, &host)) {
    Py_DECREF(self);
    return NULL;
  }
  self->slots = slots;
  self->constants = Py_NewRef(constants), self->callbacks = Py_NewRef(callbacks), self->host = Py_NewRef(host);
  self->program = (braze_program){self->code.items, self->code.length, calloc(kernels + 1, sizeof(braze_kernel)),
                                  (void **)self->functions.items};
  if (self->program.kernels && !braze_prepare(&self->program)) return (PyObject *)self;
  Py_DECREF(self);
  return PyErr_NoMemory();
}

static int executor_traverse(PyObject *object, visitproc visit, void *arg) {
  Executor *self = (Executor *)object;
  Py_VISIT(Py_TYPE(object));
  Py_VISIT(self->constants);
  Py_VISIT(self->callbacks);
  Py_VISIT(self->host);
  return 0;
}

static void executor_dealloc(PyObject *object) {
  Executor *self = (Executor *)object;
  PyTypeObject *type = Py_TYPE(object);
  PyObject_GC_UnTrack(object);
  braze_forget(&self->program);
  void *owned[] = {self->code.items, self->registers.items, self->inputs.items,
                   self->outputs.items, self->functions.items, self->program.kernels};
  for (size_t k = 0; k < sizeof owned / sizeof *owned; k++) free(owned[k]);
  Py_XDECREF(self->constants);
  Py_XDECREF(self->callbacks);
  Py_XDECREF(self->host);
  braze_drop_spare();
  PyObject_GC_Del(object);
  Py_DECREF(type);
}

static PyObject *bind(PyObject *module, PyObject *args) {
  static const char *wrap = "_Z16THPVariable_WrapRKN2at10TensorBaseE";
  unsigned long long handle;
  if (!PyArg_ParseTuple(args, "KKKKK", &handle, &keys.offset, &keys.lazy, &keys.wrapped, &keys.batched)) return NULL;
  void *torch = (void *)handle;
  const char *missing = braze_bind(torch);
  if (!(*(void **)&python_tensor = dlsym(torch, wrap))) missing = wrap;
  *(void **)&is_profiling = dlsym(torch, "_ZN5torch8profiler4impl15profilerEnabledEv");
  return Py_BuildValue("z", missing);
}

static PyObject *count_graphs(PyObject *module, PyObject *unused) {
  const braze_counts counts = braze_count_graphs();
  return Py_BuildValue("LLL", (long long)counts.recorded, (long long)counts.kept, (long long)counts.replayed);
}

static PyMethodDef executor_methods[] = {
    {"run", executor_run, METH_O, "Run on a list of inputs, which is emptied."}, {0}};
static PyType_Slot executor_slots[] = {
    {Py_tp_new, executor_new}, {Py_tp_dealloc, executor_dealloc},
    {Py_tp_traverse, executor_traverse}, {Py_tp_methods, executor_methods}, {0}};
static PyType_Spec executor_spec = {
    "braze.runtime._native.Executor", sizeof(Executor), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, executor_slots};
static PyMethodDef module_methods[] = {
    {"bind", bind, METH_VARARGS, "Find torch's functions; the name of one that is missing, or None."},
    {"count_graphs", count_graphs, METH_NOARGS, "How many CUDA graphs were recorded, are kept, and were replayed."},
    {0}};
static PyModuleDef module_definition = {PyModuleDef_HEAD_INIT, "braze.runtime._native", NULL, -1, module_methods};

static int add_type(PyObject *module, const char *name, PyType_Spec *spec) {
  PyObject *type = PyType_FromSpec(spec);
  const int failed = !type || PyModule_AddObjectRef(module, name, type);
  Py_XDECREF(type);
  return failed;
}

PyMODINIT_FUNC PyInit__native(void) {
  PyObject *torch = PyImport_ImportModule("torch");
  tensor_type = torch ? (PyTypeObject *)PyObject_GetAttrString(torch, "Tensor") : NULL;
  Py_XDECREF(torch);
  if (!tensor_type) return NULL;
  PyObject *module = PyModule_Create(&module_definition);
  if (module && (add_type(module, "Executor", &executor_spec) || add_type(module, "Overlaps", &braze_overlaps_spec)))
    Py_CLEAR(module);
  return module;
}
