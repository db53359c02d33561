// Lists a model's tensors. PyTorch's generators take microseconds for each module, as they build its dotted name.
#include "native.h"

// A set of objects, by address.
typedef struct {
    const void **slots;
    size_t capacity, count;  // the capacity is a power of two
} Seen;

static const void **slot_for(const Seen *seen, const void *object) {
    size_t at = (size_t)(scrambled((uintptr_t)object) >> 32);
    for (;; at++) {
        const void **slot = &seen->slots[at & (seen->capacity - 1)];
        if (!*slot || *slot == object) return slot;
    }
}

// Returns 1 if the object is new, 0 if it was there, and -1 on an error.
static int add_new(Seen *seen, const void *object) {
    if (2 * seen->count >= seen->capacity) {
        Seen larger = {.capacity = seen->capacity ? 4 * seen->capacity : 128, .count = seen->count};
        if (!(larger.slots = calloc(larger.capacity, sizeof *larger.slots))) return PyErr_NoMemory(), -1;
        for (size_t i = 0; i < seen->capacity; i++)
            if (seen->slots[i]) *slot_for(&larger, seen->slots[i]) = seen->slots[i];
        free(seen->slots);
        *seen = larger;
    }
    const void **slot = slot_for(seen, object);
    if (*slot) return 0;
    *slot = object;
    seen->count++;
    return 1;
}

enum { SIBLINGS = 16, KNOWN_TYPES = 64 };

typedef struct {
    PyObject *tensors_name, *children_name;  // of the two dicts in a module
    PyObject *method_name, *method;          // `Module.named_modules`, which a module may override
    PyObject *tensors, *outline;             // the results; the second may be None
    Seen seen;
    PyTypeObject *usual_types[KNOWN_TYPES];  // some that do not override it, by their hash
} ModuleWalk;

// A module, its key in its parent, and its dicts. All are owned, and the dicts may be NULL.
typedef struct {
    PyObject *key, *module, *attributes, *tensors, *children;
} Child;

typedef enum { FAILED = -1, UNUSUAL, DONE } Status;

static Status note(ModuleWalk *walk, PyObject *name) {
    return walk->outline != Py_None && PyList_Append(walk->outline, name) < 0 ? FAILED : DONE;
}

static Status check_type(ModuleWalk *walk, PyTypeObject *type) {
    PyTypeObject **slot = &walk->usual_types[(scrambled((uintptr_t)type) >> 32) % KNOWN_TYPES];
    if (*slot == type) return DONE;
    PyObject *method = PyObject_GetAttr((PyObject *)type, walk->method_name);
    bool is_usual = method == walk->method;
    Py_XDECREF(method);
    if (!is_usual) return PyErr_Clear(), UNUSUAL;
    *slot = type;
    return DONE;
}

static Status find_dict(PyObject *attributes, PyObject *name, PyObject **dict) {
    *dict = Py_XNewRef(PyDict_GetItemWithError(attributes, name));
    return *dict ? DONE : PyErr_Occurred() ? FAILED : UNUSUAL;
}

// Replaces a dict of a subclass with a plain copy: an OrderedDict keeps its order elsewhere.
static Status make_plain(PyObject **dict) {
    if (PyDict_CheckExact(*dict)) return DONE;
    if (!PyDict_Check(*dict)) return UNUSUAL;
    PyObject *original = *dict;
    *dict = PyObject_CallFunctionObjArgs((PyObject *)&PyDict_Type, original, NULL);
    Py_DECREF(original);
    return *dict ? DONE : FAILED;
}

static Status list_tensors(ModuleWalk *walk, PyObject *tensors) {
    PyObject *key, *tensor;
    for (Py_ssize_t position = 0; PyDict_Next(tensors, &position, &key, &tensor);) {
        int is_new = tensor == Py_None ? 0 : add_new(&walk->seen, tensor);
        if (is_new < 0 || (is_new && (note(walk, key) == FAILED || PyList_Append(walk->tensors, tensor) < 0)))
            return FAILED;
    }
    return note(walk, Py_None);
}

