// Runs programs of several stages on the host. A stage's kernel sees its temporaries as tiles, which stay in cache.
#include "native.h"

// A program, as _backends/llvm/stages.py lays it out for one shape. Temporaries are float64, in a workspace.

typedef void (*TileKernel)(void *tile, double *values, int64_t length, int64_t runs, int64_t stride, int64_t run_stride);

// How a stage gets at one of its temporaries.
typedef struct {
    int kind, dims;
    int64_t at;           // in the workspace; for a total, which one
    int64_t size, parts;  // a reduction's values, and how many chunks each keep their own until they are joined
    double constant;      // or a reduction's identity
    TileKernel move, join;
    int64_t sizes[MAX_DIMS], strides[MAX_DIMS];  // of the stage's elements, innermost first; and in the temporary
} Access;

typedef struct {
    ScalarStage scalar_stage;
    ElementStage element_stage;
    int64_t count, chunk;     // a thread takes whole chunks, so that the thread count cannot change a sum
    int64_t results;          // where in the workspace the scalar stage leaves them
    uint64_t scalar_outputs;  // a bit for each operand
    int item_size, access_count;
    Access accesses[];  // for the operands that follow the entry's own
} Stage;

typedef struct {
    int64_t workspace, stage_count;  // its stages follow
} Program;

enum {
    TILE = 1024,           // elements
    LINE = CACHE_LINE / sizeof(double),
    STAGE_COST = 256,      // what starting a stage costs, in elements
    ON_THE_STACK = 16384,  // the largest workspace of an entry that goes through all of its stages on one thread
};

// Returns the next start of a cache line. A vector that straddles two costs twice as much to load or store.
static void *aligned(void *memory) { return (char *)memory + -(uintptr_t)memory % CACHE_LINE; }

static const Stage *first_stage(const Program *program) { return (const Stage *)(program + 1); }
static const Stage *next_stage(const Stage *stage) { return (const Stage *)(stage->accesses + stage->access_count); }

// Descriptions

static bool read_access(PyObject *description, Access *access) {
    PyObject *dims;
    unsigned long long move, join;
    *access = (Access){0};
    if (!PyArg_ParseTuple(description, "iLLLdKKO!", &access->kind, &access->at, &access->size, &access->parts,
                          &access->constant, &move, &join, &PyTuple_Type, &dims))
        return false;
    access->move = (TileKernel)(uintptr_t)move;
    access->join = (TileKernel)(uintptr_t)join;
    if ((access->dims = (int)Py_SIZE(dims)) > MAX_DIMS) return PyErr_BadArgument();
    for (int d = 0; d < access->dims; d++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(dims, d), "LL", access->sizes + d, access->strides + d)) return false;
    return true;
}

static bool read_stage(PyObject *description, Stage *stage) {
    PyObject *accesses;
    unsigned long long scalar_stage, element_stage;
    if (!PyArg_ParseTuple(description, "KKLLLKiO!", &scalar_stage, &element_stage, &stage->count, &stage->chunk,
                          &stage->results, &stage->scalar_outputs, &stage->item_size, &PyTuple_Type, &accesses))
        return false;
    stage->scalar_stage = (ScalarStage)(uintptr_t)scalar_stage;
    stage->element_stage = (ElementStage)(uintptr_t)element_stage;
    if ((stage->access_count = (int)Py_SIZE(accesses)) > MAX_TEMPORARIES) return PyErr_BadArgument();
    for (int i = 0; i < stage->access_count; i++)
        if (!read_access(PyTuple_GetItem(accesses, i), stage->accesses + i)) return false;
    return true;
}

PyObject *encode_program(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *stages, *result = NULL;
    long long workspace;
    if (!PyArg_ParseTuple(args, "LO!", &workspace, &PyTuple_Type, &stages)) return NULL;
    Program *program = allocate(1 + Py_SIZE(stages), sizeof(Stage) + MAX_TEMPORARIES * sizeof(Access));
    if (!program) return NULL;
    *program = (Program){workspace, Py_SIZE(stages)};
    const Stage *stage = first_stage(program);
    for (Py_ssize_t s = 0; s < Py_SIZE(stages) && read_stage(PyTuple_GetItem(stages, s), (Stage *)stage); s++)
        stage = next_stage(stage);
    if (!PyErr_Occurred()) result = PyByteArray_FromStringAndSize((char *)program, (char *)stage - (char *)program);
    free(program);
    return result;
}

