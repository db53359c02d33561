// Looks at a tensor: through PyTorch's stable C functions, or at its fields where `connect` was told their offsets.
#include "native.h"

// Each returns 0 on success.
#define TORCH_FUNCTIONS(X) \
    X(dim, int64_t *) X(sizes, int64_t **) X(strides, int64_t **) X(dtype, int32_t *) X(storage_size, int64_t *) \
    X(storage_offset, int64_t *) X(data_ptr, char **) X(device_index, int32_t *)

// `connect` reads these by name, from `TensorLayout` and `Shortcuts` of _torch_internals, which describe them.
#define LAYOUT_FIELDS(X) \
    X(handle) X(keys) X(storage) X(references) X(counter) X(version) X(host_keys) X(gpu_keys) X(visible_keys)
#define SHORTCUT_FIELDS(X) \
    X(dim) X(sizes) X(strides) X(storage_offset) X(dtype) X(autograd) X(python_object) X(grad) X(data) X(capacity) \
    X(allocation) X(deleter) X(is_guarded) X(inline_dims) X(allocators_deleter) X(undefined) \
    X(sparse_dim) X(sparse_indices) X(sparse_values) X(sparse_keys)

#define AS_FUNCTION(name, result) int32_t (*name)(Handle, result);
#define AS_WORD(name) uint64_t name;
static struct { TORCH_FUNCTIONS(AS_FUNCTION) } torch;
static struct { LAYOUT_FIELDS(AS_WORD) } layout;
static struct { SHORTCUT_FIELDS(AS_WORD) } shortcut;

#define FIELD(type, object, offset) (*(type *)((char *)(object) + (offset)))

enum { TORCH_DTYPES = 64 };

static PyObject *tensor_type, *parameter_type;  // NULL until connected: every tensor is then opaque
static PyObject *grad_getter, *has_function_mode, *release_last;
static int has_shortcuts, emulates_gpu;
static signed char code_of[TORCH_DTYPES];  // by PyTorch's number; -1 where there is none

// Takes over the reference. Returns 0, with an error set, for NULL.
static uint64_t word_of(PyObject *number) {
    uint64_t word = number ? PyLong_AsUnsignedLongLong(number) : 0;
    Py_XDECREF(number);
    return word;
}

static uint64_t word_named(PyObject *owner, const char *name) {
    return PyErr_Occurred() ? 0 : word_of(PyObject_GetAttrString(owner, name));
}

static uintptr_t word_for(PyObject *function, const char *name) {
    return PyErr_Occurred() ? 0 : (uintptr_t)word_of(PyObject_CallFunction(function, "s", name));
}

PyObject *connect_torch(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords) {
    static char *names[] = {"address_of", "number_of_dtype", "layout", "shortcuts", "plain_types", "grad_getter",
                            "has_function_mode", "release_storage", "is_forked", "emulates_gpu", NULL};
    PyObject *address_of, *number_of, *offsets, *shortcuts, *tensor, *parameter, *getter, *has_mode, *release;
    int is_forked;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "$OOOO(OO)OOOpp", names, &address_of, &number_of, &offsets,
                                     &shortcuts, &tensor, &parameter, &getter, &has_mode, &release, &is_forked,
                                     &emulates_gpu))
        return NULL;
#define FIND_FUNCTION(name, result) \
    torch.name = (int32_t(*)(Handle, result))word_for(address_of, "aoti_torch_get_" #name);
#define FIND_DTYPE(name, code, size) code_of[word_for(number_of, #name) % TORCH_DTYPES] = code;
#define READ_LAYOUT(name) layout.name = word_named(offsets, #name);
#define READ_SHORTCUT(name) shortcut.name = word_named(shortcuts, #name);
    memset(code_of, -1, sizeof code_of);
    TORCH_FUNCTIONS(FIND_FUNCTION)
    DTYPES(FIND_DTYPE)
    LAYOUT_FIELDS(READ_LAYOUT)
    if ((has_shortcuts = shortcuts != Py_None)) { SHORTCUT_FIELDS(READ_SHORTCUT) }
    connect_threads((ParallelFor)word_for(address_of, "torch_parallel_for"), is_forked);
    if (PyErr_Occurred()) return has_shortcuts = false, NULL;
    tensor_type = Py_NewRef(tensor);
    parameter_type = Py_NewRef(parameter);
    grad_getter = Py_NewRef(getter);
    has_function_mode = Py_NewRef(has_mode);
    release_last = Py_NewRef(release);
    Py_RETURN_NONE;
}

