// Looks at a tensor: through PyTorch's stable C functions, or at its fields where `connect` was told their places.
#include "host.h"

enum { DTYPES = 64 };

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
    ParallelFor parallel_for;
} torch;

// `TensorLayout` and `Shortcuts`, of _torch_internals.
static struct {
    uint64_t handle, keys, counter, version, host_keys, gpu_keys, visible_keys;
} layout;
static struct {
    uint64_t dim, sizes, strides, storage_offset, dtype, storage, autograd, python_object, grad;
    uint64_t data, capacity, block, deleter, is_guarded, inline_dims, allocators_deleter;
} shortcut;

#define FIELD(type, object, offset) (*(type *)((char *)(object) + (offset)))

static PyObject *tensor_type, *parameter_type;  // NULL until connected: every tensor is then opaque
static PyObject *grad_getter, *has_function_mode;
static int has_shortcuts, emulates_gpu;
static signed char format_of[DTYPES];  // -1 where there is none

static bool unpack(PyObject *bytes, void *target, Py_ssize_t size) {
    return PyBytes_Size(bytes) == size && memcpy(target, PyBytes_AsString(bytes), size);
}

PyObject *connect_torch(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *functions, *formats, *tensor, *parameter, *getter, *has_mode, *places, *shortcuts;
    int doubts_threads;
    if (!PyArg_ParseTuple(args, "SS(OO)(OO)SSpp", &functions, &formats, &tensor, &parameter, &getter, &has_mode,
                          &places, &shortcuts, &doubts_threads, &emulates_gpu))
        return NULL;
    has_shortcuts = PyBytes_Size(shortcuts) > 0;
    if (!unpack(functions, &torch, sizeof torch) || !unpack(formats, format_of, sizeof format_of) ||
        !unpack(places, &layout, sizeof layout) || (has_shortcuts && !unpack(shortcuts, &shortcut, sizeof shortcut)))
        return PyErr_Format(PyExc_ImportError, "fusestep's C extension is out of date: install it again");
    connect_threads(torch.parallel_for, doubts_threads);
    tensor_type = Py_NewRef(tensor);
    parameter_type = Py_NewRef(parameter);
    grad_getter = Py_NewRef(getter);
    has_function_mode = Py_NewRef(has_mode);
    Py_RETURN_NONE;
}

static char *implementation_of(PyObject *object) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    return type == tensor_type || type == parameter_type ? FIELD(char *, object, layout.handle) : NULL;
}

// After backward() the caches are cold, and reaching a tensor's fields takes three misses in a row. Following each
// link for a block of tensors at once overlaps them.
static int prefetch_implementations(PyObject **objects, int count, int lines, char **implementations) {
    int found = 0;
    for (int i = 0; i < count; i++) PREFETCH(objects[i]);
    for (int i = 0; i < count; i++) {
        if (!(implementations[found] = implementation_of(objects[i]))) continue;
        for (int line = 0; line < lines; line++) PREFETCH(implementations[found] + line * CACHE_LINE);
        found++;
    }
    return has_shortcuts ? found : 0;
}

void prefetch_views(PyObject **tensors, int count) {
    char *implementations[BLOCK];
    count = prefetch_implementations(tensors, count, 4, implementations);
    for (int i = 0; i < count; i++) {
        uintptr_t storage = FIELD(uintptr_t, implementations[i], shortcut.storage);
        PREFETCH((char *)(storage + shortcut.data));
        PREFETCH((char *)(storage + shortcut.is_guarded));
    }
}

static char *gradient_within(char *implementation) {
    char *autograd = FIELD(char *, implementation, shortcut.autograd);
    return autograd ? FIELD(char *, autograd, shortcut.grad) : NULL;
}

void prefetch_gradients(PyObject **params, int count) {
    char *implementations[BLOCK];
    count = prefetch_implementations(params, count, 2, implementations);
    for (int i = 0; i < count; i++)
        PREFETCH((char *)(FIELD(uintptr_t, implementations[i], shortcut.autograd) + shortcut.grad));
    for (int i = 0; i < count; i++)
        if ((implementations[i] = gradient_within(implementations[i])))
            PREFETCH(implementations[i] + shortcut.python_object);
    for (int i = 0; i < count; i++)
        if (implementations[i]) PREFETCH(FIELD(char *, implementations[i], shortcut.python_object));
}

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

