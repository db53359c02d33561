// Reads an optimizer's groups, where their options are plain numbers in range. Python reads all others, and raises.
#include "host.h"

enum { FLAG = -1, NUMBER = 0, PATH_KEYS = 3, MAX_SIGNS = 38 };  // a larger kind is the length of a tuple

typedef struct {
    double low, high;
} Range;

static int put_number(PyObject *value, const Range *range, PyObject *numbers, Py_ssize_t place, uint64_t *signs) {
    if (!PyFloat_CheckExact(value) && !PyLong_CheckExact(value)) return 0;
    double number = PyFloat_AsDouble(value);
    if (number == -1 && PyErr_Occurred()) return PyErr_Clear(), 0;
    if (!(range->low <= number && number <= range->high)) return 0;
    PyObject *item = PyFloat_CheckExact(value) ? Py_NewRef(value)
                     : number                  ? PyFloat_FromDouble(number)
                                               : Py_NewRef(float_zero);
    if (!item || PyTuple_SetItem(numbers, place, item)) return PyErr_Clear(), 0;
    *signs = 3 * *signs + (number > 0) + 2 * (number < 0);
    return 1;
}

// Returns whether all were plain. `signs` then tells the variant and the path apart from any others.
static int read_numbers(PyObject *group, PyObject *keys, const signed char *kinds, const Range *ranges,
                        PyObject *numbers, uint64_t *signs) {
    Py_ssize_t place = 0, options = PyTuple_Size(keys) - PATH_KEYS;
    for (Py_ssize_t k = 0; k < options + PATH_KEYS; k++) {
        PyObject *value = PyDict_GetItem(group, PyTuple_GetItem(keys, k));
        if (k >= options) {
            if (value && value != Py_None && !PyBool_Check(value)) return 0;
            *signs = 3 * *signs + (value == Py_True) + 2 * (value == Py_False);
        } else if (!value) {
            return 0;
        } else if (kinds[k] == FLAG) {
            if (!PyBool_Check(value)) return 0;
            PyTuple_SetItem(numbers, place++, Py_NewRef(value == Py_True ? float_one : float_zero));
            *signs = 3 * *signs + (value == Py_True);
        } else if (kinds[k] == NUMBER) {
            if (!put_number(value, ranges + place, numbers, place, signs)) return 0;
            place++;
        } else {
            bool is_tuple = PyTuple_CheckExact(value);
            if (!(is_tuple || PyList_CheckExact(value)) || PySequence_Size(value) != kinds[k]) return 0;
            for (int i = 0; i < kinds[k]; i++, place++) {
                PyObject *item = is_tuple ? PyTuple_GetItem(value, i) : PyList_GetItem(value, i);
                if (!put_number(item, ranges + place, numbers, place, signs)) return 0;
            }
        }
    }
    return 1;
}

typedef struct {
    PyObject *keys, *known, *learn, *batch_type;
    Walk walk;
    PyObject *last;  // owned: what was found for the last group
    const signed char *kinds;
    Range ranges[MAX_NUMBERS];
    Py_ssize_t count;
} Reader;

// A new reference to the group's graph, state keys, path and variant. `*numbers` gets one to its numbers.
static PyObject *read_group(const Reader *reader, PyObject *group, PyObject *index, PyObject **numbers) {
    uint64_t signs = 0;
    PyObject *key = NULL, *found = NULL;
    if (!(*numbers = PyTuple_New(reader->count))) return NULL;
    if (PyDict_CheckExact(group) && reader->count + PATH_KEYS <= MAX_SIGNS &&
        read_numbers(group, reader->keys, reader->kinds, reader->ranges, *numbers, &signs)) {
        if (!(key = PyLong_FromUnsignedLongLong(signs))) return NULL;
        found = Py_XNewRef(PyDict_GetItem(reader->known, key));
    }
    if (!found) {
        Py_CLEAR(*numbers);
        PyObject *learnt = PyObject_CallFunctionObjArgs(reader->learn, group, index, NULL);
        if (learnt && PyArg_ParseTuple(learnt, "O!O!", &PyTuple_Type, &found, &PyTuple_Type, numbers)) {
            Py_INCREF(found);
            Py_INCREF(*numbers);
            if (key && PyDict_SetItem(reader->known, key, found)) Py_CLEAR(found);
        } else {
            found = *numbers = NULL;
        }
        Py_XDECREF(learnt);
    }
    Py_XDECREF(key);
    return found;
}

enum { GRAPH, STATE_KEYS, PATH, VARIANT };                                      // what `learn` says of a group
enum { BATCH_NUMBERS = 1, BATCH_COLUMNS = 2, BATCH_ROW_NUMBERS = 5, FIELDS = 6 };  // of a Batch