// Returns NULL for anything but a plain tensor or parameter.
static Handle handle_of(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type == tensor_type || type == parameter_type ? &FIELD(char *, object, layout.handle) : NULL;
}

// Needs the shortcuts. Returns NULL if there is no gradient.
static Handle gradient_within(Handle param) {
    char *autograd = FIELD(char *, *param, shortcut.autograd);
    Handle grad = autograd ? &FIELD(char *, autograd, shortcut.grad) : NULL;
    return grad && (uintptr_t)*grad != shortcut.undefined ? grad : NULL;
}

// Prefetching. After backward() the caches are cold, and reaching a tensor's fields takes three misses in a row.
// Following each link for several tensors at once overlaps them.

static inline void prefetch_fields(Handle handle) {
    char *tensor = *handle;
    PREFETCH(tensor);
    PREFETCH(tensor + CACHE_LINE);
    PREFETCH(tensor + 2 * CACHE_LINE);
    PREFETCH(tensor + layout.keys);
}

static inline void prefetch_storage(Handle handle) {
    uintptr_t storage = FIELD(uintptr_t, *handle, layout.storage);
    PREFETCH((char *)(storage + layout.references));
    PREFETCH((char *)(storage + shortcut.is_guarded));
}

// Follows the next link of the tensors that come after those from `begin` to `end`, of `count` in all.
void prefetch_ahead(PyObject **tensors, Py_ssize_t begin, Py_ssize_t end, size_t count) {
    Handle handle;
    for (size_t at = begin + AHEAD; at != (size_t)end + AHEAD; at++) {
        if (at + 2 * AHEAD < count) PREFETCH(tensors[at + 2 * AHEAD]);
        if (at + AHEAD < count && tensors[at + AHEAD] && (handle = handle_of(tensors[at + AHEAD]))) prefetch_fields(handle);
        if (at < count && tensors[at] && (handle = handle_of(tensors[at]))) prefetch_storage(handle);
    }
}

void prefetch_gradients(PyObject **params, int count) {
    Handle handles[BATCH];
    int plain = 0, found = 0;
    for (int i = 0; i < count; i++) PREFETCH(params[i]);
    for (int i = 0; has_shortcuts && i < count; i++)
        if ((handles[plain] = handle_of(params[i]))) prefetch_fields(handles[plain++]);
    for (int i = 0; i < plain; i++)
        PREFETCH((char *)(FIELD(uintptr_t, *handles[i], shortcut.autograd) + shortcut.grad));
    for (int i = 0; i < plain; i++)
        if ((handles[found] = gradient_within(handles[i]))) prefetch_fields(handles[found++]);
    for (int i = 0; i < found; i++) {  // `prefetch_ahead` reaches only those that have a Python object
        PyObject *object = FIELD(PyObject *, *handles[i], shortcut.python_object);
        if (object) PREFETCH(object);
        else prefetch_storage(handles[i]);
    }
}

// Gradients

// Takes over the reference to `found`. NULL, from an error, is not `expected`.
static bool is(PyObject *found, PyObject *expected) {
    bool is_same = found == expected;
    if (!found) PyErr_Clear();
    Py_XDECREF(found);
    return is_same;
}

// Other code may have put a property of its own on the classes, or be watching through a TorchFunctionMode.
bool has_usual_getter(void) {
    return has_shortcuts && is(PyObject_GetAttr(tensor_type, grad_name), grad_getter) &&
           is(PyObject_GetAttr(parameter_type, grad_name), grad_getter) &&
           is(PyObject_CallNoArgs(has_function_mode), Py_False);
}

// Sets `*grad` to `param.grad`, as a new reference, or to NULL if that is a tensor without a Python object. Making
// one, only to destroy it after the step, would cost more than the rest of a small tensor's step.
int find_gradient(PyObject *param, bool getter_is_usual, PyObject **grad) {
    Handle handle = getter_is_usual ? handle_of(param) : NULL, found = handle ? gradient_within(handle) : NULL;
    PyObject *object = found ? FIELD(PyObject *, *found, shortcut.python_object) : NULL;
    if (found && !object) return *grad = NULL, 0;
    Handle of_object = object ? handle_of(object) : NULL;
    *grad = of_object && *of_object == *found ? Py_NewRef(object) : PyObject_GetAttr(param, grad_name);
    return *grad ? 0 : -1;
}

// Views

typedef struct {
    int32_t dtype;
    int64_t capacity, offset;
} Memory;

