// Runs compiled kernels on the host. The entries are laid end to end, and threads take stretches of them.
#include "native.h"

#include <math.h>

enum {
    ENTRY_COST = 64,     // what starting an entry costs, in elements
    MAP_UNIT = CODE_BLOCK,  // threads part at multiples of this, so that they share no block, and seldom a cache line
    NORM_BLOCK = 8192,   // partial results cover fixed blocks, so that the thread count cannot change a sum
    UNCACHED = 1 << 23,  // fewer elements may be in a core's cache, so each thread keeps to one stretch
};

typedef struct {
    PyObject *owner;  // keeps the code in memory
    Prologue prologue;
    ElementLoop element_loop;
    Py_ssize_t result_count;  // the new value of each scalar that is written, then the uniforms
} Kernel;

// What a job knows about one entry.
typedef struct {
    int64_t start;  // among all entries' elements
    const Kernel *kernel;
    size_t results;  // where its results, or its partial sums, begin
} Work;

typedef struct Job {
    Plan *plan;
    Entry **entries;
    Work *work;
    Py_ssize_t count;
    int64_t unit;
    void (*run)(const struct Job *, const Entry *, const Work *, int64_t begin, int64_t end);
    double *results;
    ElementLoop reductions[FIRST_INTEGER];
    double order;
} Job;

static int64_t round_up(int64_t value, int64_t power_of_two) { return (value + power_of_two - 1) & -power_of_two; }

static void run_stretch(int64_t begin, int64_t end, void *context) {
    const Job *job = context;
    Py_ssize_t e = 0;
    for (Py_ssize_t high = job->count; high - e > 1;) {
        Py_ssize_t middle = (e + high) / 2;
        if (job->work[middle].start <= begin) e = middle; else high = middle;
    }
    for (; e < job->count && job->work[e].start < end; e++) {
        const Entry *entry = job->entries[e];
        int64_t start = job->work[e].start;
        int64_t from = begin > start ? round_up(begin - start, job->unit) : 0;
        int64_t to = round_up(end - start, job->unit);
        if (to > entry->count) to = entry->count;
        if (from < to) job->run(job, entry, job->work + e, from, to);
    }
}

static int launch(Job *job) {
    int64_t total = 0, largest = 0;
    for (Py_ssize_t e = 0; e < job->count; e++) {
        int64_t count = job->entries[e]->count;
        job->work[e].start = total;
        total += count + ENTRY_COST;
        if (count > largest && !job->entries[e]->rows) largest = count;
    }
    if (total >= UNCACHED) return parallel_in_pieces(total, largest, run_stretch, job);
    return parallel_for(total, total - ENTRY_COST * job->count, largest, run_stretch, job);
}

static void *address_in(PyObject *kernel, Py_ssize_t index) {
    PyObject *item = PyErr_Occurred() ? NULL : PyTuple_GetItem(kernel, index);
    return item ? PyLong_AsVoidPtr(item) : NULL;
}

// Map

static bool share_a_kernel(const Plan *plan, const Entry *a, const Entry *b) {
    return a->signature == b->signature && !a->rows == !b->rows &&
           !memcmp(plan->dtypes + a->first, plan->dtypes + b->first, a->signature->count);
}

// Gives each entry its kernel, and appends the new ones to `*end`. Returns how many results there can be, or -1.
static Py_ssize_t find_kernels(Job *job, PyObject *kernel_for, PyObject *passes, Kernel **end) {
    Py_ssize_t results = 0;
    Kernel *kernel = NULL;
    for (Py_ssize_t e = 0; e < job->count; e++) {
        const Entry *entry = job->entries[e];
        if (!e || !share_a_kernel(job->plan, entry, job->entries[e - 1])) {
            const Signature *signature = entry->signature;
            PyObject *dtypes = PyBytes_FromStringAndSize((char *)job->plan->dtypes + entry->first, signature->count);
            PyObject *on_rows = entry->rows ? Py_True : Py_False;
            PyObject *found =
                dtypes ? PyObject_CallFunctionObjArgs(kernel_for, signature->graph, passes, dtypes, on_rows, NULL) : NULL;
            Py_XDECREF(dtypes);
            if (!found) return -1;
            kernel = (*end)++;
            *kernel = (Kernel){found, (Prologue)address_in(found, 0), (ElementLoop)address_in(found, 1),
                               (Py_ssize_t)address_in(found, 2)};
            if (PyErr_Occurred()) return -1;
        }
        job->work[e].kernel = kernel;
        results += kernel->result_count;
    }
    return results;
}