static PyObject *new_batch(const Reader *reader, PyObject *found, PyObject *numbers, PyObject *index) {
    PyObject *columns = new_columns(PyTuple_GetItem(found, STATE_KEYS)), *origin = NULL, *batch = NULL;
    if (columns && (origin = PyTuple_Pack(2, PyTuple_GetItem(found, VARIANT), index)) &&
        (batch = PyType_GenericAlloc((PyTypeObject *)reader->batch_type, FIELDS))) {
        PyObject *fields[] = {
            PyTuple_GetItem(found, GRAPH), numbers, columns, PyTuple_GetItem(found, PATH), origin, Py_None,
        };
        for (int i = 0; i < FIELDS; i++) PyTuple_SetItem(batch, i, Py_NewRef(fields[i]));
    }
    Py_XDECREF(columns);
    Py_XDECREF(origin);
    return batch;
}

// Gives `numbers` to the rows that have none of their own yet.
static int number_rows(PyObject *batch, PyObject *numbers) {
    if (PyTuple_GetItem(batch, BATCH_ROW_NUMBERS) == Py_None) {
        PyObject *list = PyList_New(0);
        if (!list || PyTuple_SetItem(batch, BATCH_ROW_NUMBERS, list)) return -1;
    }
    PyObject *list = PyTuple_GetItem(batch, BATCH_ROW_NUMBERS);
    Py_ssize_t rows = PyList_Size(PyList_GetItem(PyTuple_GetItem(batch, BATCH_COLUMNS), 0));
    while (PyList_Size(list) < rows)
        if (PyList_Append(list, numbers)) return -1;
    return 0;
}

// A batch costs more than a small tensor does, so a group joins the last one if it differs only in its numbers.
static int add_group(Reader *reader, PyObject *batches, PyObject *group, PyObject *index) {
    PyObject *numbers = NULL, *found = read_group(reader, group, index, &numbers), *params = NULL;
    int failed = !found || (PyTuple_Size(found) != 4 && !PyErr_BadArgument()) ||
                 !(params = PyObject_GetItem(group, params_name));
    bool joins = found == reader->last;
    if (!failed && !joins) {
        PyObject *batch = new_batch(reader, found, numbers, index);
        failed = !batch || PyList_Append(batches, batch);
        Py_XDECREF(batch);
    }
    if (!failed) {
        PyObject *batch = PyList_GetItem(batches, PyList_Size(batches) - 1);
        PyObject *columns = PyTuple_GetItem(batch, BATCH_COLUMNS);
        failed = (joins && number_rows(batch, PyTuple_GetItem(batch, BATCH_NUMBERS))) ||
                 add_rows(columns, params, PyTuple_GetItem(found, STATE_KEYS), &reader->walk) ||
                 (joins && number_rows(batch, numbers));
    }
    Py_XDECREF(reader->last);
    reader->last = found;
    Py_XDECREF(numbers);
    Py_XDECREF(params);
    return failed;
}

PyObject *gather_groups(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return PyErr_BadArgument(), NULL;
    PyObject *groups = args[0], *kinds, *ranges;
    Reader reader;
    reader.count = 0;
    reader.walk = (Walk){.state = args[1], .getter_is_usual = has_usual_getter()};
    reader.last = NULL;
    if (!PyArg_UnpackTuple(args[2], "reader", 6, 6, &reader.keys, &kinds, &ranges, &reader.known, &reader.learn,
                           &reader.batch_type))
        return NULL;
    if (!PyTuple_CheckExact(reader.keys) || !PyBytes_CheckExact(kinds) || !PyBytes_CheckExact(ranges) ||
        !PyDict_CheckExact(reader.known) || !PyType_Check(reader.batch_type))
        return PyErr_BadArgument(), NULL;
    reader.kinds = (const signed char *)PyBytes_AsString(kinds);
    for (Py_ssize_t k = 0; k < PyBytes_Size(kinds); k++) reader.count += reader.kinds[k] > 0 ? reader.kinds[k] : 1;
    if (PyTuple_Size(reader.keys) != PyBytes_Size(kinds) + PATH_KEYS || reader.count > MAX_NUMBERS ||
        PyBytes_Size(ranges) != reader.count * (Py_ssize_t)sizeof(Range) ||
        !PyType_IsSubtype((PyTypeObject *)reader.batch_type, &PyTuple_Type))
        return PyErr_BadArgument(), NULL;
    memcpy(reader.ranges, PyBytes_AsString(ranges), reader.count * sizeof(Range));

    PyObject *list = PySequence_List(groups), *batches = list ? PyList_New(0) : NULL;
    for (Py_ssize_t g = 0; batches && g < PyList_Size(list); g++) {
        PyObject *index = PyLong_FromSsize_t(g);
        if (!index || add_group(&reader, batches, PyList_GetItem(list, g), index)) Py_CLEAR(batches);
        Py_XDECREF(index);
    }
    Py_XDECREF(reader.last);
    Py_XDECREF(list);
    return batches;
}
