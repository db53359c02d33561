// Runs compiled kernels on the host. The rows are laid end to end, and threads take stretches of them.
#include "host.h"

#include <math.h>

enum {
    ROW_COST = 64,     // what starting a row costs, in elements
    MAP_UNIT = 64,     // threads part at multiples of this, so that they seldom share a cache line
    NORM_BLOCK = 8192, // partial results cover fixed blocks, so that the thread count cannot change a sum
    UNCACHED = 1 << 23, // fewer elements may be in a core's cache, so each thread keeps to one stretch
};

typedef void (*ScalarStage)(const double *numbers, const double *state, double *results);
typedef double (*Reduction)(const char *data, int64_t begin, int64_t end, double order);

typedef struct {
    ScalarStage scalar_stage;
    ElementStage element_stage;
    Py_ssize_t result_count;  // the new scalar state, then the scalars that the element stage reads
} Kernel;

typedef struct {
    int64_t start;  // of the row, among all rows
    const Kernel *kernel;
    size_t slot;  // where the row's scalars, or its partial results, begin
} Place;

typedef struct Job {
    const Table *table;
    Place *places;
    int64_t unit, total;
    void (*run)(const struct Job *, const Row *, const Place *, int64_t begin, int64_t end);
    double *values;  // scalars or partial results
    Reduction reductions[2 * COMPLEX];
    double order;
    int column;
} Job;

static int64_t round_up(int64_t value, int64_t power_of_two) { return (value + power_of_two - 1) & -power_of_two; }

static void run_stretch(int64_t begin, int64_t end, void *context) {
    const Job *job = context;
    Py_ssize_t r = 0, count = job->table->row_count;
    for (Py_ssize_t high = count; high - r > 1;) {
        Py_ssize_t middle = (r + high) / 2;
        if (job->places[middle].start <= begin) r = middle; else high = middle;
    }
    for (; r < count && job->places[r].start < end; r++) {
        const Row *row = job->table->rows + r;
        int64_t start = job->places[r].start;
        int64_t from = begin > start ? round_up(begin - start, job->unit) : 0;
        int64_t to = round_up(end - start, job->unit);
        if (to > row->count) to = row->count;
        if (from < to) job->run(job, row, job->places + r, from, to);
    }
}

static int launch(Job *job) {
    int64_t total = 0, largest = 0;
    for (Py_ssize_t r = 0; r < job->table->row_count; r++) {
        job->places[r].start = total;
        int64_t count = job->table->rows[r].count;
        total += count + ROW_COST;
        if (count > largest) largest = count;
    }
    if (total >= UNCACHED) return parallel_in_pieces(total, largest, run_stretch, job);
    return parallel_for(total, total - ROW_COST * job->table->row_count, largest, run_stretch, job);
}

// Map

// Gives each row its kernel and its slot. Returns how many results there can be, or -1.
static Py_ssize_t find_kernels(Job *job, PyObject *kernel_for, Kernel *kernels) {
    Py_ssize_t results = 0;
    const PyObject *graph = NULL;
    uint64_t formats = 0;
    Kernel *kernel = NULL;
    for (Py_ssize_t r = 0; r < job->table->row_count; r++) {
        const Row *row = job->table->rows + r;
        const Batch *batch = job->table->batches + row->batch;
        uint64_t own = element_formats(row, batch);
        if (batch->graph != graph || own != formats) {
            graph = batch->graph;
            formats = own;
            kernel = kernels++;
            unsigned long long scalar_stage, element_stage;
            PyObject *found = PyObject_CallFunction(kernel_for, "OK", graph, (unsigned long long)formats);
            int ok = found && PyArg_ParseTuple(found, "KKn", &scalar_stage, &element_stage, &kernel->result_count);
            Py_XDECREF(found);
            if (!ok) return -1;
            kernel->scalar_stage = (ScalarStage)(uintptr_t)scalar_stage;
            kernel->element_stage = (ElementStage)(uintptr_t)element_stage;
        }
        job->places[r].kernel = kernel;
        results += kernel->result_count;
    }
    return results;
}

static int read_numbers(PyObject *tuple, double *numbers, Py_ssize_t room) {
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count > room) PyErr_Format(PyExc_ValueError, "a kernel takes at most %d numbers", MAX_NUMBERS);
    for (Py_ssize_t i = 0; i < count && i < room; i++) numbers[i] = PyFloat_AsDouble(PyTuple_GetItem(tuple, i));
    return PyErr_Occurred() ? -1 : 0;
}

static double load_scalar(const Row *row, int column) {
    float narrow;
    double wide;
    if (format_at(row, column) == FLOAT64) return memcpy(&wide, row->data[column], sizeof wide), wide;
    return memcpy(&narrow, row->data[column], sizeof narrow), narrow;
}

static void store_scalar(const Row *row, int column, double wide) {
    float narrow = (float)wide;
    if (format_at(row, column) == FLOAT64) memcpy(row->data[column], &wide, sizeof wide);
    else memcpy(row->data[column], &narrow, sizeof narrow);
}