// `param.grad`. A gradient that Python has not seen yet has no object, and only the getter can make one.
PyObject *gradient_of(PyObject *param, bool getter_is_usual) {
    char *implementation = getter_is_usual ? implementation_of(param) : NULL;
    char *grad = implementation ? gradient_within(implementation) : NULL;
    PyObject *object = grad ? FIELD(PyObject *, grad, shortcut.python_object) : NULL;
    return object && implementation_of(object) == grad ? Py_NewRef(object) : PyObject_GetAttr(param, grad_name);
}

typedef struct {
    int32_t dtype;
    int64_t capacity, offset;
    char *storage;  // NULL if PyTorch must be asked for the data
} Memory;

static inline bool read_fields(char *implementation, View *view, Memory *memory) {
    char *storage = has_shortcuts ? FIELD(char *, implementation, shortcut.storage) : NULL;
    if (!storage || FIELD(char, storage, shortcut.is_guarded)) return false;
    view->dim = FIELD(int64_t, implementation, shortcut.dim);
    view->sizes = &FIELD(int64_t, implementation, shortcut.sizes);
    view->strides = &FIELD(int64_t, implementation, shortcut.strides);
    memory->dtype = FIELD(uint16_t, implementation, shortcut.dtype);
    memory->capacity = FIELD(int64_t, storage, shortcut.capacity);
    memory->offset = FIELD(int64_t, implementation, shortcut.storage_offset);
    memory->storage = storage;
    return (uint64_t)view->dim <= shortcut.inline_dims;
}

static bool ask_for_fields(void *handle, View *view, Memory *memory) {
    memory->storage = NULL;
    return !(torch.dtype(handle, &memory->dtype) || torch.dim(handle, &view->dim) ||
             torch.sizes(handle, &view->sizes) || torch.strides(handle, &view->strides) ||
             torch.storage_size(handle, &memory->capacity) || torch.storage_offset(handle, &memory->offset));
}

// Returns the obstacles that the tensor has by itself. `view` is filled unless it is MISSING or OPAQUE.
static inline int look(PyObject *tensor, View *view, bool wants_indices) {
    if (tensor == Py_None) return MISSING;
    char *implementation = implementation_of(tensor);
    if (!implementation) return OPAQUE;
    void *handle = (char *)tensor + layout.handle;
    uint64_t keys = FIELD(uint64_t, implementation, layout.keys);
    Memory memory;
    if (keys & ~layout.visible_keys ||
        !(read_fields(implementation, view, &memory) || ask_for_fields(handle, view, &memory)))
        return OPAQUE;
    int format = 0 <= memory.dtype && memory.dtype < DTYPES ? format_of[memory.dtype] : -1;
    if (format < 0 || (format == INDEX) != wants_indices) return OPAQUE;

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
    char *counter = FIELD(char *, implementation, layout.counter);
    view->version = counter ? &FIELD(uint32_t, counter, layout.version) : NULL;
    view->format = format;
    view->count = count;
    view->bytes = 0;
    view->data = NULL;
    if (count) {
        int size = item_size(format);
        uintptr_t skipped = memory.offset * size;
        if ((memory.offset + last + 1) * size > memory.capacity) return STORAGE;
        if (memory.storage) view->data = (char *)(FIELD(uintptr_t, memory.storage, shortcut.data) + skipped);
        else if (torch.data(handle, &view->data)) return OPAQUE;
        if ((uintptr_t)view->data <= skipped) return OPAQUE;  // no memory behind it
        view->bytes = (last + 1) * size;
        view->begins_block = memory.storage && view->device == HOST &&
                             view->data == FIELD(char *, memory.storage, shortcut.block) &&
                             FIELD(uint64_t, memory.storage, shortcut.deleter) == shortcut.allocators_deleter;
    }
    return is_direct ? 0 : INDIRECT;
}

int inspect(PyObject *tensor, View *view) { return look(tensor, view, false); }

int inspect_indices(PyObject *tensor, View *view) {
    int obstacles = look(tensor, view, true);
    return obstacles ? obstacles : view->device == HOST ? 0 : INDIRECT;
}
