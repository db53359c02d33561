// Makes plans from live parameters, gradients and state. Nothing is remembered between calls.
#include "native.h"

typedef struct Walk {
    int (*visit)(struct Walk *, PyObject *param, PyObject *grad, Py_ssize_t position);
    Plan *plan;
    bool getter_is_usual;
    // For an optimizer's parameters:
    PyObject *reader, *state, *counters;
    Group group;
    Py_ssize_t group_index;
    Py_ssize_t state_cursor, counter_cursor;  // where in those dicts the next parameter is likely to be
    bool includes_all;
    Signature *signature;  // for gradients alone, or of the parameter's kind
    // For a recorded step:
    PyObject *kind_numbers, *kinds, *states;
    uint64_t digest;
} Walk;

// Calls `visit` for each parameter. Its gradient is None, a tensor, or NULL for a tensor without a Python object.
static int walk_parameters(Walk *walk, PyObject *params) {
    PyObject *list = PyList_Check(params) ? Py_NewRef(params) : PySequence_List(params), *batch[BATCH];
    int failed = !list;
    for (Py_ssize_t start = 0; !failed && start < Py_SIZE(list); start += BATCH) {
        int count = Py_SIZE(list) - start < BATCH ? (int)(Py_SIZE(list) - start) : BATCH;
        for (int i = 0; i < count; i++) batch[i] = PyList_GetItem(list, start + i);
        if (count >= FEWEST_PREFETCHED) prefetch_gradients(batch, count);
        for (int i = 0; i < count; i++) Py_INCREF(batch[i]);  // a subclass's getter may change the list
        for (int i = 0; i < count; i++) {
            PyObject *grad = NULL;
            failed = failed || find_gradient(batch[i], walk->getter_is_usual, &grad) ||
                     walk->visit(walk, batch[i], grad, start + i);
            Py_XDECREF(grad);
            Py_DECREF(batch[i]);
        }
    }
    Py_XDECREF(list);
    return failed ? -1 : 0;
}

static PyObject *finish(Plan *plan, int failed) {
    if (plan && (failed || check_plan(plan))) Py_CLEAR(plan);
    return (PyObject *)plan;
}

