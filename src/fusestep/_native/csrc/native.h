// Per-tensor bookkeeping that is too slow in Python. No rule's arithmetic lives here. _C.pyi documents the interface.
#pragma once
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "shared.h"

#ifdef __GNUC__
// GCC would drop each call to a function that does nothing but prefetch.
#define PREFETCH(address) do { __builtin_prefetch(address); __asm__ volatile(""); } while (0)
#define FETCH_ADD(address, value) __atomic_fetch_add(address, value, __ATOMIC_RELAXED)
#define SWAP_IF(address, old, new) __sync_bool_compare_and_swap(address, old, new)
#else
#include <intrin.h>
#define PREFETCH(address) (void)(address)
#define FETCH_ADD(address, value) _InterlockedExchangeAdd64(address, value)
#define SWAP_IF(address, old, new) (_InterlockedCompareExchange64(address, new, old) == (old))
#endif

// A device is HOST, or one more than a GPU's index.
enum { HOST = 0, MAX_DEVICES = 64 };

// Tensors are prefetched a batch at a time, unless too few are left to repay the extra passes.
// While they are checked, each link to their fields is followed AHEAD tensors before the next.
enum { BATCH = 32, FEWEST_PREFETCHED = 3, AHEAD = 8 };

// A pointer to one of PyTorch's C++ tensors, as its stable C functions take it.
typedef char **Handle;

// A tensor as it is now. Running any Python code may invalidate `sizes` and `strides`.
typedef struct {
    char *data;
    char *storage;  // PyTorch's object, which owns the data
    int64_t dim, *sizes, *strides;
    int64_t count;  // elements
    int64_t bytes;  // from the first element to the end of the last
    int dtype, device;
    bool begins_allocation;  // of the CPU allocator's; set only if there are bytes
} View;

// A COO tensor with one sparse dimension.
typedef struct {
    View indices, values;
    int64_t table_rows;  // the size of that dimension
} Sparse;

typedef struct Rows Rows;  // those that a sparse gradient stores: see rows.c

// A graph's operands, in the form that C reads.
typedef struct {
    PyObject_HEAD
    PyObject *graph, *specialization, *error;
    PyObject *sources[MAX_OPERANDS];   // in the optimizer's state, as _C.pyi says; NULL for the other operands
    signed char dtypes[MAX_OPERANDS];  // the code that an operand must have, or -1 for any floating-point one
    uint32_t per_element, written;     // a bit for each operand
    uint32_t sparse;                   // and for each that may be sparse: the graph then runs on the stored rows
    uint32_t per_block;                // those of `per_element` whose values each serve a block of elements,
    uint32_t block_size;               // which are so many
    uint32_t reduced[MAX_OPERANDS];    // for state of rows or columns, a bit for each dimension that it lacks
    bool needs_schedule, calls_on_matrices;  // with the latter, it is checked here but run by other plans
    int count, gradient;               // `gradient` is the operand that norms measure
    int total_count;                   // of sums over all entries
} Signature;

// One parameter with its gradient and state, or one tensor from each list of an operation.
typedef struct {
    Signature *signature;
    PyObject *param, *scalars;
    Py_ssize_t first;  // its first operand, in the plan's arrays
    Py_ssize_t group;
    int64_t count;     // real numbers in each operand that has a value for each element
    short path, reasons, device;
    bool is_taken;           // by kernels; or else it is flagged
    bool is_measured;        // by a norm's kernel
    bool is_refused;         // whether its GPU kernel has failed its check
    short gradient_reasons;  // why a norm's kernel cannot read the gradient
    Rows *rows;              // NULL unless the gradient is sparse; rows.c then sets `count` for each job
} Entry;

// The entries that kernels take.
typedef struct {
    Entry **entries;  // the host's first
    Py_ssize_t count, host_count;
    unsigned long long devices;  // a bit for each
} Selection;

typedef struct {
    PyObject_HEAD
    Entry *entries;
    Py_ssize_t size, capacity, operand_count, operand_capacity;
    // For each operand:
    PyObject **objects;  // NULL for a gradient that has no Python object yet, and may never need one
    char **data, **storages;
    unsigned char *dtypes;

    Selection mapped, scheduled, measured;  // for one kernel, for a schedule of several, and for a norm
    unsigned long long devices;          // of the first two
    int64_t (*shapes)[1 + 2 * MAX_DIMS];  // for each scheduled entry: its number of dimensions, sizes and strides
    Py_ssize_t flagged_count, matrix_count;
    PyObject *flagged;   // the list, once it has been asked for
    PyObject *totals;    // for Python's stages to hand on
    Rows *rows;          // a list, of the entries that have any
    unsigned long long allowed_devices;
    int gradient_dtypes;  // a bit for each code among the measured entries
    char writes_gradients, is_on_host, has_written, is_half_done;
} Plan;

// The memory of one tensor.
typedef struct {
    uintptr_t begin, end;
    uint32_t entry;
    bool written, begins_allocation;
} Span;

static inline int item_size(int dtype) {
#define AS_SIZE(name, code, size) [code] = size,
    static const int sizes[] = {DTYPES(AS_SIZE)};
    return sizes[dtype];
}