static bool look_alike(const Plan *plan, const Entry *a, const Entry *b) {
    const int64_t *own = plan->shapes[a - plan->entries], *theirs = plan->shapes[b - plan->entries];
    return a->signature == b->signature && !memcmp(own, theirs, (1 + 2 * own[0]) * sizeof *own) &&
           !memcmp(plan->dtypes + a->first, plan->dtypes + b->first, a->signature->count);
}

static PyObject *describe(const Plan *plan, const Entry *entry) {
    const int64_t *shape = plan->shapes[entry - plan->entries];
    return Py_BuildValue("ONN", entry->signature->graph,
                         PyBytes_FromStringAndSize((char *)plan->dtypes + entry->first, entry->signature->count),
                         PyBytes_FromStringAndSize((char *)(shape + 1), 2 * shape[0] * sizeof *shape));
}

PyObject *plan_staged(PyObject *self, PyObject *device) {
    enum { RECENT = 4 };  // layers repeat, so one of the last few descriptions often serves
    const Plan *plan = (Plan *)self;
    const Entry *recent[RECENT];
    long number = PyLong_AsLong(device);
    PyObject *positions = PyList_New(0), *descriptions = PyList_New(0);
    for (Py_ssize_t e = 0, found = 0; !PyErr_Occurred() && e < plan->staged.count; e++) {
        const Entry *entry = plan->staged.entries[e];
        if (entry->device != number) continue;
        PyObject *own = NULL, *position = PyLong_FromSsize_t(entry - plan->entries);
        for (Py_ssize_t other = found - 1; !own && other >= 0 && other >= found - RECENT; other--)
            if (look_alike(plan, entry, recent[other % RECENT])) own = Py_NewRef(PyList_GetItem(descriptions, other));
        if (position && (own || (own = describe(plan, entry))) && !PyList_Append(descriptions, own))
            PyList_Append(positions, position);
        recent[found++ % RECENT] = entry;
        Py_XDECREF(own);
        Py_XDECREF(position);
    }
    if (PyErr_Occurred()) return Py_XDECREF(positions), Py_XDECREF(descriptions), NULL;
    return Py_BuildValue("NN", positions, descriptions);
}

PyObject *plan_staged_graphs(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    const Selection *staged = &((Plan *)self)->staged;
    PyObject *graphs = PySet_New(NULL);
    for (Py_ssize_t e = 0; graphs && e < staged->count; e++) {
        const Signature *signature = staged->entries[e]->signature;
        if ((!e || signature != staged->entries[e - 1]->signature) && PySet_Add(graphs, signature->graph)) Py_CLEAR(graphs);
    }
    return graphs;
}

// Running

typedef struct {
    const Entry *entry;
    const Program *program;
    const double *scalars;
    double *workspace, *terms;
    int64_t start;  // among the small entries' elements, or -1 for a large one
} Work;

typedef struct {
    const Plan *plan;
    Work *work;
    Py_ssize_t count;
    int64_t only_stage;  // or -1 for all
    double totals[MAX_TOTALS];
} Job;

// One stage of one entry.
typedef struct {
    const Job *job;
    const Work *work;
    const Stage *stage;
    double *workspace;
} Pass;

static void start_reduction(const Access *access, double *values) {
    for (int64_t i = 0; i < access->size; i++) values[i] = access->constant;
}

