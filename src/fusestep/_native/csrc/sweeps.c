// Runs schedules of several sweeps on the host, as _backends/llvm/sweeps.py compiles them.
//
// A schedule knows no sizes. It gives each as `axes`, a bit mask that counts from the last dimension, and means the
// product of those dimensions' sizes.
#include "native.h"

#include <math.h>

enum {
    LINE = CACHE_LINE / sizeof(double),
    MAX_EXTENTS = MAX_DIMS * (1 + MAX_TEMPORARIES),
    NARROW = 16,           // kernels are compiled for each length of the innermost dimension up to this one
    ONE_THREAD = 65536,    // the most elements of an entry whose sweeps all run on one thread
    ON_THE_STACK = 16384,  // the largest workspace of such an entry
    SWEEP_COST = 256,      // what starting a sweep costs, in elements
    MOST_CHUNKS = 256,
    ELEMENTS_A_PART = 64,  // for each value that a chunk keeps to itself, it has at least so many elements
};

// How a sweep gets at one of its temporaries.
typedef struct {
    int kind;
    int slot;  // in the workspace; for a total, which one
    int axes;
} Access;

// `_SWEEP` and `_SCHEDULE` in llvm/sweeps.py pack these two, field by field.
typedef struct {
    Prologue prologue;
    ElementLoop element_loop;
    unsigned long long scalar_outputs;  // a bit for each operand
    int has_elements, axes;
    int outer_axes, unit;  // a chunk has whole steps of the outermost loop, and a multiple of `unit` elements
    int is_backward;       // whether a thread takes its last chunk first
    int access_count, extent_count;
    Access accesses[MAX_TEMPORARIES];    // for the operands that follow the entry's own
    unsigned char extents[MAX_EXTENTS];  // the axes of the lengths and strides of the kernel's loops
} Sweep;

typedef struct {
    int slot_count, result_count, sweep_count;
    Sweep sweeps[];
} Schedule;

// A workspace is an array of float64. It begins with a slot for each temporary, and then the prologue's results.
typedef struct {
    int64_t start, count;
} Slot;

// Returns the next start of a cache line. A vector that straddles two costs twice as much to load or store.
static void *aligned(void *memory) { return (char *)memory + -(uintptr_t)memory % CACHE_LINE; }

static int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

// A shape is its number of dimensions, its sizes and its strides.
static int64_t count_of(const int64_t *shape, int axes) {
    int64_t count = 1;
    for (int64_t d = shape[0]; d && axes; d--, axes >>= 1) count *= axes & 1 ? shape[d] : 1;
    return count;
}

// Descriptions

static bool look_alike(const Plan *plan, const Entry *a, const Entry *b) {
    const int64_t *shape = plan->shapes[a - plan->entries], *theirs = plan->shapes[b - plan->entries];
    return a->signature == b->signature && !memcmp(shape, theirs, (1 + 2 * shape[0]) * sizeof *shape) &&
           !memcmp(plan->dtypes + a->first, plan->dtypes + b->first, a->signature->count);
}

// Returns an entry's graph, dtypes and shape. With `schedule_for`, it returns that function's schedule for the entry.
static PyObject *describe(const Plan *plan, const Entry *entry, PyObject *schedule_for) {
    const int64_t *shape = plan->shapes[entry - plan->entries], *last_size = shape + shape[0];
    const int64_t *last_stride = last_size + shape[0];
    PyObject *graph = entry->signature->graph;
    PyObject *codes = PyBytes_FromStringAndSize((char *)plan->dtypes + entry->first, entry->signature->count);
    if (!schedule_for)
        return Py_BuildValue("ONN", graph, codes, PyBytes_FromStringAndSize((char *)(shape + 1), 2 * shape[0] * sizeof *shape));
    signed char order[MAX_DIMS];
    int count = 0;
    for (int axis = 0; axis < shape[0]; axis++) {  // an insertion sort by stride
        if (last_size[-axis] == 1) continue;
        int at = count++;
        for (; at && last_stride[-order[at - 1]] > last_stride[-axis]; at--) order[at] = order[at - 1];
        order[at] = (signed char)axis;
    }
    int width = count && last_size[-*order] <= NARROW ? (int)last_size[-*order] : 0;
    return PyObject_CallFunction(schedule_for, "ONNi", graph, codes, PyBytes_FromStringAndSize((char *)order, count), width);
}

