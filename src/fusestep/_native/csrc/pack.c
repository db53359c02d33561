// Writes one GPU's entries as the words that its kernels read. shared.h describes the words.
#include "native.h"

typedef struct {
    int64_t kind, payload;  // kind 0 holds a float64 itself; the others hold an address
} Scalar;

// The entries that share a kernel.
typedef struct {
    const Entry *sample;
    Py_ssize_t entries, stride;
    int64_t blocks, *next;
} Launch;

static int64_t *put_entry(Launch *launch, const Entry *entry, int64_t block) {
    int64_t *words = launch->next;
    words[FIRST_BLOCK] = launch->blocks;
    words[COUNT] = entry->count;
    words[DTYPE] = words[SCALARS] = 0;
    launch->next += launch->stride;
    launch->blocks += entry->count ? (entry->count - 1) / block + 1 : 1;  // never 0, which shortens a kernel's search
    return words;
}

static PyObject *new_words(Launch *launch) {
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, launch->entries * launch->stride * sizeof(int64_t));
    if (bytes) launch->next = (int64_t *)PyBytes_AsString(bytes);
    return bytes;
}

static int put_scalars(PyObject *tuple, PyObject *locate, Scalar *scalars) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); i++) {
        PyObject *item = PyTuple_GetItem(tuple, i);
        long long kind = 0, payload;
        if (PyFloat_Check(item) || PyLong_Check(item)) {
            double value = PyFloat_AsDouble(item);
            memcpy(&payload, &value, sizeof payload);
        } else {
            PyObject *found = PyObject_CallFunctionObjArgs(locate, item, NULL);
            if (found) PyArg_ParseTuple(found, "LL", &kind, &payload);
            Py_XDECREF(found);
        }
        if (PyErr_Occurred()) return -1;
        scalars[i] = (Scalar){kind, payload};
    }
    return 0;
}

// Each run of entries with the same scalars gets the shared ones and then its own. `starts` says where, for each entry.
static PyObject *pack_scalars(Entry **entries, Py_ssize_t count, PyObject *shared, PyObject *locate, int64_t *starts) {
    Py_ssize_t shared_count = PyTuple_Size(shared), total = 0;
    for (Py_ssize_t e = 0; e < count; e++) {
        bool is_same = e && entries[e - 1]->scalars == entries[e]->scalars;
        starts[e] = is_same ? starts[e - 1] : total;
        if (!is_same) total += shared_count + PyTuple_Size(entries[e]->scalars);
    }
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, total * sizeof(Scalar));
    for (Py_ssize_t e = 0; bytes && e < count; e++) {
        if (e && starts[e] == starts[e - 1]) continue;
        Scalar *first = (Scalar *)PyBytes_AsString(bytes), *run = first + starts[e];
        if (e) memcpy(run, first, shared_count * sizeof(Scalar));
        if ((!e && put_scalars(shared, locate, run)) || put_scalars(entries[e]->scalars, locate, run + shared_count))
            Py_CLEAR(bytes);
    }
    return bytes;
}

// Kernels see real numbers, and read a scalar's width at run time.
static void kernel_dtypes(const Plan *plan, const Entry *entry, char *dtypes) {
    for (int i = 0; i < entry->signature->count; i++)
        dtypes[i] = entry->signature->per_element >> i & 1 ? plan->dtypes[entry->first + i] & ~COMPLEX : CODE_float32;
}

static Launch *launch_of(const Plan *plan, const Entry *entry, Launch *launches, Py_ssize_t *count) {
    char dtypes[MAX_OPERANDS], theirs[MAX_OPERANDS];
    kernel_dtypes(plan, entry, dtypes);
    for (Launch *launch = launches + *count; launch-- > launches;) {
        if (launch->sample->signature->graph != entry->signature->graph) continue;
        kernel_dtypes(plan, launch->sample, theirs);
        if (!memcmp(dtypes, theirs, entry->signature->count)) return launch;
    }
    launches[*count] = (Launch){.sample = entry, .stride = POINTERS + entry->signature->count};
    return launches + (*count)++;
}