static inline uint32_t written_by(const Plan *plan, const Entry *entry) {
    return entry->signature->written | (uint32_t)plan->writes_gradients << entry->signature->gradient;
}

// A hash, whose high bits are the good ones.
static inline uint64_t scrambled(uint64_t value) { return value * 0x9E3779B97F4A7C15u; }

// Returns an uninitialised array, or NULL with MemoryError set.
static inline void *allocate(size_t count, size_t size) {
    void *memory = malloc(count * size + 1);
    return memory ? memory : PyErr_NoMemory();
}

// tensor.c
PyObject *connect_torch(PyObject *module, PyObject *args, PyObject *keywords);
void prefetch_ahead(PyObject **tensors, Py_ssize_t begin, Py_ssize_t end, size_t count);
void prefetch_gradients(PyObject **params, int count);
bool has_usual_getter(void);
int find_gradient(PyObject *param, bool getter_is_usual, PyObject **grad);
int class_of(PyObject *param);
int inspect(PyObject *tensor, PyObject *param, View *view);
bool inspect_sparse(PyObject *tensor, PyObject *param, Sparse *sparse);
Handle handle_now(PyObject *tensor, PyObject *param);
void bump_versions(Handle *handles, int count);
void release_storages(char **storages, Py_ssize_t count);
void hold_storage(char *storage);
enum { ASPECTS = 3, DIM_CLASSES = 6, TENSOR_CLASSES = 8 * ASPECTS * DIM_CLASSES * FIRST_INTEGER };

// threads.c
typedef void (*Task)(int64_t begin, int64_t end, void *context);
typedef int32_t (*ParallelFor)(int64_t begin, int64_t end, int64_t grain, Task task, void *context);
void connect_threads(ParallelFor function, bool is_forked);
int parallel_for(int64_t total, int64_t elements, int64_t largest, Task task, void *context);
int parallel_in_pieces(int64_t total, int64_t largest, Task task, void *context);

// signature.c
extern PyType_Spec signature_spec;

// groups.c
typedef struct {
    PyObject *scalars, *kind;  // owned
    PyObject *select, *signatures;  // borrowed from `kind`
    uint64_t signs;
    int path;
} Group;
extern PyType_Spec reader_spec;
int read_group(PyObject *reader, PyObject *options, Py_ssize_t index, Group *group);
Signature *signature_for(const Group *group, PyObject *param);

// collect.c
PyObject *plan_groups(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *plan_gradients(PyObject *module, PyObject *args);
PyObject *plan_lists(PyObject *module, PyObject *args);
PyObject *plan_kinds(PyObject *module, PyObject *args);
PyObject *fingerprint(PyObject *module, PyObject *args);
PyObject *free_gradients(PyObject *module, PyObject *params);

// plan.c
extern PyType_Spec plan_spec;
extern PyStructSequence_Desc entry_description;
Plan *new_plan(unsigned long long allowed_devices);
PyObject **add_entry(Plan *plan, Signature *signature, PyObject *param, PyObject *scalars, Py_ssize_t group, int path);
void mark_written(Plan *plan, const Selection *selection, int device);

// check.c
bool is_dense(const View *view);
int compare(const View *view, const View *first);
int check_plan(Plan *plan);
void forget_checks(Plan *plan);

// overlap.c
int mark_overlaps(Span *spans, size_t count, Entry *entries);

// rows.c
typedef void (*ElementLoop)(char **data, const double *uniforms, int64_t begin, int64_t end, int64_t first_index);
Span *check_rows(Plan *plan, Entry *entry, Span *spans, Span *end);
int64_t width_of(const Rows *rows);
int group_rows(Plan *plan, bool for_a_step);
int sum_rows(Plan *plan);
void run_rows(const Plan *plan, const Entry *entry, ElementLoop kernel, const double *uniforms, int64_t begin,
              int64_t end);
void forget_rows(Plan *plan);

// sweeps.c
PyObject *plan_scheduled(PyObject *self, PyObject *args);
PyObject *plan_scheduled_graphs(PyObject *self, PyObject *nothing);
PyObject *host_schedules(Plan *plan, PyObject *source);
int run_sweeps(Plan *plan, PyObject *stage, PyObject *schedules, PyObject *shared, double *totals);

// launch.c
typedef void (*Prologue)(const double *scalars, const double *state, double *results);
int read_scalars(PyObject *tuple, double *scalars, Py_ssize_t room);
double load_scalar(const Plan *plan, Py_ssize_t operand);
void store_scalar(const Plan *plan, Py_ssize_t operand, double wide);
int run_map(Plan *plan, PyObject *kernel_for, PyObject *passes, PyObject *shared);
PyObject *host_norm(Plan *plan, PyObject *kernel_for, double order);

// program.c
PyObject *plan_run(PyObject *self, PyObject *const *args, Py_ssize_t count);

// pack.c
PyObject *plan_pack(PyObject *self, PyObject *args);
PyObject *plan_pack_gradients(PyObject *self, PyObject *args);

// modules.c
PyObject *module_tensors(PyObject *module, PyObject *args);
PyObject *dicts_hold(PyObject *module, PyObject *args);

// module.c
extern PyObject *grad_name, *params_name, *float_zero, *float_one, *paths[PATH_COUNT];
extern PyTypeObject *plan_type, *entry_type, *signature_type, *reader_type;