static PyObject *describe_all(const Plan *plan, long number, PyObject *schedule_for) {
    enum { RECENT = 4 };  // layers repeat, so one of the last few descriptions often serves
    const Entry *recent[RECENT];
    PyObject *positions = PyList_New(0), *descriptions = PyList_New(0);
    for (Py_ssize_t e = 0, found = 0; !PyErr_Occurred() && e < plan->scheduled.count; e++) {
        const Entry *entry = plan->scheduled.entries[e];
        if (entry->device != number) continue;
        PyObject *item = NULL, *position = PyLong_FromSsize_t(entry - plan->entries);
        for (Py_ssize_t other = found - 1; !item && other >= 0 && other >= found - RECENT; other--)
            if (look_alike(plan, entry, recent[other % RECENT])) item = Py_NewRef(PyList_GetItem(descriptions, other));
        if (position && (item || (item = describe(plan, entry, schedule_for))) && !PyList_Append(descriptions, item))
            PyList_Append(positions, position);
        recent[found++ % RECENT] = entry;
        Py_XDECREF(item);
        Py_XDECREF(position);
    }
    if (PyErr_Occurred()) return Py_XDECREF(positions), Py_XDECREF(descriptions), NULL;
    return Py_BuildValue("NN", positions, descriptions);
}

PyObject *plan_scheduled(PyObject *self, PyObject *args) {
    PyObject *schedule_for = NULL;
    long device;
    return PyArg_ParseTuple(args, "l|O", &device, &schedule_for) ? describe_all((Plan *)self, device, schedule_for) : NULL;
}

// Returns a list of the host's schedules. `source` is that list, or the function that gives each of them.
PyObject *host_schedules(Plan *plan, PyObject *source) {
    if (PyList_Check(source)) return Py_NewRef(source);
    PyObject *both = describe_all(plan, HOST, source), *schedules = both ? Py_NewRef(PyTuple_GetItem(both, 1)) : NULL;
    return Py_XDECREF(both), schedules;
}

PyObject *plan_scheduled_graphs(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    const Plan *plan = (Plan *)self;
    PyObject *graphs = PySet_New(NULL);
    for (const Entry *entry = plan->entries; graphs && entry < plan->entries + plan->size; entry++) {
        bool is_new = entry == plan->entries || entry->signature != entry[-1].signature;
        if (is_new && entry->signature->needs_schedule && PySet_Add(graphs, entry->signature->graph)) Py_CLEAR(graphs);
    }
    return graphs;
}

// Running

typedef struct {
    const Entry *entry;
    const Schedule *schedule;
    const double *scalars;
    const int64_t *shape, *whole;  // the second is of the sharded tensor that it is a part of, or else its own
    double *workspace, *terms;
    int64_t start;  // among the small entries' elements, or -1 for a large one
} Work;

typedef struct {
    const Plan *plan;
    Work *work;
    Py_ssize_t count;
    long long only_sweep;  // or -1 for all
    const double *totals;
} Job;

// One sweep of one entry.
typedef struct {
    const Job *job;
    const Work *work;
    const Sweep *sweep;
    double *workspace;
    int64_t count, chunk;  // in elements. A thread takes whole chunks, so that the thread count cannot change a sum
    int64_t extents[MAX_EXTENTS];
} Pass;

// Returns whether each chunk of a sweep adds to all of a temporary's values. It then gets a copy of its own.
static bool has_parts(const Sweep *sweep, const Access *access) {
    return access->kind >= SUM && !(access->axes & sweep->outer_axes);
}

