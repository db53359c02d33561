// The plan of one step or operation: its entries, and what Python may ask about them.
#include "native.h"

#include <structmember.h>

Plan *new_plan(unsigned long long allowed_devices) {
    Plan *plan = (Plan *)PyType_GenericAlloc(plan_type, 0);
    if (plan) plan->allowed_devices = allowed_devices;
    return plan;
}

static int make_room(void *array, Py_ssize_t *capacity, Py_ssize_t needed, size_t size) {
    if (needed <= *capacity) return 0;
    void *larger = realloc(*(void **)array, (*capacity = 4 * needed + 8) * size);
    if (!larger) return *capacity = 0, PyErr_NoMemory(), -1;
    *(void **)array = larger;
    return 0;
}

// Returns the new entry's objects, which are NULL for the caller to fill in.
PyObject **add_entry(Plan *plan, Signature *signature, PyObject *param, PyObject *scalars, Py_ssize_t group, int path) {
    Py_ssize_t first = plan->operand_count;
    if (path < 0 || path >= PATH_COUNT) return PyErr_BadArgument(), NULL;
    if (make_room(&plan->entries, &plan->capacity, plan->size + 1, sizeof(Entry)) ||
        make_room(&plan->objects, &plan->operand_capacity, first + signature->count, sizeof(PyObject *)))
        return NULL;
    plan->entries[plan->size++] = (Entry){
        .signature = (Signature *)Py_NewRef((PyObject *)signature), .param = Py_NewRef(param),
        .scalars = Py_NewRef(scalars), .first = first, .group = group, .path = (short)path,
    };
    plan->operand_count += signature->count;
    return memset(plan->objects + first, 0, signature->count * sizeof(PyObject *));
}

static void plan_dealloc(PyObject *self) {
    Plan *plan = (Plan *)self;
    forget_checks(plan);
    for (Py_ssize_t i = 0; i < plan->operand_count; i++) Py_XDECREF(plan->objects[i]);
    for (Entry *entry = plan->entries; entry < plan->entries + plan->size; entry++) {
        Py_DECREF((PyObject *)entry->signature);
        Py_DECREF(entry->param);
        Py_DECREF(entry->scalars);
    }
    Py_XDECREF(plan->totals);
    free(plan->entries);
    free(plan->objects);
    free(plan->shapes);
    PyObject_Free(self);
    Py_DECREF((PyObject *)plan_type);
}

// A kernel writes behind autograd's back. PyTorch's own function for this takes longer than a small tensor's update.
void mark_written(Plan *plan, const Selection *selection, int device) {
    Handle handles[BATCH];
    int count = 0;
    plan->has_written = true;
    for (Py_ssize_t e = 0; e < selection->count; e++) {
        const Entry *entry = selection->entries[e];
        uint32_t written = entry->device == device ? written_by(plan, entry) & entry->signature->per_element : 0;
        for (int i = 0; written; i++, written >>= 1) {
            if (written & 1 && (handles[count] = handle_now(plan->objects[entry->first + i], entry->param))) count++;
            if (count == BATCH) bump_versions(handles, count), count = 0;
        }
    }
    bump_versions(handles, count);
}

// Entries, as Python sees them

static PyStructSequence_Field entry_fields[] = {
    {"position", NULL}, {"graph", NULL}, {"specialization", NULL}, {"error", NULL}, {"param", NULL}, {"tensors", NULL},
    {"scalars", NULL}, {"group", NULL}, {"path", NULL}, {"reasons", NULL}, {"signature", NULL},
    {"local", NULL}, {"grad", NULL}, {"state", NULL}, {NULL, NULL},
};
enum { ENTRY_FIELDS = sizeof entry_fields / sizeof *entry_fields - 1 };
PyStructSequence_Desc entry_description = {"fusestep._native._C.Entry", NULL, entry_fields, ENTRY_FIELDS};

static PyObject *operand_of(const Plan *plan, const Entry *entry, int i) {
    PyObject *object = plan->objects[entry->first + i];
    return object ? Py_NewRef(object) : PyObject_GetAttr(entry->param, grad_name);
}

