// Looks at tensors and borrows threads through PyTorch's stable C functions, which `connect` hands over.
#include "host.h"

enum { DTYPES = 64 };
enum { GRAIN = 32768 };  // elements that make a second thread worth waking, as in PyTorch

// In the order of `_FUNCTIONS` in __init__.py. Each returns 0 on success.
static struct {
    int32_t (*dim)(void *, int64_t *);
    int32_t (*sizes)(void *, int64_t **);
    int32_t (*strides)(void *, int64_t **);
    int32_t (*dtype)(void *, int32_t *);
    int32_t (*storage_size)(void *, int64_t *);
    int32_t (*storage_offset)(void *, int64_t *);
    int32_t (*data)(void *, char **);
    int32_t (*device_index)(void *, int32_t *);
    int32_t (*parallel_for)(int64_t, int64_t, int64_t, Task, void *);
} torch;

static PyObject *tensor_type, *parameter_type;  // NULL until connected: every tensor is then opaque
static Py_ssize_t handle_offset, keys_offset, counter_offset, version_offset;
static unsigned long long host_keys, gpu_keys, visible_keys;
static int doubts_threads, emulates_gpu;
static signed char format_of[DTYPES];  // -1 where there is none

PyObject *connect_torch(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *functions, *formats, *tensor, *parameter;
    if (!PyArg_ParseTuple(args, "SS(OO)(nnnnKKK)pp", &functions, &formats, &tensor, &parameter, &handle_offset,
                          &keys_offset, &counter_offset, &version_offset, &host_keys,
                          &gpu_keys, &visible_keys, &doubts_threads, &emulates_gpu))
        return NULL;
    if (PyBytes_Size(functions) != sizeof torch || PyBytes_Size(formats) != sizeof format_of)
        return PyErr_Format(PyExc_ImportError, "fusestep's C extension is out of date: install it again");
    memcpy(&torch, PyBytes_AsString(functions), sizeof torch);
    memcpy(format_of, PyBytes_AsString(formats), sizeof format_of);
    tensor_type = Py_NewRef(tensor);
    parameter_type = Py_NewRef(parameter);
    Py_RETURN_NONE;
}

static char *implementation_of(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type == tensor_type || type == parameter_type ? *(char **)((char *)object + handle_offset) : NULL;
}

// After backward() the caches are cold, and reaching a tensor's fields takes three misses in a row. Following each
// link for a block of tensors at once overlaps them. Any address may be prefetched, so a wrong guess is harmless.
void prefetch_block(PyObject *list, Py_ssize_t start) {
    enum { LINE = 64, LINES = 3, STORAGE_WORD = 2, AUTOGRAD_WORD = 3 };
    PyObject *objects[PREFETCH_BLOCK];
    char *implementations[PREFETCH_BLOCK];
    Py_ssize_t count = PyList_Size(list) - start, found = 0;
    if (count < PREFETCH_BLOCK / 4) return;  // too few to repay the extra passes
    if (count > PREFETCH_BLOCK) count = PREFETCH_BLOCK;
    for (Py_ssize_t i = 0; i < count; i++) PREFETCH(objects[i] = PyList_GetItem(list, start + i));
    for (Py_ssize_t i = 0; i < count; i++) {
        char *implementation = implementation_of(objects[i]);
        if (!implementation) continue;
        for (int line = 0; line < LINES; line++) PREFETCH(implementation + line * LINE);
        implementations[found++] = implementation;
    }
    for (Py_ssize_t i = 0; i < found; i++) {
        PREFETCH(((char **)implementations[i])[STORAGE_WORD]);
        PREFETCH(((char **)implementations[i])[AUTOGRAD_WORD]);
    }
}

