// Walks live parameters, gradients and state into columns. Nothing is remembered between calls.
#include "host.h"

// `mapping.get(key)`, as a new reference. Unlike indexing, it adds no entry to a defaultdict.
static PyObject *get(PyObject *mapping, PyObject *key) {
    if (mapping == Py_None) return Py_NewRef(Py_None);
    if (!PyDict_Check(mapping)) return PyObject_CallMethod(mapping, "get", "(O)", key);
    PyObject *value = PyDict_GetItemWithError(mapping, key);
    return value ? Py_NewRef(value) : PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

// Hashing a tensor runs Python code. State is nearly always in the parameters' order, so try the next entry.
static PyObject *next_state(Walk *walk, PyObject *param) {
    PyObject *key, *value;
    Py_ssize_t following = walk->cursor;
    if (!PyDict_Check(walk->state) || !PyDict_Next(walk->state, &following, &key, &value) || key != param) return NULL;
    walk->cursor = following;
    return Py_NewRef(value);
}

// Borrowed from the lists of columns and keys, which no other code can reach.
typedef struct {
    PyObject *columns[MAX_COLUMNS], *keys[MAX_COLUMNS];
    Py_ssize_t key_count;
} Target;

static int add_row(const Target *target, PyObject *param, Walk *walk) {
    PyObject *grad = gradient_of(param, walk->getter_is_usual);
    if (!grad) return -1;
    PyObject *own = walk->state == Py_None ? NULL : next_state(walk, param);
    int failed = 0;
    if (grad != Py_None) {
        failed = PyList_Append(target->columns[0], param) || PyList_Append(target->columns[1], grad) ||
                 (target->key_count && !own && !(own = get(walk->state, param)));
        for (Py_ssize_t k = 0; k < target->key_count && !failed; k++) {
            PyObject *value = get(own, target->keys[k]);
            failed = !value || PyList_Append(target->columns[2 + k], value);
            Py_XDECREF(value);
        }
    }
    Py_XDECREF(own);
    Py_DECREF(grad);
    return failed ? -1 : 0;
}

PyObject *new_columns(PyObject *keys) {
    Py_ssize_t width = 2 + PyTuple_Size(keys);
    PyObject *columns = PyList_New(width);
    for (Py_ssize_t c = 0; columns && c < width; c++) {
        PyObject *column = PyList_New(0);
        if (!column || PyList_SetItem(columns, c, column)) Py_CLEAR(columns);
    }
    return columns;
}

int add_rows(PyObject *columns, PyObject *params, PyObject *keys, Walk *walk) {
    Target target;
    if ((target.key_count = PyTuple_Size(keys)) > MAX_COLUMNS - 2) return PyErr_BadArgument() - 1;
    for (Py_ssize_t k = 0; k < target.key_count; k++) target.keys[k] = PyTuple_GetItem(keys, k);
    for (Py_ssize_t c = 0; c < 2 + target.key_count; c++) target.columns[c] = PyList_GetItem(columns, c);

    PyObject *list = PyList_Check(params) ? Py_NewRef(params) : PySequence_List(params), *block[BLOCK];
    int failed = !list;
    for (int count, start = 0; !failed && (count = read_block(list, start, block)) > 0; start += count) {
        if (count >= FEWEST_PREFETCHED) prefetch_gradients(block, count);
        for (int i = 0; i < count; i++) Py_INCREF(block[i]);  // a subclass's getter may change the list
        for (int i = 0; i < count; i++) {
            failed = failed || add_row(&target, block[i], walk);
            Py_DECREF(block[i]);
        }
    }
    Py_XDECREF(list);
    return failed ? -1 : 0;
}

PyObject *gather(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *params, *keys;
    Walk walk = {.getter_is_usual = has_usual_getter()};
    if (!PyArg_ParseTuple(args, "OO!On", &params, &PyTuple_Type, &keys, &walk.state, &walk.cursor)) return NULL;
    PyObject *columns = new_columns(keys);
    if (columns && add_rows(columns, params, keys, &walk)) Py_CLEAR(columns);
    return columns ? Py_BuildValue("Nn", columns, walk.cursor) : NULL;
}
