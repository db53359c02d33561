#include "host.h"

PyObject *grad_name, *params_name, *elements_name, *written_name, *integers_name, *float_zero, *float_one;

static PyMethodDef functions[] = {
    {"connect", connect_torch, METH_VARARGS, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"gather_groups", (PyCFunction)(void (*)(void))gather_groups, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "fusestep._native._C", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__C(void) {
    if (!(grad_name = PyUnicode_InternFromString("grad")) ||
        !(params_name = PyUnicode_InternFromString("params")) ||
        !(elements_name = PyUnicode_InternFromString("elements")) ||
        !(integers_name = PyUnicode_InternFromString("integers")) ||
        !(written_name = PyUnicode_InternFromString("written")) ||
        !(float_zero = PyFloat_FromDouble(0)) || !(float_one = PyFloat_FromDouble(1)))
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    PyObject *table = module ? PyType_FromSpec(&table_spec) : NULL;
    if (!table || PyModule_AddObjectRef(module, "Table", table) < 0) Py_CLEAR(module);
    Py_XDECREF(table);
    return module;
}
