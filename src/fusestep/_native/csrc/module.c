// The module: its functions, its types, and the lists of shared.h.
#include "native.h"

PyObject *grad_name, *params_name, *float_zero, *float_one, *paths[PATH_COUNT];
PyTypeObject *plan_type, *entry_type, *signature_type, *reader_type;

static PyMethodDef functions[] = {
    {"connect", (PyCFunction)(void (*)(void))connect_torch, METH_VARARGS | METH_KEYWORDS, NULL},
    {"plan_groups", (PyCFunction)(void (*)(void))plan_groups, METH_FASTCALL, NULL},
    {"plan_gradients", plan_gradients, METH_VARARGS, NULL},
    {"plan_kinds", plan_kinds, METH_VARARGS, NULL},
    {"fingerprint", fingerprint, METH_VARARGS, NULL},
    {"plan_lists", plan_lists, METH_VARARGS, NULL},
    {"free_gradients", free_gradients, METH_O, NULL},
    {"module_tensors", module_tensors, METH_VARARGS, NULL},
    {"dicts_hold", dicts_hold, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "fusestep._native._C", .m_size = -1, .m_methods = functions,
};

#define AS_FORMAT(...) "si"
#define AS_ITEM(name, value) , #name, value
#define AS_DTYPE_ITEM(name, code, size) , #name, code
#define DICT_OF(LIST, ITEM) Py_BuildValue("{" LIST(AS_FORMAT) "}" LIST(ITEM))

// Takes over the reference to `value`, which may be NULL after an error. Returns it, borrowed from the module.
static void *add(PyObject *module, const char *name, PyObject *value) {
    int failed = PyModule_AddObjectRef(module, name, value);
    Py_XDECREF(value);
    return failed ? NULL : value;
}

// Adds a class whose attributes are plain ints. Testing an IntFlag's bits takes a microsecond.
static void *add_constants(PyObject *module, const char *name, PyObject *constants) {
    return add(module, name, PyObject_CallFunction((PyObject *)&PyType_Type, "s()N", name, constants));
}

static bool add_paths(PyObject *module) {
    PyObject *enums = PyImport_ImportModule("enum"), *path = NULL;
    if (enums) path = add(module, "Path", PyObject_CallMethod(enums, "IntEnum", "sN", "Path", DICT_OF(PATHS, AS_ITEM)));
    Py_XDECREF(enums);
    for (int i = 0; path && i < PATH_COUNT; i++)
        if (!(paths[i] = PyObject_CallFunction(path, "i", i))) return false;
    return path;
}

PyMODINIT_FUNC PyInit__C(void) {
    PyObject *module = PyModule_Create(&definition);
    bool is_complete =
        module && (grad_name = PyUnicode_InternFromString("grad")) &&
        (params_name = PyUnicode_InternFromString("params")) && (float_zero = PyFloat_FromDouble(0)) &&
        (float_one = PyFloat_FromDouble(1)) && (plan_type = add(module, "Plan", PyType_FromSpec(&plan_spec))) &&
        (entry_type = add(module, "Entry", (PyObject *)PyStructSequence_NewType(&entry_description))) &&
        (signature_type = add(module, "Signature", PyType_FromSpec(&signature_spec))) &&
        (reader_type = add(module, "GroupReader", PyType_FromSpec(&reader_spec))) && add_paths(module) &&
        add_constants(module, "Reason", DICT_OF(REASONS, AS_ITEM)) &&
        add_constants(module, "Reading", DICT_OF(READINGS, AS_ITEM)) &&
        add_constants(module, "HostStage", DICT_OF(HOST_STAGES, AS_ITEM)) &&
        add_constants(module, "Word", DICT_OF(WORDS, AS_ITEM)) &&
        add_constants(module, "Access", DICT_OF(ACCESSES, AS_ITEM)) &&
        add_constants(module, "Limit", DICT_OF(LIMITS, AS_ITEM)) &&
        add(module, "DTYPE_CODES", DICT_OF(DTYPES, AS_DTYPE_ITEM));
    if (!is_complete) Py_CLEAR(module);
    return module;
}
