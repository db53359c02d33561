// Runs the whole program of a plan that lies on the host, with no Python between its stages: the norm, the sums over
// all entries, the kernels, and the groups' state. Whatever can fail comes before the first write.
#include "native.h"

enum { MAP_KERNEL_FOR, TERMS_FOR, SWEEPS_FOR, NORM_KERNEL_FOR, COMPILERS };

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

// Adds the entries' terms in their order, so that the thread count cannot change a sum.
static int sum_terms(Plan *plan, PyObject *terms_for, PyObject *shared, double *totals) {
    PyObject *schedules = host_schedules(plan, terms_for);
    double *terms = schedules ? calloc(plan->scheduled.count * MAX_TOTALS, sizeof(double)) : NULL;
    if (schedules && !terms) PyErr_NoMemory();
    int failed = !terms || run_schedules(plan, schedules, shared, totals, terms, Py_None, -1);
    for (Py_ssize_t i = 0; !failed && i < plan->scheduled.count * MAX_TOTALS; i++) totals[i % MAX_TOTALS] += terms[i];
    Py_XDECREF(schedules);
    free(terms);
    return failed;
}

static int store_group_state(PyObject *changes) {
    PyObject *group, *values;
    for (Py_ssize_t i = 0; i < PyList_Size(changes); i++)
        if (!PyArg_ParseTuple(PyList_GetItem(changes, i), "O!O", &PyDict_Type, &group, &values) || PyDict_Update(group, values))
            return -1;
    return PyErr_Occurred() ? -1 : 0;
}

static void update(Plan *plan, PyObject *compilers, PyObject *passes, PyObject *shared, PyObject *group_state_after) {
    double totals[MAX_TOTALS] = {0};
    int total_count = count_totals(&plan->scheduled);
    if (total_count < 0 || (total_count && sum_terms(plan, PyTuple_GetItem(compilers, TERMS_FOR), shared, totals))) return;
    PyObject *schedules = plan->scheduled.count ? host_schedules(plan, PyTuple_GetItem(compilers, SWEEPS_FOR)) : NULL;
    if (plan->scheduled.count && !schedules) return;
    _Static_assert(MAX_TOTALS == 4, "all totals are passed on");
    PyObject *changes = group_state_after == Py_None ? NULL :
        PyObject_CallFunction(group_state_after, "((dddd))", totals[0], totals[1], totals[2], totals[3]);
    if ((changes || group_state_after == Py_None) && !run_map(plan, PyTuple_GetItem(compilers, MAP_KERNEL_FOR), passes, shared) &&
        !(schedules && run_schedules(plan, schedules, shared, totals, NULL, Py_None, -1)) && changes)
        store_group_state(changes);
    Py_XDECREF(schedules);
    Py_XDECREF(changes);
}

static PyObject *with_norm(PyObject *statistics, PyObject *norm) {
    PyObject *result = PyTuple_New(Py_SIZE(statistics));
    for (Py_ssize_t i = 0; result && i < Py_SIZE(statistics); i++)
        PyTuple_SetItem(result, i, Py_NewRef(i == NORM_PLACE ? norm : PyTuple_GetItem(statistics, i)));
    return result;
}

PyObject *plan_run(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    enum { COMPILER_TUPLE, PASSES, SHARED, ORDER, LARGEST_NORM, GROUP_STATE_AFTER, ARGUMENTS };
    Plan *plan = (Plan *)self;
    if (count != ARGUMENTS || !plan->is_on_host || PyTuple_Size(args[COMPILER_TUPLE]) != COMPILERS || !PyTuple_Check(args[SHARED]))
        return PyErr_BadArgument(), NULL;
    PyObject *norm, *shared;
    if (args[ORDER] == Py_None) {
        norm = Py_NewRef(Py_None), shared = Py_NewRef(args[SHARED]);
    } else {
        norm = host_norm(plan, PyTuple_GetItem(args[COMPILER_TUPLE], NORM_KERNEL_FOR), PyFloat_AsDouble(args[ORDER]));
        if (!norm || norm == Py_None || !(PyFloat_AsDouble(norm) <= PyFloat_AsDouble(args[LARGEST_NORM]))) return norm;
        shared = with_norm(args[SHARED], norm);
    }
    if (shared) update(plan, args[COMPILER_TUPLE], args[PASSES], shared, args[GROUP_STATE_AFTER]);
    Py_XDECREF(shared);
    if (PyErr_Occurred()) Py_CLEAR(norm);
    return norm;
}
