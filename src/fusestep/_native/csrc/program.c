// Runs stages of a program on the host, with no Python between them. A usual step passes all of its stages at once,
// and any other step passes them one by one. `Plan.run` in _C.pyi describes them.
#include "native.h"

enum { MOST_STAGES = 8 };

// What a stage hands on to later ones.
typedef struct {
    Plan *plan;
    PyObject *shared, *norm;  // owned
    double totals[MAX_TOTALS];
} Context;

static long kind_of(PyObject *stage) { return PyLong_AsLong(PyTuple_GetItem(stage, 0)); }

// Returns the norm, and puts it among the shared scalars.
static PyObject *take_norm(Context *context, PyObject *stage) {
    double order = PyFloat_AsDouble(PyTuple_GetItem(stage, 2)), largest = PyFloat_AsDouble(PyTuple_GetItem(stage, 3));
    PyObject *norm = context->norm = host_norm(context->plan, PyTuple_GetItem(stage, 1), order), *old = context->shared;
    if (!norm || norm == Py_None || !(PyFloat_AsDouble(norm) <= largest)) return NULL;
    context->shared = PyTuple_New(Py_SIZE(old));
    for (Py_ssize_t i = 0; context->shared && i < Py_SIZE(old); i++)
        PyTuple_SetItem(context->shared, i, Py_NewRef(i == NORM_PLACE ? norm : PyTuple_GetItem(old, i)));
    Py_DECREF(old);
    return context->shared ? Py_NewRef(norm) : NULL;
}

// Returns how many sums over all entries the graphs take, or -1 if they disagree.
static int count_totals(const Selection *scheduled) {
    int count = 0;
    for (Py_ssize_t e = 0; e < scheduled->count; e++) {
        int total_count = scheduled->entries[e]->signature->total_count;
        if (total_count && count && total_count != count) return -1;
        if (total_count) count = total_count;
    }
    return count;
}

// Does the part of a stage that writes nothing. Returns what the rest needs, or NULL, even with no error, to stop.
static PyObject *prepare(Context *context, PyObject *stage) {
    Plan *plan = context->plan;
    PyObject *function = PyTuple_GetItem(stage, 1), *schedules;
    double *totals = context->totals;
    int count;
    _Static_assert(MAX_TOTALS == 4, "all totals are passed on");
    switch (function ? kind_of(stage) : -1) {
    case NORM: return take_norm(context, stage);
    case TERMS:
        if ((count = count_totals(&plan->scheduled)) <= 0) return count ? NULL : Py_NewRef(Py_None);
        schedules = host_schedules(plan, function);
        if (schedules && run_sweeps(plan, stage, schedules, context->shared, totals)) Py_CLEAR(schedules);
        return schedules;
    case COMPILE: return run_map(plan, function, PyTuple_GetItem(stage, 2), Py_None) ? NULL : Py_NewRef(Py_None);
    case MAP: return Py_NewRef(function);
    case SWEEPS: return plan->scheduled.count ? host_schedules(plan, function) : Py_NewRef(Py_None);
    case GROUP_STATE: return PyObject_CallFunction(function, "((dddd))", totals[0], totals[1], totals[2], totals[3]);
    default: return PyErr_BadArgument(), NULL;
    }
}

static int store_group_state(PyObject *changes) {
    PyObject *group, *values;
    for (Py_ssize_t i = 0; i < PyList_Size(changes); i++)
        if (!PyArg_ParseTuple(PyList_GetItem(changes, i), "O!O", &PyDict_Type, &group, &values) ||
            PyDict_Update(group, values))
            return -1;
    return PyErr_Occurred() ? -1 : 0;
}

static int finish(Context *context, PyObject *stage, PyObject *prepared) {
    switch (prepared == Py_None ? -1 : kind_of(stage)) {
    case MAP: return run_map(context->plan, prepared, PyTuple_GetItem(stage, 2), context->shared);
    case SWEEPS: return run_sweeps(context->plan, stage, prepared, context->shared, context->totals);
    case GROUP_STATE: return store_group_state(prepared);
    default: return 0;
    }
}

PyObject *plan_run(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyTuple_CheckExact(args[0]) || Py_SIZE(args[0]) > MOST_STAGES || !PyTuple_Check(args[1]))
        return PyErr_BadArgument(), NULL;
    Context context = {.plan = (Plan *)self, .shared = Py_NewRef(args[1])};
    PyObject *stages = args[0], *prepared[MOST_STAGES];
    Py_ssize_t ready = 0, done = 0;
    while (ready < Py_SIZE(stages) && (prepared[ready] = prepare(&context, PyTuple_GetItem(stages, ready)))) ready++;
    if (ready == Py_SIZE(stages))
        while (done < ready && !finish(&context, PyTuple_GetItem(stages, done), prepared[done])) done++;
    while (ready--) Py_DECREF(prepared[ready]);
    Py_XDECREF(context.shared);
    if (PyErr_Occurred()) return Py_XDECREF(context.norm), NULL;
    return context.norm ? context.norm : Py_NewRef(Py_None);
}
