// A graph's operands, read once so that no step has to ask Python about them.
#include "native.h"

#include <structmember.h>

static int read_operand(Signature *signature, int position, PyObject *operand) {
    PyObject *key;
    int is_per_element, is_written, dtype;
    unsigned reduced, block_size;
    if (!PyArg_ParseTuple(operand, "OppiII", &key, &is_per_element, &is_written, &dtype, &reduced, &block_size)) return -1;
    if (block_size) signature->block_size = block_size;
    signature->reduced[position] = reduced;
    signature->sources[position] = key == Py_None ? NULL : Py_NewRef(key);
    signature->per_element |= (uint32_t)is_per_element << position;
    signature->per_block |= (uint32_t)(block_size != 0) << position;
    signature->written |= (uint32_t)is_written << position;
    signature->dtypes[position] = (signed char)dtype;
    return 0;
}

static PyObject *signature_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *graph, *specialization, *error, *operands;
    int gradient, needs_schedule, calls_on_matrices, total_count;
    unsigned sparse = 0;
    if (!PyArg_ParseTuple(args, "OOOO!ippi|I", &graph, &specialization, &error, &PyTuple_Type, &operands, &gradient,
                          &needs_schedule, &calls_on_matrices, &total_count, &sparse))
        return NULL;
    Py_ssize_t count = PyTuple_Size(operands);
    if (count > MAX_OPERANDS || gradient < 0 || gradient >= count)
        return PyErr_Format(PyExc_ValueError, "a graph needs 1 to %d operands", MAX_OPERANDS);
    Signature *signature = (Signature *)PyType_GenericAlloc(type, 0);
    if (!signature) return NULL;
    signature->graph = Py_NewRef(graph);
    signature->specialization = Py_NewRef(specialization);
    signature->error = Py_NewRef(error);
    signature->count = (int)count;
    signature->gradient = gradient;
    signature->total_count = total_count;
    signature->sparse = sparse;
    signature->needs_schedule = needs_schedule;
    signature->calls_on_matrices = calls_on_matrices;
    for (int i = 0; signature && i < count; i++)
        if (read_operand(signature, i, PyTuple_GetItem(operands, i))) Py_CLEAR(signature);
    return (PyObject *)signature;
}

static int signature_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Signature *)self)->specialization);  // whose rule keeps this signature
    return 0;
}

static void signature_dealloc(PyObject *self) {
    Signature *signature = (Signature *)self;
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    for (int i = 0; i < signature->count; i++) Py_XDECREF(signature->sources[i]);
    Py_DECREF(signature->graph);
    Py_DECREF(signature->specialization);
    Py_DECREF(signature->error);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyMemberDef members[] = {
    {"graph", T_OBJECT_EX, offsetof(Signature, graph), READONLY, NULL},
    {"specialization", T_OBJECT_EX, offsetof(Signature, specialization), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, signature_new}, {Py_tp_dealloc, signature_dealloc}, {Py_tp_traverse, signature_traverse},
    {Py_tp_members, members}, {0, NULL},
};

PyType_Spec signature_spec = {
    "fusestep._native._C.Signature", sizeof(Signature), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots,
};