static PyObject *pack_entries(const Plan *plan, Entry **entries, Py_ssize_t size, int64_t block,
                              const int64_t *starts) {
    Py_ssize_t count = 0;
    Launch *launches = allocate(size, sizeof(Launch) + sizeof(Launch *)), **chosen = (Launch **)(launches + size);
    if (!launches) return NULL;
    for (Py_ssize_t e = 0; e < size; e++) (chosen[e] = launch_of(plan, entries[e], launches, &count))->entries++;
    PyObject *result = PyList_New(count);
    for (Py_ssize_t i = 0; result && i < count; i++) {
        PyObject *words = new_words(launches + i);
        if (!words || PyList_SetItem(result, i, words)) Py_CLEAR(result);
    }
    for (Py_ssize_t e = 0; result && e < size; e++) {
        int64_t *words = put_entry(chosen[e], entries[e], block);
        words[SCALARS] = 2 * starts[e];
        for (int i = 0; i < entries[e]->signature->count; i++) {
            words[DTYPE] |= (int64_t)(plan->dtypes[entries[e]->first + i] == CODE_float64) << i;
            words[POINTERS + i] = (int64_t)plan->data[entries[e]->first + i];
        }
    }
    for (Py_ssize_t i = 0; result && i < count; i++) {
        const Signature *signature = launches[i].sample->signature;
        char dtypes[MAX_OPERANDS];
        kernel_dtypes(plan, launches[i].sample, dtypes);
        PyObject *item = Py_BuildValue("ON(OnL)", signature->graph, PyBytes_FromStringAndSize(dtypes, signature->count),
                                       PyList_GetItem(result, i), launches[i].entries, (long long)launches[i].blocks);
        if (!item || PyList_SetItem(result, i, item)) Py_CLEAR(result);
    }
    free(launches);
    return result;
}

// Returns a new array of the selected entries that are on one device, with room for a word for each after it.
static Entry **entries_on(const Selection *selection, int device, Py_ssize_t block, Py_ssize_t *count) {
    if (block <= 0) return PyErr_SetString(PyExc_ValueError, "a block needs at least one element"), NULL;
    Entry **entries = allocate(selection->count, sizeof(Entry *) + sizeof(int64_t));
    *count = 0;
    for (Py_ssize_t e = selection->host_count; entries && e < selection->count; e++)
        if (selection->entries[e]->device == device) entries[(*count)++] = selection->entries[e];
    return entries;
}

PyObject *plan_pack(PyObject *self, PyObject *args) {
    const Plan *plan = (Plan *)self;
    PyObject *shared, *locate, *scalars = NULL, *launches = NULL, *result = NULL;
    int device, needs_schedule = false;
    Py_ssize_t block, count;
    if (!PyArg_ParseTuple(args, "inO!O|p", &device, &block, &PyTuple_Type, &shared, &locate, &needs_schedule)) return NULL;
    Entry **entries = entries_on(needs_schedule ? &plan->scheduled : &plan->mapped, device, block, &count);
    if (!entries) return NULL;
    int64_t *starts = (int64_t *)(entries + count);
    if ((scalars = pack_scalars(entries, count, shared, locate, starts)) &&
        (launches = pack_entries(plan, entries, count, block, starts)))
        result = PyTuple_Pack(2, launches, scalars);
    free(entries);
    Py_XDECREF(scalars);
    Py_XDECREF(launches);
    return result;
}

PyObject *plan_pack_gradients(PyObject *self, PyObject *args) {
    const Plan *plan = (Plan *)self;
    int device;
    Py_ssize_t block;
    if (!PyArg_ParseTuple(args, "in", &device, &block)) return NULL;
    Launch launch = {.stride = POINTERS + 1};
    Entry **entries = entries_on(&plan->measured, device, block, &launch.entries);
    PyObject *bytes = entries ? new_words(&launch) : NULL;
    for (Py_ssize_t e = 0; bytes && e < launch.entries; e++) {
        Py_ssize_t gradient = entries[e]->first + entries[e]->signature->gradient;
        int64_t *words = put_entry(&launch, entries[e], block);
        words[DTYPE] = plan->dtypes[gradient] & ~COMPLEX;
        words[POINTERS] = (int64_t)plan->data[gradient];
    }
    free(entries);
    return Py_BuildValue("NnL", bytes, launch.entries, (long long)launch.blocks);
}
