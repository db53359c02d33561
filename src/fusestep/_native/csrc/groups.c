// Reads a parameter group whose hyperparameters are plain numbers in range. Python reads all others, and raises.
#include "native.h"

typedef struct {
    PyObject *key, *choices;
    double low, high;
    int length, index;  // of the tuple that holds it, and within it; a length of 0 is a plain value
    int reads;
} Scalar;

typedef struct {
    PyObject_HEAD
    PyObject *choices, *read, *kinds;  // `kinds` remembers what `read` said for each word of signs
    Scalar scalars[MAX_SCALARS];
    Py_ssize_t count;
} Reader;

enum { LARGEST_BASE = 16 };  // of a digit in a word of signs

// Returns a new reference to a float, or NULL if Python must look at the value.
static PyObject *read_scalar(const Scalar *scalar, PyObject *value, double *number) {
    if (value && scalar->length) {
        bool is_tuple = PyTuple_CheckExact(value);
        if (!(is_tuple || PyList_CheckExact(value)) || Py_SIZE(value) != scalar->length) return NULL;
        value = is_tuple ? PyTuple_GetItem(value, scalar->index) : PyList_GetItem(value, scalar->index);
    }
    if (scalar->reads == AS_IS) {
        Py_ssize_t at = value ? PySequence_Index(scalar->choices, value) : 0;
        return at < 0 || at >= LARGEST_BASE ? NULL : PyFloat_FromDouble(*number = (double)at);
    }
    if (!value) return NULL;
    if (scalar->reads == IS_NOT_NONE || (scalar->reads == NUMBER_OR_NONE && value == Py_None))
        return Py_NewRef((*number = value != Py_None) ? float_one : float_zero);
    if (scalar->reads == IS_CHOSEN) {
        Py_ssize_t at = value == Py_None || PyUnicode_CheckExact(value) ? PySequence_Index(scalar->choices, value) : -1;
        return at < 0 ? NULL : Py_NewRef((*number = at == scalar->index) ? float_one : float_zero);
    }
    if (scalar->reads == FLAG) {
        *number = value == Py_True;
        return PyBool_Check(value) ? Py_NewRef(*number ? float_one : float_zero) : NULL;
    }
    if (!PyFloat_Check(value) && !PyLong_CheckExact(value)) return NULL;
    *number = PyFloat_AsDouble(value);
    if ((*number == -1 && PyErr_Occurred()) || !(scalar->low <= *number && *number <= scalar->high)) return NULL;
    if (PyFloat_CheckExact(value)) return Py_NewRef(value);
    return PyLong_Check(value) && !*number ? Py_NewRef(float_zero) : PyFloat_FromDouble(*number);
}

// Returns 0 for an option that is absent, one more than its place among its choices, or -1 to ask Python.
static Py_ssize_t read_choice(PyObject *value, PyObject *choices) {
    for (Py_ssize_t i = 0; value && i < Py_SIZE(choices); i++) {
        PyObject *choice = PyTuple_GetItem(choices, i);
        bool are_strings = PyUnicode_CheckExact(value) && PyUnicode_CheckExact(choice);
        if (value == choice || (are_strings && !PyUnicode_Compare(value, choice))) return i + 1;
    }
    return value ? -1 : 0;
}

// Appends a digit to a word. The result is 0 if the word is, or if it would overflow.
static uint64_t with_digit(uint64_t word, uint64_t base, uint64_t digit) {
    return word && !(word >> 60) ? word * base + digit : 0;
}

// Fills `scalars`. Returns a word that differs wherever the specialization or the path may, or 0 to ask Python.
static uint64_t read_plain(const Reader *reader, PyObject *options, PyObject *scalars) {
    if (!PyDict_CheckExact(options)) return 0;
    uint64_t signs = 1;
    PyObject *value = NULL;
    for (Py_ssize_t i = 0; i < reader->count; i++) {
        const Scalar *scalar = reader->scalars + i;
        double number;
        if (!scalar->index) value = PyDict_GetItem(options, scalar->key);
        PyObject *item = read_scalar(scalar, value, &number);
        if (!item || PyTuple_SetItem(scalars, i, item)) return PyErr_Clear(), 0;
        signs = scalar->reads == AS_IS ? with_digit(signs, LARGEST_BASE, (uint64_t)number)
                                       : with_digit(signs, 3, (number > 0) + 2 * (number < 0));
    }
    for (Py_ssize_t i = 0; i < Py_SIZE(reader->choices); i += 2) {
        PyObject *choices = PyTuple_GetItem(reader->choices, i + 1);
        Py_ssize_t digit = read_choice(PyDict_GetItem(options, PyTuple_GetItem(reader->choices, i)), choices);
        if (digit < 0) return 0;
        signs = with_digit(signs, Py_SIZE(choices) + 1, digit);
    }
    return signs;
}