static inline bool read_fields(char *tensor, View *view, Memory *memory) {
    if (!has_shortcuts || FIELD(char, view->storage, shortcut.is_guarded)) return false;
    view->dim = FIELD(int64_t, tensor, shortcut.dim);
    view->sizes = &FIELD(int64_t, tensor, shortcut.sizes);
    view->strides = &FIELD(int64_t, tensor, shortcut.strides);
    memory->dtype = FIELD(uint16_t, tensor, shortcut.dtype);
    memory->capacity = FIELD(int64_t, view->storage, shortcut.capacity);
    memory->offset = FIELD(int64_t, tensor, shortcut.storage_offset);
    return (uint64_t)view->dim <= shortcut.inline_dims;
}

static bool ask_for_fields(Handle handle, View *view, Memory *memory) {
    return !(torch.dtype(handle, &memory->dtype) || torch.dim(handle, &view->dim) ||
             torch.sizes(handle, &view->sizes) || torch.strides(handle, &view->strides) ||
             torch.storage_size(handle, &memory->capacity) || torch.storage_offset(handle, &memory->offset));
}

// Returns the reasons that the tensor has by itself. `view` is filled unless it is OPAQUE.
static int look(Handle handle, View *view) {
    uint64_t keys = FIELD(uint64_t, *handle, layout.keys);
    Memory memory;
    if (keys & ~layout.visible_keys || !(view->storage = FIELD(char *, *handle, layout.storage))) return OPAQUE;
    bool was_read = read_fields(*handle, view, &memory);
    if (!was_read && !ask_for_fields(handle, view, &memory)) return OPAQUE;
    view->dtype = 0 <= memory.dtype && memory.dtype < TORCH_DTYPES ? code_of[memory.dtype] : -1;
    if (view->dtype < 0) return OPAQUE;

    int64_t count = 1, last = 0;
    for (int64_t d = 0; d < view->dim; d++) {
        if (view->strides[d] < 0) return OPAQUE;
        count *= view->sizes[d];
        last += (view->sizes[d] - 1) * view->strides[d];
    }
    bool is_direct = !(keys & ~layout.host_keys) || !(keys & ~layout.gpu_keys);
    view->device = HOST;
    if (keys & ~layout.host_keys || emulates_gpu) {
        int32_t index;  // -1 on the CPU
        if (torch.device_index(handle, &index)) return OPAQUE;
        view->device = index + 1 + emulates_gpu;
        if (view->device < 0 || view->device >= MAX_DEVICES) return OPAQUE;
    }
    view->count = count;
    view->bytes = 0;
    view->data = NULL;
    if (count) {
        int size = item_size(view->dtype);
        uintptr_t skipped = memory.offset * size;
        if ((memory.offset + last + 1) * size > memory.capacity) return STORAGE;
        if (was_read) view->data = (char *)(FIELD(uintptr_t, view->storage, shortcut.data) + skipped);
        else if (torch.data_ptr(handle, &view->data)) return OPAQUE;
        if ((uintptr_t)view->data <= skipped) return OPAQUE;  // no memory behind it
        view->bytes = (last + 1) * size;
        view->begins_allocation = was_read && view->device == HOST &&
                                  view->data == FIELD(char *, view->storage, shortcut.allocation) &&
                                  FIELD(uint64_t, view->storage, shortcut.deleter) == shortcut.allocators_deleter;
    }
    return is_direct ? 0 : INDIRECT;
}

// Looks at a tensor, or for NULL at the parameter's gradient.
int inspect(PyObject *tensor, PyObject *param, View *view) {
    Handle handle = tensor ? handle_of(tensor) : handle_now(NULL, param);
    return handle ? look(handle, view) : !tensor || tensor == Py_None ? MISSING : OPAQUE;
}

// Returns whether a tensor, or for NULL the parameter's gradient, is a plain COO tensor of floats on the host, with one
// sparse dimension. Only then is `sparse` filled.
bool inspect_sparse(PyObject *tensor, PyObject *param, Sparse *sparse) {
    Handle handle = !has_shortcuts ? NULL : tensor ? handle_of(tensor) : param ? handle_now(NULL, param) : NULL;
    uint64_t keys = handle ? FIELD(uint64_t, *handle, layout.keys) : 0;
    View *indices = &sparse->indices, *values = &sparse->values;
    if (keys & ~shortcut.sparse_keys || !(keys & ~layout.host_keys) ||
        FIELD(int64_t, *handle, shortcut.sparse_dim) != 1 ||
        FIELD(uint64_t, *handle, shortcut.dim) > shortcut.inline_dims ||
        look(&FIELD(char *, *handle, shortcut.sparse_indices), indices) ||
        look(&FIELD(char *, *handle, shortcut.sparse_values), values))
        return false;
    sparse->table_rows = FIELD(int64_t, *handle, shortcut.sizes);
    return indices->device == HOST && indices->dtype == CODE_int64 && indices->dim == 2 && indices->sizes[0] == 1 &&
           values->device == HOST && values->dtype < FIRST_INTEGER && values->dim && values->sizes[0] == indices->count;
}