// Returns how many of a sweep's `count` elements make a chunk. It depends on the shape alone.
static int64_t chunk_of(const Sweep *sweep, const int64_t *shape, int64_t count) {
    if (count <= ONE_THREAD) return ONE_THREAD;
    int64_t least = ONE_THREAD / 2, chunks = 1, unit = count / count_of(shape, sweep->outer_axes);
    for (const Access *access = sweep->accesses; access < sweep->accesses + sweep->access_count; access++) {
        int64_t needed = has_parts(sweep, access) ? ELEMENTS_A_PART * count_of(shape, access->axes) : 0;
        if (needed > least) least = needed;
    }
    while (chunks < MOST_CHUNKS && 2 * chunks * least <= count) chunks *= 2;  // most thread counts divide these evenly
    while (unit % sweep->unit) unit *= 2;
    return divide_up(count, chunks * unit) * unit;
}

// Returns the length of an entry's workspace. It fills in the slots, unless they are NULL.
static int64_t lay_out(const Work *work, Slot *slots) {
    const Schedule *schedule = work->schedule;
    int64_t length = divide_up(2 * schedule->slot_count + schedule->result_count + 1, LINE) * LINE;
    for (const Sweep *sweep = schedule->sweeps; sweep < schedule->sweeps + schedule->sweep_count; sweep++) {
        int64_t count = count_of(work->shape, sweep->axes);
        int64_t chunks = count > ONE_THREAD ? divide_up(count, chunk_of(sweep, work->shape, count)) : 1;
        for (const Access *access = sweep->accesses; access < sweep->accesses + sweep->access_count; access++) {
            if (access->kind < WRITE) continue;
            Slot slot = {length, count_of(work->shape, access->axes)};
            if (slots) slots[access->slot] = slot;
            length += divide_up(slot.count * (has_parts(sweep, access) ? chunks : 1), LINE) * LINE;
        }
    }
    return length;
}

static Slot slot_of(const Pass *pass, const Access *access) { return ((Slot *)pass->workspace)[access->slot]; }
static double *results_of(const Pass *pass) { return pass->workspace + 2 * pass->work->schedule->slot_count; }

static void start_reduction(const Access *access, double *values, int64_t count) {
    if (access->kind == SUM) memset(values, 0, count * sizeof *values);
    else for (int64_t i = 0; i < count; i++) values[i] = -INFINITY;
}

// Joins the later chunks' copies of a reduction to the first, in order.
static void join_parts(const Access *access, double *values, int64_t count, int64_t parts) {
    for (const double *part = values + count; --parts > 0; part += count)
        for (int64_t i = 0; i < count; i++) {
            if (access->kind == SUM) values[i] += part[i];
            else if (part[i] > values[i] || isnan(part[i])) values[i] = part[i];
        }
}

static void run_chunk(const Pass *pass, int64_t chunk) {
    const Sweep *sweep = pass->sweep;
    const Entry *entry = pass->work->entry;
    int operands = entry->signature->count;
    char *data[MAX_OPERANDS + MAX_TEMPORARIES + 1];
    memcpy(data, pass->job->plan->data + entry->first, operands * sizeof *data);
    for (int i = 0; i < sweep->access_count; i++) {
        const Access *access = sweep->accesses + i;
        if (access->kind < READ) continue;
        Slot slot = slot_of(pass, access);
        double *values = pass->workspace + slot.start;
        if (chunk && has_parts(sweep, access)) start_reduction(access, values += chunk * slot.count, slot.count);
        data[operands + i] = (char *)values;
    }
    data[operands + sweep->access_count] = (char *)pass->extents;
    int64_t begin = chunk * pass->chunk, end = pass->count - begin > pass->chunk ? begin + pass->chunk : pass->count;
    sweep->element_loop(data, results_of(pass), begin, end, 0);
}

static void run_chunks(int64_t begin, int64_t end, void *context) {
    const Pass *pass = context;
    int64_t first = divide_up(begin, pass->chunk), last = divide_up(end, pass->chunk) - 1;
    for (int64_t i = 0; i <= last - first; i++) run_chunk(pass, pass->sweep->is_backward ? last - i : first + i);
}