// Returns a new reference to (path, select, signatures), and gives the group its scalars.
static PyObject *ask_python(const Reader *reader, PyObject *options, Py_ssize_t index, Group *group) {
    PyObject *answer = PyObject_CallFunction(reader->read, "On", options, index), *scalars, *select, *kind = NULL;
    PyObject *is_by_class;  // None if tensors of one class may differ too
    int path;
    if (answer && PyArg_ParseTuple(answer, "O!iOO", &PyTuple_Type, &scalars, &path, &select, &is_by_class) &&
        ((0 <= path && path < PATH_COUNT) || PyErr_BadArgument())) {
        PyObject *signatures = PyList_New(is_by_class == Py_None ? 0 : is_by_class == Py_True ? TENSOR_CLASSES : 1);
        for (Py_ssize_t i = 0; signatures && i < Py_SIZE(signatures); i++)
            PyList_SetItem(signatures, i, Py_NewRef(Py_None));
        kind = Py_BuildValue("iON", path, select, signatures);
        Py_DECREF(group->scalars);
        group->scalars = Py_NewRef(scalars);
    }
    Py_XDECREF(answer);
    return kind;
}

// Replaces what `group` holds, which is at first all zeros, and then the previous group.
int read_group(PyObject *self, PyObject *options, Py_ssize_t index, Group *group) {
    const Reader *reader = (Reader *)self;
    Py_XDECREF(group->scalars);
    if (!(group->scalars = PyTuple_New(reader->count))) return -1;
    uint64_t signs = read_plain(reader, options, group->scalars);
    if (signs && signs == group->signs) return 0;

    PyObject *key = PyLong_FromUnsignedLongLong(signs);
    PyObject *kind = key && signs ? Py_XNewRef(PyDict_GetItem(reader->kinds, key)) : NULL;
    if (key && !kind && (kind = ask_python(reader, options, index, group)) && signs &&
        PyDict_SetItem(reader->kinds, key, kind))
        Py_CLEAR(kind);
    Py_XDECREF(key);
    if (!kind) return -1;
    Py_XDECREF(group->kind);
    group->kind = kind;
    group->signs = signs;
    group->path = (int)PyLong_AsLong(PyTuple_GetItem(kind, 0));
    group->select = PyTuple_GetItem(kind, 1);
    group->signatures = PyTuple_GetItem(kind, 2);
    return 0;
}

// Returns a new reference. Python is asked once for each class of tensor, and always about a subclass.
Signature *signature_for(const Group *group, PyObject *param) {
    int class = Py_SIZE(group->signatures) > 1 ? class_of(param) : (int)Py_SIZE(group->signatures) - 1;
    PyObject *found = class < 0 ? Py_None : PyList_GetItem(group->signatures, class);
    if (found != Py_None) return (Signature *)Py_NewRef(found);
    if (!(found = PyObject_CallFunctionObjArgs(group->select, param, NULL))) return NULL;
    const Signature *signature = (Signature *)found;
    if (Py_TYPE(found) != signature_type || signature->gradient != 1)
        return Py_DECREF(found), PyErr_BadArgument(), NULL;
    if (class >= 0) PyList_SetItem(group->signatures, class, Py_NewRef(found));
    return (Signature *)found;
}

static PyObject *reader_read(PyObject *self, PyObject *args) {
    PyObject *options, *result = NULL;
    Py_ssize_t index;
    Group group = {0};
    if (PyArg_ParseTuple(args, "On", &options, &index) && !read_group(self, options, index, &group))
        result = PyTuple_Pack(3, group.scalars, paths[group.path], group.select);
    Py_XDECREF(group.scalars);
    Py_XDECREF(group.kind);
    return result;
}

static PyObject *reader_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *scalars, *choices, *read;
    if (!PyArg_ParseTuple(args, "O!O!O", &PyTuple_Type, &scalars, &PyTuple_Type, &choices, &read)) return NULL;
    if (PyTuple_Size(scalars) > MAX_SCALARS) return PyErr_BadArgument(), NULL;
    Reader *reader = (Reader *)PyType_GenericAlloc(type, 0);
    if (!reader) return NULL;
    reader->choices = Py_NewRef(choices);
    reader->read = Py_NewRef(read);
    bool failed = !(reader->kinds = PyDict_New());
    while (!failed && reader->count < PyTuple_Size(scalars)) {
        Scalar *s = reader->scalars + reader->count;
        failed = !PyArg_ParseTuple(PyTuple_GetItem(scalars, reader->count), "UiiiddO", &s->key, &s->reads, &s->length,
                                   &s->index, &s->low, &s->high, &s->choices);
        if (!failed) Py_INCREF(s->key), Py_INCREF(s->choices), reader->count++;
    }
    if (failed) Py_CLEAR(reader);
    return (PyObject *)reader;
}

// Both lead to the rule, which keeps this reader.
static int reader_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Reader *)self)->read);
    Py_VISIT(((Reader *)self)->kinds);
    return 0;
}

static void reader_dealloc(PyObject *self) {
    Reader *reader = (Reader *)self;
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    for (Py_ssize_t i = 0; i < reader->count; i++) {
        Py_DECREF(reader->scalars[i].key);
        Py_DECREF(reader->scalars[i].choices);
    }
    Py_DECREF(reader->choices);
    Py_DECREF(reader->read);
    Py_XDECREF(reader->kinds);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {{"read", reader_read, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

static PyType_Slot slots[] = {
    {Py_tp_new, reader_new}, {Py_tp_dealloc, reader_dealloc}, {Py_tp_traverse, reader_traverse},
    {Py_tp_methods, methods}, {0, NULL},
};

PyType_Spec reader_spec = {
    "fusestep._native._C.GroupReader", sizeof(Reader), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots,
};
