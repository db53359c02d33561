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
static PyObject *next_state(PyObject *state, Py_ssize_t *cursor, PyObject *param) {
    PyObject *key, *value;
    Py_ssize_t following = *cursor;
    if (!PyDict_Check(state) || !PyDict_Next(state, &following, &key, &value) || key != param) return NULL;
    *cursor = following;
    return Py_NewRef(value);
}

static int add_row(PyObject *columns, PyObject *param, PyObject *keys, PyObject *state, Py_ssize_t *cursor) {
    PyObject *grad = PyObject_GetAttr(param, grad_name);
    if (!grad) return -1;
    PyObject *own = next_state(state, cursor, param);
    int failed = 0;
    if (grad != Py_None) {
        Py_ssize_t key_count = PyTuple_Size(keys);
        failed = PyList_Append(PyList_GetItem(columns, 0), param) ||
                 PyList_Append(PyList_GetItem(columns, 1), grad) ||
                 (key_count && !own && !(own = get(state, param)));
        for (Py_ssize_t k = 0; k < key_count && !failed; k++) {
            PyObject *value = get(own, PyTuple_GetItem(keys, k));
            failed = !value || PyList_Append(PyList_GetItem(columns, 2 + k), value);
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

int add_rows(PyObject *columns, PyObject *params, PyObject *keys, PyObject *state, Py_ssize_t *cursor) {
    PyObject *list = PyList_Check(params) ? Py_NewRef(params) : PySequence_List(params);
    int failed = !list;
    for (Py_ssize_t index = 0; !failed && index < PyList_Size(list); index++) {
        if (index % PREFETCH_BLOCK == 0) prefetch_block(list, index);
        PyObject *param = Py_NewRef(PyList_GetItem(list, index));
        failed = add_row(columns, param, keys, state, cursor);
        Py_DECREF(param);
    }
    Py_XDECREF(list);
    return failed ? -1 : 0;
}

PyObject *gather(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *params, *keys, *state;
    Py_ssize_t cursor;
    if (!PyArg_ParseTuple(args, "OO!On", &params, &PyTuple_Type, &keys, &state, &cursor)) return NULL;
    PyObject *columns = new_columns(keys);
    if (columns && add_rows(columns, params, keys, state, &cursor)) Py_CLEAR(columns);
    return columns ? Py_BuildValue("Nn", columns, cursor) : NULL;
}