// Cuts a tile into runs along the innermost dimension. Whole runs that are evenly spaced share a call.
static void move_tile(const Access *access, int item_size, char *tile, double *values, int64_t begin, int64_t count) {
    for (int64_t end = begin + count; begin < end;) {
        int64_t index[MAX_DIMS], offset = 0, rest = begin, last = access->dims - 1;
        for (int d = 0; d <= last; d++) {
            index[d] = d == last ? rest : rest % access->sizes[d];
            rest = d == last ? 0 : rest / access->sizes[d];
            offset += index[d] * access->strides[d];
        }
        int64_t length = access->sizes[0] - index[0], runs = 1;
        if (length >= end - begin) length = end - begin;
        else if (!index[0]) runs = (end - begin) / length;
        if (runs > 1 && runs > access->sizes[1] - index[1]) runs = access->sizes[1] - index[1];
        access->move(tile, values + offset, length, runs, access->strides[0], access->strides[1]);
        begin += runs * length;
        tile += runs * length * item_size;
    }
}

static void run_chunk(const Pass *pass, int64_t chunk) {
    const Stage *stage = pass->stage;
    const Entry *entry = pass->work->entry;
    int own = entry->signature->count;
    int64_t begin = chunk * stage->chunk, end = begin + stage->chunk < stage->count ? begin + stage->chunk : stage->count;
    double memory[MAX_TEMPORARIES + 1][TILE + LINE], *values[MAX_TEMPORARIES];
    double (*tiles)[TILE + LINE] = aligned(memory);
    char *data[MAX_OPERANDS + MAX_TEMPORARIES];
    memcpy(data, pass->job->plan->data + entry->first, own * sizeof *data);
    bool has_tiles = false;
    for (int i = 0; i < stage->access_count; i++) {
        const Access *access = stage->accesses + i;
        values[i] = pass->workspace + access->at + (access->parts > 1 ? chunk * access->size : 0);
        if (access->parts > 1) start_reduction(access, values[i]);
        has_tiles |= access->kind >= REPEAT;
    }
    for (int64_t at = begin, count; at < end; at += count) {
        count = has_tiles && end - at > TILE ? TILE : end - at;
        for (int i = 0; i < stage->access_count; i++) {
            const Access *access = stage->accesses + i;
            data[own + i] = (char *)((uintptr_t)tiles[i] - at * stage->item_size);  // kernels count from 0
            if (access->kind == REPEAT) move_tile(access, stage->item_size, (char *)tiles[i], values[i], at, count);
        }
        stage->element_stage(data, pass->workspace + stage->results, at, at + count, 0);
        for (int i = 0; i < stage->access_count; i++)
            if (stage->accesses[i].kind == WRITE)
                move_tile(stage->accesses + i, stage->item_size, (char *)tiles[i], values[i], at, count);
    }
}

static void run_chunks(int64_t begin, int64_t end, void *context) {
    const Pass *pass = context;
    int64_t size = pass->stage->chunk;
    for (int64_t chunk = (begin + size - 1) / size; chunk * size < end; chunk++) run_chunk(pass, chunk);
}

static int run_stage(Pass *pass) {
    const Plan *plan = pass->job->plan;
    const Stage *stage = pass->stage;
    const Entry *entry = pass->work->entry;
    int own = entry->signature->count;
    double state[MAX_OPERANDS + MAX_TEMPORARIES], *results = pass->workspace + stage->results;
    for (int i = 0; i < own; i++)
        if (!(entry->signature->per_element >> i & 1)) state[i] = load_scalar(plan, entry->first + i);
    for (int i = 0; i < stage->access_count; i++) {
        const Access *access = stage->accesses + i;
        if (access->kind == CONSTANT) state[own + i] = access->constant;
        if (access->kind == TOTAL) state[own + i] = pass->job->totals[access->at];
        if (access->kind == SCALAR) state[own + i] = pass->workspace[access->at];
        if (access->parts == 1) start_reduction(access, pass->workspace + access->at);
    }
    stage->scalar_stage(pass->work->scalars, state, results);

    if (pass->work->start >= 0) run_chunks(0, stage->count, pass);
    else if (parallel_for(stage->count, stage->count, entry->count, run_chunks, pass)) return -1;

    for (const Access *access = stage->accesses; access < stage->accesses + stage->access_count; access++) {
        double *first = pass->workspace + access->at;
        if (access->parts > 1) access->join(first + access->size, first, access->size, access->parts - 1, 1, 0);
    }
    for (int i = 0; i < own + stage->access_count; i++) {
        if (!(stage->scalar_outputs >> i & 1)) continue;
        if (i < own) store_scalar(plan, entry->first + i, *results++);
        else pass->work->terms[stage->accesses[i - own].at] = *results++;
    }
    return 0;
}