// Returns the obstacles that the tensor has by itself. `view` is filled unless it is MISSING or OPAQUE.
static inline int look(PyObject *tensor, View *view, bool wants_indices) {
    if (tensor == Py_None) return MISSING;
    char *implementation = implementation_of(tensor);
    if (!implementation) return OPAQUE;
    void *handle = (char *)tensor + handle_offset;
    uint64_t keys = *(uint64_t *)(implementation + keys_offset);
    if (keys & ~visible_keys) return OPAQUE;

    int32_t dtype;
    int64_t capacity, offset;
    if (torch.dtype(handle, &dtype) || dtype < 0 || dtype >= DTYPES || format_of[dtype] < 0 ||
        (format_of[dtype] == INDEX) != wants_indices ||
        torch.dim(handle, &view->dim) || torch.sizes(handle, &view->sizes) ||
        torch.strides(handle, &view->strides) || torch.storage_size(handle, &capacity) ||
        torch.storage_offset(handle, &offset))
        return OPAQUE;

    int64_t count = 1, last = 0;
    for (int64_t d = 0; d < view->dim; d++) {
        if (view->strides[d] < 0) return OPAQUE;
        count *= view->sizes[d];
        last += (view->sizes[d] - 1) * view->strides[d];
    }
    bool is_direct = !(keys & ~host_keys) || !(keys & ~gpu_keys);
    view->device = HOST;
    if (keys & ~host_keys || emulates_gpu) {
        int32_t index;  // -1 on the CPU
        if (torch.device_index(handle, &index)) return OPAQUE;
        view->device = index + 1 + emulates_gpu;
        if (view->device < 0 || view->device >= MAX_DEVICES) return OPAQUE;
    }
    char *counter = *(char **)(implementation + counter_offset);
    view->version = counter ? (uint32_t *)(counter + version_offset) : NULL;
    view->format = format_of[dtype];
    view->count = count;
    view->bytes = 0;
    view->data = NULL;
    if (count) {
        int size = item_size(view->format);
        if ((offset + last + 1) * size > capacity) return STORAGE;
        if (torch.data(handle, &view->data)) return OPAQUE;
        if ((uintptr_t)view->data <= (uintptr_t)(offset * size)) return OPAQUE;  // no memory behind it
        view->bytes = (last + 1) * size;
    }
    return is_direct ? 0 : INDIRECT;
}

int inspect(PyObject *tensor, View *view) { return look(tensor, view, false); }

int inspect_indices(PyObject *tensor, View *view) {
    int obstacles = look(tensor, view, true);
    return obstacles ? obstacles : view->device == HOST ? 0 : INDIRECT;
}

// Whether the elements fill their span, in any order of dimensions.
bool is_dense(const View *view) {
    int64_t covered = 1;
    while (covered < view->count) {
        int64_t d = view->dim - 1;
        while (d >= 0 && (view->strides[d] != covered || view->sizes[d] == 1)) d--;
        if (d < 0) return false;
        covered *= view->sizes[d];
    }
    return true;
}

// The obstacles to walking two tensors' memory side by side.
int compare(const View *view, const View *first) {
    if (view->dim != first->dim || (view->format ^ first->format) & COMPLEX) return MISMATCH;
    int obstacles = 0;
    for (int64_t d = 0; d < view->dim; d++) {
        if (view->sizes[d] != first->sizes[d]) return MISMATCH;
        if (view->strides[d] != first->strides[d] && view->sizes[d] != 1 && view->count) obstacles = LAYOUT;
    }
    return obstacles;
}

// Runs `task` over [0, total) on PyTorch's threads, without the GIL if it is long. Returns -1 on an error.
// Only `elements` repay a second thread, not the number of rows. `largest` is the size of the largest tensor, by
// which PyTorch itself would decide to use threads.
int parallel_for(int64_t total, int64_t elements, int64_t largest, Task task, void *context) {
    int64_t grain = doubts_threads && largest <= GRAIN ? total : GRAIN;
    if (elements <= GRAIN) {
        task(0, total, context);
        return 0;
    }
    int failed;
    Py_BEGIN_ALLOW_THREADS
    failed = torch.parallel_for(0, total, grain, task, context);
    Py_END_ALLOW_THREADS
    if (failed) PyErr_SetString(PyExc_RuntimeError, "PyTorch could not run a kernel on its threads");
    return failed ? -1 : 0;
}