int read_scalars(PyObject *tuple, double *scalars, Py_ssize_t room) {
    Py_ssize_t count = Py_SIZE(tuple);
    if (count > room) PyErr_Format(PyExc_ValueError, "a kernel takes at most %d scalar arguments", MAX_SCALARS);
    for (Py_ssize_t i = 0; i < count && i < room; i++) scalars[i] = PyFloat_AsDouble(PyTuple_GetItem(tuple, i));
    return PyErr_Occurred() ? -1 : 0;
}

double load_scalar(const Plan *plan, Py_ssize_t operand) {
    float narrow;
    double wide;
    if (plan->dtypes[operand] == CODE_float64) return memcpy(&wide, plan->data[operand], sizeof wide), wide;
    return memcpy(&narrow, plan->data[operand], sizeof narrow), narrow;
}

void store_scalar(const Plan *plan, Py_ssize_t operand, double wide) {
    float narrow = (float)wide;
    if (plan->dtypes[operand] == CODE_float64) memcpy(plan->data[operand], &wide, sizeof wide);
    else memcpy(plan->data[operand], &narrow, sizeof narrow);
}

// Neighbours mostly agree in their scalars and step counts, and then share one result.
static int run_prologues(Job *job, PyObject *shared) {
    double scalars[MAX_SCALARS], state[MAX_OPERANDS + 1] = {0};
    if (read_scalars(shared, scalars, MAX_SCALARS)) return -1;
    const PyObject *current = NULL;
    size_t results = 0, next = 0;
    for (Py_ssize_t e = 0; e < job->count; e++) {
        const Entry *entry = job->entries[e];
        Work *work = job->work + e;
        bool differs = !e || work->kernel != work[-1].kernel;
        if (entry->scalars != current) {
            if (read_scalars(entry->scalars, scalars + Py_SIZE(shared), MAX_SCALARS - Py_SIZE(shared))) return -1;
            current = entry->scalars;
            differs = true;
        }
        for (int i = 0; i < entry->signature->count; i++) {
            if (entry->signature->per_element >> i & 1) continue;
            double value = load_scalar(job->plan, entry->first + i);
            differs |= memcmp(state + i, &value, sizeof value) != 0;
            state[i] = value;
        }
        if (entry->rows) {  // a rule may take the mean of a row, so its width follows the state
            double *width = state + entry->signature->count, last = *width;
            differs |= (*width = (double)width_of(entry->rows)) != last;
        }
        if (differs) {
            results = next;
            next += work->kernel->result_count;
            work->kernel->prologue(scalars, state, job->results + results);
        }
        work->results = results;
    }
    return 0;
}

static void store_scalars(const Job *job) {
    for (Py_ssize_t e = 0; e < job->count; e++) {
        const Entry *entry = job->entries[e];
        const double *results = job->results + job->work[e].results;
        uint32_t written = entry->signature->written & ~entry->signature->per_element;
        for (int i = 0; written; i++, written >>= 1)
            if (written & 1) store_scalar(job->plan, entry->first + i, *results++);
    }
}

static void map_entry(const Job *job, const Entry *entry, const Work *work, int64_t begin, int64_t end) {
    ElementLoop kernel = work->kernel->element_loop;
    if (entry->rows) run_rows(job->plan, entry, kernel, job->results + work->results, begin, end);
    else kernel(job->plan->data + entry->first, job->results + work->results, begin, end, 0);
}

static int launch_map(Job *job) {
    if (job->plan->rows && group_rows(job->plan, true)) return -1;
    mark_written(job->plan, &job->plan->mapped, HOST);
    return launch(job);
}