static int run_elements(Pass *pass) {
    const Sweep *sweep = pass->sweep;
    const Work *work = pass->work;
    pass->count = count_of(work->shape, sweep->axes);
    pass->chunk = chunk_of(sweep, work->shape, pass->count);
    for (int i = 0; i < sweep->extent_count; i++) pass->extents[i] = count_of(work->shape, sweep->extents[i]);
    if (work->start >= 0) {  // which may have no GIL to release
        run_chunks(0, pass->count, pass);
    } else if (parallel_for(pass->count, pass->count, work->entry->count, run_chunks, pass)) {
        return -1;
    }
    for (const Access *access = sweep->accesses; access < sweep->accesses + sweep->access_count; access++) {
        if (pass->count <= pass->chunk || !has_parts(sweep, access)) continue;
        Slot slot = slot_of(pass, access);
        join_parts(access, pass->workspace + slot.start, slot.count, divide_up(pass->count, pass->chunk));
    }
    return 0;
}

static int run_sweep(Pass *pass) {
    const Plan *plan = pass->job->plan;
    const Sweep *sweep = pass->sweep;
    const Entry *entry = pass->work->entry;
    int operands = entry->signature->count;
    double state[MAX_OPERANDS + MAX_TEMPORARIES], *results = results_of(pass);
    for (int i = 0; i < operands; i++)
        if (!(entry->signature->per_element >> i & 1)) state[i] = load_scalar(plan, entry->first + i);
    for (int i = 0; i < sweep->access_count; i++) {
        const Access *access = sweep->accesses + i;
        Slot slot = access->kind >= SCALAR ? slot_of(pass, access) : (Slot){0};
        if (access->kind == CONSTANT) state[operands + i] = (double)count_of(pass->work->whole, access->axes);
        if (access->kind == TOTAL) state[operands + i] = pass->job->totals[access->slot];
        if (access->kind == SCALAR) state[operands + i] = pass->workspace[slot.start];
        if (access->kind >= SUM) start_reduction(access, pass->workspace + slot.start, slot.count);
    }
    sweep->prologue(pass->work->scalars, state, results);
    if (sweep->has_elements && run_elements(pass)) return -1;
    for (int i = 0; sweep->scalar_outputs >> i; i++) {
        if (!(sweep->scalar_outputs >> i & 1)) continue;
        if (i < operands) store_scalar(plan, entry->first + i, *results++);
        else pass->work->terms[sweep->accesses[i - operands].slot] = *results++;
    }
    return 0;
}

static int run_entry(const Job *job, const Work *work, double *spare) {
    Pass pass;  // an initializer would clear all of its extents
    pass.job = job, pass.work = work, pass.workspace = work->workspace ? work->workspace : aligned(spare);
    lay_out(work, (Slot *)pass.workspace);
    for (int s = 0; s < work->schedule->sweep_count; s++) {
        pass.sweep = work->schedule->sweeps + s;
        if ((job->only_sweep < 0 || job->only_sweep == s) && run_sweep(&pass)) return -1;
    }
    return 0;
}

static void run_small_entries(int64_t begin, int64_t end, void *context) {
    const Job *job = context;
    double workspace[ON_THE_STACK + LINE];
    for (Py_ssize_t e = 0; e < job->count; e++) {
        // Terms are found backwards, so that the update begins with the entries that are still in the cache.
        const Work *work = job->work + (job->work->terms ? job->count - 1 - e : e);
        if (begin <= work->start && work->start < end) run_entry(job, work, workspace);
    }
}