// Needs the shortcuts. Returns a tensor's dtype code, or -1 if it has none or its memory cannot be seen.
static int visible_dtype(Handle handle) {
    uint16_t dtype = FIELD(uint16_t, *handle, shortcut.dtype);
    return dtype >= TORCH_DTYPES || FIELD(uint64_t, *handle, layout.keys) & ~layout.visible_keys ? -1 : code_of[dtype];
}

// Returns a number that tells apart all that a specialization may depend on: the dtype, the number of dimensions,
// whether the tensor is tall or wide, whether it is large, and then the blocks that divide its rows. It is -1 for a
// tensor that only Python can describe. It leaves the storage alone, which has not been prefetched yet.
int class_of(PyObject *param) {
    Handle handle = has_shortcuts ? handle_of(param) : NULL;
    int dtype = handle ? visible_dtype(handle) : -1;
    uint64_t dim = dtype < 0 ? 0 : FIELD(uint64_t, *handle, shortcut.dim), count = 1;
    if (dtype < 0 || dtype >= FIRST_INTEGER || dim > shortcut.inline_dims || dim >= DIM_CLASSES) return -1;
    // Some state is as wide as the gradient, so a 16-bit parameter's class holds only beside a gradient of its dtype.
    if (item_size(dtype) == 2 && (!gradient_within(handle) || visible_dtype(gradient_within(handle)) != dtype)) return -1;
    for (uint64_t d = 0; d < dim; d++) count *= (&FIELD(int64_t, *handle, shortcut.sizes))[d];
    int size_class = count >= LARGE_TENSOR;
    uint64_t stride = FIELD(uint64_t, *handle, shortcut.strides);
    if (size_class && stride * FIELD(uint64_t, *handle, shortcut.sizes) == count)
        for (int block = LEAST_BLOCK; block <= CODE_BLOCK && !(stride & (block - 1)); block *= 2) size_class++;
    const int64_t *end = &FIELD(int64_t, *handle, shortcut.sizes) + dim;
    int aspect = dim < 2 ? 0 : (end[-2] > end[-1]) + 2 * (end[-2] < end[-1]);
    return ((size_class * ASPECTS + aspect) * DIM_CLASSES + (int)dim) * FIRST_INTEGER + dtype;
}

// Returns a tensor's handle, or for NULL that of the parameter's gradient, which is NULL if that is gone.
Handle handle_now(PyObject *tensor, PyObject *param) {
    Handle handle = &FIELD(char *, tensor ? tensor : param, layout.handle);
    return tensor ? handle : gradient_within(handle);
}

// Counts a write to each of up to BATCH tensors. Each loop follows one link, so that its cache misses overlap.
void bump_versions(Handle *handles, int count) {
    char *links[BATCH];
    for (int i = 0; i < count; i++) links[i] = *handles[i];
    for (int i = 0; i < count; i++) links[i] = FIELD(char *, links[i], layout.counter);  // an inference tensor has none
    for (int i = 0; i < count; i++)
        if (links[i]) ++FIELD(volatile uint32_t, links[i], layout.version);  // a race may lose a count, not the change
}

// Storages. Holding a tensor does not hold its memory: another thread may assign to its `.data`. A storage's word of
// references has the strong count in its low half. Its high half is 1, unless there are weak or Python references.

void hold_storage(char *storage) { FETCH_ADD(&FIELD(int64_t, storage, layout.references), 1); }

static void release_storage(char *storage) {
    volatile int64_t *references = &FIELD(int64_t, storage, layout.references);
    for (int64_t word; (uint32_t)(word = *references) > 2 || word == ((int64_t)1 << 32 | 2);)
        if (SWAP_IF(references, word, word - 1)) return;
    // PyTorch may have something to destroy.
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *result = PyObject_CallFunction(release_last, "K", (unsigned long long)(uintptr_t)storage);
    if (!result) PyErr_WriteUnraisable(release_last);
    Py_XDECREF(result);
    PyErr_Restore(type, value, traceback);
}

// Those that are NULL were not held.
void release_storages(char **storages, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        if (i + BATCH < count) PREFETCH((char *)((uintptr_t)storages[i + BATCH] + layout.references));
        if (storages[i]) release_storage(storages[i]);
    }
}