// Neighbours mostly agree in their numbers and step counts, and then share one result.
static int run_scalar_stages(Job *job, PyObject *shared) {
    double numbers[MAX_NUMBERS], state[MAX_COLUMNS] = {0};
    if (read_numbers(shared, numbers, MAX_NUMBERS)) return -1;
    Py_ssize_t skip = PyTuple_Size(shared);
    const PyObject *current = NULL;
    size_t slot = 0, next = 0;
    for (Py_ssize_t r = 0; r < job->table->row_count; r++) {
        const Row *row = job->table->rows + r;
        const Batch *batch = job->table->batches + row->batch;
        Place *place = job->places + r;
        bool changed = r == 0 || place->kernel != place[-1].kernel;
        if (row->numbers != current) {
            if (read_numbers(row->numbers, numbers + skip, MAX_NUMBERS - skip)) return -1;
            current = row->numbers;
            changed = true;
        }
        for (int c = batch->elements; c < batch->width; c++) {
            double value = load_scalar(row, c);
            changed |= memcmp(state + c, &value, sizeof value) != 0;
            state[c] = value;
        }
        if (changed) {
            slot = next;
            next += place->kernel->result_count;
            place->kernel->scalar_stage(numbers, state, job->values + slot);
        }
        place->slot = slot;
    }
    return 0;
}

static void store_scalars(const Job *job) {
    for (Py_ssize_t r = 0; r < job->table->row_count; r++) {
        const Row *row = job->table->rows + r;
        const Batch *batch = job->table->batches + row->batch;
        const double *results = job->values + job->places[r].slot;
        for (int c = batch->elements; c < batch->width; c++)
            if (batch->written >> c & 1) store_scalar(row, c, results[c - batch->elements]);
    }
}

static void map_row(const Job *job, const Row *row, const Place *place, int64_t begin, int64_t end) {
    place->kernel->element_stage(row->data, job->values + place->slot, begin, end);
}

static void map_slices(int64_t begin, int64_t end, void *context) {
    const Job *job = context;
    const Place *place = job->places;
    run_slices(&job->table->slices, job->table->rows, place->kernel->element_stage, job->values + place->slot, begin,
               end, job->total);
}

static int launch_map(Job *job) {
    const Table *table = job->table;
    if (!table->slices.offsets || !table->row_count) return launch(job);
    job->total = table->slices.count * (table->rows->count + ROW_COST);
    return parallel_for(job->total, job->total, 0, map_slices, job);
}

// Whatever can fail comes before the first write.
PyObject *table_map(PyObject *self, PyObject *args) {
    PyObject *kernel_for, *shared, *result = NULL;
    if (!PyArg_ParseTuple(args, "OO!", &kernel_for, &PyTuple_Type, &shared)) return NULL;
    const Table *table = (Table *)self;
    Job job = {.table = table, .unit = MAP_UNIT, .run = map_row};
    Kernel *kernels = NULL;
    Py_ssize_t results;
    if ((job.places = allocate(table->row_count, sizeof(Place))) &&
        (kernels = allocate(table->row_count, sizeof(Kernel))) &&
        (results = find_kernels(&job, kernel_for, kernels)) >= 0 &&
        (job.values = allocate(results, sizeof(double))) && !run_scalar_stages(&job, shared)) {
        bump_versions(table, table->rows, table->row_count, HOST);
        if (!launch_map(&job)) {
            store_scalars(&job);
            result = Py_NewRef(Py_None);
        }
    }
    free(job.places);
    free(job.values);
    free(kernels);
    return result;
}

// Reduce

static void reduce_row(const Job *job, const Row *row, const Place *place, int64_t begin, int64_t end) {
    Reduction reduction = job->reductions[format_at(row, job->column)];
    for (int64_t at = begin; at < end; at += NORM_BLOCK) {
        int64_t stop = end - at > NORM_BLOCK ? at + NORM_BLOCK : end;
        job->values[place->slot + at / NORM_BLOCK] = reduction(row->data[job->column], at, stop, job->order);
    }
}

static int find_reductions(Job *job, PyObject *kernel_for) {
    for (int format = 0; format < 2 * COMPLEX; format++) {
        if (!(job->table->formats[job->column] >> format & 1)) continue;
        PyObject *address = PyObject_CallFunction(kernel_for, "i", format);
        if (address) job->reductions[format] = (Reduction)(uintptr_t)PyLong_AsUnsignedLongLong(address);
        Py_XDECREF(address);
        if (PyErr_Occurred()) return -1;
    }
    return 0;
}

PyObject *table_reduce(PyObject *self, PyObject *args) {
    PyObject *kernel_for, *result = NULL;
    const Table *table = (Table *)self;
    Job job = {.table = table, .unit = NORM_BLOCK, .run = reduce_row};
    if (!PyArg_ParseTuple(args, "Oid", &kernel_for, &job.column, &job.order) || check_column(table, job.column) ||
        find_reductions(&job, kernel_for) || !(job.places = allocate(table->row_count, sizeof(Place))))
        return NULL;
    size_t blocks = 0;
    for (Py_ssize_t r = 0; r < table->row_count; r++) {
        job.places[r].slot = blocks;
        blocks += round_up(table->rows[r].count, NORM_BLOCK) / NORM_BLOCK;
    }
    if ((job.values = allocate(blocks, sizeof(double))) && !launch(&job)) {
        double total = 0;
        for (size_t b = 0; b < blocks; b++) {
            if (!isinf(job.order)) total += job.values[b];
            else if (job.values[b] > total || isnan(job.values[b])) total = job.values[b];
        }
        result = PyFloat_FromDouble(total);
    }
    free(job.places);
    free(job.values);
    return result;
}