// Whatever can fail comes before the first write.
int run_map(Plan *plan, PyObject *kernel_for, PyObject *passes, PyObject *shared) {
    Job job = {plan, plan->mapped.entries, .count = plan->mapped.host_count, .unit = MAP_UNIT, .run = map_entry};
    if (!(job.work = allocate(job.count, sizeof(Work) + sizeof(Kernel)))) return -1;
    Kernel *kernels = (Kernel *)(job.work + job.count), *kernels_end = kernels;
    Py_ssize_t results = find_kernels(&job, kernel_for, passes, &kernels_end);
    if (results >= 0 && shared != Py_None && (job.results = allocate(results, sizeof(double))) &&
        !run_prologues(&job, shared) && !launch_map(&job))
        store_scalars(&job);
    for (Kernel *kernel = kernels; kernel < kernels_end; kernel++) Py_DECREF(kernel->owner);
    free(job.work);
    free(job.results);
    return PyErr_Occurred() ? -1 : 0;
}

// Norm

static const double SMALLEST_SAFE_SUM = 1e-280;  // a smaller sum of powers may have lost its terms to underflow

static void reduce_entry(const Job *job, const Entry *entry, const Work *work, int64_t begin, int64_t end) {
    Py_ssize_t gradient = entry->first + entry->signature->gradient;
    ElementLoop reduction = job->reductions[job->plan->dtypes[gradient]];
    for (int64_t at = begin; at < end; at += NORM_BLOCK) {
        int64_t stop = end - at > NORM_BLOCK ? at + NORM_BLOCK : end;
        double sum = 0;
        reduction((char *[]){job->plan->data[gradient], (char *)&sum, NULL}, &job->order, at, stop, 0);
        job->results[work->results + at / NORM_BLOCK] = sum;
    }
}

// Finds a kernel for each dtype. `owners` gets the references that keep their code in memory.
static int find_reductions(Job *job, PyObject *kernel_for, PyObject **owners) {
    for (int dtype = 0; dtype < FIRST_INTEGER; dtype++) {
        if (!(job->plan->gradient_dtypes >> dtype & 1)) continue;
        owners[dtype] = PyObject_CallFunction(kernel_for, "i", dtype);
        if (owners[dtype]) job->reductions[dtype] = (ElementLoop)address_in(owners[dtype], 0);
        if (PyErr_Occurred()) return -1;
    }
    return 0;
}

// Runs the kernels, and joins their partial results in order.
static PyObject *launch_reduce(Job *job) {
    if ((job->plan->rows && sum_rows(job->plan)) || !(job->work = allocate(job->count, sizeof(Work)))) return NULL;
    size_t blocks = 0;
    for (Py_ssize_t e = 0; e < job->count; e++) {
        job->work[e].results = blocks;
        blocks += round_up(job->entries[e]->count, NORM_BLOCK) / NORM_BLOCK;
    }
    if (!(job->results = allocate(blocks, sizeof(double))) || launch(job)) return NULL;
    double total = 0;
    for (size_t b = 0; b < blocks; b++) {
        if (!isinf(job->order)) total += job->results[b];
        else if (job->results[b] > total || isnan(job->results[b])) total = job->results[b];
    }
    double order = job->order;
    bool has_float64 = job->plan->gradient_dtypes & (1 << CODE_float64 | 1 << CODE_complex128);
    if (isinf(order)) return PyFloat_FromDouble(total);
    if ((order > 2 || has_float64) && (total < SMALLEST_SAFE_SUM || isinf(total))) Py_RETURN_NONE;
    return PyFloat_FromDouble(order == 2 ? sqrt(total) : pow(total, 1 / order));
}

PyObject *host_norm(Plan *plan, PyObject *kernel_for, double order) {
    bool has_complex = plan->gradient_dtypes >> COMPLEX;
    if (!(order == 2 || (order > 0 && !has_complex))) Py_RETURN_NONE;
    Job job = {plan, plan->measured.entries, .count = plan->measured.host_count, .unit = NORM_BLOCK,
               .run = reduce_entry, .order = order};
    PyObject *owners[FIRST_INTEGER] = {NULL};
    PyObject *result = find_reductions(&job, kernel_for, owners) ? NULL : launch_reduce(&job);
    for (int dtype = 0; dtype < FIRST_INTEGER; dtype++) Py_XDECREF(owners[dtype]);
    free(job.work);
    free(job.results);
    return result;
}