static int run_entry(const Job *job, const Work *work, double *spare) {
    Pass pass = {job, work, first_stage(work->program), work->workspace ? work->workspace : aligned(spare)};
    for (int64_t s = 0; s < work->program->stage_count; s++, pass.stage = next_stage(pass.stage))
        if ((job->only_stage < 0 || job->only_stage == s) && run_stage(&pass)) return -1;
    return 0;
}

static void run_small_entries(int64_t begin, int64_t end, void *context) {
    const Job *job = context;
    double workspace[ON_THE_STACK + LINE];
    for (const Work *work = job->work; work < job->work + job->count; work++)
        if (begin <= work->start && work->start < end) run_entry(job, work, workspace);
}

// Threads share out the small entries, and then take the stages of each large one together.
static int run_job(Job *job, bool writes) {
    int64_t total = 0, elements = 0, largest = 0, workspace = 0;
    for (Work *work = job->work; work < job->work + job->count; work++) {
        int64_t count = work->entry->count;
        bool is_small = count <= ONE_THREAD && work->program->workspace <= ON_THE_STACK;
        work->start = is_small ? total : -1;
        if (is_small) total += count + STAGE_COST * work->program->stage_count, elements += count + STAGE_COST;
        if (is_small && count > largest) largest = count;
        if (!is_small && !work->workspace && work->program->workspace > workspace) workspace = work->program->workspace;
    }
    double *spare = allocate(workspace + LINE, sizeof(double));
    if (spare && writes) mark_written((Plan *)job->plan, &job->plan->staged, HOST);
    int failed = !spare || parallel_for(total, elements, largest, run_small_entries, job);
    for (const Work *work = job->work; !failed && work < job->work + job->count; work++)
        failed = work->start < 0 && run_entry(job, work, spare);
    free(spare);
    return failed;
}

static int find_work(Job *job, PyObject *programs, PyObject *shared, PyObject *workspaces, double *scalars, double *terms) {
    for (Py_ssize_t e = 0; e < job->count; e++) {
        const Entry *entry = job->plan->staged.entries[e];
        PyObject *program = PyTuple_GetItem(PyList_GetItem(programs, e), 0);
        if (!program || !PyByteArray_Check(program)) return PyErr_BadArgument() - 1;
        Work *work = job->work + e;
        *work = (Work){entry, (Program *)PyByteArray_AsString(program), .terms = terms ? terms + e * MAX_TOTALS : NULL};
        if (workspaces != Py_None) work->workspace = PyLong_AsVoidPtr(PyList_GetItem(workspaces, e));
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

PyObject *plan_run_stages(PyObject *self, PyObject *args) {
    Job job = {(Plan *)self, .count = ((Plan *)self)->staged.host_count};
    PyObject *programs, *shared, *totals, *workspaces;
    unsigned long long terms;
    if (!PyArg_ParseTuple(args, "O!O!O!KOL", &PyList_Type, &programs, &PyTuple_Type, &shared, &PyTuple_Type, &totals,
                          &terms, &workspaces, &job.only_stage) || read_scalars(totals, job.totals, MAX_TOTALS))
        return NULL;
    if (Py_SIZE(programs) != job.count || (workspaces != Py_None && PyList_Size(workspaces) != job.count))
        return PyErr_BadArgument(), NULL;
    if (!(job.work = allocate(job.count, sizeof(Work) + MAX_SCALARS * sizeof(double)))) return NULL;
    double *scalars = (double *)(job.work + job.count);
    int failed = find_work(&job, programs, shared, workspaces, scalars, (double *)(uintptr_t)terms) || run_job(&job, !terms);
    free(job.work);
    return failed ? NULL : Py_NewRef(Py_None);
}