// Returns `mapping.get(key)`, as a new reference. Unlike indexing, it adds no entry to a defaultdict.
static PyObject *get(PyObject *mapping, PyObject *key) {
    if (mapping == Py_None) return Py_NewRef(Py_None);
    if (!PyDict_CheckExact(mapping) && !PyDict_Check(mapping)) return PyObject_CallMethod(mapping, "get", "(O)", key);
    PyObject *value = PyDict_GetItemWithError(mapping, key);
    return value ? Py_NewRef(value) : PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

// Hashing a tensor runs Python code. State is nearly always in the parameters' order, so this tries the next item.
static PyObject *next_value(PyObject *mapping, Py_ssize_t *cursor, PyObject *param) {
    PyObject *key, *value;
    Py_ssize_t following = *cursor;
    if (!PyDict_Next(mapping, &following, &key, &value) || key != param) return NULL;  // false for other mappings
    *cursor = following;
    return Py_NewRef(value);
}

// Returns an operand of a parameter's state, as a new reference. `source` is a key, or a key and an attribute.
static PyObject *state_operand(PyObject *state, PyObject *source) {
    if (!PyTuple_CheckExact(source)) return get(state, source);
    PyObject *value = get(state, PyTuple_GetItem(source, 0));
    PyObject *part = value && value != Py_None ? PyObject_GetAttr(value, PyTuple_GetItem(source, 1)) : NULL;
    if (part) return Py_DECREF(value), part;
    if (value) PyErr_Clear();  // users have assigned another tensor, which the checks will flag
    return value;
}

static int add_parameter(Walk *walk, PyObject *param, PyObject *grad, Py_ssize_t Py_UNUSED(position)) {
    PyObject *state = next_value(walk->state, &walk->state_cursor, param), **objects = NULL;
    PyObject *counter = next_value(walk->counters, &walk->counter_cursor, param);
    if (grad == Py_None && !walk->includes_all) return Py_XDECREF(state), Py_XDECREF(counter), 0;
    Signature *signature = walk->signature;
    if (signature) Py_INCREF((PyObject *)signature);
    else signature = signature_for(&walk->group, param);
    if (signature)
        objects = add_entry(walk->plan, signature, param, walk->group.scalars, walk->group_index, walk->group.path);
    int failed = !objects;
    if (objects) {
        objects[0] = Py_NewRef(param);
        objects[1] = Py_XNewRef(grad);
    }
    for (int i = 2; !failed && i < signature->count; i++) {
        PyObject *source = signature->sources[i];
        if (!source) objects[i] = Py_NewRef(Py_None);
        else if (source == Py_Ellipsis) objects[i] = counter ? Py_NewRef(counter) : get(walk->counters, param);
        else if (state || (state = get(walk->state, param))) objects[i] = state_operand(state, source);
        failed = !objects[i];
    }
    Py_XDECREF((PyObject *)signature);
    Py_XDECREF(counter);
    Py_XDECREF(state);
    return failed;
}

// Returns the reader of a group, or None if the group is left out. The reference is borrowed.
static PyObject *reader_of(PyObject *reader, PyObject *options) {
    while (reader && PyTuple_CheckExact(reader) && Py_SIZE(reader) == 3) {
        PyObject *refuse = PyTuple_GetItem(reader, 2), *choice = get(options, PyTuple_GetItem(reader, 0));
        if (!choice) return NULL;
        reader = PyDict_GetItem(PyTuple_GetItem(reader, 1), choice);
        Py_DECREF(choice);
        if (!reader) Py_XDECREF(PyObject_CallFunctionObjArgs(refuse, options, NULL));
    }
    if (reader && (reader == Py_None || Py_TYPE(reader) == reader_type)) return reader;
    return PyErr_Occurred() ? NULL : (PyErr_BadArgument(), NULL);
}

static int add_group(Walk *walk, PyObject *readers, PyObject *options, PyObject *chosen) {
    PyObject *params, *reader = reader_of(readers, options);
    if (!reader || reader == Py_None) return !reader;
    if (reader != walk->reader) walk->group.signs = 0;  // they would be another rule's
    walk->reader = reader;
    if (chosen == Py_None) {
        params = PyObject_GetItem(options, params_name);
    } else {
        PyObject *index = PyLong_FromSsize_t(walk->group_index);
        params = index ? get(chosen, index) : NULL;
        Py_XDECREF(index);
        if (params == Py_None) return Py_DECREF(params), 0;
    }
    int failed =
        !params || read_group(walk->reader, options, walk->group_index, &walk->group) || walk_parameters(walk, params);
    Py_XDECREF(params);
    return failed;
}

PyObject *plan_groups(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    enum { READER, GROUPS, STATE, COUNTERS, CHOSEN, INCLUDES_ALL, WRITES_GRADIENTS, ALLOWED_DEVICES, ARGUMENTS };
    if (count != ARGUMENTS) return PyErr_BadArgument(), NULL;
    Walk walk = {.visit = add_parameter, .getter_is_usual = has_usual_getter(), .state = args[STATE],
                 .counters = args[COUNTERS], .includes_all = args[INCLUDES_ALL] == Py_True};
    if (!(walk.plan = new_plan(PyLong_AsUnsignedLongLongMask(args[ALLOWED_DEVICES])))) return NULL;
    walk.plan->writes_gradients = args[WRITES_GRADIENTS] == Py_True;
    PyObject *groups = PySequence_Tuple(args[GROUPS]);
    int failed = !groups;
    for (; !failed && walk.group_index < Py_SIZE(groups); walk.group_index++)
        failed = add_group(&walk, args[READER], PyTuple_GetItem(groups, walk.group_index), args[CHOSEN]);
    Py_XDECREF(walk.group.scalars);
    Py_XDECREF(walk.group.kind);
    Py_XDECREF(groups);
    return finish(walk.plan, failed);
}

static int add_gradient(Walk *walk, PyObject *param, PyObject *grad, Py_ssize_t position) {
    if (grad == Py_None) return 0;
    PyObject **objects = add_entry(walk->plan, walk->signature, param, walk->group.scalars, position, walk->group.path);
    if (objects) objects[0] = Py_XNewRef(grad);
    return !objects;
}

PyObject *plan_gradients(PyObject *Py_UNUSED(module), PyObject *args) {
    Walk walk = {.visit = add_gradient, .getter_is_usual = has_usual_getter()};
    PyObject *params;
    unsigned long long allowed_devices;
    if (!PyArg_ParseTuple(args, "O!OO!iK", signature_type, &walk.signature, &params, &PyTuple_Type, &walk.group.scalars,
                          &walk.group.path, &allowed_devices))
        return NULL;
    if (walk.signature->count != 1) return PyErr_BadArgument(), NULL;
    walk.plan = new_plan(allowed_devices);
    return finish(walk.plan, walk.plan && walk_parameters(&walk, params));
}

PyObject *plan_lists(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *signatures, *lists, *scalars, *columns[MAX_OPERANDS];
    int path, writes_gradients;
    unsigned long long allowed_devices;
    if (!PyArg_ParseTuple(args, "OO!OipK", &signatures, &PyList_Type, &lists, &scalars, &path, &writes_gradients,
                          &allowed_devices))
        return NULL;
    int count = Py_SIZE(lists) > MAX_OPERANDS ? 0 : (int)Py_SIZE(lists);
    bool is_valid = count;
    for (int i = 0; is_valid && i < count; i++)
        is_valid = PyList_Check(columns[i] = PyList_GetItem(lists, i)) && Py_SIZE(columns[i]) == Py_SIZE(columns[0]);
    if (!is_valid) return PyErr_Format(PyExc_ValueError, "a plan needs a list of one length for each operand");

    Plan *plan = new_plan(allowed_devices);
    if (!plan) return NULL;
    plan->writes_gradients = (char)writes_gradients;
    for (Py_ssize_t index = 0; index < Py_SIZE(columns[0]); index++) {
        Signature *signature = (Signature *)(PyList_Check(signatures) ? PyList_GetItem(signatures, index) : signatures);
        PyObject *numbers = PyList_Check(scalars) ? PyList_GetItem(scalars, index) : scalars;
        if (!signature || Py_TYPE((PyObject *)signature) != signature_type || signature->count != count || !numbers ||
            !PyTuple_Check(numbers))
            return PyErr_BadArgument(), finish(plan, true);
        PyObject **objects = add_entry(plan, signature, PyList_GetItem(columns[0], index), numbers, 0, path);
        if (!objects) return finish(plan, true);
        for (int i = 0; i < signature->count; i++) objects[i] = Py_NewRef(PyList_GetItem(columns[i], index));
    }
    return finish(plan, false);
}

static int free_gradient(Walk *walk, PyObject *param, PyObject *grad, Py_ssize_t Py_UNUSED(position)) {
    return grad == Py_None && walk->getter_is_usual ? 0 : PyObject_SetAttr(param, grad_name, Py_None);
}

PyObject *free_gradients(PyObject *Py_UNUSED(module), PyObject *params) {
    Walk walk = {.visit = free_gradient, .getter_is_usual = has_usual_getter()};
    return walk_parameters(&walk, params) ? NULL : Py_NewRef(Py_None);
}

// Kinds of parameter, for a recorded step.

static int add_of_kind(Walk *walk, PyObject *param, PyObject *grad, Py_ssize_t position) {
    PyObject *number = PyList_GetItem(walk->kind_numbers, position);
    PyObject *kind = number ? PyList_GetItem(walk->kinds, PyLong_AsSsize_t(number)) : NULL;
    if (!kind) return -1;
    if (kind == Py_None) return add_parameter(walk, param, Py_None, position);  // which only moves the cursors on
    if (!PyTuple_Check(kind) || Py_SIZE(kind) != 3) return PyErr_BadArgument(), -1;
    walk->signature = (Signature *)PyTuple_GetItem(kind, 0);
    walk->group.scalars = PyTuple_GetItem(kind, 1);
    walk->group_index = PyLong_AsSsize_t(PyTuple_GetItem(kind, 2));
    if (Py_TYPE((PyObject *)walk->signature) != signature_type || walk->signature->gradient != 1 ||
        !PyTuple_Check(walk->group.scalars))
        return PyErr_BadArgument(), -1;
    return add_parameter(walk, param, grad, position);
}

PyObject *plan_kinds(PyObject *Py_UNUSED(module), PyObject *args) {
    Walk walk = {.visit = add_of_kind, .getter_is_usual = has_usual_getter(), .group.path = KERNEL};
    PyObject *params;
    unsigned long long allowed_devices;
    int writes_gradients;
    if (!PyArg_ParseTuple(args, "O!O!O!OOpK", &PyList_Type, &params, &PyList_Type, &walk.kind_numbers, &PyList_Type,
                          &walk.kinds, &walk.state, &walk.counters, &writes_gradients, &allowed_devices) ||
        !(walk.plan = new_plan(allowed_devices)))
        return NULL;
    walk.plan->writes_gradients = (char)writes_gradients;
    return finish(walk.plan, walk_parameters(&walk, params));
}

static void mix(Walk *walk, uint64_t value) {
    walk->digest = scrambled(walk->digest ^ value);
    walk->digest ^= walk->digest >> 32;
}

// Mixes in all that C can see of a value, but for its address and its elements. NULL is the parameter's gradient.
static void mix_tensor(Walk *walk, PyObject *value, PyObject *param) {
    View view;
    int reasons = inspect(value, param, &view);
    mix(walk, reasons);
    if (reasons & (MISSING | OPAQUE | STORAGE)) {
        bool is_number = value && (PyFloat_CheckExact(value) || PyLong_CheckExact(value));
        mix(walk, value && !is_number && value != Py_None ? (uintptr_t)Py_TYPE(value) : 0);
        return;
    }
    mix(walk, view.dtype | view.device << 8 | view.dim << 16);
    for (int64_t d = 0; d < view.dim; d++) mix(walk, view.sizes[d] + (view.sizes[d] > 1 ? view.strides[d] << 32 : 0));
}

static int mix_parameter(Walk *walk, PyObject *param, PyObject *grad, Py_ssize_t Py_UNUSED(position)) {
    PyObject *state = next_value(walk->state, &walk->state_cursor, param), *key, *value;
    if (!state && !(state = get(walk->state, param))) return -1;
    mix(walk, (uintptr_t)param);
    mix_tensor(walk, param, NULL);
    mix_tensor(walk, grad, param);
    for (Py_ssize_t cursor = 0; PyDict_Next(state, &cursor, &key, &value);) {  // false for anything but a dict
        mix(walk, PyUnicode_CheckExact(key) ? (uint64_t)PyObject_Hash(key) : 0);
        mix_tensor(walk, value, NULL);
    }
    int failed = PyList_Append(walk->states, state);
    Py_DECREF(state);
    return failed;
}

PyObject *fingerprint(PyObject *Py_UNUSED(module), PyObject *args) {
    Walk walk = {.visit = mix_parameter, .getter_is_usual = has_usual_getter()};
    PyObject *params;
    if (!PyArg_ParseTuple(args, "O!O", &PyList_Type, &params, &walk.state) || !(walk.states = PyList_New(0))) return NULL;
    if (walk_parameters(&walk, params)) return Py_DECREF(walk.states), NULL;
    return Py_BuildValue("KN", (unsigned long long)walk.digest, walk.states);
}