// Threads share out the small entries, and then take the sweeps of each large one together.
static int run_job(Job *job, bool writes) {
    int64_t total = 0, elements = 0, largest = 0, workspace = 0;
    for (Work *work = job->work; work < job->work + job->count; work++) {
        int64_t count = work->entry->count, length = work->workspace ? 0 : lay_out(work, NULL);
        bool is_small = count <= ONE_THREAD && length <= ON_THE_STACK;
        work->start = is_small ? total : -1;
        if (is_small) total += count + SWEEP_COST * work->schedule->sweep_count, elements += count + SWEEP_COST;
        if (is_small && count > largest) largest = count;
        if (!is_small && length > workspace) workspace = length;
    }
    double *spare = allocate(workspace + LINE, sizeof(double));
    if (spare && writes) mark_written((Plan *)job->plan, &job->plan->scheduled, HOST);
    int failed = !spare || parallel_for(total, elements, largest, run_small_entries, job);
    for (const Work *work = job->work; !failed && work < job->work + job->count; work++)
        failed = work->start < 0 && run_entry(job, work, spare);
    free(spare);
    return failed;
}

// Gives an entry the shape of its whole tensor, and a workspace that outlasts the call.
static bool read_shard(PyObject *shard, Work *work) {
    PyObject *workspace, *whole;
    if (!PyArg_ParseTuple(shard, "YS", &workspace, &whole) || PyByteArray_Resize(workspace, lay_out(work, NULL) * sizeof(double)))
        return false;
    work->workspace = (double *)PyByteArray_AsString(workspace);
    work->whole = (int64_t *)PyBytes_AsString(whole);
    return true;
}

static int find_work(Job *job, PyObject *schedules, PyObject *shared, PyObject *shards, double *scalars, double *terms) {
    for (Py_ssize_t e = 0; e < job->count; e++) {
        const Entry *entry = job->plan->scheduled.entries[e];
        PyObject *schedule = PyTuple_GetItem(PyList_GetItem(schedules, e), 0);
        if (!schedule || !PyByteArray_Check(schedule)) return PyErr_BadArgument() - 1;
        Work *work = job->work + e;
        *work = (Work){entry, (Schedule *)PyByteArray_AsString(schedule), .terms = terms ? terms + e * MAX_TOTALS : NULL};
        work->shape = work->whole = job->plan->shapes[entry - job->plan->entries];
        if (shards != Py_None && !read_shard(PyList_GetItem(shards, e), work)) return -1;
        if (e && entry->scalars == work[-1].entry->scalars) {
            work->scalars = work[-1].scalars;
            continue;
        }
        if (read_scalars(shared, scalars, MAX_SCALARS) ||
            read_scalars(entry->scalars, scalars + Py_SIZE(shared), MAX_SCALARS - Py_SIZE(shared)))
            return -1;
        work->scalars = scalars;
        scalars += MAX_SCALARS;
    }
    return PyErr_Occurred() ? -1 : 0;
}

// Runs a stage of SWEEPS, or one of TERMS, which it adds up in the entries' order so that threads cannot change a sum.
int run_sweeps(Plan *plan, PyObject *stage, PyObject *schedules, PyObject *shared, double *totals) {
    Job job = {plan, .count = plan->scheduled.host_count, .only_sweep = -1, .totals = totals};
    PyObject *source, *given = NULL, *shards = Py_None;
    unsigned long long address = 0;
    int kind;
    if (!PyArg_ParseTuple(stage, "iO|O!KOL", &kind, &source, &PyTuple_Type, &given, &address, &shards, &job.only_sweep) ||
        (given && read_scalars(given, totals, MAX_TOTALS)))
        return -1;
    if (Py_SIZE(schedules) != job.count || (shards != Py_None && PyList_Size(shards) != job.count))
        return PyErr_BadArgument() - 1;
    if (!(job.work = allocate(job.count, sizeof(Work) + (MAX_SCALARS + MAX_TOTALS) * sizeof(double)))) return -1;
    Py_ssize_t term_count = kind == TERMS ? job.count * MAX_TOTALS : 0;
    double *room = memset(job.work + job.count, 0, term_count * sizeof *room);
    double *terms = kind != TERMS ? NULL : address ? (double *)(uintptr_t)address : room;
    int failed = find_work(&job, schedules, shared, shards, room + term_count, terms) || run_job(&job, !terms);
    for (Py_ssize_t i = 0; i < term_count; i++) totals[i % MAX_TOTALS] += terms[i];
    free(job.work);
    return failed;
}