static Status visit_siblings(ModuleWalk *walk, Child *siblings, int count);

static Status visit_children(ModuleWalk *walk, PyObject *children) {
    Status status = DONE;
    Py_ssize_t position = 0;
    for (int count = SIBLINGS; status == DONE && count == SIBLINGS;) {
        Child siblings[SIBLINGS];
        PyObject *key, *module;
        for (count = 0; count < SIBLINGS && PyDict_Next(children, &position, &key, &module);)
            if (module != Py_None) siblings[count++] = (Child){.key = Py_NewRef(key), .module = Py_NewRef(module)};
        if (count) status = visit_siblings(walk, siblings, count);
    }
    return status == DONE ? note(walk, Py_None) : status;
}

static Status visit_module(ModuleWalk *walk, Child *child) {
    // A module that only its parent and this walk refer to has no other name, and most are such.
    int is_new = Py_REFCNT(child->module) == 2 ? 1 : add_new(&walk->seen, child->module);
    if (is_new <= 0) return is_new ? FAILED : DONE;
    if (Py_EnterRecursiveCall(" while listing a module's tensors")) return FAILED;
    Status status = note(walk, child->key);
    if (status == DONE) status = make_plain(&child->tensors);
    if (status == DONE) status = make_plain(&child->children);
    if (status == DONE) status = list_tensors(walk, child->tensors);
    if (status == DONE) status = visit_children(walk, child->children);
    Py_LeaveRecursiveCall();
    return status;
}

// After backward() every pointer leads to a cache miss. Each is followed for all siblings, so that the misses overlap.
static Status visit_siblings(ModuleWalk *walk, Child *siblings, int count) {
    Status status = DONE;
    Child *end = siblings + count;
    for (Child *child = siblings; status == DONE && child < end; child++)
        if ((status = check_type(walk, Py_TYPE(child->module))) == DONE)
            status = (child->attributes = PyObject_GenericGetDict(child->module, NULL)) ? DONE : FAILED;
    for (Child *child = siblings; status == DONE && child < end; child++) {
        status = find_dict(child->attributes, walk->tensors_name, &child->tensors);
        if (status == DONE) status = find_dict(child->attributes, walk->children_name, &child->children);
        if (status == DONE && PyDict_GetItemWithError(child->attributes, walk->method_name)) status = UNUSUAL;
    }
    for (Child *child = siblings; child < end; child++) {
        if (status == DONE) status = visit_module(walk, child);
        PyObject *owned[] = {child->key, child->module, child->attributes, child->tensors, child->children};
        for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) Py_XDECREF(owned[i]);
    }
    return status;
}

PyObject *module_tensors(PyObject *Py_UNUSED(module), PyObject *args) {
    ModuleWalk walk = {0};
    PyObject *root;
    if (!PyArg_ParseTuple(args, "OUUUOO", &root, &walk.tensors_name, &walk.children_name, &walk.method_name,
                          &walk.method, &walk.outline) ||
        !(walk.tensors = PyList_New(0)))
        return NULL;
    Status status = visit_siblings(&walk, &(Child){.key = Py_NewRef(Py_None), .module = Py_NewRef(root)}, 1);
    free(walk.seen.slots);
    if (status == DONE) return walk.tensors;
    Py_DECREF(walk.tensors);
    return status == UNUSUAL ? Py_NewRef(Py_None) : NULL;
}

PyObject *dicts_hold(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *dicts, *expected, *value;
    if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &dicts, &PyList_Type, &expected)) return NULL;
    Py_ssize_t dict_count = PyList_Size(dicts), value_count = PyList_Size(expected), matched = 0;
    for (Py_ssize_t i = 0; i < dict_count; i++) {
        if (i + BATCH < dict_count) PREFETCH(PyList_GetItem(dicts, i + BATCH));
        PyObject *dict = PyList_GetItem(dicts, i);
        for (Py_ssize_t position = 0; PyDict_Next(dict, &position, NULL, &value);)
            if (matched == value_count || value != PyList_GetItem(expected, matched++)) Py_RETURN_FALSE;
    }
    return PyBool_FromLong(matched == value_count);
}