static PyObject *describe(const Plan *plan, const Entry *entry) {
    const Signature *signature = entry->signature;
    PyObject *tensors = PyList_New(signature->count);
    for (int i = 0; tensors && i < signature->count; i++) {
        PyObject *tensor = operand_of(plan, entry, i);
        if (!tensor || PyList_SetItem(tensors, i, tensor)) Py_CLEAR(tensors);
    }
    PyObject *result = tensors ? PyStructSequence_New(entry_type) : NULL;
    if (!result) return Py_XDECREF(tensors), NULL;
    PyObject *fields[ENTRY_FIELDS] = {
        PyLong_FromSsize_t(entry - plan->entries), Py_NewRef(signature->graph), Py_NewRef(signature->specialization),
        Py_NewRef(signature->error), Py_NewRef(entry->param), tensors, Py_NewRef(entry->scalars),
        PyLong_FromSsize_t(entry->group), Py_NewRef(paths[entry->path]), PyLong_FromLong(entry->reasons),
        Py_NewRef((PyObject *)signature), PySequence_GetItem(tensors, 0), PySequence_GetItem(tensors, signature->gradient),
        PyList_GetSlice(tensors, 2, signature->count),
    };
    for (int i = 0; i < ENTRY_FIELDS; i++) PyStructSequence_SetItem(result, i, fields[i]);
    if (PyErr_Occurred()) Py_CLEAR(result);
    return result;
}

static PyObject *entries_where(PyObject *self, bool (*is_wanted)(const Entry *)) {
    const Plan *plan = (Plan *)self;
    PyObject *list = PyList_New(0);
    for (Entry *entry = plan->entries; list && entry < plan->entries + plan->size; entry++) {
        if (is_wanted && !is_wanted(entry)) continue;
        PyObject *described = describe(plan, entry);
        if (!described || PyList_Append(list, described)) Py_CLEAR(list);
        Py_XDECREF(described);
    }
    return list;
}

static bool is_flagged(const Entry *entry) { return !entry->is_taken; }
static bool is_unmeasured(const Entry *entry) { return !entry->is_measured; }
static PyObject *plan_entries(PyObject *self, PyObject *Py_UNUSED(nothing)) { return entries_where(self, NULL); }
static PyObject *plan_unmeasured(PyObject *self, PyObject *Py_UNUSED(nothing)) { return entries_where(self, is_unmeasured); }

static PyObject *plan_flagged(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    Plan *plan = (Plan *)self;
    if (!plan->flagged) plan->flagged = entries_where(self, is_flagged);
    return Py_XNewRef(plan->flagged);
}

static PyObject *plan_params_and_gradients(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    const Plan *plan = (Plan *)self;
    PyObject *params = PyList_New(plan->size), *grads = params ? PyList_New(plan->size) : NULL;
    for (Py_ssize_t e = 0; grads && e < plan->size; e++) {
        const Entry *entry = plan->entries + e;
        PyObject *grad = operand_of(plan, entry, entry->signature->gradient);
        if (!grad || PyList_SetItem(grads, e, grad) || PyList_SetItem(params, e, Py_NewRef(entry->param)))
            Py_CLEAR(grads);
    }
    return Py_BuildValue("NN", params, grads);
}

