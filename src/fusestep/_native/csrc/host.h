// Per-tensor bookkeeping that is too slow in Python. No rule's arithmetic lives here.
#pragma once
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __GNUC__
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define PREFETCH(address) (void)(address)
#endif

// Why a kernel cannot take a row. Mirrored by `Obstacle` in __init__.py.
enum {
    MISSING = 1,    // None in place of a tensor
    OPAQUE = 2,     // memory that cannot be seen: a subclass, a sparse or meta tensor, an unknown dtype
    INDIRECT = 4,   // memory that is lazily negated or conjugated, or on a GPU where no kernel is to run
    MISMATCH = 8,   // shapes that differ, real beside complex, a scalar that is not one float
    LAYOUT = 16,    // gaps or repeats, or elements in another order than the first column's
    STORAGE = 32,   // storage that is freed or too small
    OVERLAP = 64,   // memory shared with another tensor, and one of them is written
    DEVICE = 128,   // tensors on several devices
};

// A device is HOST, or one more than a GPU's index.
enum { HOST = 0, MAX_DEVICES = 64 };

// A format is a key of `FORMATS` in __init__.py. No column is an INDEX, and only those that a graph names are INT16.
enum { FLOAT32, FLOAT64, FLOAT16, BFLOAT16, COMPLEX = 4, INDEX = 8, INT16 = 9, FORMAT_BITS = 4, MAX_COLUMNS = 16 };
enum { MAX_NUMBERS = 64 };

// Tensors are prefetched a block at a time, unless too few are left to repay the extra passes.
enum { CACHE_LINE = 64, BLOCK = 32, FEWEST_PREFETCHED = 8 };

// A tensor as it is now. Running any Python code may invalidate `sizes` and `strides`.
typedef struct {
    char *data;
    uint32_t *version;  // autograd's count of writes; NULL for an inference tensor
    int64_t dim, *sizes, *strides;
    int64_t count;  // elements
    int64_t bytes;  // from the first element to the end of the last
    int format, device;
    bool begins_block;  // of the CPU allocator's; set only if there are bytes
} View;

// One tensor from each column of a batch: a parameter, its gradient and its state, say.
typedef struct {
    char **data;       // a pointer for each column, and then one to each column's version
    PyObject *numbers;  // borrowed from the batch
    uint64_t formats;  // FORMAT_BITS for each column
    int64_t count;     // real numbers in each per-element column
    Py_ssize_t index;  // within the batch
    int batch, obstacles, device;
} Row;

typedef struct {
    PyObject *graph, *numbers, *columns, *row_numbers;  // borrowed from the table's list of batches
    Py_ssize_t length;
    int width, elements;     // the first `elements` columns are per element, the others are scalars
    long written, integers;  // a bit for each column
    bool wants_kernel;
} Batch;

typedef struct {
    PyObject *picks;   // borrowed, while the table is made
    int64_t *offsets;  // in bytes, for each slice and column; NULL where a table runs on whole tensors
    int64_t count;
    int columns;
} Slices;

typedef struct {
    PyObject_HEAD
    PyObject *batch_list, *leftovers;
    Batch *batches;
    Row *rows, *gpu_rows;  // only those that a kernel takes: on the host, and elsewhere
    char **pointers;
    Slices slices;
    Py_ssize_t row_count, gpu_count, kernel_rows;
    unsigned long long devices;  // a bit for each device of those rows
    int formats[MAX_COLUMNS];    // for each column, a bit for each of their formats
    char is_all_on_host;
    int elements;                // the columns that are per element in every batch
} Table;

// The memory of one tensor.
typedef struct {
    uintptr_t begin, end;
    uint32_t row;
    bool written, begins_block;
} Span;

static inline int format_at(const Row *row, int column) {
    return row->formats >> FORMAT_BITS * column & ((1 << FORMAT_BITS) - 1);
}

static inline uint64_t element_formats(const Row *row, const Batch *batch) {
    return row->formats & UINT64_MAX >> (64 - FORMAT_BITS * batch->elements);
}

static inline int item_size(int format) {
    static const int sizes[] = {4, 8, 2, 2, 8, 16, 4, 4, 8, 2};
    return sizes[format];
}

// A hash, whose high bits are the good ones.
static inline uint64_t scrambled(uint64_t value) { return value * 0x9E3779B97F4A7C15u; }

// Borrows a list's items from `start` on, a block at most. Returns how many.
static inline int read_block(PyObject *list, Py_ssize_t start, PyObject **items) {
    Py_ssize_t left = PyList_Size(list) - start;
    int count = left < BLOCK ? (int)left : BLOCK;
    for (int i = 0; i < count; i++) items[i] = PyList_GetItem(list, start + i);
    return count;
}

// An uninitialised array, or NULL with MemoryError set.
static inline void *allocate(size_t count, size_t size) {
    void *memory = malloc(count * size + 1);
    return memory ? memory : PyErr_NoMemory();
}

// tensor.c
PyObject *connect_torch(PyObject *module, PyObject *args);
void prefetch_views(PyObject **tensors, int count);
void prefetch_gradients(PyObject **params, int count);
bool has_usual_getter(void);
PyObject *gradient_of(PyObject *param, bool getter_is_usual);
int inspect(PyObject *tensor, View *view);
int inspect_indices(PyObject *tensor, View *view);

// threads.c
typedef void (*Task)(int64_t begin, int64_t end, void *context);
typedef int32_t (*ParallelFor)(int64_t begin, int64_t end, int64_t grain, Task task, void *context);
void connect_threads(ParallelFor function, bool doubts);
int parallel_for(int64_t total, int64_t elements, int64_t largest, Task task, void *context);
int parallel_in_pieces(int64_t total, int64_t largest, Task task, void *context);

// gather.c
typedef struct {
    PyObject *state;    // borrowed
    Py_ssize_t cursor;  // where in it the next parameter is likely to be
    bool getter_is_usual;
} Walk;
PyObject *new_columns(PyObject *keys);
int add_rows(PyObject *columns, PyObject *params, PyObject *keys, Walk *walk);
PyObject *gather(PyObject *module, PyObject *args);

// groups.c
PyObject *gather_groups(PyObject *module, PyObject *const *args, Py_ssize_t count);

// overlap.c
int mark_overlaps(Span *spans, size_t count, Row *rows);

// slices.c
typedef void (*ElementStage)(char **data, const double *scalars, int64_t begin, int64_t end);
int read_picks(Slices *slices, PyObject *picks, const Batch *batch);
int narrow_to_slice(Slices *slices, int column, View *view);
void run_slices(const Slices *slices, const Row *row, ElementStage kernel, const double *scalars, int64_t begin,
                int64_t end, int64_t total);

// table.c
extern PyType_Spec table_spec;
int check_column(const Table *table, long column);
void bump_versions(const Table *table, const Row *rows, Py_ssize_t count, int device);

// launch.c
PyObject *table_map(PyObject *self, PyObject *args);
PyObject *table_reduce(PyObject *self, PyObject *args);

// pack.c
PyObject *table_pack(PyObject *self, PyObject *args);
PyObject *table_pack_column(PyObject *self, PyObject *args);

// module.c
extern PyObject *grad_name, *params_name, *elements_name, *written_name, *integers_name, *float_zero, *float_one;