static int revise_entry(Plan *plan, PyObject *change) {
    Py_ssize_t position;
    PyObject *tensors, *replacement;
    if (!PyArg_ParseTuple(change, "nO!O", &position, &PyList_Type, &tensors, &replacement)) return -1;
    if (position < 0 || position >= plan->size) return PyErr_BadArgument() - 1;
    Entry *entry = plan->entries + position;
    Signature *old = entry->signature, *new = replacement == Py_None ? old : (Signature *)replacement;
    if (Py_TYPE((PyObject *)new) != signature_type || new->count != old->count || Py_SIZE(tensors) != old->count)
        return PyErr_BadArgument() - 1;
    entry->signature = (Signature *)Py_NewRef((PyObject *)new);
    Py_DECREF((PyObject *)old);
    for (int i = 0; i < new->count; i++) {
        PyObject *replaced = plan->objects[entry->first + i];
        plan->objects[entry->first + i] = Py_XNewRef(PyList_GetItem(tensors, i));
        Py_XDECREF(replaced);
    }
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *plan_revise(PyObject *self, PyObject *args) {
    Plan *plan = (Plan *)self;
    PyObject *changes;
    if (!PyArg_ParseTuple(args, "O!K", &PyList_Type, &changes, &plan->allowed_devices)) return NULL;
    forget_checks(plan);
    for (Py_ssize_t i = 0; i < Py_SIZE(changes); i++)
        if (revise_entry(plan, PyList_GetItem(changes, i))) return NULL;
    return check_plan(plan) ? NULL : Py_NewRef(self);
}

static PyObject *plan_select(PyObject *self, PyObject *positions) {
    const Plan *plan = (Plan *)self;
    if (!PyList_Check(positions)) return PyErr_BadArgument(), NULL;
    Plan *part = new_plan(plan->allowed_devices);
    if (!part) return NULL;
    part->writes_gradients = plan->writes_gradients;
    for (Py_ssize_t i = 0; i < Py_SIZE(positions); i++) {
        Py_ssize_t position = PyLong_AsSsize_t(PyList_GetItem(positions, i));
        if (position < 0 || position >= plan->size) return Py_DECREF((PyObject *)part), PyErr_BadArgument(), NULL;
        const Entry *entry = plan->entries + position;
        PyObject **objects = add_entry(part, entry->signature, entry->param, entry->scalars, entry->group, entry->path);
        if (!objects) return Py_DECREF((PyObject *)part), NULL;
        for (int j = 0; j < entry->signature->count; j++) objects[j] = Py_XNewRef(plan->objects[entry->first + j]);
    }
    if (check_plan(part)) Py_CLEAR(part);
    return (PyObject *)part;
}

static PyObject *plan_refuse(PyObject *self, PyObject *args) {
    Plan *plan = (Plan *)self;
    PyObject *positions;
    int device;
    if (!PyArg_ParseTuple(args, "iO!", &device, &PyList_Type, &positions)) return NULL;
    for (Py_ssize_t i = 0; i < Py_SIZE(positions); i++) {
        Py_ssize_t position = PyLong_AsSsize_t(PyList_GetItem(positions, i));
        if (position < 0 || position >= plan->size) return PyErr_BadArgument(), NULL;
        plan->entries[position].is_refused |= plan->entries[position].device == device;
    }
    forget_checks(plan);
    return check_plan(plan) ? NULL : Py_NewRef(Py_None);
}

static PyObject *plan_mark_written(PyObject *self, PyObject *args) {
    Plan *plan = (Plan *)self;
    int device, needs_schedule = false;
    if (!PyArg_ParseTuple(args, "i|p", &device, &needs_schedule)) return NULL;
    mark_written(plan, needs_schedule ? &plan->scheduled : &plan->mapped, device);
    Py_RETURN_NONE;
}

static PyMemberDef members[] = {
    {"size", T_PYSSIZET, offsetof(Plan, size), READONLY, NULL},
    {"host_count", T_PYSSIZET, offsetof(Plan, mapped.host_count), READONLY, NULL},
    {"flagged_count", T_PYSSIZET, offsetof(Plan, flagged_count), READONLY, NULL},
    {"matrix_count", T_PYSSIZET, offsetof(Plan, matrix_count), READONLY, NULL},
    {"devices", T_ULONGLONG, offsetof(Plan, devices), READONLY, NULL},
    {"mapped_devices", T_ULONGLONG, offsetof(Plan, mapped.devices), READONLY, NULL},
    {"scheduled_devices", T_ULONGLONG, offsetof(Plan, scheduled.devices), READONLY, NULL},
    {"measured_count", T_PYSSIZET, offsetof(Plan, measured.count), READONLY, NULL},
    {"measured_host_count", T_PYSSIZET, offsetof(Plan, measured.host_count), READONLY, NULL},
    {"measured_devices", T_ULONGLONG, offsetof(Plan, measured.devices), READONLY, NULL},
    {"gradient_dtypes", T_INT, offsetof(Plan, gradient_dtypes), READONLY, NULL},
    {"is_on_host", T_BOOL, offsetof(Plan, is_on_host), READONLY, NULL},
    {"totals", T_OBJECT, offsetof(Plan, totals), 0, NULL},
    {"is_half_done", T_BOOL, offsetof(Plan, is_half_done), 0, NULL},
    {"has_written", T_BOOL, offsetof(Plan, has_written), 0, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyMethodDef methods[] = {
    {"entries", plan_entries, METH_NOARGS, NULL},
    {"flagged", plan_flagged, METH_NOARGS, NULL},
    {"unmeasured", plan_unmeasured, METH_NOARGS, NULL},
    {"params_and_gradients", plan_params_and_gradients, METH_NOARGS, NULL},
    {"revise", plan_revise, METH_VARARGS, NULL},
    {"select", plan_select, METH_O, NULL},
    {"refuse", plan_refuse, METH_VARARGS, NULL},
    {"mark_written", plan_mark_written, METH_VARARGS, NULL},
    {"scheduled", plan_scheduled, METH_VARARGS, NULL},
    {"scheduled_graphs", plan_scheduled_graphs, METH_NOARGS, NULL},
    {"run", (PyCFunction)(void (*)(void))plan_run, METH_FASTCALL, NULL},
    {"pack", plan_pack, METH_VARARGS, NULL},
    {"pack_gradients", plan_pack_gradients, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, plan_dealloc}, {Py_tp_members, members}, {Py_tp_methods, methods}, {0, NULL},
};

PyType_Spec plan_spec = {
    "fusestep._native._C.Plan", sizeof(Plan), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots,
};
